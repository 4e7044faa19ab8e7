"""The steps of pretraining in one pass, in which every sequence serves several objectives."""

from dataclasses import replace
from typing import Annotated, Self

import numpy as np
from pydantic import Field, NonNegativeFloat, NonNegativeInt, model_validator

from uniter.config import Section
from uniter.data.corpus import Corpus, Text
from uniter.data.packing import GlobalBatch, Packer, Sharding, Step
from uniter.data.plan import PairStream, check_has_negatives
from uniter.data.sequences import Sequences
from uniter.errors import UniterError
from uniter.objectives import OBJECTIVES, Masking
from uniter.objectives.itc import TEMPERATURE, ImageTextContrast
from uniter.objectives.mlm import WordSampler
from uniter.tasks.task import Runner

WEIGHTS = {"mlm": 1.0, "itm": 2.0, "itc": 1.0}
MASKED_WORDS = 0.3
MASKED_FIELDS = {"words": "input_ids", "regions": "masked_regions"}
NEVER = -1e9  # the score of a pair that must not be shown


class OnePassSettings(Section):
    """The keys under `one_pass`.

    Attributes:
        weights: of each objective's loss. One that is not named keeps its default.
        group: about how many examples contrast and swap their images. They stay in one pack.
        kept_regions: the share of each image's regions that a sequence has.
        region_sequences: with a region objective, the share of sequences that have regions masked
            in place of words.
        hard_negatives: how far wrong images follow ITC's similarities. 0 is not at all, and 1 is
            at ITC's own temperature.
        sampled_words: from how many words MLM estimates its softmax. 0 takes all.
    """

    weights: dict[str, NonNegativeFloat] = WEIGHTS
    group: Annotated[int, Field(ge=2)] = 32
    kept_regions: Annotated[float, Field(gt=0, le=1)] = 0.5
    region_sequences: Annotated[float, Field(gt=0, lt=1)] = 0.25
    hard_negatives: NonNegativeFloat = 0.0
    sampled_words: NonNegativeInt = 2048

    @model_validator(mode="after")
    def _trains_something(self) -> Self:
        if unknown := [name for name in self.weights if name not in OBJECTIVES]:
            raise ValueError(f"there is no objective {unknown[0]!r}. Use {', '.join(OBJECTIVES)}.")
        self.weights = WEIGHTS | self.weights
        if not self.objectives:
            raise ValueError("weights gives no objective a weight above 0.")
        if self.hard_negatives and not (self.weights["itc"] and self.weights["itm"]):
            raise ValueError("hard_negatives needs weights above 0 for itc and itm.")
        return self

    @property
    def objectives(self) -> list[str]:
        return [name for name in OBJECTIVES if self.weights.get(name)]

    def group_size(self, examples_per_step: int) -> int:
        """Return the largest divisor of the step up to `group`, or a larger if those are tiny."""
        sizes = np.arange(2, examples_per_step + 1)
        sizes = sizes[examples_per_step % sizes == 0]
        misfit = np.where(sizes <= self.group, self.group / sizes, 4 * sizes / self.group)
        return int(sizes[misfit.argmin()])


