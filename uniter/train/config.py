"""A run's settings: a YAML file or preset, then `key=value` overrides. See docs/training.md."""

import difflib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from uniter.errors import UniterError
from uniter.objectives import wra
from uniter.ops.precision import Precision
from uniter.presets import find_config
from uniter.tasks.pretraining.source import Objective

Location = Annotated[Path, AfterValidator(lambda path: path.expanduser().resolve())]
Probability = Annotated[float, Field(ge=0, lt=1)]


class Section(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _name_unknown_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                close = difflib.get_close_matches(str(key), cls.model_fields, n=1)
                hint = (
                    f"Did you mean {close[0]!r}?"
                    if close
                    else f"Use {', '.join(cls.model_fields)}."
                )
                raise ValueError(f"unknown key {key!r}. {hint}")
        return values


class ModelSettings(Section):
    preset: str = "base"
    checkpoint: str | None = None
    from_scratch: bool = False
    tokenizer: str | None = None
    dropout: Probability = 0.1
    new_detector: bool = False

    @model_validator(mode="after")
    def _one_start(self) -> Self:
        if self.checkpoint and self.from_scratch:
            raise ValueError("give either checkpoint or from_scratch, not both.")
        return self


class OptimizerSettings(Section):
    learning_rate: PositiveFloat = 5e-5
    warmup: Annotated[float, Field(ge=0, le=1)] = 0.05
    betas: tuple[Probability, Probability] = (0.9, 0.98)
    eps: PositiveFloat = 1e-6
    weight_decay: NonNegativeFloat = 0.01
    max_grad_norm: PositiveFloat | None = 5.0


class DataSettings(Section):
    examples: Location
    features: Location
    mix: dict[Objective, NonNegativeFloat] = {"itm": 2, "mlm": 2, "mrfr": 1, "mrc_kl": 1}
    train_split: str = "train"
    validation_split: str | None = "val"

    @model_validator(mode="after")
    def _trains_something(self) -> Self:
        if not any(self.mix.values()):
            raise ValueError("mix gives no objective a weight above 0.")
        return self


class TrainConfig(Section):
    """What the loop needs, whatever the task."""

    output: Location
    steps: Annotated[int, Field(ge=1, le=100_000_000)]
    examples_per_step: Annotated[int, Field(ge=1, le=262_144)] = 400
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    model: ModelSettings = ModelSettings()
    optimizer: OptimizerSettings = OptimizerSettings()

    precision: Precision | None = None
    tokens_per_pack: PositiveInt = 24_576
    compile: bool | None = None
    deepspeed: str = "zero1"
    log_every: PositiveInt = 50
    validate_every: NonNegativeInt = 5000
    save_every: NonNegativeInt = 5000
    keep_checkpoints: PositiveInt = 2

    def recipe(self) -> dict[str, Any]:
        """The settings that decide what is computed, by dotted key. The rest decide only how."""
        how = {"output", "precision", "tokens_per_pack", "compile", "deepspeed"}
        how |= {"log_every", "validate_every", "save_every", "keep_checkpoints"}
        return dict(_dotted(self.model_dump(mode="json", exclude=how)))


class PretrainConfig(TrainConfig):
    data: Annotated[dict[str, DataSettings], Field(min_length=1)]
    max_wordpieces: PositiveInt = 60
    wra_weight: NonNegativeFloat = wra.WEIGHT


Config = TypeVar("Config", bound=TrainConfig)


def load_config(
    schema: type[Config], kind: str, source: str | Path, overrides: Iterable[str] = ()
) -> Config:
    """`source` is a YAML file, or the name of a preset in `configs/<kind>/`."""
    path = find_config(kind, source)
    values = _parse(path.read_bytes(), str(path))
    if not isinstance(values, dict):
        raise UniterError(f"{path} must hold `key: value` lines.")
    for override in overrides:
        _apply(override, values)
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        problems = "".join(f"\n  {_describe(problem)}" for problem in error.errors())
        raise UniterError(f"The config {source} has problems:{problems}") from error


def _apply(override: str, values: dict[str, Any]) -> None:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise UniterError(f"{override!r} is not an override. Write it as key=value.")
    *sections, last = key.split(".")
    for section in sections:
        # Changing one ratio of the default mix must keep the others.
        fresh = dict(DataSettings.model_fields["mix"].default) if section == "mix" else {}
        inner = values.get(section) or fresh
        if not isinstance(inner, dict):
            raise UniterError(f"Cannot set {key}: {section} is a single value, not a section.")
        values[section] = dict(inner)  # a copy, since YAML's anchors share one section among many
        values = values[section]
    # Plain values stay text for pydantic to read: to YAML, `output=007` is the number 7.
    is_yaml = text == "null" or text.startswith(("{", "["))
    values[last] = _parse(text, f"The override {override!r}") if is_yaml else text


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, where YAML would keep the last one without a word."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        for i, (key, _) in enumerate(node.value):
            if key.value in keys[:i]:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats the key {key.value}")
        return super().construct_mapping(node, deep)


def _parse(text: str | bytes, source: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        raise UniterError(f"{source} is not valid YAML: {error}") from error


def _describe(problem: Any) -> str:
    key = ".".join(str(part) for part in problem["loc"] if part != "[key]")
    message = re.sub(r"^Value error, ", "", problem["msg"])
    if problem["type"] == "missing":
        message = f"is missing. Add it to the file, or pass {key}=VALUE."
    return f"{key}: {message}" if key else message


def _dotted(values: dict[str, Any], prefix: str = "") -> Iterable[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
