"""Frozen text towers turn texts into unit vectors, which the cache keeps for all processes."""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
import xxhash
from tqdm import tqdm

from uniter.data.cache import cache_folder, cached_file, entry_name, is_intact
from uniter.errors import UniterError
from uniter.extract.detectors.base import Runtime
from uniter.extract.detectors.weights import identify, load_tower, name_weights, read_config, using

SIGLIP = "google/siglip2-base-patch16-224"
TOWERS = ("siglip", "sentence")
MAX_TOKENS = 512
CPU_BATCH_SIZE, GPU_BATCH_SIZE = 16, 256
CACHE_KIND = "text-vectors"
# The cache lists its entries for each one that it adds, so a large job has larger pieces.
MIN_TEXTS_PER_PIECE, MAX_PIECES = 256, 256


class TextEmbedder:
    """An embedder runs SigLIP's text tower, or takes the mean of a sentence encoder's states.

    A text is cut to the tokens that the network can take: 64 for SigLIP, and at most 512.

    Args:
        identity: a `name` in `TOWERS`, and `weights`, a hub id or a saved folder. It is trusted,
            so one from a saved model goes through `rebuild_embedder`.

    Attributes:
        identity: the same for any machine, with a checksum in place of a folder.
    """

    def __init__(self, identity: dict[str, Any], runtime: Runtime | None = None) -> None:
        _check_identity(identity)
        self._weights, self._is_siglip = identity["weights"], identity["name"] == "siglip"
        self.identity = {"name": identity["name"], "weights": identify(self._weights)}
        self.runtime = runtime or Runtime()

    @property
    def width(self) -> int:
        return self._config.projection_size if self._is_siglip else self._config.hidden_size

    def embed(self, texts: Sequence[str], cache: bool = True) -> np.ndarray:
        """Return unit vectors [n, width] in float32. The network loads only if it is needed."""
        # By length, so that a batch has little padding, and alike for all ranks.
        distinct = sorted(set(texts), key=lambda text: (len(text), text))
        vectors = np.empty((len(distinct), self.width), np.float32)
        with tqdm(
            desc="Embedding", total=len(distinct), unit=" texts", delay=1, leave=cache
        ) as progress:
            if cache and distinct:
                self._fill_through_cache(vectors, distinct, progress)
            elif distinct:
                vectors = self._encode_in_batches(distinct, progress)
        rows = {text: row for row, text in enumerate(distinct)}
        return vectors[[rows[text] for text in texts]]

    def _fill_through_cache(self, vectors: np.ndarray, texts: list[str], progress: tqdm) -> None:
        tower = entry_name(self.identity, self.runtime.dtype)
        hashes = (xxhash.xxh3_64_intdigest(f"{tower}{text}".encode()) for text in texts)
        keys = np.fromiter(hashes, np.uint64)
        is_cached = _read_cached(keys, vectors)
        progress.update(done := int(is_cached.sum()))

        def write(rows: np.ndarray, path: Path) -> None:
            with path.open("wb") as file:
                np.save(file, keys[rows])
                np.save(file, self._encode_in_batches([texts[row] for row in rows], progress))

        # All ranks cut the same pieces. Each takes them in its own order, so that few wait.
        size = max(MIN_TEXTS_PER_PIECE, len(texts) // MAX_PIECES)
        for start in np.random.default_rng().permutation(range(0, len(texts), size)):
            if len(rows := start + np.flatnonzero(~is_cached[start : start + size])):
                piece = cached_file(CACHE_KIND, keys[rows].tobytes(), "npy", partial(write, rows))
                with piece.open("rb") as file:
                    _, vectors[rows] = np.load(file), np.load(file)
                done += len(rows)
                progress.update(done - progress.n)  # if another rank made the piece

    def _encode_in_batches(self, texts: list[str], progress: tqdm) -> np.ndarray:
        size = CPU_BATCH_SIZE if self.runtime.device.type == "cpu" else GPU_BATCH_SIZE
        batches = []
        for batch in batched(texts, size):
            batches.append(self._encode(list(batch)))
            progress.update(len(batch))
        return np.concatenate(batches)

    def _encode(self, texts: list[str]) -> np.ndarray:
        """Return the unit vectors [n, width] of one batch."""
        tokenizer, network = self._tokenizer, self._network
        positions = getattr(self._config, "max_position_embeddings", MAX_TOKENS)
        inputs = tokenizer(
            [text.lower() for text in texts] if self._is_siglip else texts,
            # SigLIP was trained on padding that it could see, and pools the last position.
            padding="max_length" if self._is_siglip else "longest",
            max_length=min(positions, tokenizer.model_max_length, MAX_TOKENS),
            truncation=True,
            return_attention_mask=True,
            return_tensors="pt",
        ).to(self.runtime.device)
        with torch.inference_mode(), self.runtime.autocast():
            if self._is_siglip:
                vectors = network(inputs.input_ids).pooler_output.float()
            else:
                mask = inputs.attention_mask
                states = network(inputs.input_ids, attention_mask=mask).last_hidden_state
                vectors = (states.float() * mask[..., None]).sum(1)
        return F.normalize(vectors).cpu().numpy()

    @cached_property
    def _config(self) -> Any:
        if self._is_siglip:
            return read_siglip_config(self._weights).text_config
        fields = read_config(self._weights)
        encoders = transformers.models.auto.modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
        if (kind := fields.get("model_type")) not in encoders or fields.get("is_encoder_decoder"):
            raise UniterError(
                f"{self._weights} is a model of type {kind!r}, which is no text encoder. "
                "Give one such as sentence-transformers/all-MiniLM-L6-v2."
            )
        with using(self._weights, "a text encoder"):
            return transformers.CONFIG_MAPPING[str(kind)].from_dict(fields)

    @cached_property
    def _tokenizer(self) -> Any:
        with using(self._weights, "a tokenizer"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                self._weights, trust_remote_code=False, split_special_tokens=True
            )
            # Without its files, transformers makes one that knows no word.
            if len(tokenizer) <= len(tokenizer.all_special_tokens):
                raise ValueError("it has no tokenizer's files")
        return tokenizer

    @cached_property
    def _network(self) -> Any:
        config, classes = self._config, transformers.MODEL_MAPPING
        model_class = transformers.SiglipTextModel if self._is_siglip else classes[type(config)]
        return load_tower(model_class, config, self._weights).to(self.runtime.device)


def rebuild_embedder(
    identity: dict[str, Any], weights: Path | str | None = None, runtime: Runtime | None = None
) -> TextEmbedder:
    """Build the embedder that a saved model or a store names, as `rebuild_detector` does."""
    _check_identity(identity)
    name_weights([named := identity | {"weights": str(identity["weights"])}], weights)
    return TextEmbedder(named, runtime)


def text_tower_of(detector_identity: dict[str, Any] | None) -> dict[str, Any] | None:
    """Return the identity of the text tower that a detector's features are aligned with, if any."""
    if detector_identity and detector_identity.get("name") == "siglip":
        return {"name": "siglip", "weights": detector_identity.get("weights")}
    return None


def read_siglip_config(source: Path | str) -> Any:
    from uniter.model.loading import without_load_report  # transformers' models are slow to import

    fields = read_config(source)
    if (kind := fields.get("model_type")) != "siglip":
        raise UniterError(
            f"{source} is a model of type {kind!r}, not 'siglip'. Give SigLIP's weights, or name "
            "another --detector or --describer."
        )
    with using(source, "SigLIP"), without_load_report():  # Even its defaults draw warnings.
        return transformers.SiglipConfig.from_dict(fields)


def _check_identity(identity: Any) -> None:
    has_keys = isinstance(identity, dict) and identity.keys() == {"name", "weights"}
    if not (
        has_keys and identity["name"] in TOWERS and isinstance(identity["weights"], str | Path)
    ):
        raise UniterError(
            f"{identity!r} is no text tower. Give its name, {' or '.join(TOWERS)}, and its weights."
        )


def _read_cached(keys: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Fill the rows of `vectors` [n, width] whose `keys` [n] are cached, and return which."""
    order, is_cached = keys.argsort(), np.zeros(len(keys), bool)
    for piece in cache_folder(CACHE_KIND).glob("*/[!.]*"):
        # A damaged or evicted piece is embedded again. Of most pieces, only the keys are read.
        with suppress(Exception), piece.open("rb") as file:
            stored = np.load(file)
            rows = order[keys.searchsorted(stored, sorter=order) % len(keys)]
            if (is_wanted := keys[rows] == stored).any() and is_intact(piece):
                vectors[rows[is_wanted]] = np.load(file)[is_wanted]
                is_cached[rows[is_wanted]] = True
                os.utime(piece.parent)
    return is_cached
