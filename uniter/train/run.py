"""What pretraining, finetuning and `uniter check` share on the way from a config to a model."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from transformers import PreTrainedTokenizerBase

from uniter.data.corpus import Corpus
from uniter.data.example_data import ExampleData
from uniter.data.examples import canonical_split
from uniter.errors import UniterError
from uniter.loading import ModelParts, load
from uniter.model.config import UniterConfig
from uniter.train.accounting import account_for_run, training_examples
from uniter.train.checks import MAX_SHOWN, Finding, Findings
from uniter.train.checks.leaks import Split, find_leaks, held_out_splits, is_test_split
from uniter.train.checks.stores import check_store
from uniter.train.checks.texts import check_tokenizer, check_words
from uniter.train.config import DataSettings, TrainConfig
from uniter.train.engine import World
from uniter.train.engine.trackers import check_trackers
from uniter.train.log import Callback
from uniter.train.loop import train
from uniter.train.output import FIRST_RULES, Output

logger = logging.getLogger(__name__)


class Run[Plan](NamedTuple):
    """A run that is ready to train, with its model in float32 on the CPU."""

    model: Any
    tokenizer: PreTrainedTokenizerBase | None
    plan: Plan


def run_to_end[Config: TrainConfig](
    config: Config, build: Callable[[Config, World], Run[Any]], callback: Callback | None = None
) -> Path:
    """Build and train a run unless it has finished, and return its model's folder."""
    output = Output(config)
    if not output.is_finished():
        check_trackers(config)
        world = World(config.precision, config.deepspeed)
        model, tokenizer, plan = build(config, world)
        train(config.with_steps(training_examples(plan)), world, model, tokenizer, plan, callback)
        for account in account_for_run(config, plan) if world.is_main else ():
            logger.info("%s", account)
    return output.model


class RunInputs:
    """The start model and the data sets that a config names, and what is wrong with them.

    Attributes:
        tasks, tables: of each data set, by its name.
    """

    table_class: type[ExampleData] = ExampleData
    parts: ModelParts

    def __init__(self, config: TrainConfig) -> None:
        self.config, self.findings = config, Findings()
        self.tasks = {name: config.task_class(name) for name in config.data_by_name}
        self.scores_by_image = all(task.ranks_pairs for task in self.tasks.values())
        self.tokenizer: PreTrainedTokenizerBase | None = None
        self.tables: dict[str, ExampleData] = {}

    @cached_property
    def uses_first_rules(self) -> bool:
        return Output(self.config).data_rules() == FIRST_RULES

    def open(self) -> Self:
        self.load_model()
        for name in self.tasks:
            self.open_table(name)
        return self

    def load_model(self) -> None:
        """Read the weights and the tokenizer, which gains the tasks' tokens."""
        parts = load(self.config.model, self.config.has_features)
        self.findings.add(check_tokenizer(parts))
        for task in self.tasks.values():
            parts = parts.with_task(task)
        self.parts, self.tokenizer = parts, parts.tokenizer

    def adapted_parts(self) -> ModelParts:
        """Return the parts with weights that fit every task. This may draw random numbers."""
        checkpoint = self.parts.checkpoint
        for task in self.tasks.values():
            checkpoint = task.adapt(checkpoint)
        return replace(self.parts, checkpoint=checkpoint)

    def open_table(self, name: str) -> ExampleData:
        """Open a data set, with the splits that the run began with."""
        settings, required = self.config.data_by_name[name], self.tasks[name].required
        table = self.table_class(settings.examples, settings.features, self.tokenizer, required)
        if self.uses_first_rules:
            table.keep_splits_as_stored()
        self.tables[name] = table
        return table

    def training_corpus(
        self, name: str, model: UniterConfig, rows: np.ndarray | None = None
    ) -> Corpus:
        """Return these rows of a data set, or by default all of its training splits."""
        table, splits = self.tables[name], self.config.data_by_name[name].train_split
        max_wordpieces = min(self.config.max_wordpieces, self.tasks[name].max_wordpieces(model))
        return Corpus(table, table.rows(splits) if rows is None else rows, max_wordpieces)

    def validation_corpus(self, name: str, model: UniterConfig) -> Corpus | None:
        """Return a data set's validation split. Only the default one may be absent."""
        table, settings = self.tables[name], self.config.data_by_name[name]
        if (split := settings.validation_split) is None:
            return None
        if "validation_split" not in settings.model_fields_set and split not in table.splits:
            logger.warning("%s has no val split, so there is no validation on it", table)
            return None
        if canonical_split(split) in map(canonical_split, settings.train_split):
            raise UniterError(
                f"The split {split} of {table} is both trained and validated on. "
                "Name another validation_split, or null."
            )
        return Corpus(table, table.rows(split), self.tasks[name].max_wordpieces(model))

    def preflight(self, training: dict[str, Corpus], validation: Corpus | None = None) -> None:
        """Make the quick checks that come before step one, and raise all faults together."""
        findings, trained, held_out = self.findings, [], list[Split]()
        findings.add(check_words(validation, "validation") if validation else [])
        for name, corpus in training.items():
            table, settings = self.tables[name], self.config.data_by_name[name]
            findings.add(check_words(corpus, "training"))
            findings.add(_unused_splits(table, settings))
            for store in table.store.stores:
                findings.add(check_store(store, quick=True))
            if settings.features:
                trained.append(Split(name, "train", table, corpus.rows, corpus.images))
                held_out += held_out_splits(name, table, settings)
        leaks = find_leaks(trained, held_out, self.scores_by_image, quick=True)
        findings.add(leak.finding for leak in leaks)
        findings.enforce()


def _unused_splits(table: ExampleData, settings: DataSettings) -> Iterator[Finding]:
    """Find splits that may be meant for training, while there is still time to say so."""
    named = [*settings.train_split, settings.validation_split or "", "val"]
    used = {*named, *map(canonical_split, named)}
    if unused := [s for s in table.splits if s not in used and not is_test_split(s)]:
        count, first = len(table.rows(unused)), unused[:MAX_SHOWN]
        problem = f"{count:,} rows are not used, as they are in splits that the run does not name."
        remedy = "To train on a split, add it to data.train_split."
        yield Finding("warning", "unused-splits", str(table), problem, remedy, count, first)
