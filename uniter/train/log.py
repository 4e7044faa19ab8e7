"""A run's progress: a bar, `log.jsonl` and TensorBoard."""

import json
import math
import sys
import time
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Self

import torch
from tqdm import tqdm

from uniter.files import atomic
from uniter.tasks.task import Step
from uniter.train.checkpoints import Progress
from uniter.train.engine import Report, World
from uniter.train.events import EventFile
from uniter.train.not_finite import not_finite

LOG = "log.jsonl"
MAX_UNREAD = 100  # steps


class RunLog:
    """Steps' reports stay on the device until they are needed, so that recording one never waits.

    Reading them is what finds a loss that is not finite. All ranks must make the same calls.
    """

    def __init__(self, world: World, folder: Path, start: Progress, steps: int) -> None:
        self._world, self._path = world, folder / LOG
        self._unread: list[tuple[int, Step, Report]] = []
        self._series: dict[str, list[float]] = defaultdict(list)
        self._counts: Counter[str] = Counter()
        self._latest: dict[str, str] = {}
        self._number, self._rate = start.step, 0.0
        if world.is_main:
            self._forget_after(start)
            self._events = EventFile(folder / "tensorboard", start.step + 1)
        self._bar = tqdm(
            initial=start.step, total=steps, unit="step", mininterval=1, disable=not world.is_main
        )
        self.start_clock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def start_clock(self) -> None:
        """Speeds count from here, which leaves out validation and saving."""
        self._started = time.perf_counter()

    def record(self, number: int, step: Step, learning_rate: float, report: Report) -> None:
        self._number, self._rate = number, learning_rate
        self._unread.append((number, replace(step, packs=[]), report))
        self._counts.update(examples=step.examples, tokens=step.tokens)
        self._bar.update()
        if len(self._unread) >= MAX_UNREAD:
            self._read()

    def flush(self) -> None:
        """Write the means since the last line, if there have been steps."""
        if self._unread:
            self._read()
        if not self._series:
            return
        seconds = time.perf_counter() - self._started
        values = {name: fmean(self._series[name]) for name in sorted(self._series)} | {
            "learning_rate": self._rate,
            "tokens_per_second": self._counts["tokens"] / seconds,
            "examples_per_second": self._counts["examples"] / seconds,
        }
        if self._world.precision == "fp16":
            values["skipped_steps"] = self._counts["skipped"]
        self._series.clear()
        self._counts.clear()
        self._write(self._number, "train", values)
        self._latest |= {k.split("/")[-2]: f"{v:.3g}" for k, v in values.items() if "/" in k}
        speed = {"tokens/s": f"{values['tokens_per_second']:,.0f}"}
        self._bar.set_postfix(speed | self._latest, refresh=False)
        self.start_clock()

    def scores(self, number: int, scores: dict[str, float]) -> None:
        if scores and self._world.is_main:
            self._write(number, "validation", scores)
            tqdm.write(f"\nValidation after step {number}\n{score_table(scores)}", sys.stderr)

    def _read(self) -> None:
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
                raise not_finite(self._world, self._path.parent, number, step.source, step.names())
            for name, value in values.items():
                self._series[name].append(value)

    def _write(self, number: int, kind: str, values: dict[str, float]) -> None:
        if self._world.is_main:
            with self._path.open("a") as file:
                print(json.dumps({"step": number, "kind": kind} | values), file=file)
            self._events.add(number, {f"{kind}/{name}": value for name, value in values.items()})

    def _forget_after(self, start: Progress) -> None:
        """What came after the checkpoint is about to happen again."""

        def stays(line: bytes) -> bool:
            try:
                fields = json.loads(line)
            except ValueError:  # cut off by a kill or a full disk
                return False
            is_owed = start.owes_validation and fields["kind"] == "validation"
            return fields["step"] < start.step if is_owed else fields["step"] <= start.step

        lines = self._path.read_bytes().splitlines() if self._path.exists() else []
        with atomic(self._path) as scratch:
            scratch.write_bytes(b"".join(line + b"\n" for line in lines if stays(line)))


def score_table(scores: dict[str, float]) -> str:
    """One line for each score, but "NAME/loss" and "NAME/accuracy" share theirs."""
    rows: dict[str, list[str]] = defaultdict(list)
    for name, value in scores.items():
        row, _, column = name.rpartition("/")
        row, column = (row, f"{column} ") if f"{row}/loss" in scores else (name, "")
        rows[row].append(f"{column}{value:7.4f}")
    width = max(map(len, rows))
    return "\n".join(f"  {row:{width}}  {'   '.join(cells)}" for row, cells in rows.items())
