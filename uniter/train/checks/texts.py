"""Whether the tokenizer fits the model, and the texts fit both."""

from collections.abc import Iterator

import numpy as np
from transformers import PreTrainedTokenizerBase

from uniter.data.corpus import Corpus
from uniter.errors import UniterError
from uniter.model.checkpoint import Checkpoint
from uniter.train.checks.findings import SHOWN, Finding, Severity
from uniter.train.config import ModelSettings
from uniter.train.start import load_tokenizer

MOSTLY_UNKNOWN = 0.5  # of a text's wordpieces
OWN = "Leave model.tokenizer out, to use the model's own."


def check_tokenizer(
    settings: ModelSettings, checkpoint: Checkpoint, tokenizer: PreTrainedTokenizerBase
) -> Iterator[Finding]:
    """A named tokenizer against the checkpoint's own, if it has one. Sizes are `build_model`'s."""
    if not (settings.tokenizer and checkpoint.tensors) or checkpoint.file:
        return
    try:
        own = load_tokenizer(settings.model_copy(update={"tokenizer": None}))
    except UniterError:
        return
    ours, theirs = ({i: word for word, i in t.get_vocab().items()} for t in (tokenizer, own))
    # BERT's unused ids are there to be given to new words.
    ids = sorted(
        i
        for i in ours.keys() & theirs.keys()
        if ours[i] != theirs[i] and not theirs[i].startswith("[unused")
    )
    if ids:
        problem = f"{len(ids):,} ids stand for other words than they do in {checkpoint.source}."
        first = [f"{i} is {ours[i]!r}, not {theirs[i]!r}" for i in ids[:SHOWN]]
        kind = "tokenizer-mismatch"
        yield Finding("fault", kind, settings.tokenizer, problem, OWN, len(ids), first)
    elif _lowers_case(tokenizer) != _lowers_case(own):
        problem = f"It treats letter case otherwise than the tokenizer of {checkpoint.source}."
        yield Finding("fault", "tokenizer-mismatch", settings.tokenizer, problem, OWN)


def check_texts(
    corpus: Corpus, split: str, tokenizer: PreTrainedTokenizerBase, vocab_size: int
) -> Iterator[Finding]:
    data = corpus.data

    def about(
        rows: np.ndarray, severity: Severity, kind: str, what: str, remedy: str
    ) -> Iterator[Finding]:
        if len(rows):
            problem = f"{len(rows):,} of the {len(corpus):,} examples in {split} have {what}."
            first = data.names(np.sort(rows)[:SHOWN])
            yield Finding(severity, kind, str(data), problem, remedy, len(rows), first)

    rows, ids, lengths = corpus.rows, data.wordpieces.ids, data.wordpieces.lengths.sum(1)
    ends = lengths.cumsum()

    def per_row(is_chosen: np.ndarray) -> np.ndarray:
        owners = ends.searchsorted(np.flatnonzero(is_chosen), side="right")
        return np.bincount(owners, minlength=len(ends))[rows]

    yield from about(
        rows[per_row(ids >= vocab_size) > 0],
        "fault",
        "ids-past-vocabulary",
        f"wordpieces past the {vocab_size:,} that the model has",
        "Name the tokenizer that it was trained with in model.tokenizer.",
    )
    yield from about(
        rows[corpus.cut_counts > 0],
        "warning",
        "cut-texts",
        f"a text that is cut to {corpus.piece_counts.max()} wordpieces",
        "In training, max_wordpieces sets that, up to what the model's positions hold.",
    )
    yield from about(
        rows[per_row(ids == tokenizer.unk_token_id) > MOSTLY_UNKNOWN * lengths[rows]],
        "warning",
        "unknown-words",
        "a text that is mostly unknown to the tokenizer",
        "Start from a BERT of the texts' language, or leave them out.",
    )


def _lowers_case(tokenizer: PreTrainedTokenizerBase) -> bool:
    normalizer = tokenizer.backend_tokenizer.normalizer
    return bool(normalizer) and normalizer.normalize_str("A") == "a"
