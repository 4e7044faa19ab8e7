"""Writing and reading the weights of a run: its checkpoints, its best model and its final one.

A checkpoint is a folder of plain safetensors, with a manifest of their checksums. It is named after
its step, and gets that name only once it is whole.
"""

import copy
import hashlib
import json
import logging
import math
import shutil
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from uniter.errors import UniterError
from uniter.files import (
    atomic,
    check_format_version,
    read_json,
    remove_leftovers,
    sha256,
    write_json,
)
from uniter.loading.card import write_card
from uniter.loading.processor_file import write_processor_file
from uniter.train.engine import Engine, TrainingState, World
from uniter.train.engine.flat import Tensors
from uniter.train.lora import adapter_scales, adapter_weights, merged

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
WEIGHTS, MOMENTS, ADAPTERS = "model.safetensors", "optimizer.safetensors", "lora.safetensors"
MANIFEST, ORIGIN = "state.json", "training.json"


class Progress(NamedTuple):
    """How far a run has come: its last step, and whether that step has yet to be validated."""

    step: int = 0
    owes_validation: bool = False


class Saver:
    """A writer of folders for `from_pretrained`, with weights that come from an engine."""

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None) -> None:
        self._config: Any = copy.deepcopy(model.config)
        self._config.architectures, self._config.dtype = [type(model).__name__], torch.float32
        self._tokenizer, self._adapter_scales = tokenizer, adapter_scales(model)

    def write(self, folder: Path, weights: Tensors) -> None:
        self._config.save_pretrained(folder)
        write_processor_file(folder)
        if self._tokenizer:
            self._tokenizer.save_pretrained(folder)
        _save_tensors(merged(weights, self._adapter_scales), folder / WEIGHTS)

    def write_with_card(self, folder: Path, weights: Tensors, origin: dict[str, Any]) -> None:
        """Write a model to publish. `origin` has its step, and its validation score if any."""
        self.write(folder, weights)
        write_json(folder / ORIGIN, origin)
        write_card(folder, self._config)


class Checkpoints:
    """The checkpoints that a run resumes from, each of which `from_pretrained` reads too.

    All ranks must call each method together. Only the main rank writes.
    """

    def __init__(self, folder: Path, world: World, saver: Saver, keep: int) -> None:
        self._folder, self._world, self._saver, self._keep = folder, world, saver, keep
        self._saved_step = 0

    def save(self, engine: Engine, progress: Progress) -> None:
        """Write `folder/<step>`, and drop older checkpoints. No rank returns before it is whole."""
        if progress.step == self._saved_step:
            return
        state = engine.state()
        if self._world.is_main:
            with atomic(self._folder / str(progress.step)) as scratch:
                self._saver.write(scratch, state.weights)
                _save_tensors(state.moments, scratch / MOMENTS)
                if adapters := adapter_weights(state.weights):
                    _save_tensors(adapters, scratch / ADAPTERS)
                _write_manifest(
                    scratch,
                    updates=state.updates,
                    loss_scale=state.loss_scale,
                    good_steps=state.good_steps,
                    owes_validation=progress.owes_validation,
                )
            _drop_old_checkpoints(self._folder, self._keep)
        self._world.barrier()
        self._saved_step = progress.step

    def resume(self) -> tuple[TrainingState | None, Progress]:
        """Read the newest checkpoint that is whole, if the run has any."""
        path = self._world.on_main(self._find_newest_whole)
        if path is None:
            return None, Progress()
        logger.info("Resuming from %s", path)
        self._saved_step, fields = int(path.name), read_json(path / MANIFEST)
        weights, moments = load_file(path / WEIGHTS), load_file(path / MOMENTS)
        weights |= load_file(path / ADAPTERS) if ADAPTERS in fields["sha256"] else {}
        state = TrainingState(
            weights, moments, fields["updates"], fields["loss_scale"], fields["good_steps"]
        )
        return state, Progress(self._saved_step, fields["owes_validation"])

    def _find_newest_whole(self) -> Path | None:
        damaged: dict[Path, str] = {}
        for path in reversed(list_checkpoints(self._folder)):
            if problem := find_damage(path):
                damaged[path] = problem
                continue
            for newer, problem in damaged.items():
                logger.warning("%s That checkpoint is now %s", problem, _set_aside(newer))
            _drop_old_checkpoints(self._folder, self._keep)
            return path
        if damaged:
            # They keep their names, or the same command would next start from nothing.
            problems = "".join(f"\n  {problem}" for problem in damaged.values())
            raise UniterError(
                f"No checkpoint in {self._folder} is whole. Restore one, or choose another output "
                f"to start again:{problems}"
            )
        return None


