"""TensorBoard's event file. Its own writer has a thread, where a full disk is a traceback."""

import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter


class EventFile:
    """TensorBoard hides older files' events from `first_step` on."""

    def __init__(self, folder: Path, first_step: int) -> None:
        folder.mkdir(exist_ok=True)
        self._path = folder / f"events.out.tfevents.{time.time():.6f}"
        self._append(first_step, file_version="brain.Event:2")
        self._append(first_step, session_log=SessionLog(status=SessionLog.START))

    def add(self, step: int, scalars: dict[str, float]) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        self._append(step, summary=Summary(value=values))

    def _append(self, step: int, **fields: Any) -> None:
        event = Event(wall_time=time.time(), step=step, **fields)
        with self._path.open("ab") as file:
            RecordWriter(file).write(event.SerializeToString())
