"""Stored weights and their config: ours, a BERT's or the original's, before any model is built."""

import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.utils import cached_file

from uniter.errors import UniterError
from uniter.files import check_format_version, read_json, sha256
from uniter.model import original
from uniter.model.config import FORMAT_VERSION, UniterConfig

logger = logging.getLogger(__name__)

WORDS = "uniter.embeddings.word_embeddings.weight"
TYPES = "uniter.embeddings.token_type_embeddings.weight"


@dataclass(frozen=True)
class Checkpoint:
    """
    Attributes:
        tensors: under our names, with tied weights once.
        fields: of the config.
        file: the path of a checkpoint of the original code, for what lies beside it.
    """

    source: str
    tensors: dict[str, Tensor]
    fields: dict[str, Any]
    is_ours: bool = False
    file: Path | None = None

    @classmethod
    def read(cls, source: str | os.PathLike, **hub: Any) -> Self:
        """`source` is a folder, a hub id or a file. `hub` takes options such as `revision`."""
        name, path = os.fspath(source), Path(source)
        if path.is_file() and path.suffix != ".pt" and path.with_name("config.json").is_file():
            raise UniterError(f"{name} is part of a saved model. Give its folder, {path.parent}.")
        if path.is_file():
            logger.info("Reading %s (SHA-256 %s)", path, sha256(path))
            tensors = original.read_tensors([path])
            fields = original.config_fields(tensors, original.stated_config(path))
            return cls(name, tensors, fields, file=path)
        stated = read_fields(name, **hub)
        is_ours = stated["model_type"] != "bert"
        tensors = original.read_tensors(_weight_files(name, hub))
        fields = stated if is_ours else original.config_fields(tensors, stated)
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
        """At least `count` token types, of which new ones start as the type `like`."""
        have = self.config.type_vocab_size
        if count <= have:
            return self
        rows = [*range(have), *[like] * (count - have)]
        grown = {name: self.tensors[name][rows] for name in [TYPES] if name in self.tensors}
        return replace(self, tensors=self.tensors | grown).with_fields(type_vocab_size=count)

    def with_more_words(self, count: int) -> Self:
        """`count` more words, with random embeddings."""
        config, grown = self.config, {}
        for name, deviation in ((WORDS, config.initializer_range), ("cls.predictions.bias", 0)):
            if (old := self.tensors.get(name)) is not None:
                grown[name] = torch.cat([old, deviation * torch.randn(count, *old.shape[1:])])
        size = config.vocab_size + count
        return replace(self, tensors=self.tensors | grown).with_fields(vocab_size=size)


def read_fields(source: str | os.PathLike, **hub: Any) -> dict[str, Any]:
    """The config.json of a folder or hub id: ours or a BERT's."""
    name = _existing(source)
    stated, _ = PreTrainedConfig.get_config_dict(name, **hub)
    if stated.get("model_type") not in (UniterConfig.model_type, "bert"):
        raise UniterError(
            f"{name} has no config.json of a UNITER or BERT model. Give a saved model's "
            "folder, a hub id, or the path of one of the original's .pt files."
        )
    if stated["model_type"] != "bert":
        check_format_version(name, stated.get("format_version"), FORMAT_VERSION)
    return stated


def find_file(source: str | os.PathLike, name: str, **hub: Any) -> Path | None:
    """A file of a folder or hub id, if it has one of this name."""
    found = cached_file(_existing(source), name, _raise_exceptions_for_missing_entries=False, **hub)
    return Path(found) if found else None


def model_files(source: str) -> list[Path]:
    """List the files that `Checkpoint.read` takes the weights and the config from."""
    if Path(source).is_file():
        return [Path(source)]
    return [*_weight_files(source, {}), *filter(None, [find_file(source, "config.json")])]


def _existing(source: str | os.PathLike) -> str:
    name = os.fspath(source)
    if not Path(name).exists() and not _could_be_a_hub_id(name):
        raise UniterError(f"{name} does not exist. Check the path.")
    return name


def _could_be_a_hub_id(name: str) -> bool:
    owner, *rest = name.split("/")
    is_file_name = name.endswith((".pt", ".pth", ".bin"))
    return not (
        is_file_name or len(rest) > 1 or owner in ("", ".", "..", "~") or Path(owner).is_dir()
    )


def _weight_files(source: str, hub: dict[str, Any]) -> list[Path]:
    for name in ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin"):
        if (path := find_file(source, name, **hub)) and name.endswith(".json"):
            shards = sorted(set(read_json(path)["weight_map"].values()))
            return [Path(str(cached_file(source, shard, **hub))) for shard in shards]
        if path:
            return [path]
    raise UniterError(f"{source} has no model.safetensors. Copy the whole folder again.")
