"""A run's progress, as a bar, in `log.jsonl` and TensorBoard, and for trackers and a callback."""

import json
import math
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any, NoReturn

import numpy as np
import torch
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from tqdm import tqdm

from uniter.data.packing import Step
from uniter.errors import UniterError
from uniter.files import atomic
from uniter.train.checkpoints import Progress
from uniter.train.engine import StepReport, World

LOG, NOT_FINITE = "log.jsonl", "not-finite.jsonl"
MAX_UNREAD_STEPS = 100
MAX_IDS_SHOWN = 8

# It is given a line of `log.jsonl`, and returns True to end the run.
type Callback = Callable[[dict[str, Any]], object]


class RunLog:
    """The log of a run. All ranks must make the same calls, and only the main one writes.

    Steps' reports stay on the device until they are needed, so that recording one never waits.
    Reading them raises an error if a loss or gradient was not finite.

    Attributes:
        ends_early: whether the callback has asked for that. It is the same on all ranks.
    """

    def __init__(
        self,
        world: World,
        folder: Path,
        start: Progress,
        steps: int,
        trackers: Sequence[Any] = (),
        callback: Callback | None = None,
    ) -> None:
        self._world, self._folder = world, folder
        self._trackers, self._callback, self.ends_early = trackers, callback, False
        self._events = folder / "tensorboard" / f"events.out.tfevents.{time.time():.6f}"
        self._unread: list[tuple[int, Step, StepReport]] = []
        self._series: dict[str, list[float]] = defaultdict(list)
        self._counts: Counter[str] = Counter()
        self._latest_losses: dict[str, str] = {}
        self._number, self._learning_rate = start.step, 0.0
        if world.is_main:
            self._rewind(start)
        self._bar = tqdm(
            initial=start.step, total=steps, unit="step", mininterval=1, disable=not world.is_main
        )
        self.start_clock()

    def close(self) -> None:
        self._bar.close()

    def start_clock(self) -> None:
        """Measure speeds from now on, so as to leave out validation and saving."""
        self._started = time.perf_counter()

    def record_step(self, number: int, step: Step, rate: float, report: StepReport) -> None:
        self._number, self._learning_rate = number, rate
        self._unread.append((number, replace(step, packs=[]), report))
        self._counts.update(examples=step.examples, tokens=step.tokens)
        self._bar.update()
        if len(self._unread) >= MAX_UNREAD_STEPS:
            self._read_reports()

    def record_validation(self, number: int, scores: dict[str, float]) -> None:
        if scores and self._world.is_main:
            tqdm.write(f"\nValidation after step {number}\n{score_table(scores)}", sys.stderr)
        self.ends_early |= self._world.on_main(lambda: self._write(number, "validation", scores))

    def flush(self) -> None:
        """Write the means since the last line, if there have been steps."""
        if self._unread:
            self._read_reports()
        if not self._series:
            return
        seconds = time.perf_counter() - self._started
        values = {name: fmean(self._series[name]) for name in sorted(self._series)} | {
            "learning_rate": self._learning_rate,
            "tokens_per_second": self._counts["tokens"] / seconds,
            "examples_per_second": self._counts["examples"] / seconds,
        }
        if self._world.precision == "fp16":
            values["skipped_steps"] = self._counts["skipped"]
        self._series.clear()
        self._counts.clear()
        self.ends_early |= self._world.on_main(lambda: self._write(self._number, "train", values))
        self._latest_losses |= {k.split("/")[-2]: f"{v:.3g}" for k, v in values.items() if "/" in k}
        speed = {"tokens/s": f"{values['tokens_per_second']:,.0f}"}
        self._bar.set_postfix(speed | self._latest_losses, refresh=False)
        self.start_clock()

    def _read_reports(self) -> None:
        unread, self._unread = self._unread, []
        reports = [report for *_, report in unread]
        parts = torch.stack([loss for report in reports for loss in report.losses.values()])
        sums = iter(self._world.sum(parts).tolist())
        norms = torch.stack([report.gradient_norm for report in reports]).tolist()
        scales = torch.stack([report.loss_scale for report in reports]).tolist()
        for (number, step, report), norm, scale in zip(unread, norms, scales, strict=True):
            values = {f"{step.source}/{name}/loss": next(sums) for name in report.losses}
            if math.isfinite(norm) or scale == 1:
                values["gradient_norm"] = norm
            else:  # an overflowing gradient is how fp16's loss scale finds its level
                self._counts["skipped"] += 1
            if not all(map(math.isfinite, values.values())):
                self._raise_not_finite(number, step)
            for name, value in values.items():
                self._series[name].append(value)

    def _raise_not_finite(self, number: int, step: Step) -> NoReturn:
        """List the step's sequences in a file, and raise an error that names the first few."""
        sequences, listing = step.names(), self._folder / NOT_FINITE
        if self._world.is_main:
            with atomic(listing) as scratch:
                lines = (json.dumps({"step": number} | sequence) + "\n" for sequence in sequences)
                scratch.write_text("".join(lines))
        self._world.barrier()
        ids = list(dict.fromkeys(repr(sequence["id"]) for sequence in sequences))
        more = f" and {len(ids) - MAX_IDS_SHOWN} more" if len(ids) > MAX_IDS_SHOWN else ""
        precision = ", or use precision=bf16 or fp32" if self._world.precision == "fp16" else ""
        raise UniterError(
            f"Step {number}, on {step.source}, gave a loss or gradient that is not finite. It "
            "changed no weight, and nothing has been saved since. Its examples are "
            f"{', '.join(ids[:MAX_IDS_SHOWN])}{more}: {listing} lists them with their images. Look "
            f"for bad data with `uniter check`, or lower optimizer.learning_rate{precision}."
        )

    def _write(self, number: int, kind: str, values: dict[str, float]) -> bool:
        """Send a line to all its readers, and return whether the callback ends the run."""
        if not values:
            return False
        line = {"step": number, "kind": kind} | values
        with (self._folder / LOG).open("a") as file:
            print(json.dumps(line), file=file)
        tagged = {f"{kind}/{name}": value for name, value in values.items()}
        scalars = [Summary.Value(tag=tag, simple_value=value) for tag, value in tagged.items()]
        self._write_event(number, summary=Summary(value=scalars))
        for tracker in self._trackers:
            tracker.log(tagged, step=number)
        answer = self._callback(line) if self._callback else None
        # Other true values come by chance, such as the count that `file.write` returns.
        return answer is True or answer is np.True_

    def _write_event(self, number: int, **fields: Any) -> None:
        # TensorBoard's own writer has a thread, in which a full disk would be a traceback.
        event = Event(wall_time=time.time(), step=number, **fields)
        with self._events.open("ab") as file:
            RecordWriter(file).write(event.SerializeToString())

    def _rewind(self, start: Progress) -> None:
        """Drop what was logged after the checkpoint, as it is about to happen again."""

        def stays(line: bytes) -> bool:
            try:
                fields = json.loads(line)
            except ValueError:  # cut off by a kill or a full disk
                return False
            is_owed = start.owes_validation and fields["kind"] == "validation"
            return fields["step"] < start.step if is_owed else fields["step"] <= start.step

        path = self._folder / LOG
        lines = path.read_bytes().splitlines() if path.exists() else []
        with atomic(path) as scratch:
            scratch.write_bytes(b"".join(line + b"\n" for line in lines if stays(line)))
        # TensorBoard hides the events of older files from the step of a START onwards.
        self._events.parent.mkdir(exist_ok=True)
        self._write_event(start.step + 1, file_version="brain.Event:2")
        self._write_event(start.step + 1, session_log=SessionLog(status=SessionLog.START))


def score_table(scores: dict[str, float]) -> str:
    """Format scores one to a line, but "NAME/loss" on one line with "NAME/accuracy"."""
    rows: dict[str, list[str]] = defaultdict(list)
    for name, value in scores.items():
        row, _, column = name.rpartition("/")
        row, column = (row, f"{column} ") if f"{row}/loss" in scores else (name, "")
        rows[row].append(f"{column}{value:7.4f}")
    width = max(map(len, rows))
    return "\n".join(f"  {row:{width}}  {'   '.join(cells)}" for row, cells in rows.items())
