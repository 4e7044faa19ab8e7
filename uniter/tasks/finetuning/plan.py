"""A downstream task as the training loop sees it."""

import numpy as np

from uniter.data.plan import PairStream
from uniter.errors import UniterError
from uniter.tasks.finetuning.task import DownstreamTask
from uniter.tasks.steps import Packer, Runner, Step


class FinetuningPlan:
    def __init__(
        self,
        train: DownstreamTask,
        validation: DownstreamTask | None,
        examples_per_step: int,
        seed: int,
    ) -> None:
        self.train, self.validation = train, validation and validation.for_validation()
        self._size, self._seed = examples_per_step, seed
        self.stream = PairStream(train.corpus, mismatch=0, seed=[seed])
        self._name = train.settings.name
        self._metric = train.settings.metric or next(iter(train.metrics))
        if self._metric not in train.metrics:
            raise UniterError(f"task.metric must be one of {', '.join(train.metrics)}.")
        if validation:
            corpus = validation.corpus
            if not validation.labelled(corpus.data, corpus.rows).any():
                raise UniterError(
                    f"The validation split of {corpus.data.path} has no labels. "
                    "Name another data.validation_split, or null."
                )
        train.begin(examples_per_step)
        weights = {self._name: train.loss_weight(examples_per_step)}
        self.packer = Packer("train", weights, train.sharding)
        self.packer.fix_shapes(
            lambda number: train.global_batch(*self._draw(number)), train.longest()
        )

    def step(self, number: int) -> Step:
        return self.train.step(*self._draw(number), self.packer)

    def validate(self, runner: Runner) -> dict[str, float]:
        scores = self.validation.evaluate(runner).scores if self.validation else {}
        return {f"{self._name}/{name}": value for name, value in scores.items()}

    def validation_score(self, scores: dict[str, float]) -> float | None:
        sign = self.train.metrics[self._metric]
        return sign * scores[f"{self._name}/{self._metric}"] if scores else None

    def rng(self, number: int) -> np.random.Generator:
        return np.random.default_rng([self._seed, 4, number])

    def _draw(self, number: int) -> tuple[np.ndarray, np.random.Generator]:
        return self.stream.step(number, self._size).examples, self.rng(number)
