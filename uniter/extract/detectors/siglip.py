"""SigLIP (Zhai et al. 2023) describes regions with vectors that are aligned with its text tower."""

import copy
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import SiglipVisionModel

from uniter.data.text_files import read_lines
from uniter.errors import UniterError
from uniter.extract.detectors.base import Detections, Runtime
from uniter.extract.detectors.describer import Describer
from uniter.extract.detectors.text_vectors import SIGLIP, TextEmbedder, read_siglip_config
from uniter.extract.detectors.weights import load_tower

# An identity records none of these three, so changing one would spoil the stores that exist.
VOCABULARY = Path(__file__).with_name("vocabulary.txt")
PROMPT = "a photo of {}."
TEMPERATURE = 0.01  # near the model's own. At twice this, labels are almost flat.
MAX_CLASSES = 10_000
# Of the image's side. Even a box without area then covers some patch.
MIN_BOX_SIDE = 1e-4


class Siglip(Describer):
    """A region is the patches in its box, pooled by the model's own attention head.

    Soft labels are a zero-shot classifier's, behind a background column of zeros.

    Args:
        weights: a hub id or a saved folder.
        vocabulary: the names of the classes, or a file with one on each line.
    """

    name = "siglip"

    def __init__(
        self,
        weights: Path | str = SIGLIP,
        image_size: int | None = None,
        runtime: Runtime | None = None,
        proposer: str | dict[str, Any] = "grid",
        vocabulary: Path | str | Sequence[str] | None = None,
    ) -> None:
        self.vocabulary = _read_vocabulary(VOCABULARY if vocabulary is None else vocabulary)
        config = read_siglip_config(weights).vision_config
        super().__init__(weights, image_size or config.image_size, runtime, proposer)
        if vocabulary is not None:
            self.identity["vocabulary"] = [*self.vocabulary]
        self.network = load_tower(SiglipVisionModel, config, weights).to(self.runtime.device)
        self.network.use_head = False  # `describe` runs it
        self.feature_size, self.num_classes = config.hidden_size, 1 + len(self.vocabulary)
        self._weights = weights

    def without_soft_labels(self) -> Self:
        detector = copy.copy(self)
        detector.num_classes = 0
        return detector

    def patch_states(self, pixels: Tensor) -> Tensor:
        """Return the last states [batch, patches, width] of `pixels` [batch, 3, h, w], 0 to 255."""
        with self.runtime.autocast():
            outputs = self.network(pixels / 127.5 - 1, interpolate_pos_encoding=True)
        return outputs.last_hidden_state.float()

    def describe(self, pixels: Tensor, boxes: Sequence[Tensor]) -> list[Detections]:
        side = pixels.shape[-1] // self.network.config.patch_size
        detections = []
        for states, corners in zip(self.patch_states(pixels), boxes, strict=True):
            features = self._pool(states, _coverage(corners, side))
            detections.append(Detections.at(corners, features, self._soft_labels(features)))
        return detections

    def _pool(self, states: Tensor, coverage: Tensor) -> Tensor:
        """Return [n, width] from `states` [patches, width], weighted by `coverage` [n, patches]."""
        head, attention = self.network.head, self.network.head.attention
        inputs = head.probe[0], states, states
        layers = zip(
            attention.in_proj_weight.chunk(3), attention.in_proj_bias.chunk(3), strict=True
        )
        # Each is [heads, 1 or patches, head width], and serves all boxes.
        query, keys, values = (
            F.linear(rows, *layer).unflatten(1, (attention.num_heads, -1)).transpose(0, 1)
            for rows, layer in zip(inputs, layers, strict=True)
        )
        scores = query @ keys.mT / attention.head_dim**0.5 + coverage.log()
        pooled = attention.out_proj((scores.softmax(-1) @ values).transpose(0, 1).flatten(1))
        return pooled + head.mlp(head.layernorm(pooled))

    def _soft_labels(self, features: Tensor) -> Tensor:
        if not self.num_classes:
            return features[:, :0]
        cosines = F.normalize(features) @ self._class_vectors.T
        return F.pad((cosines / TEMPERATURE).softmax(-1), (1, 0))

    @cached_property
    def _class_vectors(self) -> Tensor:
        """Embed the classes on first use, since the text tower is three times the image tower."""
        embedder = TextEmbedder({"name": "siglip", "weights": self._weights}, self.runtime)
        vectors = embedder.embed([PROMPT.format(name) for name in self.vocabulary])
        return torch.from_numpy(vectors).to(self.runtime.device)


def _coverage(boxes: Tensor, side: int) -> Tensor:
    """Return [n, side * side], the share of each patch that normalised `boxes` [n, 4] cover."""
    low = boxes[:, :2, None].clamp(0, 1 - MIN_BOX_SIDE)
    high = boxes[:, 2:, None].maximum(low + MIN_BOX_SIDE)
    starts = torch.arange(side, device=boxes.device)
    shares = (high * side - starts).clamp(0, 1) - (low * side - starts).clamp(0, 1)
    columns, rows = shares.unbind(1)
    return (rows[:, :, None] * columns[:, None]).flatten(1)


def _read_vocabulary(source: Path | str | Sequence[str]) -> list[str]:
    is_file = isinstance(source, Path | str)
    lines = (line for _, line in read_lines(Path(str(source)))) if is_file else source
    names = list(filter(None, map(str.strip, lines)))  # type: ignore[arg-type]
    where = f"The vocabulary {source}" if is_file else "The vocabulary"
    if not 2 <= len(names) <= MAX_CLASSES:
        raise UniterError(
            f"{where} needs 2 to {MAX_CLASSES:,} classes, one on each line, and has {len(names):,}."
        )
    [(name, count)] = Counter(map(str.lower, names)).most_common(1)
    if count > 1:
        raise UniterError(f"{where} has {name!r} {count} times. Keep one.")
    return names
