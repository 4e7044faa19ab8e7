"""One objective on one corpus: masking pairs of caption and image, and choosing their targets."""

import zlib
from dataclasses import replace
from typing import Literal

import numpy as np

from uniter.batch import packed_rows, starts_of
from uniter.data.corpus import Corpus
from uniter.data.masking import mask_regions, mask_words
from uniter.data.plan import Pairs, PairStream
from uniter.data.sequences import Sequences
from uniter.errors import UniterError
from uniter.objectives import wra
from uniter.tasks.packer import GlobalBatch, Packer
from uniter.tasks.task import Sharding

# WRA is no entry of its own: it rides on ITM's batches.
Objective = Literal["mlm", "mrfr", "mrc", "mrc_kl", "itm"]

MISMATCH = 0.5


class Source:
    def __init__(
        self,
        name: str,
        corpus: Corpus,
        objective: Objective,
        sharding: Sharding,
        seed: list[int],
        wra_weight: float = wra.WEIGHT,
    ) -> None:
        if objective in ("mrc", "mrc_kl") and not corpus.store.manifest.num_classes:
            raise UniterError(
                f"{corpus.store} has no soft labels, which {objective} needs. "
                f"Set data.{name}.mix.{objective}=0."
            )
        self.corpus, self.objective = corpus, objective
        self.seed = [*seed, zlib.crc32(objective.encode())]
        self.stream = PairStream(corpus, MISMATCH if objective == "itm" else 0, self.seed)
        weights = {objective: 1.0, "wra": wra_weight if objective == "itm" else 0}
        self.packer = Packer(name, {key: w for key, w in weights.items() if w}, sharding)

    def fix_shapes(self, examples_per_step: int) -> np.ndarray:
        longest = int(self.corpus.text_lengths.max()), int(self.corpus.region_counts.max())
        return self.packer.fix_shapes(lambda turn: self.step(turn, examples_per_step), longest)

    def step(self, turn: int, size: int) -> GlobalBatch:
        return self.global_batch(self.stream.step(turn, size), turn)

    def global_batch(self, pairs: Pairs, number: int) -> GlobalBatch:
        """Mask the pairs as the objective asks. `number` seeds the masks."""
        corpus, rng = self.corpus, np.random.default_rng([*self.seed, 4, number])
        text = corpus.text(pairs.examples)
        sequences = Sequences.of(corpus, text, corpus.images[pairs.shown])
        if self.objective == "itm":
            return GlobalBatch.per_example(
                sequences, (pairs.shown == pairs.examples).astype(np.int64)
            )

        text_rows, region_rows = packed_rows(text.lengths, sequences.region_counts)
        labels: np.ndarray | str
        if self.objective == "mlm":
            corrupted, chosen = mask_words(text, corpus.data.vocabulary, rng)
            sequences = replace(sequences, input_ids=corrupted)
            rows, labels = text_rows[chosen], text.input_ids[chosen]
        else:
            chosen = mask_regions(sequences.region_counts, rng)
            sequences = replace(sequences, masked_regions=chosen)
            rows = region_rows[chosen]
            labels = "features" if self.objective == "mrfr" else "soft_labels"
        counts = np.diff(rows.searchsorted(starts_of(sequences.lengths)), append=len(rows))
        return GlobalBatch(sequences, rows, labels, counts)
