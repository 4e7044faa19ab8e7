"""All checks of a run's config, without training and without stopping at a fault."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from uniter.data.corpus import Corpus
from uniter.data.store import FeatureStore
from uniter.loading import ModelParts, load
from uniter.tasks.finetuning.plan import FinetuningPlan
from uniter.tasks.pretraining.plan import PretrainingPlan
from uniter.tasks.registry import TASKS
from uniter.tasks.task import Task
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
from uniter.train.pretrain import build_pretraining
from uniter.train.splits import validation_corpus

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
                    settings.examples,
                    settings.features,
                    self._parts and self._parts.tokenizer,
                    self._task(settings).required,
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
        if self._parts and len(tables) == len(self._data_sets):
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

    def _task(self, settings: Any) -> type[Task]:
        is_finetuning = isinstance(self.config, FinetuneConfig)
        return TASKS[self.config.task.name] if is_finetuning else settings.task

    def _start(self) -> None:
        """Load the weights and the tokenizer, as the run would extend them."""
        settings, data_sets = self.config.model, self._data_sets.values()
        self._parts: ModelParts | None = None
        with self.findings.catching("unreadable-model", settings.checkpoint or settings.preset):
            parts = load(settings, any(data_set.features for data_set in data_sets))
            self.findings.add(check_tokenizer(parts))
            for task in map(self._task, data_sets):
                parts = parts.with_task(task, task.adapt(parts.checkpoint))
            self._parts = parts

    def _check_fit(self, stores: list[FeatureStore]) -> None:
        """Make the two checks of building the model, each without regard to the other."""
        if parts := self._parts:
            with self.findings.catching("tokenizer-mismatch", parts.checkpoint.source):
                parts.check_vocabulary()
            with self.findings.catching("detector-mismatch", parts.checkpoint.source):
                parts.feature_fields(stores)

    def _check_examples(self, name: str, data: SievedData, settings: DataSettings) -> list[Split]:
        """Returns the training split, if any of it can be read."""
        attempt = partial(sieve, findings=self.findings, file=data)
        train = attempt(lambda: matched_split(name, data, settings.train_split))
        if not (self._parts and self._parts.tokenizer):
            attempt(lambda: data.find_images(data.rows(settings.train_split)))
            if settings.validation_split in data.splits:
                attempt(lambda: data.find_images(data.rows(str(settings.validation_split))))
            return [train] if train else []

        size = self._parts.checkpoint.config.vocab_size
        room = self._task(settings).max_wordpieces(self._parts.checkpoint.config)
        most = min(self.config.max_wordpieces, room)
        corpus = attempt(lambda: Corpus(data, data.rows(settings.train_split), most))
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
            task: FinetuningPlan | PretrainingPlan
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
