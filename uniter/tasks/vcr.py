"""Visual commonsense reasoning: pick the answer to a question, and the reason for it."""

import re
from functools import cached_property
from pathlib import Path

import numpy as np
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from uniter.data.corpus import NO_TEXT, Corpus
from uniter.data.dataset import RequiredColumns
from uniter.data.packing import GlobalBatch
from uniter.data.sequences import Sequences
from uniter.model.checkpoint import Checkpoint
from uniter.model.config import UniterConfig
from uniter.model.layers import mlp
from uniter.tasks.finetuning.model import UniterForTask
from uniter.tasks.finetuning.predictions import ranked, write_csv
from uniter.tasks.finetuning.task import DownstreamTask
from uniter.tasks.task import Prediction

CHOICES = 4
PERSON_TOKENS = [f"[person_{k}]" for k in range(81)]
TYPES = (0, 2, 3)  # of question, answer and rationale

# The numbers of an example's texts.
ANSWERS = 1 + np.arange(CHOICES)
RATIONALES = 1 + CHOICES + np.arange(CHOICES)
# A sequence's question, answer and rationale: the 4 answers alone, then each with each rationale.
CANDIDATES = np.array(
    [(0, answer, NO_TEXT) for answer in ANSWERS]
    + [(0, answer, rationale) for answer in ANSWERS for rationale in RATIONALES]
)


def make_room(checkpoint: Checkpoint) -> Checkpoint:
    """Add VCR's token types and person tokens, unless the checkpoint has them."""
    if checkpoint.config.type_vocab_size > max(TYPES):
        return checkpoint
    return checkpoint.with_token_types(max(TYPES) + 1, like=0).with_more_words(len(PERSON_TOKENS))


def with_true_choices(corpus: Corpus) -> Corpus:
    """Join each question to its true answer and rationale, for second-stage pretraining."""
    answers, rationales = _true_choices(corpus)
    texts = np.stack([np.zeros_like(answers), ANSWERS[answers], RATIONALES[rationales]], axis=1)
    return corpus.composed(texts, TYPES)


class UniterForVisualCommonsenseReasoning(UniterForTask):
    """The encoder with an MLP that scores one candidate in each row.

    Logits are [B, 2], and candidates are ranked by column 1. Labels are 1 for the right ones.
    """

    head_modules = ("vcr_output",)
    outputs = 2

    @classmethod
    def adapt(cls, checkpoint: Checkpoint) -> Checkpoint:
        return make_room(checkpoint)

    def build_head(self, config: UniterConfig) -> None:
        self.vcr_output = mlp(config, 2 * config.hidden_size, self.outputs, nn.ReLU)

    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        return super().losses(logits, labels.flatten()).view(len(labels), -1).mean(1)

    def summarise(self, logits: Tensor) -> Tensor:
        return logits[:, 1]


