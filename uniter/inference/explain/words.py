"""From a sequence's wordpieces back to the words that somebody typed."""

import re
from collections.abc import Sequence
from itertools import pairwise

import pyarrow as pa

from uniter.data.tokens import TextEncoder
from uniter.errors import UniterError
from uniter.inference.explain.explanation import Word

# Tokenizers split "dog's" and "t-shirt" in three.
JOINER = re.compile(r"(?<=\w)['\u2019-](?=\w)")


def find_words(
    ids: Sequence[int], texts: Sequence[str], encoder: TextEncoder, keep_masks: bool
) -> tuple[str, list[Word]]:
    """The text of the sequence `ids`, and those of its words that the model had room for.

    Args:
        texts: the example's, among which is each of the sequence's segments.
    """
    pieces = dict(
        zip(texts[::-1], encoder.encode(pa.array(texts[::-1]), keep_masks).to_pylist(), strict=True)
    )
    ends = [row for row, token in enumerate(ids) if token == encoder.tokenizer.sep_token_id]
    whole, spans = "", []
    for before, end in pairwise([0, *ends]):
        rows = range(before + 1, end)
        fitting = [text for text in texts if pieces[text][: len(rows)] == ids[before + 1 : end]]
        if not fitting:
            raise UniterError("This task rewrites its texts, so their words cannot be traced.")
        text = min(fitting, key=lambda each: len(pieces[each]))
        for row, (is_first, start, stop) in zip(
            rows, encoder.spans(text, keep_masks), strict=False
        ):
            spans.append((row, is_first, len(whole) + start, len(whole) + stop))
        whole += text + " "

    joined = {place for match in JOINER.finditer(whole) for place in match.span()}
    words: list[Word] = []
    for row, is_first, start, stop in spans:
        tokens = [row]
        if words and (start in joined or not is_first):
            _, start, _, earlier = words.pop()
            tokens = earlier + tokens
        words.append(Word(whole[start:stop], start, stop, tokens))
    return whole[:-1], words
