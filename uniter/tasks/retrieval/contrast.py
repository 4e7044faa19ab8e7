"""The contrastive part of retrieval: its packs, and the similarities of a corpus's examples."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from uniter.data.packing import GlobalBatch
from uniter.errors import UniterError
from uniter.objectives import itc
from uniter.tasks.finetuning.task import DownstreamTask
from uniter.tasks.steps import Packer, Runner, Step


class Groups:
    """A group stays in one pack, so its negatives are the same on any number of ranks."""

    def __init__(self, task: DownstreamTask, owners: np.ndarray, examples_per_step: int) -> None:
        self._task, self._owners = task, owners
        self._size = min(task.settings.group, examples_per_step)
        if examples_per_step % self._size or self._size < 2:
            raise UniterError(
                f"Make examples_per_step a multiple of task.group, which is {task.settings.group}."
            )

        def sample(number: int) -> GlobalBatch:
            rng = np.random.default_rng(number)
            return self._draft(rng.integers(len(owners), size=examples_per_step))

        self._packer = Packer("a contrastive group", {"itc": 1.0}, task.sharding)
        self._packer.fix_shapes(sample, task.longest())

    def mine(
        self, runner: Runner, examples: np.ndarray, spare: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Negatives from each example's group. `spare` ones fill in where it has too few images."""
        embeddings, negatives = embed(self._task, runner, examples), []
        for group in np.arange(len(examples)).reshape(-1, self._size):
            own, rough = examples[group], similarities(embeddings[group])
            found = hard_negatives(rough, self._owners[own], spare.shape[2], rng)
            negatives.append(np.where(found < 0, spare[group], own[found]))
        return np.concatenate(negatives)

    def before(self, step: Step, examples: np.ndarray) -> Step:
        """`step`, which has one target for each of `examples`, with their groups' packs first."""
        own = self._packer.load(self._draft(examples))
        return replace(
            step,
            packs=own.packs + step.packs,
            weights=own.weights | step.weights,
            tokens=own.tokens + step.tokens,
        )

    def _draft(self, examples: np.ndarray) -> GlobalBatch:
        image_ids = self._owners[examples].reshape(-1, self._size)
        return GlobalBatch.per_example(self._task.sequences(examples), image_ids)


def embed(task: DownstreamTask, runner: Runner, examples: np.ndarray) -> np.ndarray:
    """[examples, 2, itc.WIDTH]: each one's text, and its image."""
    return task.sweep(runner, lambda i: task.sequences(examples[i]), len(examples), "itc")


def similarities(embeddings: np.ndarray, shown: np.ndarray | slice = np.s_[:]) -> np.ndarray:
    """[images, texts], for all texts of `embeddings` and the images of the rows `shown`."""
    texts, images = torch.from_numpy(embeddings[:, 0]), torch.from_numpy(embeddings[shown, 1])
    return itc.similarities(images, texts).numpy()


# Puts a pair that missed the shortlist below every pair that made it.
PASSED_OVER = 1000.0


def rerank(
    similarities: np.ndarray, joint: Callable[[np.ndarray, np.ndarray], np.ndarray], size: int
) -> tuple[np.ndarray, np.ndarray]:
    """The scores [images, captions] by which captions rank images, and images rank captions.

    Args:
        joint: the joint model's logits for pairs, given as their images and their captions.
        size: of each query's shortlist.
    """
    values = torch.from_numpy(similarities)
    listed = [
        torch.zeros_like(values, dtype=torch.bool)
        .scatter_(axis, values.topk(min(size, values.shape[axis]), axis).indices, True)
        .numpy()
        for axis in (0, 1)
    ]
    pairs = (listed[0] | listed[1]).nonzero()
    full = similarities.copy()
    full[pairs] += joint(*pairs)
    for_captions, for_images = (np.where(own, full, similarities - PASSED_OVER) for own in listed)
    return for_captions, for_images


def hard_negatives(
    similarities: np.ndarray, owners: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """[examples, 2, count]: those whose image, and those whose caption, each example might take
    for its own. They are drawn from the softmax of `similarities` [images, captions], since the
    very nearest is too often a fair match. -1 where too few examples have another of `owners`.
    """
    wrong = np.where(owners[:, None] == owners, -np.inf, similarities)
    sides = np.stack([wrong.T, wrong], axis=1)
    sides = np.pad(sides, [(0, 0), (0, 0), (0, count)], constant_values=-np.inf)
    drawn = torch.from_numpy(sides + rng.gumbel(size=sides.shape)).topk(count)
    return torch.where(drawn.values.isfinite(), drawn.indices, -1).numpy()
