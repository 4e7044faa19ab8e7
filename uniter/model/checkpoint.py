"""Stored weights and their config: ours, a text encoder's or the original's, with no model."""

import logging
import os
import pickle
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.utils import cached_file

from uniter.errors import ExportedModelError, UniterError
from uniter.files import check_format_version, read_json, sha256
from uniter.model import adapters
from uniter.model.config import FORMAT_VERSION, UniterConfig
from uniter.model.text_encoders import bert_fields, bert_weights, renamed

logger = logging.getLogger(__name__)

WORD_EMBEDDINGS = "uniter.embeddings.word_embeddings.weight"
TYPE_EMBEDDINGS = "uniter.embeddings.token_type_embeddings.weight"
REGION_PROJECTION = "uniter.img_embeddings.img_linear.weight"

# Patterns in the names of the original UNITER code, which extend BERT's, and our replacements.
RENAMES = {
    r"^module\.": "",
    r"^bert\.": "uniter.",
    r"^(?=(embeddings|img_embeddings|encoder|pooler)\.)": "uniter.",
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
    r"\.attention\.output\.": ".attention_output.",
    r"\.intermediate\.dense\.": ".intermediate.",
    r"\.in_proj_(weight|bias)$": r".in_proj.\1",
}
# The second name of each tied weight, and its first.
TIED_WEIGHTS = {
    "cls.predictions.decoder.weight": WORD_EMBEDDINGS,
    "cls.predictions.decoder.bias": "cls.predictions.bias",
    "feat_regress.weight": REGION_PROJECTION,
}

# Config field -> the tensor and the axis that show it. The original's config files are not
# updated when a task grows a table, so the tensors decide.
SIZES = {
    "vocab_size": (WORD_EMBEDDINGS, 0),
    "hidden_size": (WORD_EMBEDDINGS, 1),
    "max_position_embeddings": ("uniter.embeddings.position_embeddings.weight", 0),
    "type_vocab_size": (TYPE_EMBEDDINGS, 0),
    "intermediate_size": ("uniter.encoder.layer.0.intermediate.weight", 0),
    "feature_size": (REGION_PROJECTION, 1),
    "num_region_classes": ("region_classifier.net.3.weight", 0),
}
HEAD_SIZE = 64  # of every released BERT and UNITER
DETECTOR = {"name": "bottom-up-attention"}  # the Caffe model behind all the original's features


@dataclass(frozen=True)
class Checkpoint:
    """Weights and config fields in memory. The `with_` and `without` methods return copies.

    Attributes:
        source: the folder, hub id or file, for messages.
        tensors: the weights under our names, with tied weights once.
        fields: the arguments of `UniterConfig`.
        is_ours: whether this package saved it, and not a text encoder's makers or the original.
        file: the path of a checkpoint of the original code, to find the files beside it.
    """

    source: str
    tensors: dict[str, Tensor]
    fields: dict[str, Any]
    is_ours: bool = False
    file: Path | None = None

    @classmethod
    def read(cls, source: str | os.PathLike, **hub: Any) -> Self:
        """Read a folder, a hub id or a file. `hub` takes options such as `revision`.

        A LoRA that PEFT saved is merged into the weights of its base model.
        """
        *saved_adapters, base = with_bases(source, hub)
        checkpoint = cls._read_whole(*base)
        for adapter in reversed(saved_adapters):
            checkpoint = checkpoint._with_adapter(*adapter)
        return checkpoint

    def _with_adapter(self, source: str, hub: dict[str, Any]) -> Self:
        if not (file := find_file(source, adapters.WEIGHTS, **hub)):
            raise UniterError(f"{source} has no {adapters.WEIGHTS}. Copy the whole folder again.")
        stored = renamed(_read_file(file), adapters.RENAMES)
        stored = {key: tensor for key, tensor in stored.items() if ".original_module." not in key}
        settings = _adapter_settings(source, hub)
        tensors = adapters.merge_lora(source, settings, convert(stored), self.tensors)
        merged = replace(self, source=source, tensors=_without_copies(source, tensors))
        if not find_file(source, "config.json", **hub):
            return merged
        return replace(merged, fields=read_fields(source, **hub), is_ours=True, file=None)

    @classmethod
    def _read_whole(cls, name: str, hub: dict[str, Any]) -> Self:
        path = Path(name)
        if path.is_file() and path.suffix != ".pt" and path.with_name("config.json").is_file():
            raise UniterError(f"{name} is part of a saved model. Give its folder, {path.parent}.")
        if path.is_file():
            logger.info("Reading %s (SHA-256 %s)", path, sha256(path))
            tensors = _without_copies(name, convert(_read_file(path)))
            fields = _infer_fields(tensors, _config_beside(path))
            return cls(name, tensors, fields, file=path)
        stored = read_fields(name, **hub)
        is_ours = stored["model_type"] == UniterConfig.model_type
        files = _weight_files(name, hub)
        tensors = {key: tensor for file in files for key, tensor in _read_file(file).items()}
        tensors = tensors if is_ours else bert_weights(tensors, stored)
        tensors = _without_copies(name, convert(tensors))
        fields = stored if is_ours else _infer_fields(tensors, stored)
        return cls(name, tensors, fields, is_ours)

    @property
    def config(self) -> UniterConfig:
        return UniterConfig.from_dict(dict(self.fields))

    def has(self, module: str) -> bool:
        return any(name.startswith(f"{module}.") for name in self.tensors)

    def without(self, *modules: str) -> Self:
        prefixes = tuple(f"{module}." for module in modules)
        kept = {name: t for name, t in self.tensors.items() if not name.startswith(prefixes)}
        return replace(self, tensors=kept)

    def with_fields(self, **fields: Any) -> Self:
        return replace(self, fields=self.fields | fields)

    def with_token_types(self, count: int, like: int) -> Self:
        """Grow to at least `count` token types. New ones start as copies of the type `like`."""
        current = self.config.type_vocab_size
        if count <= current:
            return self
        tensors = dict(self.tensors)
        if (types := tensors.get(TYPE_EMBEDDINGS)) is not None:
            tensors[TYPE_EMBEDDINGS] = types[[*range(current), *[like] * (count - current)]]
        return replace(self, tensors=tensors).with_fields(type_vocab_size=count)

    def with_more_words(self, count: int) -> Self:
        """Add `count` words with random embeddings."""
        config, grown = self.config, {}
        deviations = {WORD_EMBEDDINGS: config.initializer_range, "cls.predictions.bias": 0}
        for name, deviation in deviations.items():
            if (old := self.tensors.get(name)) is not None:
                grown[name] = torch.cat([old, deviation * torch.randn(count, *old.shape[1:])])
        size = config.vocab_size + count
        return replace(self, tensors=self.tensors | grown).with_fields(vocab_size=size)


