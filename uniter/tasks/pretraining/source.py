"""One objective on one corpus: from pairs of caption and image to packs with targets."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np
from torch import Tensor

from uniter.batch import Capacity, packed_rows, padded, starts_of
from uniter.data.corpus import Corpus
from uniter.data.masking import mask_regions, mask_words
from uniter.data.packing import Sequences, cut, fit_limit, span, token_limit
from uniter.data.plan import ROUND, Pairs, PairStream
from uniter.errors import UniterError
from uniter.tasks.task import Pack, Share, Step, Targets

# WRA is no entry of its own: it rides on ITM's batches.
Objective = Literal["mlm", "mrfr", "mrc", "mrc_kl", "itm"]

MISMATCH = 0.5
SAMPLE_STEPS = 32


class Draft(NamedTuple):
    """A whole step before any feature is read.

    Attributes:
        rows: [targets], as if the step were one pack.
        labels: [targets], or None where they are still in the store.
        counts: [sequences], the targets of each.
    """

    sequences: Sequences
    rows: np.ndarray
    labels: np.ndarray | None
    counts: np.ndarray

    @property
    def usage(self) -> np.ndarray:
        return self.sequences.usage(self.counts)


@dataclass
class Source:
    """
    Attributes:
        weights: of the losses that its steps compute.
        limit: what each pack holds, once `fix_shapes` has set it. Until then packs vary in size.
    """

    name: str
    corpus: Corpus
    objective: Objective
    weights: dict[str, float]
    share: Share
    seed: list[int]
    limit: np.ndarray | None = None

    def __post_init__(self) -> None:
        corpus, store = self.corpus, self.corpus.store
        self.longest = int(corpus.text_lengths.max()), int(store.counts[corpus.images].max())
        if sum(self.longest) > self.share.tokens_per_pack:
            raise UniterError(
                f"A sequence of {corpus.name} can have {sum(self.longest)} tokens. "
                f"Raise tokens_per_pack from {self.share.tokens_per_pack} to at least that."
            )
        if self.objective in ("mrc", "mrc_kl") and not store.manifest.num_classes:
            raise UniterError(
                f"{store.folder} has no soft labels, which {self.objective} needs. "
                f"Set data.{self.name}.mix.{self.objective}=0."
            )
        self.stream = PairStream(corpus, MISMATCH if self.objective == "itm" else 0, self.seed)

    def draft(self, pairs: Pairs, number: int) -> Draft:
        """Mask the pairs as the objective asks. `number` seeds the masks."""
        corpus, rng = self.corpus, np.random.default_rng([*self.seed, 4, number])
        input_ids = corpus.input_ids(pairs.examples)
        text_lengths = corpus.text_lengths[pairs.examples]
        region_counts = corpus.store.counts[pairs.images].astype(np.int64)
        masked_regions = np.zeros(region_counts.sum(), bool)
        text_rows, region_rows = packed_rows(text_lengths, region_counts)
        starts = starts_of(text_lengths + region_counts)
        if self.objective == "itm":
            rows, labels = starts, (pairs.images == corpus.images[pairs.examples]).astype(np.int64)
        elif self.objective == "mlm":
            corrupted, chosen = mask_words(input_ids, text_lengths, corpus.vocabulary, rng)
            rows, labels, input_ids = text_rows[chosen], input_ids[chosen], corrupted
        else:
            masked_regions = mask_regions(region_counts, rng)
            rows, labels = region_rows[masked_regions], None
        sequences = Sequences(input_ids, text_lengths, pairs.images, region_counts, masked_regions)
        return Draft(sequences, rows, labels, np.diff(rows.searchsorted(starts), append=len(rows)))

    def load(self, draft: Draft) -> Step:
        """Read this rank's share of the step."""
        rank, ranks, max_tokens = self.share
        bounds = cut(
            draft.usage, ranks, token_limit(max_tokens) if self.limit is None else self.limit
        )
        packs = len(bounds) // ranks
        own = pairwise(bounds[rank * packs : (rank + 1) * packs + 1])
        return Step(
            self.name,
            [self._pack(draft, slice(*pair)) for pair in own],
            self.weights,
            examples=len(draft.counts),
            tokens=int(draft.sequences.lengths.sum()),
            targets=len(draft.rows),
        )

    def fix_shapes(self, examples_per_step: int) -> np.ndarray:
        """Size the packs from sample steps, and return their `limit`."""
        # One step from each of the first rounds: steps of one round are too much alike.
        numbers = range(0, SAMPLE_STEPS * ROUND, ROUND)
        steps = [self.draft(self.stream.step(n, examples_per_step), n).usage for n in numbers]
        text, regions = self.longest
        targets = {"itm": 1, "mlm": text}.get(self.objective, regions)
        one = np.array([text + regions, text, regions, 1, targets])
        self.limit = fit_limit(steps, self.share.ranks, self.share.tokens_per_pack, one)
        return self.limit

    def _pack(self, draft: Draft, which: slice) -> Pack:
        sequences, own = draft.sequences.part(which), span(draft.counts, which)
        rows = draft.rows[own] - span(draft.sequences.lengths, which).start
        capacity, size = None, max(len(rows), 1)
        if self.limit is not None:
            *sizes, size = self.limit.tolist()
            capacity = Capacity(*sizes, *self.longest)
        store = self.corpus.store
        labels: Tensor = (
            padded(draft.labels[own], size)
            if draft.labels is not None
            else sequences.read_masked(
                store, "features" if self.objective == "mrfr" else "soft_labels", size
            )
        )
        targets = Targets(padded(rows, size), labels, padded(np.ones(len(rows), bool), size))
        return Pack(sequences.read(store, capacity), dict.fromkeys(self.weights, targets))
