"""All checks of a run's config, without training and without stopping at a fault."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from uniter.data.corpus import open_corpus
from uniter.data.example_data import RequiredColumns
from uniter.data.store import FeatureStore
from uniter.model.checkpoint import Checkpoint
from uniter.tasks import vcr
from uniter.tasks.finetuning.run import Finetuning
from uniter.tasks.pretraining.model import UniterForPreTraining
from uniter.tasks.pretraining.task import Pretraining
from uniter.tasks.registry import TASKS
from uniter.train.accounting import RowAccount, account_for_run
from uniter.train.checks.findings import SHOWN, Finding, Findings
from uniter.train.checks.leaks import Leak, Split, find_leaks
from uniter.train.checks.quick import held_out_splits, matched_split, scores_by_image
from uniter.train.checks.sieve import SievedData, sieve
from uniter.train.checks.store import read_store
from uniter.train.checks.texts import check_texts, check_tokenizer
from uniter.train.config import DataSettings, FinetuneConfig, PretrainConfig
from uniter.train.data_rules import FIRST, data_rules
from uniter.train.engine import World
from uniter.train.finetune import build_finetuning
from uniter.train.pretrain import build_pretraining, required_columns
from uniter.train.splits import validation_corpus
from uniter.train.start import (
    build_model,
    feature_fields,
    load_start,
    room_for_wordpieces,
)

Config = PretrainConfig | FinetuneConfig


@dataclass
class RunCheck:
    """
    Attributes:
        quick: whether to read only a sample of each store.
        examples: how many of each data set can be trained on.
        accounts: what the run would do with each table's rows, if it can be built.
        is_whole: whether every check could be made. A fault can stand in the way of later ones.
    """

    config: Config
    quick: bool = False
    findings: Findings = field(default_factory=Findings)
    leaks: list[Leak] = field(default_factory=list)
    examples: dict[str, int] = field(default_factory=dict)
    accounts: list[RowAccount] = field(default_factory=list)
    is_whole: bool = False

    def run(self) -> None:
        self._start()
        folders = dict.fromkeys(f for each in self._data_sets.values() for f in each.features)
        stores = {folder: read_store(folder, self.findings, self.quick) for folder in folders}
        self._check_fit([store for store in stores.values() if store is not None])
        tables, training, held_out = {}, [], list[Split]()
        for name, settings in self._data_sets.items():
            if any(stores[folder] is None for folder in settings.features):
                continue
            with self.findings.catching("unreadable-examples", settings.examples):
                tables[name] = SievedData(
                    settings.examples, settings.features, self._tokenizer, self._needs(settings)
                )
                if data_rules(self.config) == FIRST:
                    tables[name].keep_splits_as_stored()
                if settings.features:
                    held_out += held_out_splits(name, tables[name], settings)
                    training += self._check_examples(name, tables[name], settings)
        self.findings.add(f for split in held_out for f in _unscorable(split))
        with self.findings.catching("damaged-features", "a feature store"):
            self.leaks += find_leaks(training, held_out, scores_by_image(self.config), self.quick)
        self.findings.add(leak.finding for leak in self.leaks)
        if self._checkpoint and len(tables) == len(self._data_sets):
            self._rehearse(tables)

    @property
    def plan(self) -> dict[str, Any]:
        """Each data set's `epochs` are those of all its objectives together."""
        config = self.config
        weights = {n: sum(getattr(s, "mix", {"": 1}).values()) for n, s in self._data_sets.items()}
        drawn = config.steps * config.examples_per_step / sum(weights.values())
        return {
            "steps": config.steps,
            "examples_per_step": config.examples_per_step,
            "data": {
                name: {"examples": count, "epochs": drawn * weights[name] / count}
                for name, count in self.examples.items()
            },
        }

    @property
    def _data_sets(self) -> dict[str, Any]:
        data = self.config.data
        return data if isinstance(data, dict) else {"data": data}

    def _needs(self, settings: Any) -> RequiredColumns:
        if isinstance(self.config, FinetuneConfig):
            return TASKS[self.config.task.name].required
        return required_columns(settings)

    def _start(self) -> None:
        """The weights and the tokenizer, as the run would extend them."""
        settings, data_sets = self.config.model, self._data_sets.values()
        self._checkpoint: Checkpoint | None = None
        self._tokenizer: PreTrainedTokenizerBase | None = None
        has_features = any(each.features for each in data_sets)
        with self.findings.catching("unreadable-model", settings.checkpoint or settings.preset):
            self._checkpoint, self._tokenizer = load_start(settings, has_features)
        if self._checkpoint and self._tokenizer:
            self.findings.add(check_tokenizer(settings, self._checkpoint, self._tokenizer))
            if any(self._needs(each) is vcr.Vcr.required for each in data_sets):
                self._checkpoint = vcr.make_room(self._checkpoint)
                vcr.Vcr.extend_tokenizer(self._tokenizer)

    def _check_fit(self, stores: list[FeatureStore]) -> None:
        """The two halves of what `build_model` asks, each without regard to the other."""
        if not (checkpoint := self._checkpoint) or not self._tokenizer:
            return
        settings = self.config.model
        with self.findings.catching("tokenizer-mismatch", checkpoint.source), torch.device("meta"):
            sizes = replace(checkpoint, tensors={}).with_fields(task=None, fusion=None)
            build_model(UniterForPreTraining, sizes, self._tokenizer, settings, [])
        if isinstance(self.config, FinetuneConfig):
            checkpoint = checkpoint.without("region_classifier")
        if stores:
            with self.findings.catching("detector-mismatch", checkpoint.source):
                feature_fields(checkpoint, stores, settings)

    def _check_examples(self, name: str, data: SievedData, settings: DataSettings) -> list[Split]:
        """Returns the training split, if any of it can be read."""
        attempt = partial(sieve, findings=self.findings, file=data)
        train = attempt(lambda: matched_split(name, data, settings.train_split))
        if not (self._tokenizer and self._checkpoint):
            attempt(lambda: data.find_images(data.rows(settings.train_split)))
            if settings.validation_split in data.splits:
                attempt(lambda: data.find_images(data.rows(str(settings.validation_split))))
            return [train] if train else []

        size = self._checkpoint.config.vocab_size
        room = room_for_wordpieces(self._checkpoint.config, data.required.texts_per_sequence)
        most = min(self.config.max_wordpieces, room)
        corpus = attempt(lambda: open_corpus(data, data.rows(settings.train_split), most))
        validation = attempt(lambda: validation_corpus(data, settings, room))
        for split, each in ("training", corpus), ("validation", validation):
            self.findings.add(check_texts(each, split, size) if each else [])
        self.examples |= {name: len(corpus)} if corpus else {}
        return [train] if train else []

    def _rehearse(self, tables: dict[str, SievedData]) -> None:
        """Build the run on the examples that are left, for what only its task can find."""
        config = self.config
        if any(finding.kind == "detector-mismatch" for finding in self.findings):
            model = config.model.model_copy(update={"new_projection": True})
            config = config.model_copy(update={"model": model})

        def build() -> bool:
            task: Finetuning | Pretraining
            world = World(config.precision, config.deepspeed)
            if isinstance(config, PretrainConfig):
                *_, task = build_pretraining(config, world, tables)
            else:
                *_, task = build_finetuning(config, world, tables["data"])
                self.examples["data"] = len(task.train.corpus)
            self.accounts = account_for_run(config, task)
            return True

        self.is_whole = bool(sieve(build, self.findings, "the config"))


def _unscorable(split: Split) -> Iterator[Finding]:
    """The run does not read a test split, but `uniter evaluate` will."""
    rows = split.rows[(split.images < 0).any(1)]
    if len(rows) and split.name.lower().startswith("test"):
        problem = f"{len(rows):,} examples in {split.name} have no features in {split.data.store}."
        remedy = "Extract their images before you evaluate on that split."
        first = split.data.names(rows[:SHOWN])
        yield Finding(
            "warning", "missing-images", str(split.data), problem, remedy, len(rows), first
        )
