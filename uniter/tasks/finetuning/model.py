"""The base of every finetuned model: the encoder, a head or a fusion, and a loss."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput, can_return_tuple

from uniter.batch import Layout, PackedBatch, Vectors
from uniter.data.packing import Pack
from uniter.errors import UniterError
from uniter.fusion import Input
from uniter.fusion.base import take_rows
from uniter.model.checkpoint import Checkpoint
from uniter.model.config import UniterConfig
from uniter.model.loading import UniterPreTrainedModel
from uniter.model.padding import PaddedInputs
from uniter.model.uniter import UniterModel
from uniter.tasks.finetuning.fusion_head import FusionHead, Link, masked_mean

# A vector [B, d] for each example; or sequences [B, T, d], with a mask [B, T] if they are padded.
GivenVectors = dict[str, Tensor | tuple[Tensor, Tensor]]


@dataclass
class TaskOutput(ModelOutput):
    loss: Tensor | None = None
    logits: Tensor | None = None


@dataclass(frozen=True)
class Embedded:
    """A batch as it enters the encoder. `states` is [tokens, H], or None without an encoder."""

    states: Tensor | None
    layout: Layout
    vectors: dict[str, Vectors]


class UniterForTask(UniterPreTrainedModel):
    """A subclass builds its head in `build_head`, and defines `head` and `losses`.

    With `config.fusion`, a `FusionHead` takes the head's place. If its `states` is None, there is
    no encoder, and the model reads ready vectors alone.

    Attributes:
        head_modules: the head's attributes, the first of which every variant has.
        modalities: the names of the pooled states that a fusion gets.
        link: how a fusion should read the logits as probabilities.
    """

    head_modules: ClassVar[tuple[str, ...]]
    modalities: ClassVar[tuple[str, ...]] = ("text", "image")
    link: Link = "softmax"

    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        self.settings: dict[str, Any] = config.task or {}
        self.fusion: FusionHead | None = None
        if config.has_encoder:
            self.uniter = UniterModel(config)
        if config.fusion:
            states = list(self.modalities) if config.has_encoder else []
            self.fusion = FusionHead(config, states, self.outputs, self.link)
        else:
            self.build_head(config)
        self.post_init()

    @classmethod
    def adapt(cls, checkpoint: Checkpoint) -> Checkpoint:
        if checkpoint.is_ours or not checkpoint.has(cls.head_modules[0]):
            return checkpoint
        return checkpoint.with_fields(**cls.original_fields(checkpoint) | checkpoint.fields)

    @classmethod
    def original_fields(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        """The config fields that describe this head in a checkpoint of the original code."""
        return {}

    # What a task defines

    @property
    def outputs(self) -> int:
        """The width of what `head` returns."""
        return len(self.config.labels)

    def build_head(self, config: UniterConfig) -> None:
        raise NotImplementedError

    def head(self, pooled: Tensor) -> Tensor:
        """[sequences, H] -> [rows, outputs]."""
        raise NotImplementedError

    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """-> [len(labels)]."""
        raise NotImplementedError

    def read(self, states: Tensor, layout: Layout) -> Tensor:
        """Embeddings -> [rows, outputs], for a head that needs more than `head` is given."""
        return self.head(self.uniter.pooler(self.uniter.encoder(states, layout, layout.starts)))

    def pool(self, states: Tensor, layout: Layout) -> list[Tensor]:
        """Final states -> a fusion's inputs, [rows, H] for each of `modalities`."""
        return [masked_mean(*layout.text(states)), masked_mean(*layout.regions(states))]

    def arrange(self, outputs: Tensor, layout: Layout) -> Tensor:
        """[rows, outputs] in float32 -> the logits."""
        return outputs

    def mean_over_rows(self, readings: Tensor, layout: Layout) -> Tensor:
        """[rows, modalities], reduced where the rows of a sequence vary in number."""
        return readings

    def summarise(self, logits: Tensor) -> Tensor:
        """What evaluation keeps of the logits."""
        return logits

    # What callers use

    @can_return_tuple
    def forward(
        self,
        *args: Any,
        labels: Tensor | None = None,
        vectors: GivenVectors | None = None,
        **kwargs: Any,
    ) -> TaskOutput:
        """Takes the inputs of `UniterModel.forward`. With `labels`, gives their mean loss.

        Args:
            vectors: those that the fusion names, one row for each row of the other inputs.
        """
        given = {name: Vectors.of(each) for name, each in (vectors or {}).items()}
        if self.config.has_encoder:
            batch = PaddedInputs.pack(self.config, *args, **kwargs).batch
            embedded = self.embed(replace(batch, vectors=given))
        elif given:
            rows = torch.zeros(len(next(iter(given.values())).values), dtype=torch.long).numpy()
            embedded = Embedded(None, Layout.of(rows, rows), given)
        else:
            raise UniterError("This model has no encoder: give it `vectors`.")
        return self.task_output(embedded, labels)

    def task_output(self, embedded: Embedded, labels: Tensor | None) -> TaskOutput:
        logits = self.logits(embedded)
        if labels is None:
            return TaskOutput(logits=logits)
        plain = not (self.fusion and self.fusion.has_own_loss)
        losses = self.losses(logits, labels) if plain else self._losses(embedded, labels)
        return TaskOutput(losses.mean(), logits)

    def embed(self, batch: PackedBatch) -> Embedded:
        states = self.uniter.embed(batch) if self.config.has_encoder else None
        return Embedded(states, batch.layout, batch.vectors)

    def logits(self, embedded: Embedded) -> Tensor:
        if self.fusion:
            outputs = self.fusion(self.fusion_inputs(embedded))
        else:
            assert embedded.states is not None
            outputs = self.read(embedded.states, embedded.layout)
        return self.arrange(outputs.float(), embedded.layout)

    def fusion_inputs(self, embedded: Embedded) -> list[Input]:
        """One for each of `fusion.names`, with a row for each row of outputs."""
        assert self.fusion
        vectors = self.fusion.standardised(embedded.vectors, self.dtype)
        if embedded.states is None:
            return vectors
        layout, is_joint = embedded.layout, self.fusion.encoding == "joint"
        attending = layout if is_joint else replace(layout, segments=layout.apart)
        pooled = self.pool(self.uniter.encoder(embedded.states, attending), layout)
        count = len(pooled[0])
        sequences = torch.arange(count, device=self.device) * len(layout.starts) // count
        return [*pooled, *(take_rows(each, sequences) for each in vectors)]

    def fusion_readings(self, batch: PackedBatch) -> dict[str, Tensor]:
        """The fusion's, such as its gates, as [rows, modalities]."""
        assert self.fusion
        found = self.fusion.method.readings(self.fusion_inputs(self.embed(batch)))
        return {kind: self.mean_over_rows(own.float(), batch.layout) for kind, own in found.items()}

    def pack_losses(self, pack: Pack) -> dict[str, Tensor]:
        [(name, targets)] = pack.targets.items()
        return {name: (self._losses(self.embed(pack.batch), targets.labels) * targets.real).sum()}

    def pack_outputs(self, pack: Pack) -> dict[str, Tensor]:
        """In evaluation, an example's label is its number."""
        [targets] = pack.targets.values()
        logits, count = self.logits(self.embed(pack.batch)), len(targets.real)
        columns = {
            "example": targets.labels,
            "output": self.summarise(logits).reshape(count, -1),
            "is_nan": logits.reshape(count, -1).sum(1).isnan(),  # which an argmax would hide
        }
        return {name: values[targets.real] for name, values in columns.items()}

    @property
    def stages(self) -> int:
        return self.fusion.method.stages if self.fusion else 1

    def stage_of(self, parameter: str) -> int:
        inner = parameter.removeprefix("fusion.method.")
        return self.fusion.method.stage_of(inner) if self.fusion and inner != parameter else 0

    def enter_stage(self, stage: int) -> None:
        if self.fusion:
            self.fusion.method.stage = stage

    def _losses(self, embedded: Embedded, labels: Tensor) -> Tensor:
        if not self.fusion:
            return self.losses(self.logits(embedded), labels)
        return self.fusion.losses(
            self.fusion_inputs(embedded),
            lambda outputs: self.losses(self.arrange(outputs.float(), embedded.layout), labels),
        )

    def _init_weights(self, module: nn.Module) -> None:
        """Fusions have initialisations of their own, which BERT's would undo."""
        if not (self.fusion and any(module is each for each in self.fusion.method.modules())):
            super()._init_weights(module)
        elif reset := getattr(module, "reset_parameters", None):
            reset()
