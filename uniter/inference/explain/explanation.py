"""Explaining one example by the exact transport plan between its words and its regions."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import ot
import pyarrow as pa
import torch
from numpy.typing import ArrayLike
from PIL import Image

from uniter.batch import PackedBatch
from uniter.data.store import Regions
from uniter.data.tokens import TextEncoder
from uniter.errors import UniterError
from uniter.extract.decode import Photo, decode_reduced
from uniter.inference.examples import as_list
from uniter.inference.predictor import TOP, Predictor
from uniter.inference.processor import Images
from uniter.objectives import wra
from uniter.tasks.task import Prediction, example_batches

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
# POT's default stops short of the optimum on the largest problems.
MAX_PIVOTS = 100_000_000
BLANK_SIDE, BLANK_COLOUR = 800, "#dfe3e8"
SHAPE_TOLERANCE = 0.02
# Tokenizers split "dog's" and "t-shirt" in three.
JOINER = re.compile(r"(?<=\w)['\u2019-](?=\w)")


class Word(NamedTuple):
    """A word, with its span of characters in `Explanation.text` and its rows of the plan."""

    text: str
    start: int
    end: int
    tokens: list[int]


@dataclass(frozen=True)
class Explanation:
    """The numbers that explain one example of T tokens, CLS and SEP among them, and N regions.

    Attributes:
        answers: the prediction, as `Predictor` gives it.
        readings: a fusion's gates or weights, as {kind: {modality: value}}.
        text: for VCR, the question followed by the best answer and its best rationale.
        cost: [T, N], one less the cosine of the encoder's final states.
        plan: [T, N], the cheapest way to move 1/T from each token so that each region gets 1/N.
            Where each of two photos has a sequence of its own, this is their two plans, halved.
        boxes: [N, 4], as x1, y1, x2, y2 divided by the photo's width and height.
        owners: [N], the number of each region's photo.
        photos: upright. Ready features without a photo have a blank one.
        is_joint: whether words and regions attend to each other in this model.
    """

    task: str
    answers: Prediction
    readings: dict[str, dict[str, float]]
    text: str
    tokens: list[str]
    words: list[Word]
    cost: np.ndarray
    plan: np.ndarray
    boxes: np.ndarray
    owners: np.ndarray
    photos: list[Image.Image]
    is_joint: bool

    @property
    def distance(self) -> float:
        """Return the plan's total cost, which WRA approximates in training."""
        return float((self.cost * self.plan).sum())

    @cached_property
    def shares(self) -> np.ndarray:
        """Return [words, N], the part of each word that goes to each region. Rows sum to 1."""
        mass = self._by_word(self.plan)
        return mass / mass.sum(1, keepdims=True)

    @cached_property
    def similarities(self) -> np.ndarray:
        """Return [words], each word's mean cosine with the regions that it goes to."""
        return 1 - self._by_word(self.cost * self.plan).sum(1) / self._by_word(self.plan).sum(1)

    def to_dict(self) -> dict[str, Any]:
        """Return all but the photos, ready for JSON."""
        plain = ("task", "answers", "readings", "text", "distance", "tokens")
        arrays = ("shares", "similarities", "boxes", "owners", "cost", "plan")
        return (
            {"format_version": FORMAT_VERSION}
            | {name: getattr(self, name) for name in plain}
            | {"words": [word._asdict() for word in self.words]}
            | {name: getattr(self, name).tolist() for name in arrays}
        )

    def _by_word(self, values: np.ndarray) -> np.ndarray:
        return np.stack([values[word.tokens].sum(0) for word in self.words])


