"""The steps of pretraining: a mix of data sets and objectives, one of each at a time."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from uniter.data.corpus import Corpus
from uniter.data.packing import GlobalBatch, Sharding
from uniter.data.plan import Mixture, Pairs, PairStream
from uniter.data.sequences import Sequences
from uniter.errors import UniterError
from uniter.objectives import OBJECTIVES
from uniter.tasks.steps import SWEEP_SEQUENCES, Packer, Runner, Step


@dataclass(frozen=True)
class MixedData:
    """One data set of a run. `mix` weighs its objectives, against other data sets' too."""

    name: str
    train: Corpus
    validation: Corpus | None
    mix: Mapping[str, float]

    @property
    def objectives(self) -> list[str]:
        return [name for name in OBJECTIVES if self.mix.get(name)]


class Source:
    """The steps of one objective on one corpus.

    Args:
        data_set: the corpus's name in the config.
        weights: of losses, in place of their objectives' own.
    """

    def __init__(
        self,
        data_set: str,
        corpus: Corpus,
        name: str,
        sharding: Sharding,
        seed: list[int],
        weights: Mapping[str, float] | None = None,
    ) -> None:
        self.corpus, self.name, self.objective = corpus, name, OBJECTIVES[name]
        if self.objective.needs_soft_labels and not corpus.store.manifest.num_classes:
            raise UniterError(
                f"{corpus.store} has no soft labels, which {name} needs. "
                f"Set data.{data_set}.mix.{name}=0."
            )
        self.seed = [*seed, zlib.crc32(name.encode())]
        self.stream = PairStream(corpus, self.objective.mismatch, self.seed)
        names = [name, *(guest for guest in OBJECTIVES if OBJECTIVES[guest].host == name)]
        losses = {loss: (weights or {}).get(loss, OBJECTIVES[loss].weight) for loss in names}
        self.packer = Packer(data_set, {loss: w for loss, w in losses.items() if w}, sharding)

    def fix_shapes(self, examples_per_step: int) -> np.ndarray:
        longest = int(self.corpus.text_lengths.max()), int(self.corpus.region_counts.max())
        return self.packer.fix_shapes(lambda turn: self.step(turn, examples_per_step), longest)

    def step(self, turn: int, size: int) -> GlobalBatch:
        return self.global_batch(self.stream.step(turn, size), turn)

    def global_batch(self, pairs: Pairs, number: int) -> GlobalBatch:
        """Mask the pairs as the objective asks. `number` seeds the masks."""
        rng, text = np.random.default_rng([*self.seed, 4, number]), self.corpus.text(pairs.examples)
        sequences = Sequences.of(self.corpus, text, self.corpus.images[pairs.shown])
        return self.objective.make_targets(sequences, text, pairs.shown == pairs.examples, rng)


class PretrainingPlan:
    """The `TrainingPlan` of pretraining. `scoring` is the sharding of validation."""

    def __init__(
        self,
        data: list[MixedData],
        sharding: Sharding,
        scoring: Sharding,
        steps: int,
        examples_per_step: int,
        seed: int,
        weights: Mapping[str, float] | None = None,
    ) -> None:
        self.data = data
        self.sources: list[Source] = []
        self._validations: list[Validation] = []
        self._examples_per_step = examples_per_step
        ratios = []
        for data_set in sorted(data, key=lambda data_set: data_set.name):
            name, objectives = data_set.name, data_set.objectives
            seeds = [seed, zlib.crc32(name.encode())]
            sources = [
                Source(name, data_set.train, o, sharding, seeds, weights) for o in objectives
            ]
            # The same tokens and sequences throughout, so that objectives share compiled blocks.
            limits = [source.fix_shapes(examples_per_step) for source in sources]
            tokens, _, _, sequences, _ = np.max(limits, axis=0)
            for source, limit in zip(sources, limits, strict=True):
                limit[0], limit[3] = tokens, sequences
                limit[4] = sequences if source.packer.is_per_example else limit[4]
            self.sources += sources
            ratios += [data_set.mix[objective] for objective in objectives]
            if data_set.validation:
                self._validations.append(Validation(name, data_set.validation, objectives, scoring))
        self._mixture = Mixture(ratios, steps, [seed])

    def step(self, number: int) -> Step:
        index, turn = self._mixture[number]
        source = self.sources[index]
        return source.packer.load(source.step(turn, self._examples_per_step))

    def steps_on(self, data_set: MixedData) -> int:
        """Return how many of the run's steps draw their examples from this data set."""
        pairs = zip(self.sources, self._mixture.counts, strict=True)
        return sum(int(count) for source, count in pairs if source.corpus is data_set.train)

    def validate(self, runner: Runner) -> dict[str, float]:
        return {k: v for split in self._validations for k, v in split.scores(runner).items()}

    def validation_score(self, scores: dict[str, float]) -> None:
        return None


class Validation:
    """A pass over a corpus for each objective, whose scores' names start with `name`.

    The seed is fixed, so masks and negatives are the same whichever run or model is scored.
    """

    def __init__(
        self, name: str, corpus: Corpus, objectives: list[str], sharding: Sharding
    ) -> None:
        self._name = name
        self._passes: list[tuple[Source, PairStream, str]] = []
        for objective in objectives:
            source = Source(name, corpus, objective, sharding, seed=[0])
            self._passes.append((source, source.stream, ""))
            if source.objective.is_scored_with_wrong_images:
                self._passes.append((source, PairStream(corpus, 1, source.seed), "_wrong_image"))

    def scores(self, runner: Runner) -> dict[str, float]:
        return {k: v for sweep in self._passes for k, v in self._score(runner, *sweep).items()}

    def _score(
        self, runner: Runner, source: Source, stream: PairStream, suffix: str
    ) -> dict[str, float]:
        def step(which: slice) -> Step:
            pairs = stream.take(which.start, which.stop - which.start)
            batch = source.global_batch(pairs, which.start)
            return source.packer.load(replace(batch, sequences=batch.sequences.for_scoring()))

        outputs, scores = runner.sweep(step, len(source.corpus), SWEEP_SEQUENCES), {}
        for name in source.packer.weights:
            prefix = f"{self._name}/{name}{suffix}"
            scores[f"{prefix}/loss"] = float(outputs[f"{name}/loss"].mean(dtype=np.float64))
            scores[f"{prefix}/accuracy"] = OBJECTIVES[name].accuracy(outputs[f"{name}/outcomes"])
        return scores
