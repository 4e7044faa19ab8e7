"""The checks that every run makes before step one, beyond those that opening its data makes."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

import numpy as np

from uniter.data.corpus import Corpus
from uniter.data.example_data import ExampleData
from uniter.data.examples import canonical_split
from uniter.errors import UniterError
from uniter.tasks.registry import TASKS
from uniter.train.checks.findings import SHOWN, Finding, Findings
from uniter.train.checks.leaks import Split, find_leaks
from uniter.train.checks.store import check_store
from uniter.train.checks.texts import check_words
from uniter.train.config import DataSettings, FinetuneConfig, TrainConfig


def preflight(config: TrainConfig, corpora: dict[str, Corpus], found: Iterable[Finding]) -> None:
    """Takes each data set's training corpus, and what has been found so far. Raises all faults."""
    findings, training, held_out = Findings(found), [], list[Split]()
    for (name, corpus), settings in zip(corpora.items(), config.data_sets(), strict=True):
        findings.add(check_words(corpus, "training"))
        findings.add(_unused_splits(corpus.data, settings))
        for store in corpus.store.stores:
            findings.add(check_store(store, quick=True))
        if corpus.store.stores:
            training.append(Split(name, "train", corpus.data, corpus.rows, corpus.images))
            held_out += held_out_splits(name, corpus.data, settings)
    leaks = find_leaks(training, held_out, scores_by_image(config), quick=True)
    findings.add(leak.finding for leak in leaks)
    findings.enforce()


def _unused_splits(data: ExampleData, settings: DataSettings) -> Iterator[Finding]:
    """Find splits that may be meant for training, while there is still time to say so."""
    named = [*settings.train_split, settings.validation_split or "", "val"]
    used = {*named, *map(canonical_split, named)}
    if others := [s for s in data.splits if s not in used and not s.lower().startswith("test")]:
        count, remedy = len(data.rows(others)), "To train on a split, add it to data.train_split."
        problem = f"{count:,} rows are not used, as they are in splits that the run does not name."
        yield Finding("warning", "unused-splits", str(data), problem, remedy, count, others[:SHOWN])


def scores_by_image(config: TrainConfig) -> bool:
    return not isinstance(config, FinetuneConfig) or TASKS[config.task.name].ranks_pairs


def held_out_splits(data_set: str, data: ExampleData, settings: DataSettings) -> Iterator[Split]:
    """The validation split, and those named test, testA and so on, unless they are trained on."""
    tests = [name for name in data.splits if name.lower().startswith("test")]
    names = {canonical_split(settings.validation_split or ""), *tests} & set(data.splits)
    for name in sorted(names - set(map(canonical_split, settings.train_split))):
        # A split that the task cannot read cannot be scored either, and must not stop training.
        with suppress(UniterError):
            yield matched_split(data_set, data, [name])


def matched_split(data_set: str, data: ExampleData, names: Sequence[str]) -> Split:
    rows = data.rows(names)
    images: np.ndarray = data.cached(rows, "images", lambda: {"": data.match_images(rows)})[""]
    return Split(data_set, " and ".join(names), data, rows, images)
