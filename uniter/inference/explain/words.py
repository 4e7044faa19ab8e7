"""From a sequence's wordpieces back to the words that somebody typed."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from uniter.errors import UniterError
from uniter.inference.explain.explanation import Word
from uniter.inference.text import TextEncoder

# Tokenizers split "dog's" and "t-shirt" in three.
JOINER = re.compile(r"(?<=\w)['\u2019-](?=\w)")


def find_words(
    ids: Sequence[int], texts: Sequence[str], encoder: TextEncoder, keep_masks: bool
) -> tuple[str, list[Word]]:
    """The text of the sequence `ids`, and those of its words that the model had room for.

    Args:
        texts: the example's, among which is each of the sequence's segments.
    """
    pieces = dict(zip(texts[::-1], encoder.ids(texts[::-1], keep_masks), strict=True))
    ends = [row for row, token in enumerate(ids) if token == encoder.tokenizer.sep_token_id]
    whole, spans = "", []
    for before, end in pairwise([0, *ends]):
        rows = range(before + 1, end)
        fitting = [text for text in texts if pieces[text][: len(rows)] == ids[before + 1 : end]]
        if not fitting:
            raise UniterError("This task rewrites its texts, so their words cannot be traced.")
        text = min(fitting, key=lambda each: len(pieces[each]))
        for row, (is_first, start, stop) in zip(
            rows, _tokens(text, encoder, keep_masks), strict=False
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


def _tokens(text: str, encoder: TextEncoder, keep_masks: bool) -> Iterator[tuple[bool, int, int]]:
    """For each of `encoder.ids`: whether it begins a word, and its span of characters."""
    tokenizer, at = encoder.tokenizer, 0
    mask = tokenizer.mask_token
    for number, part in enumerate(text.split(mask) if keep_masks else [text]):
        if number:
            yield True, at - len(mask), at
        [found] = tokenizer(
            [part], add_special_tokens=False, split_special_tokens=True, verbose=False
        ).encodings
        changes = (last != own for last, own in pairwise([None, *found.word_ids]))
        for is_first, (start, stop) in zip(changes, found.offsets, strict=True):
            yield is_first, at + start, at + stop
        at += len(part) + len(mask)
