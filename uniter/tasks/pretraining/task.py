"""The mix of data sets and objectives, and its validation."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import get_args

import numpy as np

from uniter.data.corpus import Corpus
from uniter.data.plan import Mixture, PairStream
from uniter.objectives import wra
from uniter.tasks.pretraining.source import Objective, Source
from uniter.tasks.task import Evaluation, Share, Step

# Fixed, so that masks and negatives are the same whichever run or model is scored.
VALIDATION_SEED = [0]
VALIDATION_EXAMPLES = 1024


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
        share: Share,
        steps: int,
        examples_per_step: int,
        seed: int,
        wra_weight: float = wra.WEIGHT,
    ) -> None:
        self.sources: list[Source] = []
        self._evaluations: list[Evaluation] = []
        self._examples_per_step = examples_per_step
        ratios = []
        for each in sorted(data, key=lambda each: each.name):
            objectives = [name for name in get_args(Objective) if each.mix.get(name)]
            seeds = [seed, zlib.crc32(each.name.encode())]
            sources = [
                _source(each.name, each.train, o, share, seeds, wra_weight) for o in objectives
            ]
            # One token count for a whole data set, so that its objectives share compiled blocks.
            limits = [source.fix_shapes(examples_per_step) for source in sources]
            tokens = max(limit[0] for limit in limits)
            for limit in limits:
                limit[0] = tokens
            self.sources += sources
            ratios += [each.mix[name] for name in objectives]
            if each.validation:
                self._evaluations += evaluations(each.name, each.validation, objectives, share)
        self._mixture = Mixture(ratios, steps, [seed])

    def step(self, number: int) -> Step:
        index, turn = self._mixture[number]
        source = self.sources[index]
        return source.load(source.draft(source.stream.step(turn, self._examples_per_step), turn))

    def evaluations(self) -> list[Evaluation]:
        return self._evaluations


def evaluations(
    name: str, corpus: Corpus, objectives: list[Objective], share: Share
) -> list[Evaluation]:
    """One pass over the corpus for each objective, and for MLM one more with wrong images."""
    passes = []
    for objective in objectives:
        source = _source(name, corpus, objective, share, VALIDATION_SEED, wra.WEIGHT)
        passes.append(_evaluation(source, source.stream, suffix=""))
        if objective == "mlm":
            # The same words are masked, so the gap in accuracy is what the image contributes.
            wrong = PairStream(corpus, mismatch=1, seed=source.seed)
            passes.append(_evaluation(source, wrong, suffix="_wrong_image"))
    return passes


def _source(
    name: str,
    corpus: Corpus,
    objective: Objective,
    share: Share,
    seed: list[int],
    wra_weight: float,
) -> Source:
    weights: dict[str, float] = {objective: 1.0}
    if objective == "itm" and wra_weight:
        weights["wra"] = wra_weight
    return Source(name, corpus, objective, weights, share, [*seed, zlib.crc32(objective.encode())])


def _evaluation(source: Source, stream: PairStream, suffix: str) -> Evaluation:
    starts = range(0, len(source.corpus), VALIDATION_EXAMPLES)

    def step(number: int) -> Step:
        count = min(VALIDATION_EXAMPLES, len(source.corpus) - starts[number])
        return source.load(source.draft(stream.take(starts[number], count), number))

    def metrics(outputs: dict[str, np.ndarray]) -> dict[str, float]:
        scores = {}
        for name in source.weights:
            prefix = f"{source.name}/{name}{suffix}"
            scores[f"{prefix}/loss"] = float(outputs[f"{name}/loss"].mean(dtype=np.float64))
            scores[f"{prefix}/accuracy"] = (
                wra.accuracy(outputs["wra/distance"], outputs["wra/match"])
                if name == "wra"
                else float(outputs[f"{name}/correct"].mean())
            )
        return scores

    return Evaluation(len(starts), step, metrics)
