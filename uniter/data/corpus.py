"""An example table, joined to its wordpieces and its features."""

import copy
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from transformers import PreTrainedTokenizerBase

from uniter.batch import ranges, starts_of
from uniter.data.examples import canonical_split, examples_path, open_examples
from uniter.data.image_keys import match_keys
from uniter.data.store import FeatureStore
from uniter.data.store.union import StoreUnion
from uniter.data.tokens import Vocabulary, Wordpieces
from uniter.errors import UniterError

logger = logging.getLogger(__name__)

NO_TEXT = -1


@dataclass(frozen=True)
class Needs:
    """What a task reads of each example.

    Attributes:
        texts: how many texts each text column holds. Texts are numbered across the columns.
        texts_per_sequence: the most that are joined into one sequence.
        images: the length of `images`.
        store_per_image: whether image i is in store i, and read only if there is such a store.
        columns: others that must be there.
    """

    texts: Mapping[str, int] = field(default_factory=lambda: {"text": 1})
    texts_per_sequence: int = 1
    images: int = 1
    store_per_image: bool = False
    columns: tuple[str, ...] = ()


class Text(NamedTuple):
    """Token sequences laid end to end.

    Attributes:
        input_ids, token_type_ids: [tokens].
        lengths: [sequences], with special tokens.
        word_starts, word_counts: [segments], the runs between special tokens.
    """

    input_ids: np.ndarray
    token_type_ids: np.ndarray
    lengths: np.ndarray
    word_starts: np.ndarray
    word_counts: np.ndarray


class ExampleData:
    """A whole table, with the stores of its images."""

    def __init__(
        self,
        examples: Path,
        features: Sequence[Path],
        tokenizer: PreTrainedTokenizerBase,
        needs: Needs | None = None,
    ) -> None:
        self.path, self.needs = examples_path(examples), needs or Needs()
        if len(features) > (most := self.needs.images if self.needs.store_per_image else 1):
            raise UniterError(
                f"This task reads at most {most} feature stores, not {len(features)}."
            )
        self.store = StoreUnion([FeatureStore(folder) for folder in features])
        self.vocabulary, self._tokenizer = Vocabulary.of(tokenizer), tokenizer
        self._file = open_examples(self.path)
        self.columns: list[str] = self._file.schema_arrow.names
        if lacking := [
            c for c in (*self.needs.texts, *self.needs.columns) if c not in self.columns
        ]:
            raise UniterError(
                f"{self.path} has no column {lacking[0]!r}, which this task needs. "
                "Import the examples in one of the task's formats."
            )
        self._splits = self._file.read(["split"])[0]
        self.splits: list[str] = sorted(pc.unique(self._splits).to_pylist())

    @cached_property
    def wordpieces(self) -> Wordpieces:
        return Wordpieces.of(self.path, self._tokenizer, self.needs.texts)

    def rows(self, splits: str | Sequence[str]) -> np.ndarray:
        names = [canonical_split(s) for s in ([splits] if isinstance(splits, str) else splits)]
        if absent := [name for name in names if name not in self.splits]:
            raise UniterError(
                f"{self.path} has no split named {absent[0]!r}. "
                f"Use one of: {', '.join(self.splits)}."
            )
        return np.flatnonzero(pc.is_in(self._splits, pa.array(names)))

    def column(self, name: str, rows: np.ndarray) -> pa.Array:
        """A column that the table lacks is all null."""
        if name not in self.columns:
            return pa.nulls(len(rows))
        return self._file.read([name])[0].take(rows).combine_chunks()

    def refuse(self, rows: np.ndarray, problem: str, remedy: str) -> None:
        """Raise an error about these rows of the table, if there are any."""
        if len(rows):
            [first], [images] = (
                self.column(name, rows[:1]).to_pylist() for name in ("id", "images")
            )
            raise UniterError(
                f"{len(rows):,} of the examples in {self.path} {problem}. The first has the id "
                f"{first!r} and the image {', '.join(images)}. {remedy}"
            )


