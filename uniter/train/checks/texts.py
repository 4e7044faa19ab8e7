"""Checks that the tokenizer fits the model, and that the texts fit both."""

from collections.abc import Iterator
from functools import partial

from transformers import PreTrainedTokenizerBase

from uniter.data.corpus import Corpus
from uniter.errors import UniterError
from uniter.loading import ModelParts
from uniter.loading.parts import load_tokenizer
from uniter.train.checks import MAX_SHOWN, Finding, flag_examples


def check_tokenizer(parts: ModelParts) -> Iterator[Finding]:
    """Compare a tokenizer that the settings name with the checkpoint's own, if it has one."""
    settings, checkpoint, named = parts.settings, parts.checkpoint, parts.tokenizer
    if not (named and settings.tokenizer and checkpoint.tensors) or checkpoint.file:
        return
    try:
        saved = load_tokenizer(settings.model_copy(update={"tokenizer": None}))
    except UniterError:
        return
    words, expected = ({i: word for word, i in t.get_vocab().items()} for t in (named, saved))
    changes = [
        f"{i} is {words[i]!r}, not {expected[i]!r}"
        for i in sorted(words.keys() & expected.keys())
        # BERT's unused ids are there to be given to new words.
        if words[i] != expected[i] and not expected[i].startswith("[unused")
    ]
    mismatch = partial(Finding, "fault", "tokenizer-mismatch", settings.tokenizer)
    remedy, source = "Leave model.tokenizer out, to use the model's own.", checkpoint.source
    if changes:
        problem = f"{len(changes):,} ids stand for other words than they do in {source}."
        yield mismatch(problem, remedy, len(changes), changes[:MAX_SHOWN])
    elif _lowers_case(named) != _lowers_case(saved):
        yield mismatch(f"It treats letter case otherwise than the tokenizer of {source}.", remedy)


def check_texts(corpus: Corpus, split: str, vocab_size: int) -> Iterator[Finding]:
    """Find the texts that the model cannot read, or reads only in part."""
    wordpieces = corpus.data.wordpieces
    flag = partial(flag_examples, corpus.table, corpus.rows, split)
    yield from flag(
        wordpieces.count(wordpieces.ids >= vocab_size)[corpus.rows] > 0,
        "fault",
        "ids-past-vocabulary",
        f"wordpieces past the {vocab_size:,} that the model has",
        "Name the tokenizer that it was trained with in model.tokenizer.",
    )
    yield from flag(
        corpus.cut_counts > 0,
        "warning",
        "cut-texts",
        f"a text that is cut to {corpus.piece_counts.max()} wordpieces",
        "In training, max_wordpieces sets that, up to what the model's positions hold.",
    )
    yield from check_words(corpus, split)


def check_words(corpus: Corpus, split: str) -> Iterator[Finding]:
    """Find the texts whose words are mostly unknown. Ready vectors alone have no texts."""
    if encoder := corpus.data.encoder:
        is_unknown = corpus.data.wordpieces.mostly(encoder.tokenizer.unk_token_id)[corpus.rows]
        what = "a text in which most words are unknown to the tokenizer"
        remedy = "The model reads each as [UNK]. Start from a BERT of the texts' language."
        yield from flag_examples(
            corpus.table, corpus.rows, split, is_unknown, "warning", "unknown-words", what, remedy
        )


def _lowers_case(tokenizer: PreTrainedTokenizerBase) -> bool:
    normalizer = tokenizer.backend_tokenizer.normalizer
    return bool(normalizer) and normalizer.normalize_str("A") == "a"
