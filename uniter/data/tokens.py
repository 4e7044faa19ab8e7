"""An example table's texts as wordpiece ids: tokenised once, cached and memory-mapped."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from filelock import FileLock
from tokenizers import Tokenizer, normalizers, pre_tokenizers
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase

from uniter.batch import starts_of
from uniter.data.cache import cache_folder
from uniter.errors import UniterError
from uniter.files import atomic, sha256

BATCH = 131_072  # texts
MOSTLY = 0.5  # of the wordpieces: a question of one unknown word still has its question mark


@dataclass(frozen=True)
class Vocabulary:
    """Special ids, and `words`: the ids that masking may draw at random."""

    cls: int
    sep: int
    mask: int
    words: np.ndarray

    @classmethod
    def of(cls, tokenizer: PreTrainedTokenizerBase) -> Self:
        special = (tokenizer.cls_token_id, tokenizer.sep_token_id, tokenizer.mask_token_id)
        if None in special:
            raise UniterError(
                f"The tokenizer {tokenizer.name_or_path} lacks a CLS, SEP or MASK token. "
                "Set model.tokenizer to a BERT tokenizer."
            )
        ids = [i for word, i in tokenizer.get_vocab().items() if not re.match(r"\[unused\d", word)]
        return cls(*special, words=np.setdiff1d(ids, tokenizer.all_special_ids))


@dataclass(frozen=True)
class Wordpieces:
    """Text t of the table's row r is `ids[starts[r, t]:][:lengths[r, t]]`, without CLS and SEP.

    Attributes:
        version: changes with the table, the tokenizer and the choice of texts.
    """

    ids: np.ndarray
    lengths: np.ndarray
    version: str

    @property
    def starts(self) -> np.ndarray:
        return starts_of(self.lengths.ravel()).reshape(self.lengths.shape)

    def count(self, is_chosen: np.ndarray) -> np.ndarray:
        """Return [rows], how many of each row's ids `is_chosen` [ids] marks."""
        ends = self.lengths.sum(1).cumsum()
        owners = ends.searchsorted(np.flatnonzero(is_chosen), side="right")
        return np.bincount(owners, minlength=len(ends))

    def mostly(self, token: int) -> np.ndarray:
        """Return [rows], true where `token` makes up half or more of a row's texts."""
        return self.count(self.ids == token) >= MOSTLY * self.lengths.sum(1).clip(min=1)

    @classmethod
    def of(
        cls,
        table: Path,
        tokenizer: PreTrainedTokenizerBase,
        texts: Mapping[str, int],
        digest: str | None = None,
    ) -> Self:
        """
        Args:
            texts: how many texts each row has in each column.
            digest: the table's SHA-256, if it is known.
        """
        backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        backend.no_truncation()
        backend.no_padding()
        # A caption that spells out "[SEP]" is still only text.
        backend.encode_special_tokens = True
        facts = f"{digest or sha256(table)}{backend.to_str()}{texts}"
        cache = cache_folder("wordpieces") / hashlib.sha256(facts.encode()).hexdigest()
        with FileLock(cache.with_suffix(".lock")):
            if not cache.exists():
                _tokenise(table, backend, texts, cache)
        ids, lengths = (_mapped(cache / name) for name in ("ids", "lengths"))
        if lengths.sum() != len(ids):
            raise UniterError(f"The cache {cache} is damaged. Delete it, and it is made again.")
        return cls(ids, lengths.reshape(-1, sum(texts.values())), cache.name)


def _tokenise(table: Path, backend: Tokenizer, texts: Mapping[str, int], cache: Path) -> None:
    encode = encode_by_word if _keeps_words_apart(backend) else encode_whole
    with atomic(cache) as scratch, pq.ParquetFile(table) as file:
        scratch.mkdir()
        with (
            (scratch / "ids").open("wb") as ids,
            (scratch / "lengths").open("wb") as lengths,
            tqdm(desc="Tokenising", total=file.metadata.num_rows, delay=2) as progress,
        ):
            for batch in file.iter_batches(BATCH // sum(texts.values()), columns=list(texts)):
                columns = [
                    np.array(batch[name].to_pylist(), object).reshape(len(batch), count)
                    for name, count in texts.items()
                ]
                strings = pa.array(np.hstack(columns).ravel(), pa.large_string())
                pieces = encode(backend, strings)
                ids.write(pieces.values.to_numpy())
                lengths.write(pieces.value_lengths().to_numpy())
                progress.update(len(batch))


def encode_whole(backend: Tokenizer, texts: pa.Array) -> pa.ListArray:
    parts = []
    for start in range(0, len(texts), 8192):  # an Encoding is many times the size of its ids
        strings = texts[start : start + 8192].to_pylist()
        encodings = backend.encode_batch_fast(strings, add_special_tokens=False)
        parts.append(pa.array([each.ids for each in encodings], pa.list_(pa.int32())))
    return pa.concat_arrays(parts)


def encode_by_word(backend: Tokenizer, texts: pa.Array) -> pa.ListArray:
    """`encode_whole`, several times faster, because each distinct word is encoded once."""
    split = pc.split_pattern(texts, " ")
    words = split.values.dictionary_encode()
    pieces = encode_whole(backend, words.dictionary).take(words.indices)
    return pa.ListArray.from_arrays(pieces.offsets.take(split.offsets), pieces.values)


def _keeps_words_apart(backend: Tokenizer) -> bool:
    """Whether nothing in it looks across a space."""
    added = backend.get_added_tokens_decoder().values()
    return (
        isinstance(backend.normalizer, normalizers.BertNormalizer)
        and isinstance(backend.pre_tokenizer, pre_tokenizers.BertPreTokenizer)
        and not any(" " in backend.normalizer.normalize_str(token.content) for token in added)
    )


def _mapped(path: Path) -> np.ndarray:
    with pa.memory_map(str(path)) as file:
        return np.frombuffer(file.read_buffer(), np.int32)
