"""A detector's weights are read without running code from the file, and must all fit."""

import pickle
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from huggingface_hub import hf_hub_download
from torch import Tensor, nn

from uniter.errors import UniterError
from uniter.files import read_json, sha256

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
HUB_FILE, CONFIG_FILE = "model.safetensors", "config.json"
# Of a hub id, these networks read a config too, and transformers' configs can name code to load.
WITH_CONFIG = ("detr", "dino", "siglip", "backbone", "sentence")
TRUSTED = ("facebook/", "google/", "microsoft/", "openai/", "sentence-transformers/", "timm/")


class _NumpyUnpickler(pickle.Unpickler):
    """detectron2's model zoo pickles dictionaries of arrays, which need only these names."""

    ALLOWED = frozenset(
        {
            "collections.OrderedDict",
            "_codecs.encode",
            "numpy.dtype",
            "numpy.ndarray",
            "numpy._core.multiarray._reconstruct",
            "numpy._core.multiarray.scalar",
            "numpy._core.numeric._frombuffer",
        }
    )

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core.", "numpy._core.")
        if f"{module}.{name}" not in self.ALLOWED:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
        return super().find_class(module, name)


def _read_pickle(path: Path) -> Any:
    with path.open("rb") as file:
        return _NumpyUnpickler(file, encoding="latin1").load()


_read_torch = partial(torch.load, map_location="cpu", weights_only=True)

READERS: dict[str, Callable[[Path], Any]] = {
    ".safetensors": safetensors.torch.load_file,
    ".pth": _read_torch,
    ".pt": _read_torch,
    ".pkl": _read_pickle,
}


def identify(source: Path | str) -> str:
    """Return a name for the weights that holds on any machine: their hub id or checksum."""
    if str(source).startswith("sha256:"):
        raise UniterError(f"This detector's weights were a file with {source}. Give its path.")
    return f"sha256:{sha256(path)}" if (path := _local_file(source)) else str(source)


def name_weights(identities: Sequence[dict[str, Any]], weights: Path | str | None) -> None:
    """Put the user's `weights` into saved identities, which may open no file on their own word.

    Two identities that both need naming take two weights, with a comma between them.
    """
    unsafe = [identity for identity in identities if not _is_safe(identity)]
    named = str(weights).split(",", max(len(unsafe) - 1, 0)) if weights else []
    if len(named) < len(unsafe):
        order = ", in this order and with a comma between" * (len(unsafe) > 1)
        listed = " and ".join(f"{part['name']} weights {part['weights']!r}" for part in unsafe)
        raise UniterError(
            f"This needs the {listed}, which uniter loads only if you name them. "
            f"Give their file or hub id with --weights (in Python, weights=...){order}."
        )
    for identity, source in zip(unsafe or identities, named, strict=False):
        identity["weights"] = source


def _is_safe(identity: dict[str, Any]) -> bool:
    """Tell whether the weights are a hub id that can be loaded without asking the user."""
    path = Path(source := identity["weights"])
    is_hub_id = HUB_ID.fullmatch(source) and path.suffix not in READERS and not path.exists()
    return bool(is_hub_id) and (identity["name"] not in WITH_CONFIG or source.startswith(TRUSTED))


def _local_file(source: Path | str) -> Path | None:
    path = Path(source) / HUB_FILE if Path(source).is_dir() else Path(source)
    if path.suffix in READERS and path.is_file():
        return path
    if path.suffix in READERS or path.exists() or not HUB_ID.fullmatch(str(source)):
        raise UniterError(
            f"Found no weights at {path}. Give a hub id, or a file ending in {', '.join(READERS)}."
        )
    return None


def _download(hub_id: str, name: str = HUB_FILE) -> Path:
    try:
        return Path(hf_hub_download(hub_id, name))
    except OSError as error:
        raise UniterError(f"Cannot download {name} of {hub_id}. {error}") from error


def read_config(source: Path | str) -> dict[str, Any]:
    """Read the config of a saved folder or a hub id."""
    path = Path(source, CONFIG_FILE) if _local_file(source) else _download(str(source), CONFIG_FILE)
    if not path.is_file() or not isinstance(config := read_json(path), dict):
        raise UniterError(
            f"Found no config at {path}. Give a hub id, or a folder with {CONFIG_FILE} and "
            f"{HUB_FILE}."
        )
    return config