@torch.inference_mode()
def explain(
    predictor: Predictor,
    image: Images,
    text: str,
    boxes: ArrayLike | None = None,
    top: int = TOP,
    photos: Sequence[Photo] | None = None,
    **more: Any,
) -> Explanation:
    """Explain one example, which is given as to `Predictor.__call__`.

    Args:
        photos: those to draw on, where `image` is ready features.
    """
    model: Any = predictor.model
    if not (encoder := predictor.processor.encoder):
        raise UniterError(
            "This model reads ready vectors alone, so it has no words or regions to align. "
            "`uniter analyse` plots its gates."
        )
    if model.starts_from_baseline:
        logger.warning(
            "This model adds a network to a baseline, and the picture shows only the network. "
            "If that has had little training, its alignment means little."
        )
    task = predictor.open([{"image": image, "text": text, "boxes": boxes} | more])
    [answers] = predictor.predictions(task, top)
    example, required = np.arange(1), task.corpus.data.required
    sequences = task.sequences(example)
    [batch] = example_batches(task, example, model.device)

    shown = task.explained_sequences(sequences, answers)
    fusion = getattr(model, "fusion", None)
    is_joint = not (fusion and fusion.encoding == "separate")
    costs = _costs(model, batch, shown, is_joint)
    plans = [ot.emd([], [], cost, numItermax=MAX_PIVOTS) for cost in costs]

    texts = [text for name in required.texts for text in as_list(task.values(name, example)[0])]
    ids = np.split(sequences.input_ids, sequences.text_lengths.cumsum()[:-1])[shown[0]].tolist()
    whole, words = _find_words(ids, texts, encoder, task.keeps_masks)

    readings = {}
    for kind, values in (model.fusion_readings(batch) if fusion else {}).items():
        rows = values[shown] if len(values) == len(sequences.lengths) else values
        # MLDL's side information comes last, and has no weight.
        readings[kind] = dict(zip(model.fusion.names, rows.mean(0).tolist(), strict=False))

    store, images = sequences.store, sequences.images[shown].ravel()
    owners = 0 * images if required.store_per_image else images
    return Explanation(
        predictor.task,
        answers,
        readings,
        whole,
        list(encoder.tokenizer.convert_ids_to_tokens(ids)),
        words,
        cost=np.hstack(costs),
        plan=np.hstack(plans) / len(plans),
        boxes=np.concatenate(store.views("boxes", images)).astype(np.float64),
        owners=owners.repeat(store.counts[images]),
        photos=_photos(as_list(image)[: owners.max() + 1], photos),
        is_joint=is_joint,
    )


def _costs(model: Any, batch: PackedBatch, shown: list[int], is_joint: bool) -> list[np.ndarray]:
    """Return the costs [tokens, regions] in float64, for each sequence that is shown."""
    layout = batch.layout
    attending = layout if is_joint else replace(layout, segments=layout.apart)
    states = model.uniter.encoder(model.uniter.embed(batch), attending)
    if not states.isfinite().all():
        raise UniterError(
            "The model's states are not finite. Use --precision fp32, or an earlier checkpoint."
        )
    cost, is_word, is_region = wra.costs(states.double(), layout)
    return [cost[n][is_word[n]][:, is_region[n]].cpu().numpy() for n in shown]


def _photos(sources: list[Any], photos: Sequence[Photo] | None) -> list[Image.Image]:
    if photos is None:
        return [_blank(s) if isinstance(s, Regions) else decode_reduced(s).image for s in sources]
    if not all(isinstance(source, Regions) for source in sources):
        raise UniterError("Give a photo to draw on only with ready features.")
    if not isinstance(photos, list | tuple) or len(photos) != len(sources):
        raise UniterError(f"Give {len(sources)} photo(s) to draw on, as a list.")
    decoded = list(map(decode_reduced, photos))
    for (_, (width, height)), regions in zip(decoded, sources, strict=True):
        across, down = width * regions.height, height * regions.width
        if abs(across - down) > SHAPE_TOLERANCE * down:
            raise UniterError(
                f"The photo is {width}x{height}, but the features are of one that is "
                f"{regions.width}x{regions.height}. Give that photo."
            )
    return [photo.image for photo in decoded]


def _blank(regions: Regions) -> Image.Image:
    size = np.array([regions.width, regions.height]) if regions.width else np.array([4, 3])
    width, height = np.ceil(size * BLANK_SIDE / size.max()).clip(min=1).astype(int).tolist()
    return Image.new("RGB", (width, height), BLANK_COLOUR)


def _find_words(
    ids: Sequence[int], texts: Sequence[str], encoder: TextEncoder, keep_masks: bool
) -> tuple[str, list[Word]]:
    """Return the text of the sequence `ids`, and those of its words that the model had room for.

    Args:
        texts: the example's, among which is each of the sequence's segments.
    """
    pieces = dict(zip(texts, encoder.encode(pa.array(texts), keep_masks).to_pylist(), strict=True))
    ends = [row for row, token in enumerate(ids) if token == encoder.tokenizer.sep_token_id]
    whole, spans = "", []
    for before, end in pairwise([0, *ends]):
        rows = range(before + 1, end)
        fitting = [text for text in texts if pieces[text][: len(rows)] == ids[before + 1 : end]]
        if not fitting:
            raise UniterError("This task rewrites its texts, so their words cannot be traced.")
        text = min(fitting, key=lambda candidate: len(pieces[candidate]))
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
