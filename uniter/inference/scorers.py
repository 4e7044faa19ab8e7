"""What a search scores with: a trained model, or SigLIP alone."""

import json
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
import xxhash
from tqdm import tqdm

from uniter.data.cache import entry_name
from uniter.data.store import Manifest, Regions
from uniter.errors import UniterError
from uniter.extract import BoxRule, Runtime
from uniter.extract.detectors.text_vectors import (
    SIGLIP,
    TextEmbedder,
    read_siglip_config,
    rebuild_embedder,
    text_tower_of,
)
from uniter.inference.examples import as_list, task_class
from uniter.inference.predictor import Predictor
from uniter.inference.regions import RegionFinder
from uniter.model.config import UniterConfig

logger = logging.getLogger(__name__)

CPU_BATCH_SIZE, GPU_BATCH_SIZE = 64, 512

# The processor's argument `images`, its argument `text`, or both.
Sides = dict[str, Any]
# Returns [items], the cosine of each one's embedding with the query's.
Cosines = Callable[[], np.ndarray]


class Items(NamedTuple):
    """The photos or captions that a collection holds now, numbered from 0.

    Attributes:
        keys: [items], a 64-bit hash of each one's content.
        side: returns the processor's argument for some items.
        hit: returns what names an item in a `Ranking`.
    """

    keys: np.ndarray
    side: Callable[[list[int]], Sides]
    hit: Callable[[int], dict[str, Any]]


