"""Whether the tokenizer fits the model, and the texts fit both."""

from collections.abc import Iterator

import numpy as np
from transformers import PreTrainedTokenizerBase

from uniter.data.corpus import Corpus
from uniter.errors import UniterError
from uniter.loading import ModelParts
from uniter.loading.parts import load_tokenizer
from uniter.train.checks.findings import SHOWN, Finding, Severity

OWN = "Leave model.tokenizer out, to use the model's own."


def check_tokenizer(parts: ModelParts) -> Iterator[Finding]:
    """Compare a named tokenizer with the checkpoint's own, if it has one."""
    settings, checkpoint, tokenizer = parts.settings, parts.checkpoint, parts.tokenizer
    if not (tokenizer and settings.tokenizer and checkpoint.tensors) or checkpoint.file:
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


def check_texts(corpus: Corpus, split: str, vocab_size: int) -> Iterator[Finding]:
    wordpieces = corpus.data.wordpieces
    yield from _about(
        corpus,
        split,
        wordpieces.count(wordpieces.ids >= vocab_size)[corpus.rows] > 0,
        "fault",
        "ids-past-vocabulary",
        f"wordpieces past the {vocab_size:,} that the model has",
        "Name the tokenizer that it was trained with in model.tokenizer.",
    )
    yield from _about(
        corpus,
        split,
        corpus.cut_counts > 0,
        "warning",
        "cut-texts",
        f"a text that is cut to {corpus.piece_counts.max()} wordpieces",
        "In training, max_wordpieces sets that, up to what the model's positions hold.",
    )
    yield from check_words(corpus, split)


def check_words(corpus: Corpus, split: str) -> Iterator[Finding]:
    """Find the texts that the model cannot read. Ready vectors alone have none."""
    if encoder := corpus.data.encoder:
        yield from _about(
            corpus,
            split,
            corpus.data.wordpieces.mostly(encoder.tokenizer.unk_token_id)[corpus.rows],
            "warning",
            "unknown-words",
            "a text in which most words are unknown to the tokenizer",
            "The model reads each as [UNK]. Start from a BERT of the texts' language.",
        )


def _about(
    corpus: Corpus,
    split: str,
    is_affected: np.ndarray,
    severity: Severity,
    kind: str,
    what: str,
    remedy: str,
) -> Iterator[Finding]:
    if len(rows := corpus.rows[is_affected]):
        problem = f"{len(rows):,} of the {len(corpus):,} examples in {split} have {what}."
        first = corpus.data.names(np.sort(rows)[:SHOWN])
        yield Finding(severity, kind, str(corpus.data), problem, remedy, len(rows), first)


def _lowers_case(tokenizer: PreTrainedTokenizerBase) -> bool:
    normalizer = tokenizer.backend_tokenizer.normalizer
    return bool(normalizer) and normalizer.normalize_str("A") == "a"
