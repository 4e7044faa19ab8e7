"""Chooses the settings of a run from its data, its device and the time that it may take."""

import re
from collections import Counter
from collections.abc import Sequence
from math import ceil
from statistics import fmean
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from uniter.train.config import MINILM, TOKENS_PER_PACK

EPOCHS, MIN_STEPS, VALIDATIONS = 4, 24, 8
STEP_SHARE = 0.5  # of the time. The rest is for text vectors, the probe and validation.
MIN_LEFT = 0.2  # of extraction's time, so that an hour's wait does not end in a few steps
REGIONS, WORDPIECES_PER_WORD = 10, 1.3
# SigLIP tells most pairs apart already, so retrieval learns more from a larger group of negatives.
GROUP, LARGE_GROUP, MIN_LARGE_STEPS = 128, 512, 100
MAX_ANSWERS = 3000
MIN_WHOLE_WORDS = 0.7
# The commonest words of languages close to English, which its tokenizers know too.
FOREIGN = set("de la le les un une des et el en los del il di que um der die und het een".split())

MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


class Start(NamedTuple):
    """A start model's settings, and rough costs of a training step in seconds."""

    model: dict[str, str]
    per_step: float
    per_token: float


# By whether there is a GPU, and whether the texts are English.
STARTS = {
    (False, True): Start({"preset": "tiny"}, 0.05, 7e-5),
    (False, False): Start({"checkpoint": MULTILINGUAL}, 1.5, 6e-4),
    (True, True): Start({"checkpoint": MINILM}, 0.03, 2e-6),
    (True, False): Start({"checkpoint": MULTILINGUAL}, 0.05, 4e-6),
}


def minutes_left(minutes: float, spent: float) -> float:
    """Return the time for training, once extraction has `spent` some or all of the `minutes`."""
    return max(minutes - spent, MIN_LEFT * spent)


def choose_recipe(
    task: str,
    examples: int,
    mean_words: float,
    is_english: bool,
    has_gpu: bool,
    minutes: float,
    region_counts: Sequence[int] = (REGIONS,),
) -> dict[str, Any]:
    """Return the model, steps, batch and rate for this many training examples, as config keys.

    Args:
        region_counts: of each image.
    """
    start, wordpieces = STARTS[has_gpu, is_english], WORDPIECES_PER_WORD * mean_words
    max_wordpieces = min(max(60, ceil(2 * wordpieces)), 256)
    # Retrieval reads each example alone, twice, and in three pairs.
    batch, passes = (GROUP, 4.5) if task == "retrieval" else (32, 1)
    batch, rate, longest = min(batch, examples), 2e-4, max_wordpieces + 2 + max(region_counts)
    mean_length = min(wordpieces, max_wordpieces) + 2 + fmean(region_counts)

    def steps(batch: int) -> float:
        tokens = passes * batch * mean_length
        affordable = STEP_SHARE * 60 * minutes / (start.per_step + tokens * start.per_token)
        return min(EPOCHS * examples / batch, affordable)

    has_room = task == "retrieval" and LARGE_GROUP * longest <= 2 * TOKENS_PER_PACK
    if has_room and steps(LARGE_GROUP) >= MIN_LARGE_STEPS:
        batch, rate = LARGE_GROUP, 3e-4
    interval = ceil(max(steps(batch), MIN_STEPS) / VALIDATIONS)
    return {
        "model": dict(start.model),
        "probe": {"sentence_encoder": MINILM if is_english else MULTILINGUAL},
        "task": {"group": max(batch, GROUP)} if task == "retrieval" else {},
        "steps": interval * VALIDATIONS,
        "examples_per_step": batch,
        "max_wordpieces": max_wordpieces,
        "tokens_per_pack": max(TOKENS_PER_PACK, batch * longest),  # a group stays in one pack
        "optimizer": {"learning_rate": rate, "warmup": 0.1},
        "validate_every": interval,
        "save_every": max(interval, 50),
        "log_every": ceil(interval / 8),
    }


def task_settings(task: str, rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Return the config's `task` for these examples."""
    if task == "vqa":
        best = (Counter(row["answers"]).most_common(1)[0][0] for row in rows if row["answers"])
        counts = sorted(Counter(best).values(), reverse=True)
        min_count = 1 + max(counts[MAX_ANSWERS:], default=0)
        return {"name": task, "loss": "softmax", "min_answer_count": min_count}
    return {"name": task} | ({"contrastive": True} if task == "retrieval" else {})


def is_english(texts: Sequence[str], tokenizer: PreTrainedTokenizerBase) -> bool:
    """Tell whether an English tokenizer knows most of the words whole."""
    sample = " ".join(text[:200] for text in texts[:: len(texts) // 500 + 1])
    words, whole = Counter(re.findall(r"[^\W\d_]+", sample.lower())), 0
    for word, count in words.items():
        pieces = tokenizer.tokenize(f" {word}")
        is_known = len(pieces) == 1 and pieces != [tokenizer.unk_token]
        whole += count * (is_known and word.isascii() and word not in FOREIGN)
    return whole >= MIN_WHOLE_WORDS * words.total()