class Corpus:
    """Some rows of a table, numbered from 0 in the order of their images on disk.

    Attributes:
        rows: [examples], in the table.
        images: [examples, images of each], rows of the store.
        region_counts: [examples], over all images of each.
        piece_counts: [examples, texts of each].
    """

    def __init__(self, data: ExampleData, rows: np.ndarray, max_wordpieces: int) -> None:
        self.data, self.store, self.vocabulary = data, data.store, data.vocabulary
        images = _find_images(data, rows)
        order = np.argsort(images[:, 0], kind="stable")
        self.rows, self.images = rows[order], images[order]
        self.region_counts = self.store.counts[self.images].sum(1)

        counts = data.wordpieces.lengths[self.rows].astype(np.int64)
        data.refuse(self.rows[~counts.all(1)], "have no words", "Correct or remove them.")
        if cut := (counts > max_wordpieces).sum():
            logger.warning(
                "%d texts in %s are cut to %d wordpieces", cut, data.path, max_wordpieces
            )
        self.piece_counts = counts.clip(max=max_wordpieces)
        self._piece_starts = data.wordpieces.starts[self.rows]
        self._texts = np.broadcast_to(0, (len(rows), 1))
        self._types: Sequence[int] = (0,)

    def __len__(self) -> int:
        return len(self.rows)

    def column(self, name: str) -> pa.Array:
        return self.data.column(name, self.rows)

    def composed(self, texts: np.ndarray, types: Sequence[int]) -> Self:
        """A copy in which each example's text is `join` of its row of `texts`."""
        corpus = copy.copy(self)
        corpus._texts, corpus._types = texts, types
        vars(corpus).pop("text_lengths", None)
        return corpus

    @cached_property
    def text_lengths(self) -> np.ndarray:
        """[examples], with CLS and SEP."""
        return (np.take_along_axis(self.piece_counts, self._texts, 1) + 1).sum(1) + 1

    def text(self, examples: np.ndarray) -> Text:
        return self.join(examples, self._texts[examples], self._types)

    def join(self, examples: np.ndarray, texts: np.ndarray, types: Sequence[int]) -> Text:
        """`[CLS] first [SEP] second ... [SEP]` for each example.

        Args:
            texts: [examples, segments], the number of each segment's text, or `NO_TEXT`.
            types: [segments]. A special token has the type of the words after it, or if it is the
                last, of those before.
        """
        present = texts != NO_TEXT
        owners, segments = present.nonzero()
        chosen = examples[owners], texts[present]
        counts = self.piece_counts[chosen]
        is_last = np.diff(owners, append=len(examples)) != 0
        sizes = 1 + counts + is_last
        lengths = np.diff(np.cumsum(sizes)[is_last], prepend=0)
        starts = starts_of(sizes) + 1

        ids = np.full(sizes.sum(), self.vocabulary.sep)
        ids[starts_of(lengths)] = self.vocabulary.cls
        ids[ranges(starts, counts)] = self.data.wordpieces.ids[
            ranges(self._piece_starts[chosen], counts)
        ]
        return Text(ids, np.array(types)[segments].repeat(sizes), lengths, starts, counts)


def _find_images(data: ExampleData, rows: np.ndarray) -> np.ndarray:
    needs, stores = data.needs, data.store.stores
    names = data.column("images", rows)
    data.refuse(
        rows[np.asarray(pc.list_value_length(names)) != needs.images],
        f"do not have the {needs.images} image(s) that this task takes",
        "Import the examples in one of the task's formats.",
    )
    columns = []
    for slot in range(len(stores) if needs.store_per_image else needs.images):
        owner = slot if needs.store_per_image else 0
        folder = stores[owner].folder
        found = match_keys(pc.list_element(names, slot), stores[owner].keys)
        data.refuse(
            rows[found < 0],
            f"have no features in {folder}",
            "Extract the missing images into that store, or leave their examples out with "
            f"`uniter import ... --only-in {folder}`.",
        )
        columns.append(found + data.store.starts[owner])
    return np.stack(columns, axis=1)
