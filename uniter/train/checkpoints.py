"""Checkpoints: plain safetensors with checksums, which appear only once they are whole."""

import logging
from itertools import count
from pathlib import Path
from typing import NamedTuple

from safetensors.torch import load_file

from uniter.errors import UniterError
from uniter.files import atomic, read_json, remove_leftovers
from uniter.train.engine import Engine, TrainingState, World
from uniter.train.saver import WEIGHTS, Saver, save_tensors
from uniter.train.seal import STATE, find_damage, seal

logger = logging.getLogger(__name__)

MOMENTS = "optimizer.safetensors"


class Progress(NamedTuple):
    """`owes_validation` if a signal cut short the validation after `step`."""

    step: int = 0
    owes_validation: bool = False


class Checkpoints:
    """Each is `folder/<step>`, and a model too: `from_pretrained` reads it.

    All ranks call together, and only the main one writes.
    """

    def __init__(self, folder: Path, world: World, saver: Saver, keep: int) -> None:
        self._folder, self._world, self._saver, self._keep = folder, world, saver, keep
        self._saved_step = 0

    def resume(self) -> tuple[TrainingState | None, Progress]:
        """From the newest checkpoint that is whole."""
        path = self._world.gather(self._choose() if self._world.is_main else None)[0]
        if path is None:
            return None, Progress()
        logger.info("Resuming from %s", path)
        self._saved_step, fields = int(path.name), read_json(path / STATE)
        tensors = load_file(path / WEIGHTS), load_file(path / MOMENTS)
        state = TrainingState(
            *tensors, fields["updates"], fields["loss_scale"], fields.get("good_steps")
        )
        return state, Progress(self._saved_step, fields.get("owes_validation", False))

    def save(self, engine: Engine, progress: Progress) -> None:
        """No rank returns before the checkpoint is whole."""
        if progress.step == self._saved_step:
            return
        state = engine.state()
        if self._world.is_main:
            with atomic(self._folder / str(progress.step)) as scratch:
                self._saver.write(scratch, state.weights)
                save_tensors(state.moments, scratch / MOMENTS)
                seal(
                    scratch,
                    updates=state.updates,
                    loss_scale=state.loss_scale,
                    good_steps=state.good_steps,
                    owes_validation=progress.owes_validation,
                )
            drop_old_checkpoints(self._folder, self._keep)
        self._world.barrier()
        self._saved_step = progress.step

    def _choose(self) -> Path | None:
        damaged: dict[Path, str] = {}
        for path in reversed(list_checkpoints(self._folder)):
            if problem := find_damage(path):
                damaged[path] = problem
                continue
            for other, problem in damaged.items():
                logger.warning("%s That checkpoint is now %s", problem, _set_aside(other))
            drop_old_checkpoints(self._folder, self._keep)
            return path
        if damaged:
            # They keep their names: else the same command would next start from nothing.
            problems = "".join(f"\n  {problem}" for problem in damaged.values())
            raise UniterError(
                f"No checkpoint in {self._folder} is whole. Restore one, or choose another output "
                f"to start again:{problems}"
            )
        return None


def list_checkpoints(folder: Path) -> list[Path]:
    """Oldest first. Each is named after the number of steps taken."""
    return sorted((p for p in folder.glob("*") if p.name.isdigit()), key=lambda p: int(p.name))


def drop_old_checkpoints(folder: Path, keep: int) -> None:
    for old in list_checkpoints(folder)[:-keep]:
        # Renamed first, so that a half-deleted checkpoint never has a step's name.
        old.rename(old.with_name(f".{old.name}.old.partial"))
    remove_leftovers(folder)


def _set_aside(path: Path) -> Path:
    names = (path.with_name(f"{path.name}.damaged-{number}") for number in count(1))
    return path.rename(next(name for name in names if not name.exists()))
