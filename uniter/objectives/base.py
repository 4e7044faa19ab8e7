"""The base of every pretraining objective."""

import copy
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from uniter.batch import Layout, PackedBatch
from uniter.config import Section
from uniter.data.corpus import Text
from uniter.data.packing import GlobalBatch, Targets
from uniter.data.sequences import Sequences
from uniter.model.config import UniterConfig

Rate = Annotated[float, Field(gt=0, lt=1)]


class Masking(Section):
    """The keys under `masking`. The defaults are the paper's, with which validation always masks.

    Attributes:
        words, regions: the share that is masked, in a sequence that has that kind masked.
        whole_words: whether the wordpieces of a word are masked together.
    """

    words: Rate = 0.15
    regions: Rate = 0.15
    whole_words: bool = False


class Objective:
    """An objective's head, its masking or sampling, its loss and its accuracy.

    A subclass names its `head`, and defines `build_head` and `make_targets`. Unless it defines
    more, it is classification of the states at its targets' rows.

    Attributes:
        head: the model's attribute for its layers, which objectives may share. None if it has none.
        mismatch: the fraction of captions that are shown with a wrong image.
        host: the objective to whose batches this loss is added. It then has no steps of its own.
        weight: what its loss is multiplied by.
        masks: which input it corrupts, if any. In one pass it gets only some of the sequences.
        masking: how much it masks.
        needs_soft_labels: whether it reads the detector's class probabilities.
        reads_all_states: whether `predict` takes the whole pack, and not just the targets' rows.
        reads_embeddings: whether `predict` takes the transformer's input, and not its output.
        is_scored_with_wrong_images: whether validation repeats it with each image swapped.
    """

    head: ClassVar[str | None]
    mismatch: ClassVar[float] = 0.0
    host: ClassVar[str | None] = None
    weight: ClassVar[float] = 1.0
    masks: ClassVar[Literal["words", "regions"] | None] = None
    masking = Masking()
    needs_soft_labels: ClassVar[bool] = False
    reads_all_states: ClassVar[bool] = False
    reads_embeddings: ClassVar[bool] = False
    is_scored_with_wrong_images: ClassVar[bool] = False

    @property
    def has_own_steps(self) -> bool:
        """Tell whether it can be in a mix, and be scored by itself."""
        return not (self.host or self.reads_embeddings)

    def with_masking(self, masking: Masking) -> Self:
        objective = copy.copy(self)
        objective.masking = masking
        return objective

    def build_head(self, config: UniterConfig) -> nn.Module:
        """Return new layers for `head`. The model initialises, trains and saves them."""
        raise NotImplementedError

    def make_targets(
        self, sequences: Sequences, text: Text, is_match: np.ndarray, rng: np.random.Generator
    ) -> GlobalBatch:
        """Mask or change a whole step's sequences, and say what must be predicted of them.

        Return `GlobalBatch.per_example(sequences, labels)` for a target at each CLS, or
        `GlobalBatch.per_token(sequences, rows, labels)` for targets at some of `sequences.rows`.
        To corrupt the inputs, pass a copy made with `dataclasses.replace`.

        Args:
            text: the text of `sequences`, with the places of its words.
            is_match: [sequences], false where the image is a wrong one.
            rng: the only source of chance, so that all ranks agree and a run resumes exactly.
        """
        raise NotImplementedError

    def predict(self, model: Any, states: Tensor, layout: Layout) -> Tensor:
        """Map the final states [K, H] of the targets' rows to predictions [K, ...].

        With `reads_all_states`, `states` is the whole pack [tokens, H], which `layout` describes.
        """
        return model.get_submodule(self.head)(states)

    def loss(self, predictions: Tensor, labels: Tensor) -> Tensor:
        """Return each target's loss [K]. Padding has labels of zero, and is left out afterwards."""
        return F.cross_entropy(predictions, labels, reduction="none")

    def training_loss(self, model: Any, states: Tensor, targets: Targets, layout: Layout) -> Tensor:
        """Return the `loss` of `predict`, or an estimate of it that is cheaper to train on."""
        return self.loss(self.predict(model, states, layout).float(), targets.labels)

    def outcomes(self, predictions: Tensor, targets: Targets, batch: PackedBatch) -> Tensor:
        """Return what validation keeps of each target [K, ...]: by default, whether it is right."""
        return predictions.argmax(1) == targets.labels

    def accuracy(self, outcomes: np.ndarray) -> float:
        """Return one score for the `outcomes` of all validation targets: by default, their mean."""
        return float(outcomes.mean())
