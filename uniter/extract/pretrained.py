"""Loading a detector that is a model of transformers."""

from pathlib import Path
from typing import Any

from uniter.errors import UniterError
from uniter.model.loading import without_load_report


def load_pretrained(kind: Any, source: Path | str, name: str, **options: Any) -> Any:
    """A model of transformers, from safetensors that hold all its weights and no others."""
    with without_load_report():
        network, report = kind.from_pretrained(
            source, use_safetensors=True, output_loading_info=True, **options
        )
    if misfits := sorted({*report["missing_keys"], *report["unexpected_keys"]}):
        raise UniterError(
            f"{len(misfits)} tensors are missing from {source} or unexpected there, such as "
            f"{misfits[0]}. Give the weights of {name}."
        )
    return network
