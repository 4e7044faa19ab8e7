"""A run's output folder, which belongs to one recipe and one set of processes at a time.

A recipe is the settings and the input files that decide what a run computes.
"""

import importlib.metadata
import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from filelock import BaseFileLock, FileLock, Timeout
from pydantic import ValidationError

from uniter.config import find_config
from uniter.data.cache import LARGE, shared_table
from uniter.data.examples import ExampleTable, canonical_split
from uniter.data.image_keys import match_keys
from uniter.data.store import FeatureStore, Manifest
from uniter.errors import UniterError
from uniter.files import is_disk_full, read_json, remove_leftovers, sha256, write_json
from uniter.loading.parts import load_tokenizer, start_source
from uniter.model.checkpoint import model_files
from uniter.train.checkpoints import list_checkpoints
from uniter.train.config import DataSettings, TrainConfig
from uniter.train.engine import World
from uniter.train.log import LOG, NOT_FINITE

logger = logging.getLogger(__name__)

# By the first rules, a split called "Training" is not `train`, labels are compared as written and
# answers by VQA's official rule, rare answers are left out, and a head never gains a label.
FIRST_RULES, CURRENT_RULES = 1, 2

LIBRARIES = ("torch", "transformers", "accelerate", "deepspeed")
CHANGED_CONTENT = {
    "examples": "holds other examples",
    "features": "holds other features of the run's images, or the same in another order",
    "checkpoint": "holds another start model",
    "tokenizer": "has another vocabulary",
}


class Output:
    """The paths in a run's output folder, its lock, and its record, `run.json`."""

    def __init__(self, config: TrainConfig) -> None:
        self.config, self.folder = config, config.output
        self.model, self.checkpoints = self.folder / "model", self.folder / "checkpoints"
        self.best, self._record = self.folder / "best", self.folder / "run.json"

    @cached_property
    def _inputs(self) -> dict[str, str]:
        return identify_inputs(self.config)

    def has_weights(self) -> bool:
        return self.model.exists() or any(map(list_checkpoints, (self.checkpoints, self.best)))

    def data_rules(self) -> int:
        """Return the rules for reading data that a run here began with, and so must end with."""
        record = self.read_record() if self.has_weights() else {}
        return record.get("data_rules", FIRST_RULES) if record else CURRENT_RULES

    def is_finished(self) -> bool:
        """Return whether the model is there. Weights of another recipe are an error."""
        if self.has_weights():
            self._check_recipe()
        if finished := self.model.exists():
            logger.warning("This run has finished already. Its model is in %s", self.model)
            with suppress(OSError):
                self.best.rmdir()  # left empty by a kill just after its weights became the model
        return finished

    def _check_recipe(self) -> None:
        if not self._record.is_file():
            raise UniterError(
                f"{self.folder} holds a model but no run.json. Choose another output."
            )
        if changes := _find_changes(self.read_record(), self.config, self._inputs):
            listed = "".join(f"\n  {key}: {change}" for key, change in changes.items())
            raise UniterError(
                f"{self.folder} holds a run with other settings or data. Choose another output, "
                f"or undo these changes to resume it:{listed}"
            )

    @contextmanager
    def claim(self, world: World) -> Iterator[None]:
        """Lock the folder, clear away what a killed run left, and explain a full disk."""
        lock = FileLock(self.folder / ".lock", blocking=False)
        try:
            if world.is_main:
                self._lock(lock)
            world.barrier()
            yield
        except Exception as error:
            if not is_disk_full(error):
                raise
            saved = list_checkpoints(self.checkpoints)
            resumes = f"resumes from {saved[-1]}" if saved else "starts again"
            raise UniterError(
                f"There is no room to write the run in {self.folder} ({error}). All that was "
                f"saved before is whole. Make room and run the same command: it {resumes}."
            ) from error
        finally:
            lock.release()

    def _lock(self, lock: BaseFileLock) -> None:
        try:
            lock.acquire()
        except Timeout as error:
            raise UniterError(
                f"Another run is using {self.folder}. Wait for it, or choose another output."
            ) from error
        for name in (self.model.name, self._record.name, LOG, NOT_FINITE):
            remove_leftovers(self.folder, name)
        remove_leftovers(self.checkpoints)
        remove_leftovers(self.best)

    def read_record(self) -> dict[str, Any]:
        """Return the folder's run.json, or an empty dict if there is none."""
        return read_json(self._record) if self._record.is_file() else {}

    def write_record(self, world: World, facts: dict[str, Any]) -> None:
        """Write run.json, with `facts` among the fields that every run has."""
        if not world.is_main:
            return
        start = Path(self.config.model.checkpoint or "")
        record = {
            "engine": "plain" if world.zero_stage is None else "deepspeed",
            "world_size": world.size,
            "zero_stage": world.zero_stage,
            "device": world.device.type,
            "precision": world.precision,
            **facts,
            "data_rules": self.data_rules(),
            "checkpoint_sha256": sha256(start) if start.is_file() else None,
            "versions": {name: importlib.metadata.version(name) for name in LIBRARIES},
            "recipe": self.config.recipe(),
            "inputs": self._inputs,
            "config": self.config.model_dump(mode="json"),
        }
        write_json(self._record, record)


