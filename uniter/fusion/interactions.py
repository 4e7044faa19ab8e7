"""Measures of how much a model relies on interactions between modalities.

EMAP is from Hessel and Lee (2020). Its split into three orders, and leakage, are from Wörtwein et
al. (2022).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations

import torch
from torch import Tensor
from tqdm import tqdm

from uniter.errors import UniterError
from uniter.fusion.base import Input, take_rows

MAX_GRID = 10**9
CHUNK = 4096

Predict = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Decomposition:
    """A model's logits on N real examples, and three parts that sum to them. All are [N, Q].

    Attributes:
        unimodal: the closest additive model, which is EMAP. It includes the mean.
        bimodal: what the closest model with pairwise terms adds to that.
        trimodal: all that is left.
    """

    full: Tensor
    unimodal: Tensor
    bimodal: Tensor
    trimodal: Tensor

    def shares(self) -> dict[str, float]:
        """Return each part's variance over the examples, as a fraction of their total."""
        parts = {"unimodal": self.unimodal, "bimodal": self.bimodal, "trimodal": self.trimodal}
        variances = {name: float(part.var(0, correction=0).sum()) for name, part in parts.items()}
        total = sum(variances.values()) or 1
        return {name: variance / total for name, variance in variances.items()}


@torch.no_grad()
def decompose(predict: Predict, count: int, modalities: int, chunk: int = CHUNK) -> Decomposition:
    """Split a model's logits by order, from all count ** modalities recombinations of examples.

    `predict` maps indices [K, M], on the CPU, to logits [K, Q]. Column m says which example
    modality m comes from, and K is at most `chunk`. The model should be in evaluation mode.
    """
    singles = list(combinations(range(modalities), 1))
    pairs = list(combinations(range(modalities), 2))
    everything = tuple(range(modalities))
    means = _marginals(predict, count, modalities, chunk, {*singles, *pairs, everything})
    mean = means[singles[0]].mean(0)
    full = means[everything]
    unimodal = mean + sum(means[single] - mean for single in singles)
    if modalities <= 2:
        return Decomposition(full, unimodal, full - unimodal, torch.zeros_like(full))
    bimodal = torch.stack([means[m, n] - means[m,] - means[n,] + mean for m, n in pairs]).sum(0)
    return Decomposition(full, unimodal, bimodal, full - unimodal - bimodal)


def leakage(predict_orders: Predict, count: int, modalities: int, deviation: float = 1) -> float:
    """Return how much the higher orders predict that lower ones could have.

    That is the mean of |unimodal part of (y_2 + ...)| + |bimodal part of (y_3 + ...)|, in units of
    `deviation`, the standard deviation of the training targets. `predict_orders` maps indices
    [K, M] to [M, K, Q], as `JointTraining.by_order` does.
    """

    def predict(indices: Tensor) -> Tensor:
        orders = predict_orders(indices).double()
        return torch.cat([orders[1:].sum(0), orders[2:].sum(0)], 1)

    parts = decompose(predict, count, modalities)
    leaked = parts.unimodal.chunk(2, 1)[0].abs() + parts.bimodal.chunk(2, 1)[1].abs()
    return float(leaked.mean()) / deviation


def recombine(inputs: Sequence[Input], indices: Tensor) -> list[Input]:
    """Return K examples that take modality m from the rows `indices[:, m]`."""
    return [take_rows(x, rows) for x, rows in zip(inputs, indices.T, strict=True)]


def largest_count(modalities: int, grid: int = MAX_GRID) -> int:
    """Return the largest number of examples that have at most `grid` recombinations."""
    count = round(grid ** (1 / modalities))
    return count if count**modalities <= grid else count - 1


def _marginals(
    predict: Predict, count: int, modalities: int, chunk: int, subsets: set[tuple[int, ...]]
) -> dict[tuple[int, ...], Tensor]:
    """Return, for each subset, the mean logits [N, Q] when its modalities are from example i."""
    if not 1 <= count <= largest_count(modalities):
        raise UniterError(
            f"Cannot recombine {count:,} examples of {modalities} modalities. Use from 1 to "
            f"{largest_count(modalities):,} examples: the limit is {MAX_GRID:,} predictions."
        )
    grid, sums = count**modalities, {}
    strides = count ** torch.arange(modalities - 1, -1, -1)
    for start in tqdm(range(0, grid, chunk), "Recombining", delay=2, leave=False):
        indices = torch.arange(start, min(start + chunk, grid))[:, None] // strides % count
        logits = predict(indices).cpu().double()
        for subset in subsets:
            if subset not in sums:
                sums[subset] = logits.new_zeros(count, logits.shape[1])
            examples = indices[:, subset[0]]
            agree = (indices[:, subset] == examples[:, None]).all(1)
            sums[subset].index_add_(0, examples[agree], logits[agree])
    return {subset: total / count ** (modalities - len(subset)) for subset, total in sums.items()}
