"""The settings of a pretraining or finetuning run. docs/config.md describes each."""

import math
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializeAsAny,
    WrapValidator,
    field_serializer,
    field_validator,
    model_validator,
)

from uniter.config import Location, Probability, Section
from uniter.errors import UniterError
from uniter.loading import ModelSettings
from uniter.objectives import OBJECTIVES, Masking
from uniter.ops.devices import Precision
from uniter.tasks.finetuning.fusion_head import FusionSettings
from uniter.tasks.finetuning.task import DownstreamTask
from uniter.tasks.one_pass import MASKED_WORDS, OnePassSettings
from uniter.tasks.pretraining import PRETRAINING_FORMATS, Pretraining
from uniter.tasks.registry import TASKS, task_settings
from uniter.tasks.task import Task, TaskSettings

TOKENS_PER_PACK = 24_576
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MAX_STEPS = 100_000_000
PAPER_MIX = {"itm": 2.0, "mlm": 2.0, "mrfr": 1.0, "mrc_kl": 1.0}

Fraction = Annotated[float, Field(ge=0, le=1)]
OneOrMore = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
ZeroIfNull = WrapValidator(lambda value, validate: 0 if value is None else validate(value))


class OptimizerSettings(Section):
    learning_rate: PositiveFloat = 5e-5
    head_multiplier: PositiveFloat = 1.0
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    warmup: Fraction = 0.05
    decay: Fraction = 0.2  # of the steps, at the end of the constant schedule
    betas: tuple[Probability, Probability] = (0.9, 0.98)
    eps: PositiveFloat = 1e-6
    weight_decay: NonNegativeFloat = 0.01
    max_grad_norm: PositiveFloat | None = 5.0


class DataSettings(Section):
    examples: Location
    features: Annotated[list[Location], OneOrMore] = []
    train_split: Annotated[list[str], OneOrMore, Field(min_length=1)] = ["train"]
    validation_split: str | None = "val"

    @property
    def weight(self) -> float:
        """How often a step draws from this data set, relative to the run's others."""
        return 1


class MixedDataSettings(DataSettings):
    features: Annotated[list[Location], OneOrMore, Field(min_length=1)]
    format: Literal["captions", "vcr"] = "captions"
    share: PositiveFloat = 1.0
    mix: dict[str, NonNegativeFloat] | None = None

    @model_validator(mode="after")
    def _trains_something(self) -> Self:
        known = [name for name, objective in OBJECTIVES.items() if objective.has_own_steps]
        if unknown := [name for name in self.mix or () if name not in known]:
            raise ValueError(f"mix has no objective {unknown[0]!r}. Use {', '.join(known)}.")
        if self.mix is not None and not any(self.mix.values()):
            raise ValueError("mix gives no objective a weight above 0.")
        return self

    @property
    def weight(self) -> float:
        return self.share * (sum(self.mix.values()) if self.mix else 1)


class TrainConfig(Section):
    """The settings that every run has, whatever its task."""

    kind: ClassVar[str]  # the folder of its presets

    output: Location
    steps: Annotated[int, Field(ge=1, le=MAX_STEPS), ZeroIfNull] = 0  # see `with_steps`
    epochs: PositiveFloat | None = None
    examples_per_step: Annotated[int, Field(ge=1, le=262_144)] = 400
    max_wordpieces: PositiveInt = 60
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    model: ModelSettings = ModelSettings()
    optimizer: OptimizerSettings = OptimizerSettings()

    precision: Precision | None = None
    tokens_per_pack: PositiveInt = TOKENS_PER_PACK
    compile: bool | None = None
    kernels: bool | Literal["auto"] = "auto"
    graphs: bool | Literal["auto"] = "auto"
    activation_checkpointing: bool = False
    deepspeed: str = "zero1"
    log_every: PositiveInt = 50
    validate_every: NonNegativeInt = 5000
    save_every: NonNegativeInt = 5000
    keep_checkpoints: PositiveInt = 2
    report_to: Annotated[list[str], OneOrMore] = []

    @field_validator("report_to", mode="before")
    @classmethod
    def _none_is_no_tracker(cls, names: Any) -> Any:
        return [] if names in (None, "none") else names

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("give either steps or epochs, not both.")
        if not (self.steps or self.epochs):
            raise ValueError("steps: is missing. Add it to the file, or pass steps=N or epochs=N.")
        return self

    @field_serializer("steps")
    def _steps_as_given(self, steps: int) -> int | None:
        return None if self.epochs else steps

    def with_steps(self, examples: int) -> Self:
        """Return the config with any `epochs` counted as steps, for this many training examples."""
        if not self.epochs:
            return self
        steps = round(self.epochs * examples / self.examples_per_step, 6)  # 1.1 * 100 is not 110
        if steps > MAX_STEPS:
            raise UniterError(f"epochs={self.epochs:g} is over {MAX_STEPS:,} steps. Give fewer.")
        return self.model_copy(update={"steps": max(math.ceil(steps), 1)})

    @property
    def data_by_name(self) -> Mapping[str, DataSettings]:
        raise NotImplementedError

    @property
    def has_features(self) -> bool:
        return any(settings.features for settings in self.data_by_name.values())

    def task_class(self, data_set: str) -> type[Task]:
        """Return the task that reads the data set of this name."""
        raise NotImplementedError

    def recipe(self) -> dict[str, Any]:
        """Return the settings that decide what is computed, and not only how, by dotted key."""
        how = {"output", "precision", "tokens_per_pack", "activation_checkpointing"}
        how |= {"compile", "kernels", "graphs", "report_to"}
        how |= {"deepspeed", "log_every", "validate_every", "save_every", "keep_checkpoints"}
        return dict(_dotted(self.model_dump(mode="json", exclude=how)))

    def hyperparameters(self) -> dict[str, Any]:
        """Return all settings by dotted key, as numbers or text. URLs have no credentials."""
        settings = _dotted(self.model_dump(mode="json") | {"steps": self.steps})
        return {k: v if isinstance(v, int | float) else str(v) for k, v in settings}


