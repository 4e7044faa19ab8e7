"""The linear probe: a simple model of frozen features, to whose logits the network adds its own.

`uniter.train.probe` fits it. It is part of the saved model, and training leaves it as it is.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uniter.batch import PackedBatch
from uniter.errors import UniterError
from uniter.model.config import TOWER_PREFIX, UniterConfig
from uniter.model.layers import Constant

ALIGNED, SENTENCE = "siglip", "sentence"  # the names of the text towers


class Terms(NamedTuple):
    """A batch's TF-IDF vectors, as `F.embedding_bag` takes them: an entry for each occurrence."""

    numbers: Tensor
    offsets: Tensor
    weights: Tensor


class LinearProbe(nn.Module):
    """Maps TF-IDF of wordpieces and their pairs, and the `dense_features`, to logits.

    `config.task["probe"]` has its `terms`, as ascending `term_keys`, and its dense `width`.
    """

    def __init__(self, config: UniterConfig, outputs: int) -> None:
        super().__init__()
        assert config.task
        terms = config.task["probe"]["terms"]
        self._config, self._terms = config, Constant(terms)
        self.idf = nn.Parameter(torch.zeros(len(terms)))
        self.sparse = nn.Parameter(torch.zeros(len(terms), outputs))
        self.dense = nn.Parameter(torch.zeros(config.task["probe"]["width"], outputs))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.requires_grad_(False)

    def forward(self, batch: PackedBatch) -> Tensor:
        """Return the logits [sequences, outputs] in float32."""
        with torch.no_grad(), torch.autocast(self.bias.device.type, enabled=False):
            numbers, offsets, weights = self.terms(batch)
            logits = F.embedding_bag(
                numbers, self.sparse.float(), offsets, mode="sum", per_sample_weights=weights
            )
            features = torch.cat(list(dense_features(self._config, batch).values()), dim=1)
            return logits + features @ self.dense.float() + self.bias.float()

    def terms(self, batch: PackedBatch) -> Terms:
        """Look up the batch's terms. Unknown ones and padding get the weight 0."""
        device, lengths = batch.input_ids.device, batch.layout.text_lengths
        known, keys = self._terms.on(device), term_keys(batch, self._config.vocab_size)
        numbers = _search(known, keys)
        weights = self.idf.float()[numbers] * (known[numbers] == keys)
        ends = lengths.cumsum(0)
        ended = ends.new_zeros(keys.shape[0] + 1).index_add_(0, ends, torch.ones_like(ends))
        sequences = ended.cumsum(0)[:-1].clamp(max=ends.shape[0] - 1)
        squares = weights.new_zeros(ends.shape).index_add_(0, sequences, weights.square().sum(1))
        weights = weights / squares.sqrt().clamp(min=1e-6)[sequences, None]
        return Terms(numbers.flatten(), 2 * (ends - lengths), weights.flatten())


def _search(known: Tensor, keys: Tensor) -> Tensor:
    """Return each key's index in the ascending `known`, or some other index if it is not there."""
    last = len(known) - 1
    if not torch.compiler.is_exporting():
        return torch.searchsorted(known, keys).clamp(max=last)
    found = torch.zeros_like(keys)  # ONNX has no searchsorted, so bisect
    for bit in reversed(range(last.bit_length())):
        further = (found + 2**bit).clamp(max=last)
        found = torch.where(known[further] <= keys, further, found)
    return found


def term_keys(batch: PackedBatch, vocab_size: int) -> Tensor:
    """Return [text, 2]: a number for each token, and for its pair with the one before.

    CLS and padding, which are at position 0, have the key -1.
    """
    ids = batch.input_ids
    keys = torch.stack([ids, (ids.roll(1) + 1) * vocab_size + ids], dim=1)
    return keys.masked_fill(batch.layout.position_ids[:, None] == 0, -1)


def dense_features(config: UniterConfig, batch: PackedBatch) -> dict[str, Tensor]:
    """Return the probe's other features by name, each [sequences, width] in float32."""
    regions, is_real, whole = unit_regions(batch)
    mean = regions.sum(1) / is_real.sum(1, keepdim=True).clamp(min=1)
    features = {"image": (whole + mean) / 2}
    features |= {tower["name"]: text_vectors(batch, tower["name"]) for tower in config.text_towers}
    if (text := features.get(ALIGNED)) is not None:
        best = (regions @ text[..., None]).masked_fill(~is_real[..., None], -1).amax(1)[:, 0]
        features["product"] = text * mean
        cosines = [(text * whole).sum(1), best, (text * mean).sum(1)]
        features["similarities"] = torch.stack(cosines, dim=1)
    return features


def unit_regions(batch: PackedBatch) -> tuple[Tensor, Tensor, Tensor]:
    """Return unit features [sequences, regions, d], their mask, and the largest region's.

    The largest region is the whole image, wherever the detector gives that.
    """
    counts, rows = batch.layout.region_counts, batch.region_features.shape[0]
    slots = torch.arange(batch.layout.capacity.longest_regions, device=counts.device)
    places, is_real = ((counts.cumsum(0) - counts)[:, None] + slots) % rows, slots < counts[:, None]
    regions = F.normalize(batch.region_features.float(), dim=1)[places] * is_real[..., None]
    boxes = batch.region_boxes.float()
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)[places].masked_fill(~is_real, -1)
    largest = regions[torch.arange(counts.shape[0], device=counts.device), areas.argmax(1)]
    return regions, is_real, largest


def text_vectors(batch: PackedBatch, tower: str) -> Tensor:
    """Return a frozen tower's vectors [sequences, width] of the batch's texts."""
    if (vectors := batch.vectors.get(TOWER_PREFIX + tower)) is None:
        raise UniterError(
            f"This model needs vectors={{'{TOWER_PREFIX}{tower}': ...}} of its texts. "
            "Make its inputs with its UniterProcessor."
        )
    return vectors.values[:, 0].float()
