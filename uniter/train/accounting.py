"""What a command does with every row of a table, or why it does nothing with it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow.compute as pc

from uniter.data.example_data import ExampleData
from uniter.tasks.finetuning.plan import FinetuningPlan
from uniter.tasks.pretraining.plan import PretrainingPlan
from uniter.tasks.task import Task
from uniter.train.config import FinetuneConfig, PretrainConfig, TrainConfig

Uses = dict[str, np.ndarray]

TRAINING, VALIDATION = "for training", "for validation"
NOT_IN_RUN = "not used: the split {!r} is not in data.train_split or data.validation_split"
MOST_SPLITS = 20  # that get a line of their own


@dataclass(frozen=True)
class RowAccount:
    """The number of rows that a table has for each use. They add up to all of its rows."""

    table: str
    uses: dict[str, int]
    note: str = ""

    @classmethod
    def of(cls, data: ExampleData, uses: Mapping[str, np.ndarray], unread: str) -> Self:
        """A row counts under the first use that has it, or else under `unread` with its split."""
        is_left, counts = np.ones(data.row_count, bool), {}
        for use, rows in ({"not used: they have a fault": data.bad} | dict(uses)).items():
            counts[use] = int(is_left[rows].sum())
            is_left[rows] = False
        splits = pc.value_counts(data.column("split", np.flatnonzero(is_left))).to_pylist()
        counts |= {unread.format(s["values"]): s["counts"] for s in splits[:MOST_SPLITS]}
        counts["not used: in further splits"] = sum(s["counts"] for s in splits[MOST_SPLITS:])
        return cls(str(data), {use: count for use, count in counts.items() if count})

    def __str__(self) -> str:
        total = f"{sum(self.uses.values()):,}"
        lines = [f"{count:>{len(total)},}  {use}" for use, count in self.uses.items()]
        return "\n  ".join(filter(None, [f"The {total} rows of {self.table}:", *lines, self.note]))


def account_for_run(
    config: TrainConfig, task: FinetuningPlan | PretrainingPlan
) -> list[RowAccount]:
    """Return an account for each of the run's data sets."""
    if isinstance(task, FinetuningPlan):
        assert isinstance(config, FinetuneConfig)
        return [_account_for_finetuning(config, task)]
    assert isinstance(config, PretrainConfig)
    accounts = []
    for data_set in task.data:
        uses = {TRAINING: data_set.train.rows}
        uses |= {VALIDATION: data_set.validation.rows} if data_set.validation else {}
        account = RowAccount.of(data_set.train.data, uses, NOT_IN_RUN)
        draws = task.steps_on(data_set) * config.examples_per_step
        accounts.append(replace(account, note=_unseen(draws, len(data_set.train))))
    return accounts


def account_for_evaluation(task: Task, data: ExampleData) -> RowAccount:
    uses = _uses(task, "scored", "predicted but not scored: they have no label")
    return RowAccount.of(data, uses, "not used: in another split, {!r}")


def _account_for_finetuning(config: FinetuneConfig, task: FinetuningPlan) -> RowAccount:
    data, unlabelled = task.train.corpus.data, "not used: they have no label"
    uses = _uses(task.train, TRAINING, unlabelled)
    uses[f"{unlabelled} to train on"] = data.rows(config.data.train_split)
    if task.validation and config.data.validation_split:
        uses |= _uses(task.validation, VALIDATION, f"{unlabelled} to validate with")
        uses["not used: validation takes a sample"] = data.rows(config.data.validation_split)
    draws = config.steps * config.examples_per_step
    account = RowAccount.of(data, uses, NOT_IN_RUN)
    return replace(account, note=_unseen(draws, len(task.train.corpus)))


def _uses(task: Task, use: str, unlabelled: str) -> Uses:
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
