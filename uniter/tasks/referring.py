"""Referring expressions: which region does the phrase mean?"""

import logging
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from uniter.batch import Layout
from uniter.data.packing import GlobalBatch
from uniter.files import write_json
from uniter.metrics.scores import iou
from uniter.model.checkpoint import Checkpoint
from uniter.model.config import UniterConfig
from uniter.model.layers import mlp
from uniter.model.padding import PaddedInputs
from uniter.tasks.finetuning.model import UniterForTask, masked_mean
from uniter.tasks.finetuning.predictions import number_or_text, ranked
from uniter.tasks.finetuning.task import DownstreamTask
from uniter.tasks.task import Prediction, TaskSettings

logger = logging.getLogger(__name__)

PADDING_SCORE = -1e4
MIN_IOU = 0.5
MARGIN = 0.2
HARDEST = -1  # as a label, the wrong region that the model scores highest
HARDEST_PROBABILITY = 0.3


class ReferringSettings(TaskSettings):
    mlp: Annotated[int, Field(ge=1, le=2)] = 1
    loss: Literal["cross-entropy", "hinge"] = "cross-entropy"


class UniterForReferringExpressions(UniterForTask):
    """The encoder with a head that scores regions. Logits are [B, N], with -10000 at padding.

    Labels [B] give the right region, for cross-entropy. Labels [B, 2] give the right region and a
    wrong one, or -1 for the highest-scoring wrong one, for the hinge loss.
    """

    head_modules = ("re_output",)
    outputs, link = 1, "identity"

    @classmethod
    def original_fields(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        return {"task": {"mlp": 2 if checkpoint.has("re_output.0") else 1}}

    def build_head(self, config: UniterConfig) -> None:
        width = config.hidden_size
        self.re_output = (
            mlp(config, width, 1) if self.settings.get("mlp") == 2 else nn.Linear(width, 1)
        )

    def read(self, states: Tensor, layout: Layout) -> Tensor:
        return layout.regions(self.re_output(self.uniter.encoder(states, layout)))[0].flatten(0, 1)

    def pool(self, states: Tensor, layout: Layout) -> list[Tensor]:
        """Give a fusion the text with each region in turn."""
        text, (regions, _) = masked_mean(*layout.text(states)), layout.regions(states)
        return [text[:, None].expand_as(regions).flatten(0, 1), regions.flatten(0, 1)]

    def arrange(self, outputs: Tensor, layout: Layout) -> Tensor:
        scores = outputs.view(-1, layout.capacity.longest_regions)
        slots = torch.arange(scores.shape[1], device=scores.device)
        return scores.masked_fill(slots >= layout.region_counts[:, None], PADDING_SCORE)

    def mean_over_rows(self, readings: Tensor, layout: Layout) -> Tensor:
        readings = readings.unflatten(0, (len(layout.starts), -1))
        slots = torch.arange(readings.shape[1], device=readings.device)
        return masked_mean(readings, slots < layout.region_counts[:, None])

    def loss_and_logits(
        self, inputs: PaddedInputs, labels: Tensor | None
    ) -> tuple[Tensor | None, Tensor]:
        """Move labels and logits to match packing, which closes any gaps in `region_mask`."""
        mask = inputs.regions.mask
        places = (mask.long().cumsum(1) - 1).clamp(min=0)
        if labels is not None:
            moved = places.gather(1, labels.view(len(places), -1).clamp(min=0)).view_as(labels)
            labels = torch.where(labels == HARDEST, labels, moved)
        loss, logits = super().loss_and_logits(inputs, labels)
        return loss, logits.gather(1, places).masked_fill(~mask, PADDING_SCORE)

    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        if labels.ndim == 1:
            return super().losses(logits, labels)
        right, wrong = labels[:, :1], labels[:, 1:]
        rivals = logits.scatter(1, right, PADDING_SCORE)
        wrong = torch.where(wrong == HARDEST, rivals.argmax(1, keepdim=True), wrong)
        gap = rivals.gather(1, wrong).sigmoid() - logits.gather(1, right).sigmoid()
        return (MARGIN + gap[:, 0]).relu()

    def summarise(self, logits: Tensor) -> Tensor:
        return logits.argmax(1)


class Referring(DownstreamTask):
    """Chooses among the store's regions, which are true boxes or detected ones."""

    Settings = ReferringSettings
    model_class = UniterForReferringExpressions
    label_column = "box"
    title, example_call = "referring expressions", '"photo.jpg", "the dog on the left"'
    needs_encoder, has_fixed_outputs = True, False
    structure = ("mlp",)

    def loss_weight(self, examples_per_step: int) -> float:
        """Sum the loss over the step, as the original does."""
        return examples_per_step

    def labels(self, examples: np.ndarray) -> np.ndarray:
        return self._right_regions[examples]

    def global_batch(self, examples: np.ndarray, rng: np.random.Generator) -> GlobalBatch:
        labels = self.labels(examples)
        if self.settings.loss == "hinge":
            counts = self.corpus.region_counts[examples]
            wrong = (labels + rng.integers(1, counts.clip(min=2))) % counts
            wrong[rng.random(len(wrong)) < HARDEST_PROBABILITY] = HARDEST
            labels = np.stack([labels, wrong], axis=1)
        return GlobalBatch.per_example(self.sequences(examples), labels)

    def scores(self, examples: np.ndarray, outputs: np.ndarray) -> dict[str, float]:
        """Return accuracy, and its `ceiling`: that of always choosing the store's best box."""
        store = self.corpus.store
        logger.info("The boxes are those of %s: %s", store, store.manifest.settings)
        overlaps = self._overlaps(examples)
        chosen = [overlap[region] for overlap, [region] in zip(overlaps, outputs, strict=True)]
        return {
            "accuracy": float(np.mean(np.array(chosen) > MIN_IOU)),
            "ceiling": float(np.mean([overlap.max() > MIN_IOU for overlap in overlaps])),
        }

    def write(self, examples: np.ndarray, outputs: np.ndarray, folder: Path) -> Path:
        columns = self.values("id", examples), self._boxes(examples), self.values("box", examples)
        predictions = [
            {"sent_id": number_or_text(name), "pred_box": boxes[region].tolist(), "tgt_box": true}
            for name, boxes, true, [region] in zip(*columns, outputs, strict=True)
        ]
        write_json(folder / "predictions.json", predictions)
        return folder / "predictions.json"

    def predict(
        self, model: Any, inputs: dict[str, Any], examples: np.ndarray, top: int
    ) -> list[Prediction]:
        """Return boxes as x1, y1, x2, y2 in pixels. `region` numbers the image's from 0."""
        best = ranked(model(**inputs).logits.softmax(1), top)
        corners = (
            np.hstack([b[:, :2], b[:, :2] + b[:, 2:]]).round(1) for b in self._boxes(examples)
        )
        return [
            [{"box": boxes[i].tolist(), "region": i, "score": p} for i, p in row if i < len(boxes)]
            for row, boxes in zip(best, corners, strict=True)
        ]

    @cached_property
    def _right_regions(self) -> np.ndarray:
        overlaps = self._overlaps(np.arange(len(self.corpus)))
        self.corpus.data.refuse(
            self.corpus.rows[[overlap.max() <= MIN_IOU for overlap in overlaps]],
            f"have no region in {self.corpus.store} that overlaps their box by more than half",
            "Train on features of the true boxes, from `uniter extract --boxes`.",
        )
        return np.array([overlap.argmax() for overlap in overlaps])

    def _overlaps(self, examples: np.ndarray) -> list[np.ndarray]:
        pairs = zip(self._boxes(examples), self.values("box", examples), strict=True)
        return [iou(boxes, np.array(true)) for boxes, true in pairs]

    def _boxes(self, examples: np.ndarray) -> list[np.ndarray]:
        """Return each example's regions [n, 4], as x, y, width and height in pixels."""
        corpus, images = self.corpus, self.corpus.images[examples, 0]
        stated = np.array([self.values(side, examples) for side in ("width", "height")], float).T
        sizes = np.where(np.isnan(stated), corpus.store.sizes[images], stated)
        corpus.data.refuse(
            corpus.rows[examples[~sizes.all(1)]],
            f"have an image whose size neither they nor {corpus.store} give",
            "Give them width and height columns, or features that have both.",
        )
        return [
            np.hstack([boxes[:, :2] * size, (boxes[:, 2:] - boxes[:, :2]) * size])
            for boxes, size in zip(corpus.store.views("boxes", images), sizes, strict=True)
        ]
