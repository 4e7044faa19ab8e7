"""The mix of data sets and objectives, and its validation."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np

from uniter.data.corpus import Corpus
from uniter.data.plan import Mixture, PairStream
from uniter.objectives import wra
from uniter.tasks.pretraining.source import Objective, Source
from uniter.tasks.task import SWEEP_SEQUENCES, Runner, Sharding, Step


@dataclass(frozen=True)
class DataSet:
    """`mix` is each objective's weight in the draw of a step, against all other data sets' too."""

    name: str
    train: Corpus
    validation: Corpus | None
    mix: Mapping[Objective, float]


class Pretraining:
    def __init__(
        self,
        data: list[DataSet],
        sharding: Sharding,
        scoring: Sharding,
        steps: int,
        examples_per_step: int,
        seed: int,
        wra_weight: float = wra.WEIGHT,
    ) -> None:
        self.data = data
        self.sources: list[Source] = []
        self._validations: list[Validation] = []
        self._examples_per_step = examples_per_step
        ratios = []
        for each in sorted(data, key=lambda each: each.name):
            objectives = [name for name in get_args(Objective) if each.mix.get(name)]
            seeds = [seed, zlib.crc32(each.name.encode())]
            sources = [
                Source(each.name, each.train, o, sharding, seeds, wra_weight) for o in objectives
            ]
            # The same tokens and sequences throughout, so that objectives share compiled blocks.
            limits = [source.fix_shapes(examples_per_step) for source in sources]
            tokens, _, _, sequences, _ = np.max(limits, axis=0)
            for source, limit in zip(sources, limits, strict=True):
                limit[0], limit[3] = tokens, sequences
                limit[4] = sequences if source.objective == "itm" else limit[4]
            self.sources += sources
            ratios += [each.mix[name] for name in objectives]
            if each.validation:
                validation = Validation(each.name, each.validation, objectives, scoring)
                self._validations.append(validation)
        self._mixture = Mixture(ratios, steps, [seed])

    def step(self, number: int) -> Step:
        index, turn = self._mixture[number]
        source = self.sources[index]
        return source.packer.load(source.step(turn, self._examples_per_step))

    def steps_on(self, data_set: DataSet) -> int:
        """Return how many of the run's steps draw their examples from this data set."""
        pairs = zip(self.sources, self._mixture.counts, strict=True)
        return sum(int(count) for source, count in pairs if source.corpus is data_set.train)

    def validate(self, runner: Runner) -> dict[str, float]:
        return {k: v for each in self._validations for k, v in each.scores(runner).items()}

    def merit(self, scores: dict[str, float]) -> None:
        return None


class Validation:
    """One pass over a corpus for each objective, and for MLM one more with wrong images.

    The seed is fixed, so masks and negatives are the same whichever run or model is scored.
    """

    def __init__(
        self, name: str, corpus: Corpus, objectives: list[Objective], sharding: Sharding
    ) -> None:
        self._name = name
        self._passes: list[tuple[Source, PairStream, str]] = []
        for objective in objectives:
            source = Source(name, corpus, objective, sharding, seed=[0])
            self._passes.append((source, source.stream, ""))
            if objective == "mlm":
                # The same words are masked, so the gap in accuracy is what the image contributes.
                self._passes.append((source, PairStream(corpus, 1, source.seed), "_wrong_image"))

    def scores(self, runner: Runner) -> dict[str, float]:
        return {k: v for each in self._passes for k, v in self._score(runner, *each).items()}

    def _score(
        self, runner: Runner, source: Source, stream: PairStream, suffix: str
    ) -> dict[str, float]:
        def step(which: slice) -> Step:
            pairs = stream.take(which.start, which.stop - which.start)
            draft = source.global_batch(pairs, which.start)
            return source.packer.load(replace(draft, sequences=draft.sequences.for_scoring()))

        outputs, scores = runner.sweep(step, len(source.corpus), SWEEP_SEQUENCES), {}
        for name in source.packer.weights:
            prefix = f"{self._name}/{name}{suffix}"
            scores[f"{prefix}/loss"] = float(outputs[f"{name}/loss"].mean(dtype=np.float64))
            scores[f"{prefix}/accuracy"] = (
                wra.accuracy(outputs["wra/distance"], outputs["wra/match"])
                if name == "wra"
                else float(outputs[f"{name}/correct"].mean())
            )
        return scores
