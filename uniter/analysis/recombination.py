"""A trained model's logits on examples whose modalities come from different examples."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from uniter.fusion import Input, Padded
from uniter.fusion.base import take_rows
from uniter.tasks.finetuning.model import UniterForTask
from uniter.tasks.finetuning.task import DownstreamTask
from uniter.tasks.task import EXAMPLES_PER_PASS, example_batches, packed_batches


class ThroughTheEncoder:
    """Where text and image attend to each other, each recombination takes a whole pass."""

    GRID = 40_000
    CHUNK = EXAMPLES_PER_PASS

    def __init__(self, model: UniterForTask, task: DownstreamTask, examples: np.ndarray) -> None:
        self._model, self._task, self._examples = model, task, examples

    @staticmethod
    def names(model: UniterForTask) -> list[str]:
        return ["text", "image", *model.config.vector_names]

    def __call__(self, indices: Tensor) -> Tensor:
        """[K, modalities] -> [K, logits of one example]."""
        model, task, chosen = self._model, self._task, self._examples[indices.numpy()]
        texts, images = task.sequences(chosen[:, 0]), task.sequences(chosen[:, 1])
        mixed = replace(
            texts,
            images=images.images,
            masked_regions=images.masked_regions,
            vector_owners=chosen[:, 2:].repeat(len(texts.lengths) // len(chosen), axis=0),
        )
        logits = [
            model.logits(model.embed(b))
            for b in packed_batches(task, mixed, len(chosen), model.device)
        ]
        return torch.cat(logits).view(len(chosen), -1)


class ThroughTheFusion:
    """Where the modalities meet only in the fusion, each is encoded once."""

    GRID = 1_000_000
    CHUNK = 4096

    def __init__(self, model: UniterForTask, task: DownstreamTask, examples: np.ndarray) -> None:
        parts = []
        for batch in example_batches(task, examples, model.device):
            parts.append(model.fusion_inputs(model.embed(batch)))
        self._inputs = [_joined(modality) for modality in zip(*parts, strict=True)]
        self._model, self._layout = model, batch.layout
        first = self._inputs[0]
        rows = len(first.values if isinstance(first, Padded) else first)
        self._rows = torch.arange(rows).view(len(examples), -1)  # of each example

    @staticmethod
    def names(model: UniterForTask) -> list[str]:
        assert model.fusion
        return model.fusion.names

    def __call__(self, indices: Tensor) -> Tensor:
        """[K, modalities] -> [K, logits of one example]."""
        assert self._model.fusion
        pairs = zip(self._inputs, indices.T, strict=True)
        outputs = self._model.fusion([take_rows(x, self._rows[own].flatten()) for x, own in pairs])
        return self._model.arrange(outputs.float(), self._layout).view(len(indices), -1)


def _joined(parts: tuple[Input, ...]) -> Input:
    if isinstance(parts[0], Padded):
        return Padded(*(torch.cat(field) for field in zip(*parts, strict=True)))
    return torch.cat(parts)  # type: ignore[arg-type]
