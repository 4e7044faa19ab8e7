"""Searching photos with a text, and captions with a photo.

A trained model makes a shortlist by embedding, and then reranks it by reading each pair jointly.
Without one, SigLIP's own similarity ranks everything.
"""

import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from uniter.data.dataset import listed
from uniter.data.store import FeatureStore
from uniter.data.store.format import MANIFEST, finished_shards
from uniter.data.tables import Table
from uniter.errors import UniterError
from uniter.importers.captions import CAPTION, captions_in
from uniter.inference.caption_file import CaptionFile
from uniter.inference.examples import is_unicode
from uniter.inference.photo_folder import FolderFeatures, Listing
from uniter.inference.predictor import TOP, Predictor
from uniter.inference.scorers import Items, ModelScorer, Scorer, Sides, SiglipScorer, batches_of
from uniter.inference.search_index import Index, Memo

logger = logging.getLogger(__name__)

MAX_ITEMS = 10_000_000


@dataclass(frozen=True)
class Ranking:
    """The result of one query.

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


class Search:
    """A model and a collection. A subclass reads the collection and checks the queries.

    Args:
        model: a `Predictor`, or what `Predictor.from_pretrained` takes along with `options`.
            With None the search is zero-shot, and `options` are those of `SiglipScorer`.
        index: its folder. The default is in the user's cache.
    """

    kind: str

    def __init__(
        self,
        model: Predictor | str | os.PathLike | None,
        collection: Path | str,
        index: Path | str | None = None,
        **options: Any,
    ) -> None:
        self.collection = Path(collection).absolute()
        self._check_collection()
        self.index = Index(index, self.collection)
        if model is None:
            store: dict[str, Any] = (
                {"features": self.collection} if _is_store(self.collection) else {}
            )
            self.scorer: Scorer = SiglipScorer(**options | store)
        else:
            self.scorer = ModelScorer(model, **options)
        self._lock = threading.RLock()
        self._items: Items | None = None
        self._left_out: list[str] = []
        if not self.scorer.is_contrastive:
            logger.warning(
                "This model has no contrastive head, so each query scores all %s. To search "
                "many quickly, finetune it for retrieval with task.contrastive=true.",
                self.kind,
            )

    def __call__(
        self, query: Any, top: int = TOP, shortlist: int | None = None, refresh: bool = True
    ) -> Ranking:
        """Return the `top` items that fit the query best.

        Args:
            shortlist: how many to rerank, and never fewer than `top`. 0 means all. The default is
                the model's own. A zero-shot search always scores all.
            refresh: whether to look for changes in the collection first.
        """
        if top < 1 or (shortlist or 0) < 0:
            raise UniterError("Ask for a top of 1 or more, and a shortlist of 0 (all) or more.")
        query = self._query(query)
        with self._lock:
            if refresh or not self._items:
                self.refresh()
            assert self._items
            keys, _, hit = self._items
            cosines = partial(self._cosines, query)
            numbers, scores = self.scorer.score(query, self._items, cosines, top, shortlist)
            best = (-scores).argsort(kind="stable")[:top]
            hits = [hit(int(numbers[i])) | {"score": float(scores[i])} for i in best]
            reranked = len(numbers) if len(numbers) < len(keys) else None
            return Ranking(hits, len(keys), reranked, self._left_out)

    def refresh(self) -> None:
        """Bring the index up to date with the collection."""

        def embed(numbers: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
            assert items
            for batch in batches_of(numbers, self.scorer.device):
                yield from zip(batch, self.scorer.embed(items.side(batch)), strict=True)

        with self._lock:
            previous, self._items = self._items, None
            self._check_collection()
            items, left_out = self._read()
            if not items:
                problem = f"Found no {self.kind} to search in {self.collection}. Check the path."
                raise UniterError(f"{problem}\n{listed(left_out)}".strip())
            if left_out and left_out != self._left_out:
                logger.warning("Left out of the search:\n%s", listed(left_out))
            is_unchanged = previous and np.array_equal(items.keys, previous.keys)
            if self.scorer.is_contrastive and not is_unchanged:
                self._embedding_rows = self._embeddings.rows(items.keys, embed, "Embedding")
            self._items, self._left_out = items, left_out

    def _cosines(self, query: Sides) -> np.ndarray:
        [embedding] = self.scorer.embed(query)
        cosines = np.concatenate([piece @ embedding for piece in self._embeddings.pieces])
        return cosines[self._embedding_rows]

    @cached_property
    def _embeddings(self) -> Memo:
        name = f"embeddings-{self.kind}-{self.scorer.fingerprint()}"
        return Memo(self.index, name, ("<f4", self.scorer.width))

    def _check_size(self, count: int) -> None:
        if count > MAX_ITEMS:
            problem = f"{self.collection} holds over {MAX_ITEMS:,} items."
            raise UniterError(f"{problem} Search it in parts.")

    def _check_collection(self) -> None:
        """Refuse a collection of the wrong kind, before the model is loaded."""

    def _read(self) -> tuple[Items | None, list[str]]:
        """Return the items, or None if there are none, and why any others are left out."""
        raise NotImplementedError

    def _query(self, query: Any) -> Sides:
        raise NotImplementedError


class PhotoSearch(Search):
    """A search of a folder of photos, or of a feature store, with a text.

    Each of `PhotoSearch(model, "photos/")("a dog on a beach").hits` has a `score` and an `image`:
    a path within the folder, or a key of the store.
    """

    kind = "photos"

    def _check_collection(self) -> None:
        if not self.collection.is_dir():
            raise UniterError(
                f"{self.collection} is not a folder. Give a folder of photos, or a feature store, "
                "which `uniter extract` also makes from zips and tar shards."
            )

    def _read(self) -> tuple[Items | None, list[str]]:
        folder = self.collection
        if _is_store(folder):
            [store] = self.scorer.finder.open_stores([folder])
            self._check_size(len(store))
            return _stored_items(store, np.arange(len(store)), lambda n: store.keys[n].as_py()), []

        def name(item: int) -> str:
            return Path(listing.paths[numbers[item]]).relative_to(folder).as_posix()

        listing = Listing(folder, skip=self.index.folder)
        self._check_size(len(listing.paths))
        if not listing.paths:
            return None, listing.left_out()
        features, rows, numbers = self._features.update(listing)
        return _stored_items(features, rows, name), listing.left_out()

    @cached_property
    def _features(self) -> FolderFeatures:
        return FolderFeatures(self.index, self.scorer.finder)

    def _query(self, query: Any) -> Sides:
        if not (isinstance(query, str) and query.strip() and is_unicode(query)):
            raise UniterError(f"Cannot search for {query!r}. Give one text, in UTF-8, with words.")
        return {"text": query}


class CaptionSearch(Search):
    """A search of a file of captions with a photo.

    Each of `CaptionSearch(model, "captions.txt")("photo.jpg").hits` has a `caption`, its `line`
    and a `score`.

    Args:
        columns: as in `{"caption": HEADING}`, for a table.
        encoding: of a text file that has no byte order mark.
    """

    kind = "captions"

    def __init__(
        self,
        model: Predictor | str | os.PathLike | None,
        collection: CaptionFile | Path | str,
        index: Path | str | None = None,
        *,
        columns: Mapping[str, str] | None = None,
        encoding: str = "utf-8",
        **options: Any,
    ) -> None:
        if not isinstance(collection, CaptionFile):
            collection = CaptionFile(collection, columns or {}, encoding)
        self._file = collection
        self._table: Table | None = None
        self._contents: tuple[Items | None, list[str]] = None, []
        super().__init__(model, collection.path, index, **options)

    def _read(self) -> tuple[Items | None, list[str]]:
        if (table := self._file.open()) is self._table:
            return self._contents
        texts, lines, left_out = [], [], []
        for row in table.rows([CAPTION], self._file.columns):
            if captions := row.has("caption") and captions_in(row):
                texts += captions
                lines += [row.line] * len(captions)
                self._check_size(len(texts))
            else:
                left_out.append(f"{row.place}: the caption is empty.")
        items = Items(
            np.array([xxhash.xxh3_64_intdigest(text.encode()) for text in texts], np.uint64),
            side=lambda numbers: {"text": [texts[number] for number in numbers]},
            hit=lambda number: {"caption": texts[number], "line": lines[number]},
        )
        self._table, self._contents = table, (items if texts else None, left_out)
        return self._contents

    def _query(self, query: Any) -> Sides:
        return {"images": self.scorer.finder.find([query], [None])}


def _is_store(folder: Path) -> bool:
    return (folder / MANIFEST).exists() and bool(finished_shards(folder))


def _stored_items(
    store: FeatureStore | None, rows: np.ndarray, name: Callable[[int], str]
) -> Items | None:
    if store is None or not len(rows):
        return None
    return Items(
        (store.checksums["features"] ^ store.checksums["boxes"])[rows],
        side=lambda numbers: {"images": list(map(store.finite_regions, rows[numbers].tolist()))},
        hit=lambda number: {"image": name(number)},
    )
