"""The base of every finetuned model: the encoder, a head or a fusion, and a loss."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.utils import ModelOutput, can_return_tuple

from uniter.batch import Layout, PackedBatch, Vectors, map_tensors
from uniter.data.packing import Pack
from uniter.errors import UniterError
from uniter.fusion import DecisionFusion, Input, Padded
from uniter.fusion.base import Link, as_vector, take_rows
from uniter.model.checkpoint import Checkpoint
from uniter.model.config import UniterConfig
from uniter.model.layers import mlp
from uniter.model.loading import UniterPreTrainedModel
from uniter.model.padding import NamedVectors, PaddedInputs
from uniter.model.uniter import UniterModel
from uniter.tasks.finetuning.fusion_head import FusionHead
from uniter.tasks.finetuning.probe import LinearProbe


@dataclass
class TaskOutput(ModelOutput):
    """A task's loss and logits, and on request the encoder's outputs as in `UniterOutput`."""

    loss: Tensor | None = None
    logits: Tensor | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: tuple[Tensor, ...] | None = None


@dataclass(frozen=True)
class Embedded:
    """A batch as it enters the encoder.

    Attributes:
        states: [tokens, H], or None without an encoder.
        frozen: [sequences, ...], what the model's starting point makes of the batch, if it has one.
    """

    states: Tensor | None
    layout: Layout
    vectors: dict[str, Vectors]
    frozen: Tensor | None = None


def _in_groups[Forward: Callable[..., TaskOutput]](forward: Forward) -> Forward:
    """Let `forward` take keywords [B, G, ...], for examples of G sequences, as in multiple choice.

    transformers' Trainer cuts a batch's logits to B rows, so those of sequences come as [B, G, n].
    """

    @wraps(forward)
    def flattened(self: Any, *args: Any, labels: Tensor | None = None, **inputs: Any) -> TaskOutput:
        if (ids := inputs.get("input_ids")) is None or ids.ndim != 3:
            return forward(self, *args, labels=labels, **inputs)
        inputs = map_tensors(lambda tensor: tensor.flatten(0, 1), inputs)
        output: Any = forward(self, *args, labels=labels, **inputs)
        if output.logits.shape[0] != ids.shape[0]:
            output.logits = output.logits.unflatten(0, ids.shape[:2])
        return output

    return flattened  # type: ignore[return-value]


class UniterForTask(UniterPreTrainedModel):
    """The encoder with a task's head and loss.

    A subclass sets `head_modules`. Unless it defines more, it is a classifier of `config.labels`.
    With `config.fusion`, a `FusionHead` takes the head's place. If its `states` is None, there is
    no encoder, and the model reads ready vectors alone. With `config.task["probe"]`, the head's
    outputs are added to those of a `LinearProbe`.

    Attributes:
        head_modules: the names of the head's layers. Every variant of the head has the first.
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
        self.probe = LinearProbe(config, self.outputs) if "probe" in self.settings else None
        self.starts_from_baseline = self.probe is not None
        self.post_init()

    @property
    def heads(self) -> list[str]:
        return [name for name, _ in self.named_children() if name not in ("uniter", "probe")]

    def zero_head(self) -> None:
        """Make the head's output zero, so that the model starts as exactly its baseline."""
        head = self.fusion.output if self.fusion else self.get_submodule(self.head_modules[0])
        *_, last = (module for module in head.modules() if isinstance(module, nn.Linear))
        for parameter in last.parameters():
            nn.init.zeros_(parameter)

    @classmethod
    def adapt(cls, checkpoint: Checkpoint) -> Checkpoint:
        if checkpoint.is_ours or not checkpoint.has(cls.head_modules[0]):
            return checkpoint
        return checkpoint.with_fields(**cls.original_fields(checkpoint) | checkpoint.fields)

    @classmethod
    def original_fields(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        """Return the config fields that describe this head in a checkpoint of the original code."""
        return {}

    # What a task defines

    @property
    def outputs(self) -> int:
        """Return the width of what `head` gives. A subclass may set it as a class attribute."""
        return len(self.config.labels)

    def build_head(self, config: UniterConfig) -> None:
        """Create the layers that `head_modules` names. The default is the original's MLP."""
        self.add_module(self.head_modules[0], mlp(config, 2 * config.hidden_size, self.outputs))

    def head(self, pooled: Tensor) -> Tensor:
        """Map the pooled CLS states [sequences, H] to [rows, outputs]."""
        return self.get_submodule(self.head_modules[0])(pooled)

    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return each example's loss [len(labels)]. It must be finite for padding's zero labels."""
        return F.cross_entropy(logits, labels, reduction="none")

    def read(self, states: Tensor, layout: Layout) -> Tensor:
        """Encode embeddings [tokens, H] into [rows, outputs]. Override it to read more than CLS."""
        return self.head(self.uniter.pooler(self.uniter.encoder(states, layout, layout.starts)))

    def pool(self, states: Tensor, layout: Layout) -> list[Tensor]:
        """Map final states [tokens, H] to a fusion's inputs: [rows, H] for each of `modalities`."""
        return [masked_mean(*layout.text(states)), masked_mean(*layout.regions(states))]

    def arrange(self, outputs: Tensor, layout: Layout) -> Tensor:
        """Reshape or rescale the float32 [rows, outputs] of a head or a fusion into the logits."""
        return outputs

    def mean_over_rows(self, readings: Tensor, layout: Layout) -> Tensor:
        """Average [rows, modalities] over each sequence, if `pool` gives it a varying number."""
        return readings

    def summarise(self, logits: Tensor) -> Tensor:
        """Return what evaluation keeps of the logits, such as probabilities or the best index."""
        return logits

    def check_region_types(self, region_type_ids: Tensor | None) -> None:
        """Refuse a padded call whose types [B, N] do not show the head what it needs."""

    # What callers use

    @can_return_tuple
    @_in_groups
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        region_features: Tensor | None = None,
        region_boxes: Tensor | None = None,
        region_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        region_type_ids: Tensor | None = None,
        masked_regions: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        *,
        labels: Tensor | None = None,
        vectors: NamedVectors | None = None,
    ) -> TaskOutput:
        """Return the logits for the inputs of `UniterModel.forward`, and with `labels` the loss.

        Args:
            vectors: those that the fusion names. Each is [B, d], or sequences [B, T, d], paired
                with a mask [B, T] if they are padded.
        """
        if not self.config.has_encoder:
            if not vectors:
                raise UniterError("This model has no encoder: give it `vectors`.")
            # A token that nothing reads gives the pack a sequence for each example.
            input_ids = torch.zeros_like(
                Vectors.of(next(iter(vectors.values()))).mask[:, :1]
            ).long()
        if self.probe and inputs_embeds is not None:
            raise UniterError("This model's probe reads the words. Give it input_ids.")
        self.check_region_types(region_type_ids)
        inputs = PaddedInputs.pack(
            self.config,
            input_ids,
            attention_mask,
            region_features,
            region_boxes,
            region_mask,
            token_type_ids,
            region_type_ids,
            masked_regions,
            inputs_embeds,
            output_attentions,
            output_hidden_states,
            vectors,
        )
        loss, logits = self.loss_and_logits(inputs, labels)
        return TaskOutput(loss, logits, **inputs.layer_outputs())

    def loss_and_logits(
        self, inputs: PaddedInputs, labels: Tensor | None
    ) -> tuple[Tensor | None, Tensor]:
        """Compute what `forward` returns."""
        embedded = self.embed(inputs.batch)
        logits = self.logits(embedded)
        loss = None if labels is None else self._losses(embedded, labels, logits).mean()
        return loss, self.final_logits(embedded, logits)

    def final_logits(self, embedded: Embedded, logits: Tensor) -> Tensor:
        """Add to the logits of a padded call whatever the loss must not see."""
        return logits

    def embed(self, batch: PackedBatch) -> Embedded:
        """Embed a pack's text and regions. Override it to change them first, as by dropout."""
        states = self.uniter.embed(batch) if self.config.has_encoder else None
        frozen = self.probe(batch) if self.probe else None
        return Embedded(states, batch.layout, batch.vectors, frozen)

    def logits(self, embedded: Embedded) -> Tensor:
        if self.fusion:
            outputs = self.fusion(self.fusion_inputs(embedded))
        else:
            assert embedded.states is not None
            outputs = self.read(embedded.states, embedded.layout)
        outputs = outputs.float() + embedded.frozen if self.probe else outputs.float()
        return self.arrange(outputs, embedded.layout)

    def fusion_inputs(self, embedded: Embedded) -> list[Input]:
        """Return an input for each of `fusion.names`, with a row for each row of outputs."""
        assert self.fusion
        vectors = self.fusion.standardised(embedded.vectors, self.dtype)
        if embedded.states is None:
            return vectors
        layout, is_joint = embedded.layout, self.fusion.encoding == "joint"
        attending = layout if is_joint else replace(layout, segments=layout.apart)
        pooled = self.pool(self.uniter.encoder(embedded.states, attending), layout)
        count = pooled[0].shape[0]
        sequences = torch.arange(count, device=self.device) * layout.starts.shape[0] // count
        return [*pooled, *(take_rows(vector, sequences) for vector in vectors)]

    def fusion_readings(self, batch: PackedBatch) -> dict[str, Tensor]:
        """Return the fusion's gates or weights by name, each as [rows, modalities]."""
        assert self.fusion
        readings = self.fusion.method.readings(self.fusion_inputs(self.embed(batch))).items()
        return {kind: self.mean_over_rows(rows.float(), batch.layout) for kind, rows in readings}

    def pack_losses(self, pack: Pack) -> dict[str, Tensor]:
        [(name, targets)] = pack.targets.items()
        return {name: (self._losses(self.embed(pack.batch), targets.labels) * targets.real).sum()}

    def pack_outputs(self, pack: Pack) -> dict[str, Tensor]:
        """Return each example's summary and its number, which evaluation gives as its label."""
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

    def _losses(self, embedded: Embedded, labels: Tensor, logits: Tensor | None = None) -> Tensor:
        if not (self.fusion and isinstance(self.fusion.method, DecisionFusion)):
            return self.losses(self.logits(embedded) if logits is None else logits, labels)
        # A decision fusion says for itself how the task's loss applies to its heads.
        return self.fusion.method.loss(
            self.fusion.with_dropout(self.fusion_inputs(embedded)),
            lambda outputs: self.losses(self.arrange(outputs.float(), embedded.layout), labels),
        )

    def _init_weights(self, module: nn.Module) -> None:
        """Leave a fusion to its own initialisation, which BERT's would undo."""
        if not (self.fusion and module in self.fusion.method.modules()):
            super()._init_weights(module)
        elif reset := getattr(module, "reset_parameters", None):
            reset()


def masked_mean(states: Tensor, is_real: Tensor) -> Tensor:
    """Average states [B, L, H] over the places that `is_real` [B, L] marks."""
    return as_vector(Padded(states, is_real))


def binary_losses(logits: Tensor, labels: Tensor) -> Tensor:
    """Return [B], the binary cross-entropy of logits [B, n] summed over their n labels."""
    return F.binary_cross_entropy_with_logits(logits, labels.float(), reduction="none").sum(1)