class PretrainConfig(TrainConfig):
    """A pretraining run: in one pass or, if it names a `mix` or `wra_weight`, as in the paper.

    Validation fills in the settings of that recipe, and leaves those of the other None.
    """

    kind = "pretrain"

    data: Annotated[dict[str, MixedDataSettings], Field(min_length=1)]
    masking: Masking = Masking()
    one_pass: OnePassSettings | None = None
    wra_weight: NonNegativeFloat | None = None

    @model_validator(mode="after")
    def _one_recipe(self) -> Self:
        if self.wra_weight is None and not any(data.mix for data in self.data.values()):
            if self.examples_per_step < 2:
                raise ValueError("examples_per_step must be 2 or more, unless a mix is named.")
            self.one_pass = self.one_pass or OnePassSettings()
            given = self.masking.model_dump(exclude_unset=True)
            self.masking = Masking.model_validate({"words": MASKED_WORDS} | given)
        elif self.one_pass:
            raise ValueError(
                "one_pass cannot go with a mix or wra_weight, which train one objective a step. "
                "Remove one or the other."
            )
        else:
            if self.wra_weight is None:
                self.wra_weight = OBJECTIVES["wra"].weight
            self.data = {
                name: data.model_copy(update={"mix": data.mix or dict(PAPER_MIX)})
                for name, data in self.data.items()
            }
        return self

    def objective_weights(self, data_set: str) -> tuple[str, Mapping[str, float]]:
        """Return the dotted key that chooses a data set's objectives, and its value."""
        if self.one_pass:
            return "one_pass.weights", self.one_pass.weights
        return f"data.{data_set}.mix", self.data[data_set].mix or {}

    @property
    def data_by_name(self) -> Mapping[str, DataSettings]:
        return self.data

    def task_class(self, data_set: str) -> type[Pretraining]:
        return PRETRAINING_FORMATS[self.data[data_set].format]


class ProbeSettings(Section):
    """The keys under `probe`, which starts a model as a simple baseline on frozen features.

    Attributes:
        sentence_encoder: the hub id of a network whose text vectors are among the features.
        aligned: whether those of SigLIP's text tower are too, where the store is SigLIP's.
    """

    sentence_encoder: str | None = MINILM
    aligned: bool = True


class FinetuneConfig(TrainConfig):
    kind = "finetune"

    task: Annotated[SerializeAsAny[TaskSettings], BeforeValidator(task_settings)]
    data: DataSettings
    fusion: FusionSettings | None = None
    probe: ProbeSettings | None = None
    validate_every: NonNegativeInt = 500
    save_every: NonNegativeInt = 500

    @property
    def data_by_name(self) -> Mapping[str, DataSettings]:
        return {"data": self.data}

    def task_class(self, data_set: str = "data") -> type[DownstreamTask]:
        return TASKS[self.task.name]


def _dotted(values: dict[str, Any], prefix: str = "") -> Iterable[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