class OnePassSource:
    """The steps of all objectives on one corpus.

    Half of a group's examples swap their images. Every image so stays in its caption's group, for
    ITC. Masks are drawn without a look at who swapped, so they cannot give a mismatch away.
    """

    def __init__(
        self,
        data_set: str,
        corpus: Corpus,
        settings: OnePassSettings,
        masking: Masking,
        sharding: Sharding,
        seed: list[int],
        examples_per_step: int,
        vocab_size: int,
    ) -> None:
        self.corpus, self.settings, self.seed = corpus, settings, seed
        self._size, self._group = examples_per_step, settings.group_size(examples_per_step)
        if (tokens := self._group * sum(corpus.longest())) > sharding.tokens_per_pack:
            raise UniterError(
                f"A group of {self._group} examples of {data_set} can have {tokens} tokens. Raise "
                f"tokens_per_pack from {sharding.tokens_per_pack} to at least that, or set "
                "one_pass.group to a smaller divisor of examples_per_step."
            )
        self._objectives = {
            name: OBJECTIVES[OBJECTIVES[name].host or name].with_masking(masking)
            for name in settings.objectives
            if not isinstance(OBJECTIVES[name], ImageTextContrast)  # whose targets are the groups
        }
        self._mismatch = max((o.mismatch for o in self._objectives.values()), default=0)
        if self._mismatch:
            check_has_negatives(corpus)
        kinds = {objective.masks for objective in self._objectives.values()}
        share = settings.region_sequences if "words" in kinds else 1
        self._region_share = share if "regions" in kinds else 0
        self._sampler = None
        if "mlm" in self._objectives and 0 < settings.sampled_words < vocab_size:
            self._sampler = WordSampler(corpus, vocab_size, settings.sampled_words)
        self.stream = PairStream(corpus, 0, seed)
        weights = {name: settings.weights[name] for name in settings.objectives}
        self.packer = Packer(data_set, weights, sharding)
        self.packer.fix_shapes(self.global_batch, corpus.longest())

    def load(self, turn: int) -> Step:
        """Return this rank's part of this source's step number `turn`."""

        def load(runner: Runner | None = None) -> Step:
            step = self.packer.load(self.global_batch(turn, runner))
            return replace(step, examples=self._size)

        if self.settings.hard_negatives:
            return Step(self.packer.source, [], self.packer.weights, then=load)
        return load()

    def global_batch(self, turn: int, runner: Runner | None = None) -> GlobalBatch:
        """Return a whole step, whose examples are groups. With a runner, negatives are hard."""
        corpus, rng = self.corpus, np.random.default_rng([*self.seed, 4, turn])
        examples = self.stream.step(turn, self._size).examples
        text, images = corpus.text(examples), corpus.images[examples]
        photos = np.unique(corpus.table.store.identities[images[:, 0]], return_inverse=True)[1]

        scores = rng.gumbel(size=(self._size // self._group, self._group, self._group))
        if runner:
            true_pairs = Sequences.of(corpus, text, images)
            groups = self._groups(true_pairs, np.arange(self._size), photos)
            scores += self.settings.hard_negatives * self._similarities(runner, groups)
        shown = swap_images(photos, rng.random(self._size) < self._mismatch, scores)
        sequences = Sequences.of(corpus, text, images[shown])
        if self.settings.kept_regions < 1:
            sequences = sequences.thinned(self.settings.kept_regions, rng)

        masked, others = self._mask(sequences, text, photos[shown] == photos, rng)
        return replace(self._groups(masked, shown, photos), others=others)

    def _mask(
        self, clean: Sequences, text: Text, is_match: np.ndarray, rng: np.random.Generator
    ) -> tuple[Sequences, dict[str, GlobalBatch]]:
        """Mask each sequence's words or its regions. Also return each objective's targets."""
        has_masked_regions = rng.random(self._size) < self._region_share
        served = {"input_ids": ~has_masked_regions, "masked_regions": has_masked_regions}
        seed, changes, targets = rng.integers(2**63), dict[str, np.ndarray](), {}
        for name, objective in self._objectives.items():
            # With one seed, the region objectives hide the same regions.
            batch = objective.make_targets(clean, text, is_match, np.random.default_rng(seed))
            fits = batch.sequences is clean
            if field := MASKED_FIELDS.get(objective.masks or ""):
                batch = _only(batch, clean, served[field])
                values = getattr(batch.sequences, field)
                fits = np.array_equal(changes.setdefault(field, values), values)
            if not fits:
                raise UniterError(
                    f"The objective {name} changes the inputs in its own way, so it cannot share a "
                    "pass with the others. Train it in a mix."
                )
            targets[name] = replace(batch, counts=batch.counts.reshape(-1, self._group).sum(1))
        if self._sampler:
            targets["mlm"] = replace(targets["mlm"], shared=self._sampler.draw(rng))
        return replace(clean, **changes), targets

    def _groups(self, sequences: Sequences, shown: np.ndarray, photos: np.ndarray) -> GlobalBatch:
        """Make each group one example, with the labels of `ImageTextContrast`."""
        labels = np.stack([shown.argsort() % self._group, photos], axis=1)
        return GlobalBatch.per_example(sequences, labels.reshape(-1, self._group, 2))

    def _similarities(self, runner: Runner, groups: GlobalBatch) -> np.ndarray:
        """Return ITC's logits [groups, texts, images], the same on every rank."""
        packer = Packer(self.packer.source, {"itc": 1.0}, self.packer.sharding)
        [outputs] = runner.stream(packer, lambda _: groups, 1, 1)
        texts, images = np.moveaxis(outputs["itc/outcomes"], 2, 0)
        return texts @ images.mT / TEMPERATURE


def swap_images(photos: np.ndarray, swaps: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return [examples], whose image each one shows. Every image is shown once, in its group.

    Args:
        photos: [examples], equal for copies of one photo.
        swaps: [examples], who takes part. One for whom no other photo is left gets its own or a
            copy, and so still matches.
        scores: [groups, captions, images], whose sum over the new pairs is made largest.
    """
    # This is slow to import, and prediction never needs it.
    from scipy.optimize import linear_sum_assignment

    shown = np.arange(len(photos))
    for members, group_scores in zip(np.split(shown.copy(), len(scores)), scores, strict=True):
        places = np.flatnonzero(swaps[members])
        members, pair_scores = members[places], group_scores[np.ix_(places, places)]
        is_copy = photos[members, None] == photos[members]
        pair_scores[is_copy] = NEVER
        shown[members] = members[linear_sum_assignment(pair_scores, maximize=True)[1]]
    return shown


def _only(batch: GlobalBatch, clean: Sequences, which: np.ndarray) -> GlobalBatch:
    """Keep a batch's masks and targets only in the sequences where `which` is true."""
    masked, is_kept = batch.sequences, which.repeat(batch.counts)
    ids = np.where(which.repeat(clean.text_lengths), masked.input_ids, clean.input_ids)
    regions = masked.masked_regions & which.repeat(clean.region_counts)
    labels = batch.labels if isinstance(batch.labels, str) else batch.labels[is_kept]
    sequences = replace(clean, input_ids=ids, masked_regions=regions)
    return GlobalBatch(sequences, batch.rows[is_kept], labels, batch.counts * which)