class Vcr(DownstreamTask):
    """VCR, with regions from a store of true boxes, and then from any second of detected ones."""

    model_class = UniterForVisualCommonsenseReasoning
    required = RequiredColumns(
        texts={"text": 1, "answer_choices": CHOICES, "rationale_choices": CHOICES},
        texts_per_sequence=len(TYPES),
        images=2,
        store_per_image=True,
    )
    optional_texts = ("rationale_choices",)
    needs_encoder = True
    label_column = "answer_label"
    title = "visual commonsense reasoning"
    example_call = '"photo.jpg", "What is on the table?", answer_choices=["a", "b", "c", "d"]'
    metrics = dict.fromkeys(["q_ar", "q_a", "qa_r"], 1)

    @classmethod
    def extend_tokenizer(cls, tokenizer: PreTrainedTokenizerBase) -> None:
        tokenizer.add_tokens(PERSON_TOKENS)

    def sequences(self, examples: np.ndarray) -> Sequences:
        """Return all candidates, as a submission needs; without rationales, the answers alone."""
        has_rationales = "rationale_choices" in self.corpus.data.required.texts
        count = len(CANDIDATES) if has_rationales else CHOICES
        return self._sequences(examples, np.tile(np.arange(count), (len(examples), 1)))

    def global_batch(self, examples: np.ndarray, rng: np.random.Generator) -> GlobalBatch:
        """Train on the four answers, and on the four rationales given the true answer."""
        answers, rationales = (labels[examples, None] for labels in self._true)
        choices = np.arange(CHOICES)
        candidates = np.hstack([choices + 0 * answers, choices + CHOICES * (1 + answers)])
        labels = np.hstack([choices == answers, choices == rationales]).astype(np.int64)
        return GlobalBatch.per_example(self._sequences(examples, candidates), labels)

    def longest(self) -> tuple[int, int]:
        counts = self.corpus.piece_counts
        words = counts[:, 0] + counts[:, ANSWERS].max(1) + counts[:, RATIONALES].max(1)
        return int(words.max()) + len(TYPES) + 1, super().longest()[1]

    def scores(self, examples: np.ndarray, outputs: np.ndarray) -> dict[str, float]:
        """Return the accuracy of answers, of rationales given the true answer, and of both."""
        answers, rationales = (
            np.array(self.values(name, examples)) for name in ("answer_label", "rationale_label")
        )
        best = outputs.reshape(len(examples), -1, CHOICES).argmax(2)
        answer_right = best[:, 0] == answers
        rationale_right = best[np.arange(len(best)), 1 + answers] == rationales
        right = {"q_a": answer_right, "qa_r": rationale_right}
        right["q_ar"] = answer_right & rationale_right
        return {name: float(values.mean()) for name, values in right.items()}

    def write(self, examples: np.ndarray, outputs: np.ndarray, folder: Path) -> Path:
        """Write the probabilities within each set of four, ordered by the number in the id."""
        logits = outputs.reshape(len(examples), -1, CHOICES).astype(np.float64)
        probabilities = np.exp(logits - np.logaddexp.reduce(logits, axis=2, keepdims=True))
        header = ["annot_id", *(f"answer_{a}" for a in range(CHOICES))]
        header += [f"rationale_conditioned_on_a{a}_{r}" for a, r in np.ndindex(CHOICES, CHOICES)]
        rows = [
            [identifier, *row.ravel().tolist()]
            for identifier, row in zip(self.values("id", examples), probabilities, strict=True)
        ]
        rows.sort(key=lambda row: [int(number) for number in re.findall(r"\d+", row[0])])
        return write_csv(folder / "submission.csv", [header, *rows])

    def answers(self, examples: np.ndarray, outputs: Tensor, top: int) -> list[Prediction]:
        """Return each answer, with the best of any rationales given that answer."""
        scores = outputs.view(len(examples), -1, CHOICES).softmax(2)
        texts = (self.values(name, examples) for name in ("answer_choices", "rationale_choices"))
        predictions = []
        for sets, answers, rationales in zip(scores, *texts, strict=True):
            reasons = [
                {"rationale": rationales[number], "rationale_score": score}
                for [(number, score)] in ranked(sets[1:], 1)
            ] or [{}] * CHOICES
            [best] = ranked(sets[:1], top)
            predictions.append(
                [{"answer": answers[i], "choice": i, "score": p} | reasons[i] for i, p in best]
            )
        return predictions

    def explained_sequences(self, sequences: Sequences, prediction: Prediction) -> list[int]:
        """Show the best answer, with its best rationale if there are any."""
        best, [rationales] = prediction[0], self.values("rationale_choices", np.arange(1))
        if rationales is None:
            return [best["choice"]]
        return [CHOICES * (1 + best["choice"]) + rationales.index(best["rationale"])]

    def _sequences(self, examples: np.ndarray, candidates: np.ndarray) -> Sequences:
        corpus, owners = self.corpus, examples.repeat(candidates.shape[1])
        text = corpus.join(owners, CANDIDATES[candidates.ravel()], TYPES)
        return Sequences.of(corpus, text, corpus.images[owners])

    @cached_property
    def _true(self) -> tuple[np.ndarray, np.ndarray]:
        return _true_choices(self.corpus)


def _true_choices(corpus: Corpus) -> tuple[np.ndarray, np.ndarray]:
    answers, rationales = (corpus.column(name) for name in ("answer_label", "rationale_label"))
    unlabelled = np.asarray(answers.is_null()) | np.asarray(rationales.is_null())
    corpus.data.refuse(corpus.rows[unlabelled], "have no labels", "Use a split that has them.")
    return np.asarray(answers, np.int64), np.asarray(rationales, np.int64)
