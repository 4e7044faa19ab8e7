"""Keeping the weights that did best in validation, and publishing them as the run's model."""

import logging
import shutil
from pathlib import Path

from uniter.files import read_json
from uniter.train.checkpoints import drop_old_checkpoints, list_checkpoints
from uniter.train.engine import Engine
from uniter.train.saver import ORIGIN, Saver

logger = logging.getLogger(__name__)


class Best:
    """Kept on disk as `folder/<step>`, so that a resumed run knows it. All ranks call together."""

    def __init__(self, folder: Path, engine: Engine, saver: Saver) -> None:
        self._folder, self._engine, self._saver = folder, engine, saver
        saved = [read_json(path / ORIGIN) for path in list_checkpoints(folder)]
        self._origin = engine.world.gather(saved[-1] if saved else None)[0]

    def consider(self, number: int, merit: float | None) -> None:
        # A resumed run meets steps again that it has judged before.
        if merit is None or (
            self._origin and not (merit > self._origin["merit"] and number > self._origin["step"])
        ):
            return
        self._origin, weights = {"step": number, "merit": merit}, self._engine.weights()
        if self._engine.world.is_main:
            self._saver.model(self._folder / str(number), weights, self._origin)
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
            (self._folder / str(self._origin["step"])).rename(model)
            shutil.rmtree(self._folder)
        world.barrier()