class BestModel:
    """The weights that did best in validation, kept as `folder/<step>` for a run that resumes.

    All ranks must call each method together.
    """

    def __init__(self, folder: Path, engine: Engine, saver: Saver) -> None:
        self._folder, self._engine, self._saver = folder, engine, saver
        self._origin = engine.world.on_main(self._read_origin)

    def save_if_better(self, step: int, validation_score: float | None) -> None:
        if validation_score is None or math.isnan(validation_score):
            return
        # A resumed run validates steps again that it has seen before.
        best = self._origin
        if best and (validation_score <= best["merit"] or step <= best["step"]):
            return
        self._origin, weights = {"step": step, "merit": validation_score}, self._engine.weights()
        if self._engine.world.is_main:
            with atomic(self._folder / str(step)) as scratch:
                self._saver.write_with_card(scratch, weights, self._origin)
                _write_manifest(scratch)
            _drop_old_checkpoints(self._folder, keep=1)

    def publish(self, model: Path, last_step: int) -> None:
        """Make `model` the folder of the best weights, or of the last if none had a score."""
        world = self._engine.world
        if self._origin is None:
            weights = self._engine.weights()
            if world.is_main:
                with atomic(model) as scratch:
                    self._saver.write_with_card(scratch, weights, {"step": last_step})
        elif world.is_main:
            logger.info("The weights after step %d did best in validation", self._origin["step"])
            best = self._folder / str(self._origin["step"])
            self._check(best)
            (best / MANIFEST).unlink(missing_ok=True)
            best.rename(model)
            shutil.rmtree(self._folder, ignore_errors=True)
        world.barrier()

    def _read_origin(self) -> dict[str, Any] | None:
        if not (saved := list_checkpoints(self._folder)):
            return None
        self._check(saved[-1])
        _drop_old_checkpoints(self._folder, keep=1)
        return read_json(saved[-1] / ORIGIN)

    def _check(self, best: Path) -> None:
        # A kill in the middle of `publish` leaves it without its manifest.
        if (best / MANIFEST).exists() and (problem := find_damage(best)):
            raise UniterError(
                f"{problem} These weights did best in validation so far. Restore them; or move "
                f"{best} away, and the run chooses among the steps still to come."
            )


def list_checkpoints(folder: Path) -> list[Path]:
    """Return the checkpoints in a folder, oldest first."""
    return sorted((p for p in folder.glob("*") if p.name.isdigit()), key=lambda p: int(p.name))


def _drop_old_checkpoints(folder: Path, keep: int) -> None:
    for old in list_checkpoints(folder)[:-keep]:
        # Renamed first, so that a half-deleted checkpoint never has a step's name.
        old.rename(old.with_name(f".{old.name}.old.partial"))
    remove_leftovers(folder)


def _set_aside(path: Path) -> Path:
    names = (path.with_name(f"{path.name}.damaged-{number}") for number in count(1))
    return path.rename(next(name for name in names if not name.exists()))


def _save_tensors(tensors: Tensors, path: Path) -> None:
    save_file(tensors, path, metadata={"format": "pt"})
    # safetensors makes a file that only its owner can read, whatever the folder allows.
    path.chmod(path.parent.stat().st_mode & 0o666)


def _write_manifest(folder: Path, **fields: Any) -> None:
    """Record `fields` with the checksum of each file in the folder, and a checksum of all that."""
    checksums = {file.name: sha256(file) for file in sorted(folder.iterdir())}
    fields = {"format_version": FORMAT_VERSION, **fields, "sha256": checksums}
    write_json(folder / MANIFEST, fields | {"own_sha256": _checksum(fields)})


def find_damage(folder: Path) -> str | None:
    """Describe the first file that does not match the manifest. A newer format is an error."""
    problem = "{} is missing, cut off or damaged."
    if (checksums := _read_checksums(folder)) is None:
        return problem.format(folder / MANIFEST)
    for name, checksum in checksums.items():
        if not (folder / name).is_file() or sha256(folder / name) != checksum:
            return problem.format(folder / name)
    return None


def _read_checksums(folder: Path) -> dict[str, str] | None:
    """Return each file's checksum, or None if the manifest itself is damaged."""
    try:
        fields = read_json(folder / MANIFEST)
    except (UniterError, FileNotFoundError):
        return None
    version = fields.get("format_version") if isinstance(fields, dict) else None
    if not isinstance(version, int) or version < 1:
        return None
    check_format_version(folder, version, FORMAT_VERSION)
    return fields["sha256"] if fields.pop("own_sha256", None) == _checksum(fields) else None


def _checksum(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()