class Scorer(Protocol):
    """A scorer says how well texts and photos fit.

    Attributes:
        is_contrastive: whether it can `embed`.
    """

    finder: RegionFinder
    device: torch.device
    is_contrastive: bool
    width: int

    def fingerprint(self) -> str:
        """Return a hash of all that decides the embeddings, which names them in an index."""

    def embed(self, side: Sides) -> np.ndarray:
        """Return the unit vectors [n, width] of one side."""

    def score(
        self, query: Sides, items: Items, cosines: Cosines, top: int, shortlist: int | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the numbers [n] of the items that may be among the `top`, and their scores [n]."""


class ModelScorer:
    """A trained model scores a pair by the logit that `uniter evaluate` ranks it with."""

    def __init__(self, model: Predictor | str | os.PathLike, **options: Any) -> None:
        if not isinstance(model, Predictor):
            model = Predictor.from_pretrained(model, **options)
        elif options:
            raise UniterError(f"Give {min(options)} to Predictor.from_pretrained, not the search.")
        self._model: Any = model.model
        if not task_class(self._model.config).ranks_pairs:
            raise UniterError(
                f"This model was finetuned for {model.task}, and cannot search. "
                "Give a retrieval model or a pretrained one, or none to search zero-shot."
            )
        if names := self._model.config.vector_names:
            raise UniterError(
                f"This model needs the ready vector {names[0]!r}, which a search does not have. "
                "Give one that reads only text and regions."
            )
        self._processor, self.finder = model.processor, model.processor.finder
        self._fast_paths = model.fast_paths
        self.device, self.is_contrastive = self._model.device, self._model.is_contrastive
        self.width = self._model.embedding_width if self.is_contrastive else 0

    def fingerprint(self) -> str:
        fields = self._model.config.to_dict()
        fields |= dict.fromkeys(["_name_or_path", "transformers_version"])
        digest = xxhash.xxh3_64(json.dumps(fields, sort_keys=True).encode())
        assert self._processor.tokenizer
        digest.update(self._processor.tokenizer.backend_tokenizer.to_str().encode())
        for tensor in self._model.state_dict().values():
            digest.update(tensor.cpu().flatten().view(torch.uint8).numpy())
        return digest.hexdigest()

    @torch.inference_mode()
    def embed(self, side: Sides) -> np.ndarray:
        texts, images = self._model.get_embeddings(**self._processor(**side).to(self.device))
        return _finite(texts if "text" in side else images)

    def score(
        self, query: Sides, items: Items, cosines: Cosines, top: int, shortlist: int | None
    ) -> tuple[np.ndarray, np.ndarray]:
        numbers = np.arange(len(items.keys))
        if self.is_contrastive:
            size = self._model.config.task["shortlist"] if shortlist is None else shortlist
            if size and (size := max(size, top)) < len(numbers):
                numbers = np.sort((-cosines()).argpartition(size)[:size])
        batches = batches_of(numbers, self.device)
        progress = tqdm(batches, "Scoring", unit=" batches", leave=False, delay=2)
        with self._fast_paths(len(numbers)):
            return numbers, np.concatenate([self._logits(query | items.side(b)) for b in progress])

    @torch.inference_mode()
    def _logits(self, sides: Sides) -> np.ndarray:
        return _finite(self._model.match_logits(**self._processor(**sides).to(self.device)))


class SiglipScorer:
    """SigLIP scores a pair by the cosine of its two vectors. Each tower loads when it is needed.

    Args:
        features: a store that the photos come from, whose SigLIP is then the default.
        weights: a hub id or a saved folder.
    """

    is_contrastive = True

    def __init__(
        self,
        features: Path | str | None = None,
        weights: Path | str | None = None,
        rule: BoxRule | None = None,
        device: torch.device | str | None = None,
        precision: str | None = None,
    ) -> None:
        runtime = Runtime(device, precision)
        if features:
            manifest = Manifest.read(Path(features))
            self._texts, identity = (
                _text_tower(features, manifest, weights, runtime),
                manifest.detector,
            )
        else:
            weights = weights or SIGLIP
            self._texts = TextEmbedder({"name": "siglip", "weights": weights}, runtime)
            # The preset's identity, under which a model that was trained on it finds the features.
            image_size = read_siglip_config(weights).vision_config.image_size
            identity = self._texts.identity | {"image_size": image_size}
        logger.info("No model is named, so this is a zero-shot search by %s", identity["weights"])
        self.device, self.width = runtime.device, self._texts.width
        config = UniterConfig(detector=identity, feature_size=self.width)
        self.finder = RegionFinder(config, weights=weights, rule=rule or BoxRule(), runtime=runtime)

    def fingerprint(self) -> str:
        return entry_name(self._texts.identity, self._texts.runtime.dtype)[:16]

    def embed(self, side: Sides) -> np.ndarray:
        if "text" in side:
            vectors = self._texts.embed(as_list(side["text"]), cache=False)  # The index keeps them.
        else:
            vectors = np.stack(list(map(_whole_image, side["images"])))
        return _finite(F.normalize(torch.from_numpy(vectors).float()))

    def score(
        self, query: Sides, items: Items, cosines: Cosines, top: int, shortlist: int | None
    ) -> tuple[np.ndarray, np.ndarray]:
        return np.arange(len(items.keys)), cosines()


def _text_tower(
    store: Path | str, manifest: Manifest, weights: Path | str | None, runtime: Runtime
) -> TextEmbedder:
    """Return the text tower that a store's features are aligned with, or refuse the store."""
    if not (tower := text_tower_of(manifest.detector)):
        raise UniterError(
            f"{store} holds features from {manifest.detector.get('name')!r}, and a search without "
            "a model needs SigLIP's. Name a model that was trained on them, give the photos "
            "themselves, or extract those into a new store with --detector siglip."
        )
    embedder = rebuild_embedder(tower, weights, runtime)
    if embedder.identity != tower:
        raise UniterError(
            f"{store} holds features from the SigLIP {tower['weights']}, which {weights} is not. "
            "Give that one in --weights."
        )
    if not BoxRule.from_settings(manifest.settings):
        logger.warning("%s has supplied boxes, so only each photo's largest is searched", store)
    return embedder


def _whole_image(regions: Regions) -> np.ndarray:
    """Return the features [width] of the largest box."""
    sides = regions.boxes[:, 2:] - regions.boxes[:, :2]
    return regions.features[sides.prod(1).argmax()]


def batches_of(numbers: np.ndarray, device: torch.device) -> list[list[int]]:
    size = CPU_BATCH_SIZE if device.type == "cpu" else GPU_BATCH_SIZE
    return [numbers[start : start + size].tolist() for start in range(0, len(numbers), size)]


def _finite(values: torch.Tensor) -> np.ndarray:
    if not values.isfinite().all():
        raise UniterError("The model gives NaN or infinity. Use --precision fp32, or retrain it.")
    return values.float().cpu().numpy()
