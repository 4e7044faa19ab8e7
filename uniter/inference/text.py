"""Texts to the wordpieces that training would have made of them."""

import logging
from collections.abc import Sequence
from functools import cached_property
from itertools import chain, islice

import numpy as np
import pyarrow as pa
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase

from uniter.data.tokens import MOSTLY, Vocabulary, Wordpieces

logger = logging.getLogger(__name__)

TEXTS_AT_A_TIME = 8192
UNKNOWN_WORDS = (
    "In %s, most words are unknown to the tokenizer, so the model cannot read them. "
    "Use a model that started from a BERT of their language."
)


class TextEncoder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self._backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = True
        self._warned_of = ""  # a search encodes its query again for each batch of photos

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.of(self.tokenizer)

    def ids(self, texts: Sequence[str], keep_masks: bool = False) -> list[list[int]]:
        """Without CLS and SEP. A typed "[SEP]" is only text; so is "[MASK]", unless kept."""
        mask = self.tokenizer.mask_token
        parts = [text.split(mask) if keep_masks else [text] for text in texts]
        flat = list(chain.from_iterable(parts))
        encodings = iter(self._backend.encode_batch_fast(flat, add_special_tokens=False))
        between = self.tokenizer.mask_token_id
        return [
            [i for each in islice(encodings, len(own)) for i in (between, *each.ids)][1:]
            for own in parts
        ]

    def warn_of_unknown_words(self, texts: Sequence[str], ids: Sequence[list[int]]) -> None:
        unknown = self.tokenizer.unk_token_id
        which = repr(texts[0][:80]) if len(texts) == 1 else "some of the texts"
        if which != self._warned_of and any(
            row.count(unknown) >= MOSTLY * max(len(row), 1) for row in ids
        ):
            self._warned_of = which
            logger.warning(UNKNOWN_WORDS, which)

    def wordpieces(self, columns: Sequence[pa.Array], keep_masks: bool = False) -> Wordpieces:
        """Each column holds a text for each row, or lists of one length."""
        rows, chunks = len(columns[0]), []
        for start in range(0, rows, TEXTS_AT_A_TIME):
            cells = (column.slice(start, TEXTS_AT_A_TIME).to_pylist() for column in columns)
            texts = np.column_stack([np.array(each, object) for each in cells]).ravel().tolist()
            chunks.append(pa.array(self.ids(texts, keep_masks), pa.list_(pa.int32())))
        pieces = pa.concat_arrays(chunks)
        lengths = pieces.value_lengths().to_numpy().reshape(rows, -1)
        return Wordpieces(ids=pieces.values.to_numpy(), lengths=lengths, version="")