def with_bases(source: str | os.PathLike, hub: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    """List a source and, while the last is an adapter, its base. Each has its hub options."""
    chain = [(name := os.fspath(source), hub)]
    while settings := _adapter_settings(name, hub):
        if find_file(name, "model.safetensors", **hub):  # it was saved beside its base
            return [*chain, (name, hub)]
        adapter, name = name, str(settings.get("base_model_name_or_path") or "")
        hub = hub | {"revision": settings.get("revision"), "subfolder": ""}
        try:
            is_usable = (
                name
                and name not in dict(chain)
                and (Path(name).exists() or read_fields(name, **hub))
            )
        except (OSError, UniterError):
            is_usable = False
        if not is_usable:
            raise UniterError(
                f"{adapter} is an adapter, and its base model {name!r} cannot be read from "
                f"{Path.cwd()}. Correct base_model_name_or_path in its {adapters.SETTINGS}."
            )
        chain.append((name, hub))
    return chain


def _adapter_settings(source: str, hub: dict[str, Any]) -> dict[str, Any]:
    path = not Path(source).is_file() and find_file(source, adapters.SETTINGS, **hub)
    return read_json(path) if path else {}


def read_fields(source: str | os.PathLike, **hub: Any) -> dict[str, Any]:
    """Read the config.json of a folder or hub id, which must be ours or a text encoder's."""
    name = _checked(source)
    stored, _ = PreTrainedConfig.get_config_dict(name, **hub)
    if "model_type" not in stored:
        raise UniterError(
            f"{name} has no config.json of a UNITER or BERT model. Give a saved model's "
            "folder, a hub id, or the path of one of the original's .pt files."
        )
    if stored["model_type"] != UniterConfig.model_type:
        return bert_fields(name, stored)
    check_format_version(name, stored.get("format_version"), FORMAT_VERSION)
    return stored


def find_file(source: str | os.PathLike, name: str, **hub: Any) -> Path | None:
    """Return the path of the file `name` in a folder or hub id, or None if it has none."""
    path = cached_file(_checked(source), name, _raise_exceptions_for_missing_entries=False, **hub)
    return Path(path) if path else None


def model_files(source: str) -> list[Path]:
    """List the files that `Checkpoint.read` takes the weights and the config from."""
    *saved_adapters, (base, hub) = with_bases(source, {})
    names = adapters.WEIGHTS, adapters.SETTINGS, "config.json"
    found = (
        find_file(adapter, name, **options) for adapter, options in saved_adapters for name in names
    )
    if Path(base).is_file():
        return [Path(base), *filter(None, found)]
    read_fields(base, **hub)  # refuses another architecture before its weights are downloaded
    return [
        *_weight_files(base, hub),
        *filter(None, [find_file(base, "config.json", **hub), *found]),
    ]


def _checked(source: str | os.PathLike) -> str:
    """Return `source` as text. Refuse a path that does not exist and cannot be a hub id."""
    name = os.fspath(source)
    owner, *rest = name.split("/")
    is_local = len(rest) > 1 or owner in ("", ".", "..", "~") or Path(owner).is_dir()
    if (is_local or name.endswith((".pt", ".pth", ".bin"))) and not Path(name).exists():
        raise UniterError(f"{name} does not exist. Check the path.")
    return name


def _weight_files(source: str, hub: dict[str, Any]) -> list[Path]:
    for name in ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin"):
        if (path := find_file(source, name, **hub)) and name.endswith(".json"):
            shards = sorted(set(read_json(path)["weight_map"].values()))
            return [Path(str(cached_file(source, shard, **hub))) for shard in shards]
        if path:
            return [path]
    if find_file(source, "model.onnx", **hub):
        raise ExportedModelError(source)
    raise UniterError(f"{source} has no model.safetensors. Copy the whole folder again.")


def _without_copies(source: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Keep each tied weight under its first name only."""
    for copy, name in TIED_WEIGHTS.items():
        # With `name` missing, it is for the caller to say which weights are lacking.
        if copy in tensors and not (values := tensors.pop(copy)).equal(tensors.get(name, values)):
            raise UniterError(
                f"{source} has different values for {copy} and {name}, which UNITER ties. "
                "Use a checkpoint in which they are tied."
            )
    return tensors


def _read_file(path: Path) -> dict[str, Tensor]:
    """Read a `.pt`, `.bin` or `.safetensors` file, without running its code."""
    with path.open("rb") as file:
        try:
            if path.suffix == ".safetensors":
                return load_file(path)
            tensors = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise UniterError(
                f"{path} is damaged, or holds Python objects that could run code when loaded. "
                "Copy it again, or save only the model's state_dict."
            ) from error
        except Exception as error:  # torch.load raises a different type for each kind of damage
            cause = str(error).split(". ")[0] or type(error).__name__
            raise UniterError(f"{path} is cut off or damaged ({cause}). Copy it again.") from error
    for wrapper in ("model_state", "state_dict"):
        if isinstance(tensors, dict) and wrapper in tensors:
            tensors = tensors[wrapper]
    if not isinstance(tensors, dict) or not all(isinstance(t, Tensor) for t in tensors.values()):
        raise UniterError(f"{path} is not a model checkpoint: it must map names to tensors.")
    return tensors


def convert(original: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename the tensors, and stack each layer's query, key and value projections."""
    tensors = renamed(original, RENAMES)
    tensors.pop("uniter.embeddings.position_ids", None)  # a range, which older BERTs saved
    for query in [name for name in tensors if ".attention.self.query." in name]:
        parts = [query.replace("query", part) for part in ("query", "key", "value")]
        if all(part in tensors and tensors[part].shape == tensors[query].shape for part in parts):
            stacked = torch.cat([tensors.pop(part) for part in parts])
            tensors[query.replace("attention.self.query", "qkv")] = stacked
    return tensors


def _config_beside(checkpoint: Path) -> dict[str, Any]:
    """Read the `model.json` beside a checkpoint, or where a run of the original code puts it."""
    places = (checkpoint.with_name("model.json"), checkpoint.parent.parent / "log" / "model.json")
    return next((read_json(place) for place in places if place.is_file()), {})


def _infer_fields(tensors: dict[str, Tensor], stored: dict[str, Any]) -> dict[str, Any]:
    """Return the config fields that fit the tensors, and take the others from `stored`."""
    sizes = {key: tensors[name].shape[i] for key, (name, i) in SIZES.items() if name in tensors}
    matches = (re.match(r"uniter\.encoder\.layer\.(\d+)", name) for name in tensors)
    last_layer = max((int(match[1]) for match in matches if match), default=0)
    defaults: dict[str, Any] = {"num_hidden_layers": last_layer + 1}
    if "hidden_size" in sizes:
        if stored.get("hidden_size", sizes["hidden_size"]) != sizes["hidden_size"]:
            raise UniterError(
                f"The config beside the checkpoint says hidden_size {stored['hidden_size']}, but "
                f"the weights have {sizes['hidden_size']}. Put the right model.json there, or none."
            )
        defaults["num_attention_heads"] = max(sizes["hidden_size"] // HEAD_SIZE, 1)
    if sizes.get("feature_size") == UniterConfig.feature_size:
        defaults["detector"] = DETECTOR
    return defaults | UniterConfig.known_fields(stored) | sizes
