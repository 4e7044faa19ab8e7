"""Counts what a run or an evaluation does with every row of a table, and why some go unused."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow.compute as pc

from uniter.data.example_data import ExampleData
from uniter.tasks.finetuning.task import FinetuningPlan
from uniter.tasks.pretraining import PretrainingPlan
from uniter.tasks.task import Task
from uniter.train.config import TrainConfig

TRAINING, VALIDATION = "for training", "for validation"
NOT_IN_RUN = "not used: the split {!r} is not in data.train_split or data.validation_split"
MAX_SPLITS = 20  # that get a line of their own


@dataclass(frozen=True)
class RowAccount:
    """The number of rows that a table has for each use. They add up to all of its rows."""

    table: str
    uses: dict[str, int]
    note: str = ""

    @classmethod
    def of(
        cls, data: ExampleData, uses: Mapping[str, np.ndarray], unread: str, note: str = ""
    ) -> Self:
        """Count each row under the first use that has it, or else under `unread` with its split."""
        is_left, counts = np.ones(data.row_count, bool), {}
        for use, rows in ({"not used: they have a fault": data.bad} | dict(uses)).items():
            counts[use] = int(is_left[rows].sum())
            is_left[rows] = False
        splits = pc.value_counts(data.column("split", np.flatnonzero(is_left))).to_pylist()
        counts |= {unread.format(s["values"]): s["counts"] for s in splits[:MAX_SPLITS]}
        counts["not used: in further splits"] = sum(s["counts"] for s in splits[MAX_SPLITS:])
        return cls(str(data), {use: count for use, count in counts.items() if count}, note)

    def __str__(self) -> str:
        total = f"{sum(self.uses.values()):,}"
        lines = [f"{count:>{len(total)},}  {use}" for use, count in self.uses.items()]
        return "\n  ".join(filter(None, [f"The {total} rows of {self.table}:", *lines, self.note]))


def training_examples(plan: FinetuningPlan | PretrainingPlan) -> int:
    """Return the size of an epoch: the training examples of all the run's data sets."""
    if isinstance(plan, FinetuningPlan):
        return len(plan.train.corpus)
    return sum(len(data_set.train) for data_set in plan.data)


def account_for_run(
    config: TrainConfig, plan: FinetuningPlan | PretrainingPlan
) -> list[RowAccount]:
    """Return an account for each of the run's data sets."""
    config = config.with_steps(training_examples(plan))
    if isinstance(plan, FinetuningPlan):
        return [_account_for_finetuning(config, plan)]
    accounts = []
    for data_set in plan.data:
        uses = {TRAINING: data_set.train.rows}
        uses |= {VALIDATION: data_set.validation.rows} if data_set.validation else {}
        note = _unseen(plan.steps_on(data_set) * config.examples_per_step, len(data_set.train))
        accounts.append(RowAccount.of(data_set.train.table, uses, NOT_IN_RUN, note))
    return accounts


def account_for_evaluation(task: Task, data: ExampleData) -> RowAccount:
    uses = _uses(task, "scored", "predicted but not scored: they have no label")
    return RowAccount.of(data, uses, "not used: in another split, {!r}")


def _account_for_finetuning(config: TrainConfig, plan: FinetuningPlan) -> RowAccount:
    [settings] = config.data_by_name.values()
    data, unlabelled = plan.train.corpus.table, "not used: they have no label"
    uses = _uses(plan.train, TRAINING, unlabelled)
    uses[f"{unlabelled} to train on"] = data.rows(settings.train_split)
    if plan.validation and settings.validation_split:
        uses |= _uses(plan.validation, VALIDATION, f"{unlabelled} to validate with")
        uses["not used: validation takes a sample"] = data.rows(settings.validation_split)
    note = _unseen(config.steps * config.examples_per_step, len(plan.train.corpus))
    return RowAccount.of(data, uses, NOT_IN_RUN, note)


def _uses(task: Task, use: str, unlabelled: str) -> dict[str, np.ndarray]:
    """Divide a task's rows into those with a label it can give, with another, and with none."""
    rows = task.corpus.rows
    is_labelled, is_beyond = task.labelled(task.corpus.data, rows), task.beyond_the_head()
    return {
        use: rows[is_labelled & ~is_beyond],
        f"{use}, though the model cannot give their labels": rows[is_labelled & is_beyond],
        unlabelled: rows[~is_labelled],
    }


def _unseen(draws: int, rows: int) -> str:
    if draws >= rows:
        return ""
    return (
        f"The run draws only {draws:,} examples, so at least {rows - draws:,} of the rows for "
        "training are never seen. Raise steps to reach them."
    )
