"""Turning text into wordpiece ids, in the same way for training and for prediction."""

import re
from bisect import bisect
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase

from uniter.batch import starts_of
from uniter.data.cache import cached_file, map_file
from uniter.errors import UniterError

TEXTS_PER_BATCH = 131_072
TEXTS_PER_CALL = 8192  # the tokenizer's `Encoding` is many times the size of its ids
UNKNOWN_WORDS = (
    "In %s, most words are unknown to the tokenizer, so the model cannot read them. "
    "Use a model that started from a text encoder of their language."
)
SPACES = " \t\r\n"
# Words as BERT sees them. SentencePiece's own run on through punctuation, and through Chinese.
WORD_SPLITTER = pre_tokenizers.Sequence(
    [pre_tokenizers.BertPreTokenizer(), pre_tokenizers.Split(Regex(r"\p{Han}"), "isolated")]
)


@dataclass(frozen=True)
class Wordpieces:
    """The wordpiece ids of a table's texts, laid end to end without CLS and SEP.

    Text t of row r is `ids[starts[r, t]:][:lengths[r, t]]`.

    Attributes:
        version: if they are cached, it changes with the table, the tokenizer and the text columns.
    """

    ids: np.ndarray
    lengths: np.ndarray
    version: str = ""

    @property
    def starts(self) -> np.ndarray:
        return starts_of(self.lengths.ravel()).reshape(self.lengths.shape)

    def count(self, is_chosen: np.ndarray) -> np.ndarray:
        """Return [rows], how many of each row's ids `is_chosen` [ids] marks."""
        ends = self.lengths.sum(1).cumsum()
        rows = ends.searchsorted(np.flatnonzero(is_chosen), side="right")
        return np.bincount(rows, minlength=len(ends))

    def mostly(self, token: int) -> np.ndarray:
        """Return [rows], true where `token` makes up half or more of a row's texts."""
        # Not more than half: a question of one unknown word still has its question mark.
        return 2 * self.count(self.ids == token) >= self.lengths.sum(1).clip(min=1)