def identify_inputs(config: TrainConfig) -> dict[str, str]:
    """Hash what each dotted key of the config names for the run to read, wherever that lies."""
    hashes = {}
    readers = {"checkpoint": _start_weights, "preset": _start_sizes, "tokenizer": _start_words}
    for key, read in readers.items():
        with suppress(UniterError, OSError):  # a finished run needs its start model no more
            if content := read(config):
                text = json.dumps(content, sort_keys=True)
                hashes[f"model.{key}"] = xxhash.xxh3_128_hexdigest(text.encode())
    for key, value in getattr(config, "task", ()):
        if isinstance(value, Path) and value.is_file():
            hashes[f"task.{key}"] = sha256(value)
    for section, settings in _data_sections(config).items():
        table = ExampleTable(settings.examples)
        stores = (_identify_store(FeatureStore(f), table, settings) for f in settings.features)
        hashes |= {f"{section}.examples": table.digest, f"{section}.features": " ".join(stores)}
    return hashes


def _start_weights(config: TrainConfig) -> object:
    source = start_source(config.model, config.has_features)
    return source and list(map(sha256, model_files(source)))


def _start_sizes(config: TrainConfig) -> object:
    is_used = not start_source(config.model, config.has_features)
    return is_used and read_json(find_config("model", config.model.preset))


def _start_words(config: TrainConfig) -> object:
    tokenizer = load_tokenizer(config.model) if config.has_features else None
    return tokenizer and [tokenizer.get_vocab(), getattr(tokenizer, "do_lower_case", None)]


def _identify_store(store: FeatureStore, table: ExampleTable, settings: DataSettings) -> str:
    """Hash the images that the run reads, so that the store may gain others meanwhile."""
    named = map(canonical_split, [*settings.train_split, settings.validation_split or ""])
    splits = sorted(set(named).intersection(table.splits))

    def hash_images() -> pa.Table:
        names = pc.unique(table.column("images", table.rows(splits)).flatten())
        rows = match_keys(names, store.keys, table.image_names)
        # Their order in the store decides the order of training.
        used, places = np.unique(rows, return_inverse=True)
        manifest = json.dumps(store.manifest.model_dump(), sort_keys=True)
        digest = xxhash.xxh3_128(manifest.encode() + places.astype("<i8").tobytes())
        for values in (*store.checksums.values(), store.sizes):
            digest.update(values[used[used >= 0]].tobytes())
        return pa.table({"hash": [digest.hexdigest()]})

    facts = table.digest, splits, store.version, store.manifest.model_dump()
    return shared_table("identities", facts, hash_images, len(store) >= LARGE)["hash"][0].as_py()


def _data_sections(config: Any) -> dict[str, DataSettings]:
    """Return each data set by its dotted key."""
    if isinstance(config.data, dict):
        return {f"data.{name}": settings for name, settings in config.data.items()}
    return {"data": config.data}


def _find_changes(
    record: dict[str, Any], config: TrainConfig, hashes: dict[str, str]
) -> dict[str, str]:
    """Describe, by dotted key, how a config and the hashes of its inputs differ from a record.

    A key that names files is compared by their content if both sides know it, and else by name.
    """
    old_settings, new_settings = _recorded_settings(record, config), config.recipe()
    old_hashes = record.get("inputs") or _hashes_of_an_older_run(record, config)
    old_output, changes = record["config"]["output"], {}
    for key in old_settings | new_settings:
        old, new = old_settings.get(key), new_settings.get(key)
        if key in old_hashes and key in hashes:
            if old_hashes[key] != hashes[key]:
                place = " and ".join(new) if isinstance(new, list) else new or "the default"
                what = CHANGED_CONTENT.get(key.rpartition(".")[2], "holds something else")
                changes[key] = f"{place} {what}" + (f" (the run had {old})" if old != new else "")
        elif old != new and _relative_to(old_output, old) != _relative_to(config.output, new):
            changes[key] = f"{old} there, {new} here"
    for section in _data_sections(config):
        if f"{section}.examples" in changes:  # and so names other images
            changes.pop(f"{section}.features", None)
    return changes


def _recorded_settings(record: dict[str, Any], config: TrainConfig) -> dict[str, Any]:
    """Return the run's settings, with the default for any that uniter has gained since."""
    defaults = {}
    with suppress(ValidationError):  # the run is of another kind, as its keys will show
        defaults = type(config).model_validate(record["config"]).recipe()
    # Runs of 0.1.0 kept facts about their data here too, under keys such as "SHA-256 of PATH".
    return defaults | {key: value for key, value in record["recipe"].items() if " " not in key}


def _hashes_of_an_older_run(record: dict[str, Any], config: TrainConfig) -> dict[str, str]:
    """Return what a record of 0.1.0 tells of its inputs: tables' hashes and stores' manifests."""
    recipe, hashes = record["recipe"], {}
    for section, settings in _data_sections(config).items():
        examples, features = f"{section}.examples", f"{section}.features"
        if digest := recipe.get(f"SHA-256 of {recipe.get(examples)}"):
            hashes[examples] = digest
        manifests = [recipe.get(f"manifest of {store}") for store in recipe.get(features, [])]
        if manifests != [Manifest.read(store).model_dump() for store in settings.features]:
            hashes[features] = "another"
    return hashes


def _relative_to(output: Any, value: Any) -> Any:
    """Make absolute paths relative to the output, so that a folder can move with all it holds."""
    if isinstance(value, list):
        return [_relative_to(output, item) for item in value]
    is_path = isinstance(value, str) and Path(value).is_absolute()
    return (os.path.relpath(value, output),) if is_path else value
