"""A run's output folder, which belongs to one recipe and one set of processes at a time."""

import importlib.metadata
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from uniter.errors import UniterError
from uniter.files import is_disk_full, read_json, remove_leftovers, sha256, write_json
from uniter.train.checkpoints import list_checkpoints
from uniter.train.config import TrainConfig
from uniter.train.engine import World
from uniter.train.inputs import identify_inputs
from uniter.train.log import LOG
from uniter.train.not_finite import LIST
from uniter.train.recipe import list_changes

logger = logging.getLogger(__name__)

LIBRARIES = ("torch", "transformers", "accelerate", "deepspeed")


class Output:
    def __init__(self, config: TrainConfig) -> None:
        self.config, self.folder = config, config.output
        self.model, self.checkpoints = self.folder / "model", self.folder / "checkpoints"
        self.best = self.folder / "best"
        self._record = self.folder / "run.json"

    @cached_property
    def _inputs(self) -> dict[str, str]:
        return identify_inputs(self.config)

    def is_finished(self) -> bool:
        self._check_recipe()
        if finished := self.model.exists():
            logger.warning("This run has finished already. Its model is in %s", self.model)
            with suppress(OSError):
                self.best.rmdir()  # left empty by a kill just after its weights became the model
        return finished

    def _check_recipe(self) -> None:
        """Refuse to build on, or write over, what another recipe has saved."""
        if not (self.model.exists() or any(map(list_checkpoints, (self.checkpoints, self.best)))):
            return
        if not self._record.is_file():
            raise UniterError(
                f"{self.folder} holds a model but no run.json. Choose another output."
            )
        if changes := list_changes(self.read_record(), self.config, self._inputs):
            listed = "".join(f"\n  {change}" for change in changes)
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
        for name in (self.model.name, self._record.name, LOG, LIST):
            remove_leftovers(self.folder, name)
        remove_leftovers(self.checkpoints)
        remove_leftovers(self.best)

    def read_record(self) -> dict[str, Any]:
        """Return the folder's run.json, or an empty dict if there is none."""
        return read_json(self._record) if self._record.is_file() else {}

    def write_record(self, world: World, facts: dict[str, Any]) -> None:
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
            "checkpoint_sha256": sha256(start) if start.is_file() else None,
            "versions": {name: importlib.metadata.version(name) for name in LIBRARIES},
            "recipe": self.config.recipe(),
            "inputs": self._inputs,
            "config": self.config.model_dump(mode="json"),
        }
        write_json(self._record, record)
