"""A run's progress: a bar, `log.jsonl` and TensorBoard."""

import json
import math
import sys
import time
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, Self

import torch
from tqdm import tqdm

from uniter.errors import UniterError
from uniter.files import atomic
from uniter.tasks.task import Step
from uniter.train.engine import Report, World


class _Entry(NamedTuple):
    number: int
    source: str
    examples: int
    tokens: int
    report: Report


class RunLog:
    """Steps' reports stay on the device until `flush`, so that recording one never waits."""

    def __init__(self, world: World, folder: Path, done: int, steps: int) -> None:
        self._world, self._path = world, folder / "log.jsonl"
        self._entries: list[_Entry] = []
        self._latest: dict[str, str] = {}
        if world.is_main:
            self._forget_after(done)
        self._tensorboard = world.tensorboard(folder / "tensorboard", done + 1)
        self._bar = tqdm(
            initial=done, total=steps, unit="step", mininterval=1, disable=not world.is_main
        )
        self._started = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()
        self._tensorboard.finish()

    def start_clock(self) -> None:
        """Speeds count from here, which leaves out validation and saving."""
        self._started = time.perf_counter()

    def record(self, number: int, step: Step, report: Report) -> None:
        self._entries.append(_Entry(number, step.source, step.examples, step.tokens, report))
        self._bar.update()

    def flush(self, learning_rate: float) -> None:
        """Write the means since the last line. All ranks must call this together."""
        entries, self._entries = self._entries, []
        parts = torch.stack([loss for entry in entries for loss in entry.report.losses.values()])
        sums = iter(self._world.sum(parts).tolist())
        norms = torch.stack([entry.report.gradient_norm for entry in entries]).tolist()
        seconds = time.perf_counter() - self._started

        series = defaultdict(list)
        for entry, norm in zip(entries, norms, strict=True):
            losses = {f"{entry.source}/{name}/loss": next(sums) for name in entry.report.losses}
            # Under fp16, an overflowing gradient is how the loss scale finds its level.
            self._check_finite(entry, [*losses.values(), 0 if self._is_fp16 else norm])
            for name, value in (losses | {"gradient_norm": norm}).items():
                if math.isfinite(value):
                    series[name].append(value)
        values = {name: fmean(series[name]) for name in sorted(series)} | {
            "learning_rate": learning_rate,
            "tokens_per_second": sum(entry.tokens for entry in entries) / seconds,
            "examples_per_second": sum(entry.examples for entry in entries) / seconds,
        }
        if self._is_fp16:
            values["skipped_steps"] = sum(not math.isfinite(norm) for norm in norms)
        self._write(entries[-1].number, "train", values)
        self._latest |= {k.split("/")[-2]: f"{v:.3g}" for k, v in values.items() if "/" in k}
        speed = {"tokens/s": f"{values['tokens_per_second']:,.0f}"}
        self._bar.set_postfix(speed | self._latest, refresh=False)

    def scores(self, number: int, scores: dict[str, float]) -> None:
        if scores and self._world.is_main:
            self._write(number, "validation", scores)
            tqdm.write(f"\nValidation after step {number}\n{score_table(scores)}", sys.stderr)

    @property
    def _is_fp16(self) -> bool:
        return self._world.precision == "fp16"

    def _check_finite(self, entry: _Entry, values: list[float]) -> None:
        if not all(map(math.isfinite, values)):
            raise UniterError(
                f"Step {entry.number}, on {entry.source}, gave a loss or gradient that is not "
                "finite. Nothing has been saved since. Lower optimizer.learning_rate, or use "
                "precision=bf16 or fp32."
            )

    def _write(self, number: int, kind: str, values: dict[str, float]) -> None:
        self._tensorboard.log({f"{kind}/{name}": value for name, value in values.items()}, number)
        if self._world.is_main:
            with self._path.open("a") as file:
                print(json.dumps({"step": number, "kind": kind} | values), file=file)

    def _forget_after(self, done: int) -> None:
        """Steps after the checkpoint are about to be taken again."""
        lines = self._path.read_text().splitlines(keepends=True) if self._path.exists() else []
        whole = (line for line in lines if line.endswith("\n"))
        with atomic(self._path) as scratch:
            scratch.write_text("".join(line for line in whole if json.loads(line)["step"] <= done))


def score_table(scores: dict[str, float]) -> str:
    """One line for each score, but "NAME/loss" and "NAME/accuracy" share theirs."""
    rows: dict[str, list[str]] = defaultdict(list)
    for name, value in scores.items():
        row, _, column = name.rpartition("/")
        row, column = (row, f"{column} ") if f"{row}/loss" in scores else (name, "")
        rows[row].append(f"{column}{value:7.4f}")
    width = max(map(len, rows))
    return "\n".join(f"  {row:{width}}  {'   '.join(cells)}" for row, cells in rows.items())
