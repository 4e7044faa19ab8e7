"""Turning wordpiece ids back into text that tokenises to the same ids."""

import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from tokenizers import Tokenizer

from uniter.errors import UniterError
from uniter.files import read_json
from uniter.importers.databases import decoding

DEFAULT_TOKENIZER = "bert-base-cased"
# Training reads a literal "[UNK]" as plain text, so a character that BERT lacks stands for it.
UNKNOWN = "\N{APL FUNCTIONAL SYMBOL QUAD QUESTION}"


class Detokeniser:
    """Uses the tokenizer that the database in `folder` names, with `added` tokens at its end."""

    def __init__(self, folder: Path, added: Sequence[str] = ()) -> None:
        tokenizer = _named_tokenizer(folder / "meta.json")
        tokenizer.add_tokens(list(added))
        tokenizer.encode_special_tokens = True
        self._pieces = {id_: _written(piece) for piece, id_ in tokenizer.get_vocab().items()}
        # BERT tokenises each word by itself, and most words come again.
        self._ids = lru_cache(2**18)(
            lambda word: tokenizer.encode(word, add_special_tokens=False).ids
        )

    def __call__(self, ids: list[int]) -> str:
        text = "".join([self._pieces.get(id_, "") for id_ in ids]).lstrip()
        if [id_ for word in text.split() for id_ in self._ids(word)] != ids:
            raise UniterError(
                f"no text tokenises to its ids {ids}; the nearest is {text!r}. Check the tokenizer "
                "that meta.json names, or import the official annotations instead."
            )
        return text


def _written(piece: str) -> str:
    if piece == "[UNK]":
        return f" {UNKNOWN}"
    return piece.removeprefix("##") if re.fullmatch(r"##.+|[.,?!]", piece) else f" {piece}"


def _named_tokenizer(meta: Path) -> Tokenizer:
    fields = read_json(meta) if meta.is_file() else {}
    with decoding(str(meta)):
        names = filter(None, map(fields.get, ("bert", "toker", "tokenizer")))
        name = re.sub("^bert-", "google-bert/bert-", next(names, DEFAULT_TOKENIZER))
    try:
        return Tokenizer.from_pretrained(name)
    except Exception as error:  # tokenizers raises no narrower type
        cause = str(error).strip().partition("\n")[0]
        raise UniterError(
            f"The tokenizer {name} cannot be loaded ({cause}). "
            f"Check the connection to the Hugging Face hub, and the name in {meta}."
        ) from error
