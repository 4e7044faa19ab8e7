"""Builds a run without training it and without stopping at a fault, to find all its problems."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from uniter.data.corpus import Corpus
from uniter.data.example_data import ExampleData
from uniter.data.examples import BadExamples
from uniter.errors import UniterError
from uniter.loading import ModelParts
from uniter.train.accounting import RowAccount, account_for_run
from uniter.train.checks import Finding
from uniter.train.checks.leaks import Leak, Split, find_leaks, held_out_splits, is_test_split
from uniter.train.checks.stores import read_store
from uniter.train.checks.texts import check_texts
from uniter.train.config import FinetuneConfig, PretrainConfig
from uniter.train.engine import World
from uniter.train.engine.trackers import check_trackers
from uniter.train.finetune import build_finetuning
from uniter.train.pretrain import build_pretraining
from uniter.train.run import RunInputs


class NoRowsLeft(UniterError):
    """Every example of a split has been found bad already."""


class FilteredData(ExampleData):
    """A data set whose splits leave out the rows in `bad`."""

    def rows(self, splits: str | Sequence[str]) -> np.ndarray:
        rows = super().rows(splits)
        if not len(rows := rows[~np.isin(rows, self.bad)]):
            raise NoRowsLeft
        return rows


class DryRun(RunInputs):
    """A run's inputs, which record every error as a finding and go on as far as they can.

    Attributes:
        examples: how many of each data set can be trained on.
    """

    config: PretrainConfig | FinetuneConfig
    table_class = FilteredData

    def __init__(self, config: PretrainConfig | FinetuneConfig) -> None:
        super().__init__(config)
        self.leaks: list[Leak] = []
        self.examples: dict[str, int] = {}

    def check(self, quick: bool) -> dict[str, Any]:
        """Fill `findings` and `leaks`, and return the report's facts about the run."""
        config, findings, parts, accounts = self.config, self.findings, None, None
        data_sets = config.data_by_name
        with findings.catching("cannot-start", "the config"):
            check_trackers(config)
        with findings.catching("unreadable-model", config.model.checkpoint or config.model.preset):
            self.load_model()
            parts = self.adapted_parts()
        folders = dict.fromkeys(f for settings in data_sets.values() for f in settings.features)
        stores = {folder: read_store(folder, findings, quick) for folder in folders}
        if parts:
            with findings.catching("tokenizer-mismatch", parts.checkpoint.source):
                parts.check_vocabulary()
            with findings.catching("detector-mismatch", parts.checkpoint.source):
                parts.feature_fields([store for store in stores.values() if store is not None])

        training, held_out = list[Split](), list[Split]()
        for name, settings in data_sets.items():
            if any(stores[folder] is None for folder in settings.features):
                continue
            with findings.catching("unreadable-examples", settings.examples):
                table = self.open_table(name)
                if settings.features:
                    held_out += held_out_splits(name, table, settings)
                    training += self._check_examples(name, parts)
        for split in held_out:
            self._check_test_images(split)
        with findings.catching("damaged-features", "a feature store"):
            self.leaks += find_leaks(training, held_out, self.scores_by_image, quick)
        findings.add(leak.finding for leak in self.leaks)

        if parts and len(self.tables) == len(data_sets):
            accounts = self._skipping_bad_rows("the config", self._build)
        rows = list(map(asdict, accounts or []))
        return {"complete": accounts is not None, "run": self._summary(), "rows": rows}

    def preflight(self, training: dict[str, Corpus], validation: Corpus | None = None) -> None:
        """Do nothing, as `check` looks further."""

    def _check_examples(self, name: str, parts: ModelParts | None) -> list[Split]:
        """Check a data set's images and texts. Return its training split, if any of it is left."""
        table, settings = self.tables[name], self.config.data_by_name[name]
        train = self._skipping_bad_rows(table, Split.read, name, table, settings.train_split)
        if parts:
            model = parts.checkpoint.config
            readers = {"training": self.training_corpus, "validation": self.validation_corpus}
            corpora = {s: self._skipping_bad_rows(table, readers[s], name, model) for s in readers}
            for split, corpus in corpora.items():
                self.findings.add(check_texts(corpus, split, model.vocab_size) if corpus else [])
            if corpus := corpora["training"]:
                self.examples[name] = len(corpus)
        else:  # without a tokenizer, only the images can be checked
            validation = [s for s in table.splits if s == settings.validation_split]
            for splits in settings.train_split, *validation:
                self._skipping_bad_rows(table, lambda s: table.find_images(table.rows(s)), splits)
        return [train] if train else []

    def _check_test_images(self, split: Split) -> None:
        """Warn of missing images in a split that only `uniter evaluate` will read."""
        if is_test_split(split.name) and len(rows := split.rows[(split.images < 0).any(1)]):
            problem = f"examples in {split.name} have no features in {split.data.store}"
            remedy = "Extract their images before you evaluate on that split."
            missing = Finding.of_rows(
                "warning", "missing-images", split.data, rows, problem, remedy
            )
            self.findings.add([missing])

    def _build(self) -> list[RowAccount]:
        """Build the run on the examples that are left, for what only its task can find."""
        config = self.config
        if any(finding.kind == "detector-mismatch" for finding in self.findings):
            settings = config.model.model_copy(update={"new_projection": True})
            self.parts = replace(self.parts, settings=settings)
        world = World(config.precision, config.deepspeed)
        if isinstance(config, PretrainConfig):
            return account_for_run(config, build_pretraining(config, world, self).plan)
        plan = build_finetuning(config, world, self).plan
        self.examples["data"] = len(plan.train.corpus)
        return account_for_run(config, plan)

    def _skipping_bad_rows[T](
        self, file: object, function: Callable[..., T], *arguments: Any
    ) -> T | None:
        """Repeat a call without the examples that it refuses. Return None if it fails otherwise."""
        while True:
            try:
                return function(*arguments)
            except NoRowsLeft:
                return None
            except (UniterError, OSError) as error:
                self.findings.add([Finding.of_error(error, "cannot-start", file)])
                if not (isinstance(error, BadExamples) and isinstance(error.table, FilteredData)):
                    return None
                if np.isin(error.rows, error.table.bad).all():
                    return None
                error.table.bad = np.union1d(error.table.bad, error.rows)

    def _summary(self) -> dict[str, Any]:
        """Describe the run's length. A data set's epochs are those of all its objectives."""
        config = self.config.with_steps(sum(self.examples.values()))
        weights = {name: settings.weight for name, settings in config.data_by_name.items()}
        draws = config.steps * config.examples_per_step / sum(weights.values())
        data = {
            name: {"examples": count, "epochs": draws * weights[name] / count}
            for name, count in self.examples.items()
        }
        return {"steps": config.steps, "examples_per_step": config.examples_per_step, "data": data}
