"""The base of every finetuned model: the encoder, a head or a fusion, and a loss."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import JsonValue, PositiveInt
from torch import Tensor, nn
from transformers.utils import ModelOutput, can_return_tuple

from uniter.batch import Layout, PackedBatch, Vectors
from uniter.config import Section
from uniter.data.packing import Pack
from uniter.errors import UniterError
from uniter.fusion import DecisionFusion, Input, Padded, build_fusion
from uniter.fusion.base import Link, as_vector, take_rows
from uniter.fusion.registry import find_fusion
from uniter.model.checkpoint import Checkpoint
from uniter.model.config import UniterConfig
from uniter.model.layers import Dropout, Float32Linear, LayerNorm, mlp
from uniter.model.loading import UniterPreTrainedModel
from uniter.model.padding import PaddedInputs
from uniter.model.uniter import UniterModel

VECTORS_ONLY_WIDTH = 256  # the default width of a fusion without an encoder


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
    """The encoder with a task's head and loss.

    A subclass sets `head_modules`. Unless it defines more, it is a classifier of `config.labels`.
    With `config.fusion`, a `FusionHead` takes the head's place. If its `states` is None, there is
    no encoder, and the model reads ready vectors alone.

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
        self.post_init()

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

    # What callers use

    @can_return_tuple
    def forward(
        self,
        *args: Any,
        labels: Tensor | None = None,
        vectors: dict[str, Tensor | tuple[Tensor, Tensor]] | None = None,
        **kwargs: Any,
    ) -> TaskOutput:
        """Return the logits for the inputs of `UniterModel.forward`, and with `labels` the loss.

        Args:
            vectors: those that the fusion names. Each is [B, d], or sequences [B, T, d], paired
                with a mask [B, T] if they are padded.
        """
        ready = {name: Vectors.of(values) for name, values in (vectors or {}).items()}
        if self.config.has_encoder:
            batch = PaddedInputs.pack(self.config, *args, **kwargs).batch
            embedded = self.embed(replace(batch, vectors=ready))
        elif ready:
            lengths = np.zeros(len(next(iter(ready.values())).values), np.int64)
            embedded = Embedded(None, Layout.of(lengths, lengths), ready)
        else:
            raise UniterError("This model has no encoder: give it `vectors`.")
        return self.task_output(embedded, labels)

    def task_output(self, embedded: Embedded, labels: Tensor | None) -> TaskOutput:
        """Return what `forward` does, for inputs that are already embedded."""
        logits = self.logits(embedded)
        loss = None if labels is None else self._losses(embedded, labels, logits).mean()
        return TaskOutput(loss, logits)

    def embed(self, batch: PackedBatch) -> Embedded:
        """Embed a pack's text and regions. Override it to change them first, as by dropout."""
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
        """Return an input for each of `fusion.names`, with a row for each row of outputs."""
        assert self.fusion
        vectors = self.fusion.standardised(embedded.vectors, self.dtype)
        if embedded.states is None:
            return vectors
        layout, is_joint = embedded.layout, self.fusion.encoding == "joint"
        attending = layout if is_joint else replace(layout, segments=layout.apart)
        pooled = self.pool(self.uniter.encoder(embedded.states, attending), layout)
        count = len(pooled[0])
        sequences = torch.arange(count, device=self.device) * len(layout.starts) // count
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


class FusionSettings(Section):
    """The keys under `fusion`.

    Attributes:
        states: whether text and image attend to each other in the encoder. The default is
            "separate" for the fusions that need it, and "joint" for the others.
        vectors: the table's ready vectors to add to the inputs. Without an encoder, the default is
            all of them.
        width: of the fused vector, or of a decision fusion's hidden layers.
    """

    name: str
    states: Literal["joint", "separate"] | None = None
    vectors: list[str] | None = None
    width: PositiveInt | None = None
    options: dict[str, JsonValue] = {}

    def as_field(self, units: dict[str, dict[str, Any]], hidden_size: int | None) -> dict[str, Any]:
        """Return `config.fusion` for vectors with these `units`. No size means no encoder."""
        states = self.states or _default_states(self.name)
        return {
            "name": self.name,
            "states": states if hidden_size else None,
            "width": self.width or hidden_size or VECTORS_ONLY_WIDTH,
            "options": self.options,
            # A list, because transformers saves a dict's keys in another order.
            "vectors": [{"name": name} | moments for name, moments in units.items()],
        }


class FusionHead(nn.Module):
    """Maps the encoder's pooled states, and then any ready vectors, to logits.

    Attributes:
        names: of the inputs, in order.
        encoding: "joint" or "separate", or None without an encoder.
    """

    def __init__(self, config: UniterConfig, states: list[str], outputs: int, link: Link) -> None:
        super().__init__()
        assert config.fusion
        name, width = config.fusion["name"], config.fusion.get("width", config.hidden_size)
        vectors = config.fusion.get("vectors", [])
        self._units = {entry["name"]: (entry["mean"], entry["deviation"]) for entry in vectors}
        self._units_on: dict[tuple[str, torch.device], Tensor] = {}
        self.names = [*states, *self._units]
        widths = [config.hidden_size] * len(states) + [len(entry["mean"]) for entry in vectors]
        options = config.fusion.get("options", {})
        self.encoding: str | None = config.fusion.get("states", _default_states(name))

        self.dropout = Dropout(config.hidden_dropout_prob)
        self.output: nn.Module = nn.Identity()
        if issubclass(find_fusion(name), DecisionFusion):
            options = {"link": link, "hidden_dim": width} | options
            self.method = build_fusion(name, widths, outputs, **options)
        else:
            self.method = build_fusion(name, widths, width, **options)
            self.output = nn.Sequential(
                nn.Linear(width, width),
                nn.GELU(),
                LayerNorm(width, config.layer_norm_eps),
                Dropout(config.hidden_dropout_prob),
                Float32Linear(width, outputs),
            )

    def standardised(self, vectors: dict[str, Vectors], dtype: torch.dtype) -> list[Input]:
        """Return the ready vectors as inputs, in units of their deviation in training."""
        inputs: list[Input] = []
        for name, units in self._units.items():
            width = len(units[0])
            if name not in vectors or vectors[name].values.shape[2] != width:
                raise UniterError(f"This model needs vectors named {name!r}, {width} wide.")
            values, mask = vectors[name].values, vectors[name].mask
            if (key := (name, values.device)) not in self._units_on:
                self._units_on[key] = torch.tensor(units, device=values.device)
            mean, deviation = self._units_on[key]
            inputs.append(Padded(((values - mean) / deviation * mask[..., None]).to(dtype), mask))
        return inputs

    def forward(self, inputs: list[Input]) -> Tensor:
        return self.output(self.method(self.with_dropout(inputs)))

    def with_dropout(self, inputs: list[Input]) -> list[Input]:
        return [
            Padded(self.dropout(x.values), x.mask) if isinstance(x, Padded) else self.dropout(x)
            for x in inputs
        ]


def _default_states(name: str) -> str:
    return "separate" if find_fusion(name).separate else "joint"


def masked_mean(states: Tensor, is_real: Tensor) -> Tensor:
    """Average states [B, L, H] over the places that `is_real` [B, L] marks."""
    return as_vector(Padded(states, is_real))


def binary_losses(logits: Tensor, labels: Tensor) -> Tensor:
    """Return [B], the binary cross-entropy of logits [B, n] summed over their n labels."""
    return F.binary_cross_entropy_with_logits(logits, labels.float(), reduction="none").sum(1)
