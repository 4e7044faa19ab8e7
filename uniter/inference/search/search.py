"""Shortlist by embedding, then rerank with the joint model."""

import logging
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from uniter.data.memory import listed
from uniter.errors import UniterError
from uniter.inference.predictor import TOP, Predictor
from uniter.inference.search.index import Index, Memo
from uniter.inference.search.scorer import Scorer
from uniter.objectives import itc

logger = logging.getLogger(__name__)

MAX_ITEMS = 10_000_000


@dataclass(frozen=True)
class Ranking:
    """
    Attributes:
        hits: the best first.
        searched: how many photos or captions there are to find.
        shortlist: how many of them the joint model scored. None if it scored all.
        left_out: a message for each that could not be searched.
    """

    hits: list[dict[str, Any]]
    searched: int
    shortlist: int | None
    left_out: list[str]


class Search(ABC):
    """A model and a collection. A subclass reads the collection, whose items it numbers.

    Args:
        model: a `Predictor`, or what `Predictor.from_pretrained` takes along with `options`.
        index: its folder. The default is in the user's cache.
    """

    kind: str

    def __init__(
        self,
        model: Predictor | str | os.PathLike,
        collection: Path | str,
        index: Path | str | None = None,
        **options: Any,
    ) -> None:
        self.collection = Path(collection).absolute()
        self._check_collection()
        self.index = Index(index, self.collection)
        if not isinstance(model, Predictor):
            model = Predictor.from_pretrained(model, **options)
        elif options:
            raise UniterError(f"Give {min(options)} to Predictor.from_pretrained, not the search.")
        self._scorer, self._finder = Scorer(model), model.processor.finder
        self._keys, self._rows = np.zeros(0, np.uint64), np.zeros(0, np.int64)
        self._left_out: list[str] = []
        self._is_current, self._turn = False, threading.RLock()
        if not self._scorer.can_embed:
            logger.warning(
                "This model has no contrastive head, so each query scores all %s. To search "
                "many quickly, finetune it for retrieval with task.contrastive=true.",
                self.kind,
            )

    def __call__(
        self, query: Any, top: int = TOP, shortlist: int | None = None, refresh: bool = True
    ) -> Ranking:
        """
        Args:
            shortlist: how many to rerank, and never fewer than `top`. 0 means all. The default is
                the model's own.
            refresh: whether to look for changes in the collection first.
        """
        if top < 1 or (shortlist or 0) < 0:
            raise UniterError("Ask for a top of 1 or more, and a shortlist of 0 (all) or more.")
        asked = self._query(query)
        with self._turn:
            if refresh or not self._is_current:
                self.refresh()
            items, count = self._candidates(asked, top, shortlist), len(self._keys)
            scores = self._scores(asked, items)
            best = (-scores).argsort(kind="stable")[:top]
            hits = [self._hit(int(items[i])) | {"score": float(scores[i])} for i in best]
            return Ranking(hits, count, len(items) if len(items) < count else None, self._left_out)

    def refresh(self) -> None:
        """Brings the index up to date with the collection."""
        with self._turn:
            self._is_current = False
            self._check_collection()
            keys, left_out = self._read()
            if not len(keys):
                problem = f"Found no {self.kind} to search in {self.collection}. Check the path."
                raise UniterError(f"{problem}\n{listed(left_out)}".strip())
            if left_out and left_out != self._left_out:
                logger.warning("Left out of the search:\n%s", listed(left_out))
            if self._scorer.can_embed and not np.array_equal(keys, self._keys):
                self._rows = self._embeddings.rows(keys, self._embed, "Embedding")
            self._keys, self._left_out, self._is_current = keys, left_out, True

    def _candidates(self, asked: dict[str, Any], top: int, size: int | None) -> np.ndarray:
        if size is None and self._scorer.can_embed:
            size = self._scorer.model.config.task["shortlist"]
        if not (size and self._scorer.can_embed) or (size := max(size, top)) >= len(self._keys):
            return np.arange(len(self._keys))
        [query] = self._scorer.embeddings(**asked)
        similarities = np.concatenate([piece @ query for piece in self._embeddings.pieces])
        return np.sort((-similarities[self._rows]).argpartition(size)[:size])

    def _scores(self, asked: dict[str, Any], items: np.ndarray) -> np.ndarray:
        batches = tqdm(self._batches(items), "Scoring", unit=" batches", leave=False, delay=2)
        return np.concatenate([self._scorer.scores(**asked, **self._side(b)) for b in batches])

    def _embed(self, items: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        for batch in self._batches(items):
            yield from zip(batch, self._scorer.embeddings(**self._side(batch)), strict=True)

    def _batches(self, items: np.ndarray) -> list[np.ndarray]:
        size = self._scorer.batch_size
        return [items[start : start + size] for start in range(0, len(items), size)]

    @cached_property
    def _embeddings(self) -> Memo:
        name = f"embeddings-{self.kind}-{self._scorer.fingerprint}"
        return Memo(self.index, name, ("<f4", itc.WIDTH))

    @abstractmethod
    def _check_collection(self) -> None: ...

    @abstractmethod
    def _read(self) -> tuple[np.ndarray, list[str]]:
        """A 64-bit hash of each item's content, and why any others are left out."""

    @abstractmethod
    def _query(self, query: Any) -> dict[str, Any]:
        """As the processor's argument."""

    @abstractmethod
    def _side(self, items: np.ndarray) -> dict[str, Any]:
        """As the processor's other argument."""

    @abstractmethod
    def _hit(self, item: int) -> dict[str, Any]: ...


def check_size(count: int, collection: Path) -> None:
    if count > MAX_ITEMS:
        raise UniterError(f"{collection} holds over {MAX_ITEMS:,} items. Search it in parts.")


def is_text(value: Any) -> bool:
    """Not blank, and free of the lone surrogates that no tokenizer takes."""
    is_filled = isinstance(value, str) and bool(value.strip())
    return is_filled and value == value.encode(errors="replace").decode()
