"""`from_pretrained` for our folders, BERT and the original's files, with every tensor counted."""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import cached_file
from transformers.utils import logging as transformers_logging

from uniter.errors import UniterError
from uniter.files import check_format_version, sha256
from uniter.model import original
from uniter.model.config import FORMAT_VERSION, UniterConfig

logger = logging.getLogger(__name__)

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")
ENCODER_PARTS = ("embeddings", "img_embeddings", "encoder", "pooler")


class UniterPreTrainedModel(PreTrainedModel):
    """The base of every UNITER model."""

    config_class = UniterConfig
    base_model_prefix = "uniter"

    @classmethod
    def from_pretrained(  # type: ignore[override]
        cls,
        source: str | os.PathLike,
        *args: Any,
        output_loading_info: bool = False,
        ignore_mismatched_sizes: bool = False,
        **options: Any,
    ) -> Any:
        """Load a folder or hub id (ours or a BERT's), or a checkpoint file of the original code.

        A missing encoder weight is an error, and so is half a head. Whole heads that are new or
        unused are logged. Other options, config fields among them, are those of transformers.
        """
        name = os.fspath(source)
        foreign = _read_foreign(name, {key: options[key] for key in HUB_OPTIONS if key in options})
        if foreign:
            tensors, fields = foreign
            fields |= {k: options.pop(k) for k in UniterConfig.__annotations__ if k in options}
            config = UniterConfig.from_fields(fields)
            # The original stores fp16, which is no format to go on training in.
            options = {"config": config, "dtype": "float32"} | options | {"state_dict": tensors}
        try:
            with _without_load_report():
                model, info = super().from_pretrained(
                    None if foreign else name,
                    *args,
                    output_loading_info=True,
                    ignore_mismatched_sizes=True,
                    **options,
                )
        except SafetensorError as error:
            raise original.damaged(name, error) from error
        if info["mismatched_keys"] and not ignore_mismatched_sizes:
            key, stored, wanted = min(info["mismatched_keys"])
            raise UniterError(
                f"{key} has the shape {list(stored)} in {name}, but the config needs "
                f"{list(wanted)}. Pass ignore_mismatched_sizes=True to start such weights afresh."
            )
        _account(name, model, info, may_be_text_only=bool(foreign))
        return (model, info) if output_loading_info else model


def _read_foreign(
    source: str, hub: dict[str, Any]
) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
    """The tensors and config fields of a checkpoint that is not ours; None for one of ours."""
    path = Path(source)
    if path.is_file():
        stated = original.stated_config(path)
        logger.info("Reading %s (SHA-256 %s)", path, sha256(path))
    else:
        if not path.exists() and (path.suffix in (".pt", ".pth", ".bin") or path.is_absolute()):
            raise UniterError(f"{source} does not exist. Check the path.")
        stated, _ = PreTrainedConfig.get_config_dict(source, **hub)
        kind = stated.get("model_type")
        if kind == UniterConfig.model_type:
            check_format_version(source, stated.get("format_version"), FORMAT_VERSION)
            return None
        if kind != "bert":
            raise UniterError(
                f"{source} has no config.json of a UNITER or BERT model. Give a saved model's "
                "folder, a hub id, or the path of one of the original's .pt files."
            )
        optional = hub | {"_raise_exceptions_for_missing_entries": False}
        weights = cached_file(source, "model.safetensors", **optional)
        path = Path(weights or str(cached_file(source, "pytorch_model.bin", **hub)))
    tensors = original.read_tensors(path)
    return tensors, original.config_fields(tensors, stated)


def _account(
    source: str, model: PreTrainedModel, info: dict[str, Any], may_be_text_only: bool
) -> None:
    """Fail unless each part of the model was loaded whole, or is one that may be new."""
    missing = _by_part(info["missing_keys"])
    unused = _by_part(info["unexpected_keys"])
    # Tied weights are left out here: they count under the part that owns them.
    parts = _by_part(name for name, _ in model.named_parameters())
    new = {part for part, names in parts.items() if names <= missing.get(part, set())}
    # BERT has no region embeddings, and some BERTs have no pooler.
    text_only = may_be_text_only and "img_embeddings" in new
    required = {"embeddings", "encoder"} if text_only else set(ENCODER_PARTS)
    if lacking := [
        n for part in missing if part in required or part not in new for n in missing[part]
    ]:
        raise UniterError(
            f"{source} lacks weights that the model needs: {_some(lacking)}. "
            "Check that it is a whole UNITER or BERT checkpoint, and that its config fits it."
        )
    if extra := [name for part in ENCODER_PARTS for name in unused.get(part, ())]:
        raise UniterError(
            f"{source} has encoder weights that the model has no place for: {_some(extra)}. "
            "Check that its config fits it."
        )
    if fresh := new | {key for key, *_ in info["mismatched_keys"]}:
        logger.warning("Not in %s, so new and untrained: %s", source, ", ".join(sorted(fresh)))
    if unused:
        logger.warning("In %s, but not in this model: %s", source, ", ".join(sorted(unused)))


def _by_part(names: Iterable[str]) -> dict[str, set[str]]:
    """Groups weights by part of the encoder, or by head."""
    parts: dict[str, set[str]] = {}
    for name in names:
        name = name.removeprefix("uniter.")
        depth = 2 if name.startswith("cls.") else 1
        parts.setdefault(".".join(name.split(".")[:depth]), set()).add(name)
    return parts


def _some(names: list[str]) -> str:
    more = f" and {len(names) - 4} more" if len(names) > 4 else ""
    return ", ".join(sorted(names)[:4]) + more


@contextmanager
def _without_load_report() -> Iterator[None]:
    """transformers' own report calls a missing weight harmless. `_account` replaces it."""
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
