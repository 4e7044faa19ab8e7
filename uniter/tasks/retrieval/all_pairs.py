"""Scoring every caption with every image: split over ranks, and resumable."""

from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from uniter.batch import Capacity, Layout, to_device
from uniter.data.corpus import Corpus
from uniter.data.packing import Sharding
from uniter.data.sequences import Sequences
from uniter.errors import UniterError
from uniter.files import atomic
from uniter.tasks.finetuning.model import Embedded
from uniter.tasks.steps import Runner

IMAGES_PER_CHUNK = 16
MAX_PAIRS = 2**31  # 8 GB of scores; COCO's test split has 125 million


def distinct_images(corpus: Corpus) -> tuple[np.ndarray, np.ndarray]:
    """An example of each image [images], and each example's place among those [examples]."""
    _, firsts, owners = np.unique(corpus.image_ids, return_index=True, return_inverse=True)
    return firsts, owners


class AllPairs:
    """Captions are embedded once and kept on the device. An image is embedded in its turn."""

    def __init__(self, corpus: Corpus, runner: Runner, sharding: Sharding) -> None:
        self._corpus, self._runner, self._sharding = corpus, runner, sharding
        self.firsts, _ = distinct_images(corpus)
        if len(self.firsts) * len(corpus) > MAX_PAIRS:
            raise UniterError(
                f"{len(self.firsts):,} images and {len(corpus):,} captions make more than "
                f"{MAX_PAIRS:,} pairs. Score a smaller split."
            )
        # Sorted by length, so that a pack's sequences are alike, and images that follow each other
        # can share their packs' layouts.
        self._captions = corpus.text_lengths.argsort(kind="stable")
        self._images = corpus.region_counts[self.firsts].argsort(kind="stable")
        self._lengths = corpus.text_lengths[self._captions]
        tokens = np.cumsum(self._lengths + int(corpus.region_counts.mean()))
        cuts = np.flatnonzero(np.diff(tokens // sharding.tokens_per_pack)) + 1
        self._blocks = [slice(*pair) for pair in pairwise([0, *cuts, len(corpus)])]
        self._layouts = lru_cache(maxsize=1)(self._make_layouts)

    def scores(self, scratch: Path | None) -> np.ndarray:
        """[images, examples] in float32, on every rank. Finished chunks are kept in `scratch`."""
        rank, ranks, _ = self._sharding
        texts = [self._embed("embed_text", self._captions[block]) for block in self._blocks]
        starts = range(0, len(self._images), IMAGES_PER_CHUNK)
        own = {}
        for turn in tqdm(range(0, len(starts), ranks), "Scoring pairs", delay=2, disable=rank > 0):
            # Every rank makes the same number of calls, repeating work at the end if need be.
            start = starts[min(turn + rank, len(starts) - 1)]
            size = min(IMAGES_PER_CHUNK, len(self._images) - starts[turn])
            chunk = self._images[np.arange(start, start + size).clip(max=len(self._images) - 1)]
            path = scratch / f"{start}.npy" if scratch else None
            if path and path.exists():
                own[start] = np.load(path)
                continue
            rows = torch.stack([self._score_image(self.firsts[image], texts) for image in chunk])
            own[start] = rows[: len(self._images) - start].cpu().numpy()
            if path:
                with atomic(path) as partial, partial.open("wb") as file:
                    np.save(file, own[start])

        scores = np.empty((len(self.firsts), len(self._corpus)), np.float32)
        for chunks in self._runner.gather(own):
            for start, rows in chunks.items():
                scores[np.ix_(self._images[start : start + len(rows)], self._captions)] = rows
        return scores

    def _score_image(self, example: int, texts: list[Embedded]) -> Tensor:
        regions = self._embed("embed_regions", np.array([example]))
        pairs = zip(texts, self._layouts(len(regions)), strict=True)
        call = self._runner.call
        return torch.cat(
            [call("score_embedded", replace(t, layout=own), regions) for t, own in pairs]
        )

    def _embed(self, method: str, examples: np.ndarray) -> Any:
        corpus = self._corpus
        images = corpus.images[examples, : 1 if method == "embed_regions" else 0]
        sequences = Sequences.of(corpus, corpus.text(examples), images).for_scoring()
        batch = sequences.read(Capacity.holding(sequences.text_lengths, sequences.region_counts))
        return self._runner.call(method, to_device(batch, self._runner.device))

    def _make_layouts(self, regions: int) -> list[Layout]:
        """For each block of captions, a layout in which all sequences share one image's regions."""
        layouts = []
        for block in self._blocks:
            lengths = self._lengths[block]
            layout = Layout.of(lengths, np.full_like(lengths, regions))
            past_text = layout.source - layout.capacity.text
            source = (
                torch.where(past_text < 0, past_text, past_text % regions) + layout.capacity.text
            )
            layouts.append(to_device(replace(layout, source=source), self._runner.device))
        return layouts
