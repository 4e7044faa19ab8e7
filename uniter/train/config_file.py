"""Reads a run's settings from a YAML file or preset, and applies `key=value` overrides."""

import logging
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar

import yaml
from pydantic import ValidationError

from uniter.config import find_config
from uniter.errors import UniterError
from uniter.train.config import PAPER_MIX, TrainConfig

logger = logging.getLogger(__name__)

# The plain values that are not left as text. A number must read back as it was written.
_PLAIN_VALUES = {
    "null": r"|~|null|Null|NULL",
    "merge": r"<<",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"0|-?[1-9]\d*",
    "float": r"-?(0|[1-9]\d*)\.(0|\d*[1-9]|\d*[eE][-+]\d+)",
}


def load_config[Config: TrainConfig](
    schema: type[Config], source: str | Path, overrides: Iterable[str] = ()
) -> Config:
    """Read a YAML file, or a preset in `configs/<schema.kind>/`, and apply the overrides."""
    path = find_config(schema.kind, source)
    values = parse_yaml(path.read_bytes(), str(path))
    if not isinstance(values, dict):
        raise UniterError(f"{path} must hold `key: value` lines.")
    overrides = list(overrides)
    if any(re.match(r"(steps|epochs)=(?!null$)", override) for override in overrides):
        # Either takes the place of the file's length, whichever way that is given.
        values = {key: value for key, value in values.items() if key not in ("steps", "epochs")}
    applied: dict[str, str] = {}
    for override in overrides:
        _apply(override, values)
        if applied.get(key := override.partition("=")[0], override) != override:
            logger.warning("%s takes the place of the earlier %s", override, applied[key])
        applied[key] = override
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
        # Changing one ratio of the paper's mix must keep the others.
        fresh = dict(PAPER_MIX) if section == "mix" else {}
        inner = values.get(section) or fresh
        if section == "task" and isinstance(inner, str):
            inner = {"name": inner}
        if section == "lora" and inner in (True, "true", "false"):
            inner = {}
        if not isinstance(inner, dict):
            raise UniterError(f"Cannot set {key}: {section} is a single value, not a section.")
        values[section] = dict(inner)  # a copy, since YAML's anchors share one section among many
        values = values[section]
    # Plain values stay text for pydantic to read: to YAML, `output=007` is the number 7.
    is_yaml = text == "null" or text.startswith(("{", "["))
    values[last] = parse_yaml(text, f"The override {override!r}") if is_yaml else text


class _Loader(yaml.SafeLoader):
    """A YAML loader that refuses repeated keys, and leaves doubtful values as text for pydantic.

    YAML 1.1 would keep the last of two keys, and read 0400 as 256, 1:30 as 90 and `no` as false.
    """

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        None: [
            (f"tag:yaml.org,2002:{kind}", re.compile(rf"({pattern})\Z", re.ASCII))
            for kind, pattern in _PLAIN_VALUES.items()
        ]
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        for i, (key, _) in enumerate(node.value):
            if key.value in keys[:i]:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats the key {key.value}")
        return super().construct_mapping(node, deep)


def parse_yaml(text: str | bytes, source: str) -> Any:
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
