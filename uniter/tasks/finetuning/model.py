"""The base of every finetuned model: the encoder, a head and a loss."""

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor
from transformers.utils import ModelOutput

from uniter.batch import PackedBatch
from uniter.model.checkpoint import Checkpoint
from uniter.model.config import UniterConfig
from uniter.model.loading import UniterPreTrainedModel
from uniter.model.padding import PaddedInputs
from uniter.model.uniter import UniterModel
from uniter.tasks.task import Pack


@dataclass
class TaskOutput(ModelOutput):
    loss: Tensor | None = None
    logits: Tensor | None = None


class UniterForTask(UniterPreTrainedModel):
    """A subclass builds its head in `build_head`, and defines `head` and `losses`.

    Attributes:
        head_modules: the head's attributes, the first of which every variant has.
    """

    head_modules: ClassVar[tuple[str, ...]]

    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        self.settings: dict[str, Any] = config.task or {}
        self.uniter = UniterModel(config)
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

    def build_head(self, config: UniterConfig) -> None:
        raise NotImplementedError

    def head(self, pooled: Tensor) -> Tensor:
        """[sequences, H] -> logits."""
        raise NotImplementedError

    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """-> [len(labels)]."""
        raise NotImplementedError

    def logits(self, batch: PackedBatch) -> Tensor:
        """A head that reads more than the pooled states overrides this."""
        return self.head(self.uniter.pooler(self.uniter.encode(batch, batch.layout.starts)))

    def summarise(self, logits: Tensor) -> Tensor:
        """What evaluation keeps of the logits."""
        return logits

    def forward(self, *args: Any, labels: Tensor | None = None, **kwargs: Any) -> TaskOutput:
        """Takes the inputs of `UniterModel.forward`. With `labels`, gives their mean loss."""
        logits = self.logits(PaddedInputs.pack(self.config, *args, **kwargs).batch).float()
        return self.output(logits, labels)

    def output(self, logits: Tensor, labels: Tensor | None) -> TaskOutput:
        return TaskOutput(None if labels is None else self.losses(logits, labels).mean(), logits)

    def pack_losses(self, pack: Pack) -> dict[str, Tensor]:
        [(name, targets)] = pack.targets.items()
        losses = self.losses(self.logits(pack.batch).float(), targets.labels)
        return {name: (losses * targets.real).sum()}

    def pack_outputs(self, pack: Pack) -> dict[str, Tensor]:
        """In evaluation, an example's label is its number."""
        [targets] = pack.targets.values()
        outputs = self.summarise(self.logits(pack.batch).float()).reshape(len(targets.real), -1)
        return {"example": targets.labels[targets.real], "output": outputs[targets.real]}
