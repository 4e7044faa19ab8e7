"""One example through a model, and the exact transport plan between its words and regions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import ot
import torch
from numpy.typing import ArrayLike
from PIL import Image

from uniter.batch import PackedBatch
from uniter.data.sequences import Sequences
from uniter.data.store import Regions
from uniter.errors import UniterError
from uniter.extract.decode import Photo, decode_reduced
from uniter.inference.explain.explanation import Explanation
from uniter.inference.explain.words import find_words
from uniter.inference.predictor import TOP, Predictor
from uniter.inference.processor import Images
from uniter.objectives import wra
from uniter.tasks.task import example_batches

# POT's default stops short of the optimum on the largest problems.
MAX_PIVOTS = 100_000_000
BLANK_SIDE, BLANK_COLOUR = 800, "#dfe3e8"
SHAPE_TOLERANCE = 0.02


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
    """Takes the arguments of `Predictor.__call__`.

    Args:
        photos: those to draw on, where `image` is ready features.
    """
    model: Any = predictor.model
    if not (encoder := predictor.processor.encoder):
        raise UniterError(
            "This model reads ready vectors alone, so it has no words or regions to align. "
            "`uniter analyse` plots its gates."
        )
    task = predictor.open([{"image": image, "text": text, "boxes": boxes} | more])
    [answers] = predictor.predictions(task, top)
    example, required = np.arange(1), task.corpus.data.required
    sequences = task.sequences(example)
    [batch] = example_batches(task, example, model.device)

    ids = np.split(sequences.input_ids, sequences.text_lengths.cumsum()[:-1])
    shown = task.explained_sequences(sequences, answers)
    is_joint = not (getattr(model, "fusion", None) and model.fusion.encoding == "separate")
    costs = _costs(model, batch, shown, is_joint)
    plans = [ot.emd([], [], cost, numItermax=MAX_PIVOTS) for cost in costs]

    given = [task.values(name, example)[0] for name in required.texts]
    texts = [each for own in given for each in ([own] if isinstance(own, str) else own)]
    tokens = ids[shown[0]].tolist()
    whole, words = find_words(tokens, texts, encoder, task.keeps_masks)

    store, images = sequences.store, sequences.images[shown].ravel()
    owners = 0 * images if required.store_per_image else images
    sources = list(image) if isinstance(image, list | tuple) else [image]
    return Explanation(
        predictor.task,
        answers,
        _readings(model, batch, sequences, shown),
        whole,
        list(encoder.tokenizer.convert_ids_to_tokens(tokens)),
        words,
        cost=np.hstack(costs),
        plan=np.hstack(plans) / len(plans),
        boxes=np.concatenate(store.views("boxes", images)).astype(np.float64),
        owners=owners.repeat(store.counts[images]),
        photos=_photos(sources[: owners.max() + 1], photos),
        is_joint=is_joint,
    )


def _costs(model: Any, batch: PackedBatch, shown: list[int], is_joint: bool) -> list[np.ndarray]:
    """[tokens, regions] in float64, for each sequence that is shown."""
    layout = batch.layout
    attending = layout if is_joint else replace(layout, segments=layout.apart)
    states = model.uniter.encoder(model.uniter.embed(batch), attending)
    if not states.isfinite().all():
        raise UniterError(
            "The model's states are not finite. Use --precision fp32, or an earlier checkpoint."
        )
    cost, is_word, is_region = wra.costs(states.double(), layout)
    return [cost[n][is_word[n]][:, is_region[n]].cpu().numpy() for n in shown]


def _readings(
    model: Any, batch: PackedBatch, sequences: Sequences, shown: list[int]
) -> dict[str, dict[str, float]]:
    if not (fusion := getattr(model, "fusion", None)):
        return {}
    readings = {}
    for kind, found in model.fusion_readings(batch).items():
        rows = found[shown] if len(found) == len(sequences.lengths) else found
        # MLDL's side information comes last, and has no weight.
        readings[kind] = dict(zip(fusion.names, rows.mean(0).tolist(), strict=False))
    return readings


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
