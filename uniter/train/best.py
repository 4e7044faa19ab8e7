"""Keeping the weights that did best in validation, and publishing them as the run's model."""

import logging
import math
import shutil
from pathlib import Path
from typing import Any

from uniter.errors import UniterError
from uniter.files import atomic, read_json
from uniter.train.checkpoints import drop_old_checkpoints, list_checkpoints
from uniter.train.engine import Engine
from uniter.train.saver import ORIGIN, Saver
from uniter.train.seal import STATE, find_damage, seal

logger = logging.getLogger(__name__)


class Best:
    """Kept on disk as `folder/<step>`, so that a resumed run knows it. All ranks call together."""

    def __init__(self, folder: Path, engine: Engine, saver: Saver) -> None:
        self._folder, self._engine, self._saver = folder, engine, saver
        world = engine.world
        self._origin = world.gather(self._saved_origin() if world.is_main else None)[0]

    def consider(self, number: int, merit: float | None) -> None:
        if merit is None or math.isnan(merit):
            return
        # A resumed run meets steps again that it has judged before.
        if self._origin and not (merit > self._origin["merit"] and number > self._origin["step"]):
            return
        self._origin, weights = {"step": number, "merit": merit}, self._engine.weights()
        if self._engine.world.is_main:
            with atomic(self._folder / str(number)) as scratch:
                self._saver.model(scratch, weights, self._origin)
                seal(scratch)
            drop_old_checkpoints(self._folder, keep=1)

    def publish(self, model: Path, last_step: int) -> None:
        """The best weights; or the last, if none was ever judged."""
        world = self._engine.world
        if self._origin is None:
            weights = self._engine.weights()
            if world.is_main:
                self._saver.model(model, weights, {"step": last_step})
        elif world.is_main:
            logger.info("The weights after step %d did best in validation", self._origin["step"])
            best = _checked(self._folder / str(self._origin["step"]))
            (best / STATE).unlink(missing_ok=True)
            best.rename(model)
            shutil.rmtree(self._folder, ignore_errors=True)
        world.barrier()

    def _saved_origin(self) -> dict[str, Any] | None:
        if not (saved := list_checkpoints(self._folder)):
            return None
        origin = read_json(_checked(saved[-1]) / ORIGIN)
        drop_old_checkpoints(self._folder, keep=1)
        return origin


def _checked(best: Path) -> Path:
    if (best / STATE).exists() and (problem := find_damage(best)):
        raise UniterError(
            f"{problem} These weights did best in validation so far. Restore them; or move {best} "
            "away, and the run chooses among the steps still to come."
        )
    return best
