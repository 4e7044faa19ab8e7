"""Searching photos with a text, and captions with a photo.

A search makes a shortlist by embedding, and then reranks it with the joint model.
"""

import json
import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from tqdm import tqdm

from uniter.data.dataset import listed
from uniter.data.store import FeatureStore
from uniter.data.store.format import MANIFEST, finished_shards
from uniter.data.tables import Table
from uniter.errors import UniterError
from uniter.importers.captions import CAPTION, captions_in
from uniter.inference.caption_file import CaptionFile
from uniter.inference.examples import is_unicode, task_class
from uniter.inference.photo_folder import FolderFeatures, Listing
from uniter.inference.predictor import TOP, Predictor
from uniter.inference.search_index import Index, Memo
from uniter.objectives import itc

logger = logging.getLogger(__name__)

MAX_ITEMS = 10_000_000
CPU_BATCH_SIZE, GPU_BATCH_SIZE = 64, 512

# The processor's argument `images`, its argument `text`, or both.
Sides = dict[str, Any]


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


class Items(NamedTuple):
    """The photos or captions that a collection holds now, numbered from 0.

    Attributes:
        keys: [items], a 64-bit hash of each one's content.
        side: returns the processor's argument for some items.
        hit: returns what names an item in a `Ranking`.
    """

    keys: np.ndarray
    side: Callable[[list[int]], Sides]
    hit: Callable[[int], dict[str, Any]]


class Search:
    """A model and a collection. A subclass reads the collection and checks the queries.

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
        self._model: Any = model.model
        self._processor, self._lock = model.processor, threading.RLock()
        self._items: Items | None = None
        self._left_out: list[str] = []
        if not task_class(self._model.config).ranks_pairs:
            raise UniterError(
                f"This model was finetuned for {model.task}, and cannot search. "
                "Give a retrieval model or a pretrained one."
            )
        if names := self._model.config.vector_names:
            raise UniterError(
                f"This model needs the ready vector {names[0]!r}, which a search does not have. "
                "Give one that reads only text and regions."
            )
        if not self._model.is_contrastive:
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
                the model's own.
            refresh: whether to look for changes in the collection first.
        """
        if top < 1 or (shortlist or 0) < 0:
            raise UniterError("Ask for a top of 1 or more, and a shortlist of 0 (all) or more.")
        query = self._query(query)
        with self._lock:
            if refresh or not self._items:
                self.refresh()
            assert self._items
            keys, side, hit = self._items
            numbers = self._shortlist(query, len(keys), top, shortlist)
            batches = tqdm(self._batches(numbers), "Scoring", unit=" batches", leave=False, delay=2)
            scores = np.concatenate([self._score(query | side(batch)) for batch in batches])
            best = (-scores).argsort(kind="stable")[:top]
            hits = [hit(int(numbers[i])) | {"score": float(scores[i])} for i in best]
            reranked = len(numbers) if len(numbers) < len(keys) else None
            return Ranking(hits, len(keys), reranked, self._left_out)

    def refresh(self) -> None:
        """Bring the index up to date with the collection."""

        def embed(numbers: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
            assert items
            for batch in self._batches(numbers):
                yield from zip(batch, self._embed(items.side(batch)), strict=True)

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
            if self._model.is_contrastive and not is_unchanged:
                self._embedding_rows = self._embeddings.rows(items.keys, embed, "Embedding")
            self._items, self._left_out = items, left_out

    def _shortlist(self, query: Sides, count: int, top: int, size: int | None) -> np.ndarray:
        """Return the numbers of the items to rerank, out of `count`."""
        if not self._model.is_contrastive:
            return np.arange(count)
        size = self._model.config.task["shortlist"] if size is None else size
        if not size or (size := max(size, top)) >= count:
            return np.arange(count)
        [embedding] = self._embed(query)
        similarities = np.concatenate([piece @ embedding for piece in self._embeddings.pieces])
        return np.sort((-similarities[self._embedding_rows]).argpartition(size)[:size])

    def _batches(self, numbers: np.ndarray) -> list[list[int]]:
        size = CPU_BATCH_SIZE if self._model.device.type == "cpu" else GPU_BATCH_SIZE
        return [numbers[start : start + size].tolist() for start in range(0, len(numbers), size)]

    @torch.inference_mode()
    def _embed(self, side: Sides) -> np.ndarray:
        """Return the embeddings [n, itc.WIDTH] of one side."""
        texts, images = self._model.get_embeddings(**self._processor(**side).to(self._model.device))
        return _finite(texts if "text" in side else images)

    @torch.inference_mode()
    def _score(self, sides: Sides) -> np.ndarray:
        """Return the logits [pairs] by which `uniter evaluate` ranks them."""
        return _finite(self._model.match_logits(**self._processor(**sides).to(self._model.device)))

    @cached_property
    def _embeddings(self) -> Memo:
        """Open the embeddings, named by a hash of all that decides them but the model's path."""
        fields = self._model.config.to_dict()
        fields |= dict.fromkeys(["_name_or_path", "transformers_version"])
        digest = xxhash.xxh3_64(json.dumps(fields, sort_keys=True).encode())
        assert self._processor.tokenizer
        digest.update(self._processor.tokenizer.backend_tokenizer.to_str().encode())
        for tensor in self._model.state_dict().values():
            digest.update(tensor.cpu().flatten().view(torch.uint8).numpy())
        return Memo(self.index, f"embeddings-{self.kind}-{digest.hexdigest()}", ("<f4", itc.WIDTH))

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
        if (folder / MANIFEST).exists() and finished_shards(folder):
            [store] = self._processor.finder.open_stores([folder])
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
        return FolderFeatures(self.index, self._processor.finder)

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
        model: Predictor | str | os.PathLike,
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
        return {"images": self._processor.regions([query])}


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


def _finite(values: torch.Tensor) -> np.ndarray:
    if not values.isfinite().all():
        raise UniterError("The model gives NaN or infinity. Use --precision fp32, or retrain it.")
    return values.float().cpu().numpy()
