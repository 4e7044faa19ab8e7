"""An example table's texts as wordpiece ids: tokenised once, cached and memory-mapped."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock
from huggingface_hub import cached_assets_path
from tokenizers import Tokenizer
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase

from uniter.batch import starts_of
from uniter.errors import UniterError
from uniter.files import atomic, sha256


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
    """Text t of the table's row r is `ids[starts[r, t]:][:lengths[r, t]]`, without CLS and SEP."""

    ids: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of(cls, table: Path, tokenizer: PreTrainedTokenizerBase, texts: Mapping[str, int]) -> Self:
        """`texts` says how many texts each row has in each column."""
        backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        backend.no_truncation()
        backend.no_padding()
        # A caption that spells out "[SEP]" is still only text.
        backend.encode_special_tokens = True
        name = hashlib.sha256(f"{sha256(table)}{backend.to_str()}{texts}".encode()).hexdigest()
        cache = cached_assets_path("uniter", "wordpieces") / name
        with FileLock(cache.with_suffix(".lock")):
            if not cache.exists():
                _tokenise(table, backend, texts, cache)
        ids, lengths = (_mapped(cache / name) for name in ("ids", "lengths"))
        if lengths.sum() != len(ids):
            raise UniterError(f"The cache {cache} is damaged. Delete it, and it is made again.")
        shape = (-1, sum(texts.values()))
        return cls(ids, starts_of(lengths).reshape(shape), lengths.reshape(shape))


def _tokenise(table: Path, backend: Tokenizer, texts: Mapping[str, int], cache: Path) -> None:
    with atomic(cache) as scratch, pq.ParquetFile(table) as file:
        scratch.mkdir()
        with (
            (scratch / "ids").open("wb") as ids,
            (scratch / "lengths").open("wb") as lengths,
            tqdm(desc="Tokenising", total=file.metadata.num_rows, delay=2) as progress,
        ):
            for batch in file.iter_batches(8192, columns=list(texts)):
                columns = [
                    np.array(batch[name].to_pylist(), object).reshape(len(batch), count)
                    for name, count in texts.items()
                ]
                strings = np.hstack(columns).ravel().tolist()
                encodings = backend.encode_batch_fast(strings, add_special_tokens=False)
                pieces = pa.array([each.ids for each in encodings], pa.list_(pa.int32()))
                ids.write(pieces.values.to_numpy())
                lengths.write(pieces.value_lengths().to_numpy())
                progress.update(len(batch))


def _mapped(path: Path) -> np.ndarray:
    with pa.memory_map(str(path)) as file:
        return np.frombuffer(file.read_buffer(), np.int32)