class TextEncoder:
    """A tokenizer that never truncates or pads, and for which a typed "[SEP]" is only text.

    Spaces around a text, or before a mask, are dropped: RoBERTa would make tokens of them.

    Attributes:
        cls, sep, mask: the ids of those tokens.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self.cls, self.sep = tokenizer.cls_token_id, tokenizer.sep_token_id
        self.mask = tokenizer.mask_token_id
        if None in (self.cls, self.sep, self.mask):
            raise UniterError(
                f"The tokenizer {tokenizer.name_or_path} lacks a CLS, SEP or MASK token. "
                "Set model.tokenizer to the tokenizer of a BERT, RoBERTa or XLM-R."
            )
        self._definition = tokenizer.backend_tokenizer.to_str()
        self._backend = Tokenizer.from_str(self._definition)
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = True
        if isinstance(self._backend.model, models.Unigram):
            # SentencePiece has "</s>" among its ordinary pieces too, so break it after the "<".
            specials = tokenizer.all_special_tokens
            heads = "|".join(f"{re.escape(t[0])}(?={re.escape(t[1:])})" for t in specials)
            steps = self._backend.pre_tokenizer, pre_tokenizers.Split(Regex(heads), "isolated")
            self._backend.pre_tokenizer = pre_tokenizers.Sequence(list(filter(None, steps)))
        self._mask_pattern = rf"[{SPACES}]*(\[MASK\]|{re.escape(tokenizer.mask_token)})"

    @cached_property
    def words(self) -> np.ndarray:
        """Return the ids that masking may draw at random: all but the special and the unused."""
        vocabulary = self.tokenizer.get_vocab()
        ids = [i for word, i in vocabulary.items() if not re.match(r"\[unused\d", word)]
        return np.setdiff1d(ids, self.tokenizer.all_special_ids)

    @cached_property
    def continues_word(self) -> np.ndarray:
        """Return [vocabulary], true for the wordpieces that go on with the word before them."""
        tokens = self.tokenizer.convert_ids_to_tokens(list(range(len(self.tokenizer))))
        if isinstance(model := self._backend.model, models.WordPiece):
            return np.char.startswith(tokens, model.continuing_subword_prefix)
        # The others mark the piece after a space instead. Punctuation stands alone, as in BERT.
        return np.array([bool(re.match(r"(?!Ġ)[^\W_]", token)) for token in tokens])

    def word(self, token: int) -> str:
        """Return a token as text, without the sign that some tokenizers put for a space."""
        return self._backend.decode([token]).strip() or str(self._backend.id_to_token(token))

    def encode(self, texts: pa.Array, keep_masks: bool = False) -> pa.ListArray:
        """Return each text's ids, without CLS and SEP.

        Args:
            keep_masks: whether "[MASK]", or the tokenizer's own name for it, is the mask token.
        """
        texts = pc.utf8_trim(texts, SPACES)
        if not keep_masks:
            return self._encode_by_word(texts)
        # Encode the parts between masks, and put a mask before each but a text's first part.
        parts = pc.split_pattern_regex(texts, self._mask_pattern)
        pieces, firsts = self._encode_by_word(parts.values), parts.offsets.to_numpy()
        starts = pieces.offsets.to_numpy()
        ids = np.insert(pieces.values.to_numpy(), np.delete(starts, firsts), self.mask)
        return pa.ListArray.from_arrays(starts[firsts] + firsts - np.arange(len(firsts)), ids)

    def _encode_by_word(self, texts: pa.Array) -> pa.ListArray:
        """Encode each distinct word once, if the tokenizer allows. That is several times faster."""
        if len(texts) < 2 or not self._keeps_words_apart:
            return self.encode_whole(texts)
        split = pc.split_pattern(texts, " ")
        words = split.values.dictionary_encode()
        pieces = self.encode_whole(words.dictionary).take(words.indices)
        return pa.ListArray.from_arrays(pieces.offsets.take(split.offsets), pieces.values)

    def encode_whole(self, texts: pa.Array) -> pa.ListArray:
        """Encode each text in one piece. This is the plain reference of `encode`."""
        parts = []
        for start in range(0, len(texts), TEXTS_PER_CALL):
            strings = texts[start : start + TEXTS_PER_CALL].to_pylist()
            encodings = self._backend.encode_batch_fast(strings, add_special_tokens=False)
            parts.append(pa.array([text.ids for text in encodings], pa.list_(pa.int32())))
        return pa.concat_arrays(parts)

    def encode_table(self, table: pa.Table, keep_masks: bool = False) -> Wordpieces:
        """Encode a table in which each column holds texts, or lists of them of one length."""
        batches = table.to_batches(TEXTS_PER_BATCH)
        ids, lengths = map(np.concatenate, zip(*self._batches(batches, keep_masks), strict=True))
        return Wordpieces(ids, lengths.reshape(len(table), -1))

    def encode_file(self, path: Path, digest: str, texts: Mapping[str, int]) -> Wordpieces:
        """Encode a Parquet file once for all runs, and map the result from the cache.

        Args:
            digest: the file's SHA-256.
            texts: how many texts each row has in each column.
        """
        rows, per_row = pq.read_metadata(path).num_rows, sum(texts.values())

        def write(cache: Path) -> None:
            """Write all ids, then all lengths, as int32."""
            all_lengths = []
            progress = tqdm(desc="Tokenising", total=rows, delay=2)
            with pq.ParquetFile(path) as table, cache.open("wb") as file, progress:
                batches = table.iter_batches(TEXTS_PER_BATCH // per_row, columns=list(texts))
                for ids, lengths in self._batches(batches):
                    file.write(ids)
                    all_lengths.append(lengths)
                    progress.update(len(lengths) // per_row)
                file.writelines(all_lengths)

        cache = cached_file("wordpieces", (digest, self._definition, dict(texts)), "ids", write)
        ids, lengths = np.split(np.frombuffer(map_file(cache), np.int32), [-rows * per_row])
        return Wordpieces(ids, lengths.reshape(rows, per_row), version=cache.parent.name)

    def spans(self, text: str, keep_masks: bool = False) -> Iterator[tuple[bool, int, int]]:
        """Yield for each of a text's ids whether it begins a word, and its span of characters."""
        position = len(text) - len(text.lstrip(SPACES))
        for mask in re.finditer(self._mask_pattern, text) if keep_masks else ():
            yield from self._plain_spans(text[position : mask.start()], position)
            yield True, *mask.span(1)
            position = mask.end()
        yield from self._plain_spans(text[position:].rstrip(SPACES), position)

    def _plain_spans(self, text: str, position: int) -> Iterator[tuple[bool, int, int]]:
        """Do so for text without masks. A token of spaces alone goes with the next word."""
        words = [span for _, span in WORD_SPLITTER.pre_tokenize_str(text)] or [(0, 0)]
        ends, previous = [end for _, end in words[:-1]], None
        for start, stop in self._backend.encode(text, add_special_tokens=False).offsets:
            word = bisect(ends, start)
            start = max(start, words[word][0])
            yield word != previous, position + start, position + max(start, stop)
            previous = word

    def _batches(
        self, batches: Iterable[pa.RecordBatch], keep_masks: bool = False
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield each batch's ids and lengths, row by row."""
        for batch in batches:
            columns = [np.array(column.to_pylist(), object) for column in batch.columns]
            texts = pa.array(np.column_stack(columns).ravel(), pa.large_string())
            pieces = self.encode(texts, keep_masks)
            yield pieces.values.to_numpy(), pieces.value_lengths().to_numpy()

    @cached_property
    def _keeps_words_apart(self) -> bool:
        """Tell whether nothing in the tokenizer looks across a space."""
        backend = self._backend
        added = backend.get_added_tokens_decoder().values()
        return (
            isinstance(backend.normalizer, normalizers.BertNormalizer)
            and isinstance(backend.pre_tokenizer, pre_tokenizers.BertPreTokenizer)
            and not any(" " in backend.normalizer.normalize_str(token.content) for token in added)
        )