def read_weights(source: Path | str) -> dict[str, Tensor]:
    """Read the named tensors of a file, a saved folder or a hub id."""
    path = _local_file(source) or _download(str(source))
    try:
        content = READERS[path.suffix](path)
        arrays = content.get("model", content)
        return {name: torch.as_tensor(values) for name, values in arrays.items()}
    except Exception as error:  # A damaged pickle can raise nearly any type.
        reason = str(error).partition(". ")[0]
        raise UniterError(
            f"{path} is cut off, or holds more than named tensors ({reason}). "
            "Download it again, or save its tensors as .safetensors."
        ) from error


def load_pretrained(model_class: Any, source: Path | str, name: str, **options: Any) -> Any:
    """Load a model of transformers from safetensors that hold all its weights and no others."""
    from uniter.model.loading import without_load_report  # transformers is slow to import

    with without_load_report():
        network, report = model_class.from_pretrained(
            source, use_safetensors=True, output_loading_info=True, **options
        )
    if misfits := sorted({*report["missing_keys"], *report["unexpected_keys"]}):
        raise UniterError(
            f"{len(misfits)} tensors are missing from {source} or unexpected there, such as "
            f"{misfits[0]}. Give the weights of {name}."
        )
    return network


def load_tower(model_class: Any, config: Any, source: Path | str) -> Any:
    """Load one whole network of transformers from weights that may hold heads or others too."""
    from uniter.model.loading import without_load_report

    weights = read_weights(source)  # first, so that a download shows its progress
    config._attn_implementation = None  # It could name a kernel to download.
    options = {"dtype": torch.float32, "output_loading_info": True, "ignore_mismatched_sizes": True}
    with using(source, f"a {model_class.__name__}"), without_load_report():
        network, report = model_class.from_pretrained(
            None, config=config, state_dict=weights, **options
        )
    # No pooler is used, and classifiers are saved without one.
    parts = {name.partition(".")[0] for name in network.state_dict()} - {"pooler"}
    misshapen = [name for name, *_ in report["mismatched_keys"]]
    if misfits := sorted(
        name
        for name in (*report["missing_keys"], *report["unexpected_keys"], *misshapen)
        if name.removeprefix(f"{network.base_model_prefix}.").partition(".")[0] in parts
    ):
        raise UniterError(
            f"{len(misfits)} tensors of {source} are missing, unexpected or of another shape, such "
            f"as {misfits[0]}. Check that its weights belong to its config."
        )
    return network.eval()


@contextmanager
def using(source: Path | str, role: str) -> Iterator[None]:
    """Explain a failure to build a model, which in timm and transformers can have any type."""
    try:
        yield
    except UniterError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise UniterError(f"Cannot use {source} as {role} ({reason}). Give another.") from error


def load_weights(network: nn.Module, weights: Mapping[str, Tensor], source: object) -> None:
    """Fill `network`. Every tensor on either side must find its match."""
    tensors = network.state_dict()
    shapes = {name: values.shape for name, values in tensors.items()}
    for name, values in matching_weights(shapes, tensors, weights, source).items():
        tensors[name].copy_(values)


def matching_weights(
    shapes: Mapping[str, Sequence[int]],
    required: Iterable[str],
    weights: Mapping[str, Tensor],
    source: object,
    unused: tuple[str, ...] = (),
) -> dict[str, Tensor]:
    """Return the weights for a network, or refuse them if any is missing or has no place in it.

    `load_state_dict` would not do: detectron2's norms invent the statistics that a file lacks.

    Args:
        shapes: of all the network's tensors.
        required: those that it saves. Others, such as anchors, are taken where `weights` has them.
        source: what an error calls the weights.
        unused: prefixes of the tensors that the network has no use for.
    """
    stored = {name for name in weights if _matters(name) and not name.startswith(unused)}
    problems = {
        "missing": set(filter(_matters, required)) - stored,
        "unexpected": stored - shapes.keys(),
        "of another shape": {
            name for name in stored & shapes.keys() if weights[name].shape != tuple(shapes[name])
        },
    }
    if misfits := [
        f"{len(names)} {problem}, such as {min(names)}"
        for problem, names in problems.items()
        if names
    ]:
        raise UniterError(
            f"The tensors in {source} do not fit this detector: {'; '.join(misfits)}. "
            "Check that the weights belong to this detector and config."
        )
    return {name: weights[name] for name in stored}


def _matters(name: str) -> bool:
    return not name.endswith("num_batches_tracked")
