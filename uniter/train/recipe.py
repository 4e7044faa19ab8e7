"""Comparing a config with the record of the run that its output folder holds."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from uniter.data.store import Manifest
from uniter.train.config import TrainConfig
from uniter.train.inputs import data_sections

CONTENTS = {
    "examples": "holds other examples",
    "features": "holds other features of the run's images, or the same in another order",
    "checkpoint": "holds another start model",
    "tokenizer": "has another vocabulary",
}


def list_changes(record: dict[str, Any], config: TrainConfig, inputs: dict[str, str]) -> list[str]:
    """Describe each difference that changes what the run computes.

    A key that names files is compared by their content if both sides know it, and else by name.

    Args:
        inputs: what `identify_inputs` gives for the config.
    """
    before, now = _recorded_settings(record, config), config.recipe()
    known = record.get("inputs") or _inputs_of_an_older_run(record, config)
    outputs = record["config"]["output"], config.output
    changes = {}
    for key in before | now:
        old, new = before.get(key), now.get(key)
        if key in known and key in inputs:
            if known[key] != inputs[key]:
                place = " and ".join(new) if isinstance(new, list) else new or "the default"
                what = CONTENTS.get(key.rpartition(".")[2], "holds something else")
                changes[key] = f"{place} {what}" + (f" (the run had {old})" if old != new else "")
        elif old != new and _seen_from(outputs[0], old) != _seen_from(outputs[1], new):
            changes[key] = f"{old} there, {new} here"
    for section in data_sections(config):
        if f"{section}.examples" in changes:  # and so names other images
            changes.pop(f"{section}.features", None)
    return [f"{key}: {change}" for key, change in changes.items()]


def _recorded_settings(record: dict[str, Any], config: TrainConfig) -> dict[str, Any]:
    """Return the run's settings, with the default for any that uniter has gained since."""
    defaults = {}
    with suppress(ValidationError):  # the run is of another kind, as its keys will show
        defaults = type(config).model_validate(record["config"]).recipe()
    # Older runs kept facts about their data here too, under keys such as "SHA-256 of PATH".
    return defaults | {key: value for key, value in record["recipe"].items() if " " not in key}


def _inputs_of_an_older_run(record: dict[str, Any], config: TrainConfig) -> dict[str, str]:
    """Return what a record without `inputs` tells of them: it has hashes of the tables alone."""
    recipe, known = record["recipe"], {}
    for section, settings in data_sections(config).items():
        examples, features = f"{section}.examples", f"{section}.features"
        if digest := recipe.get(f"SHA-256 of {recipe.get(examples)}"):
            known[examples] = digest
        manifests = [recipe.get(f"manifest of {store}") for store in recipe.get(features, [])]
        if manifests != [Manifest.read(store).model_dump() for store in settings.features]:
            known[features] = "another"
    return known


def _seen_from(output: Any, value: Any) -> Any:
    """Make absolute paths relative to the output, so that a folder can move with all it holds."""
    if isinstance(value, list):
        return [_seen_from(output, item) for item in value]
    is_path = isinstance(value, str) and Path(value).is_absolute()
    return (os.path.relpath(value, output),) if is_path else value
