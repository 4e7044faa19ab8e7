"""Embeds photos, texts or pairs of them as unit vectors, with any model that has an encoder."""

from collections.abc import Iterable, Iterator, Sized
from itertools import batched
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from uniter.data.tables.photos import as_photo
from uniter.errors import UniterError
from uniter.inference.examples import is_unicode
from uniter.inference.processor import UniterProcessor
from uniter.model.config import UniterConfig
from uniter.model.uniter import UniterModel
from uniter.tasks.finetuning.model import masked_mean

if TYPE_CHECKING:
    from uniter.inference.predictor import Predictor

BATCH_SIZE = 64


def embed(predictor: "Predictor", images: Any = None, texts: Any = None) -> np.ndarray:
    """Return what `Predictor.embed` does."""
    embedder, images, texts = PairEmbedder(predictor), _as_column(images), _as_column(texts)
    count = max(len(images), len(texts))
    if not count or {len(images), len(texts)} - {0, 1, count}:
        raise UniterError(
            f"There are {len(images)} images and {len(texts)} texts. Give as many of each, "
            "or one of either, or one side alone."
        )
    for number, text in enumerate(texts):
        if not (isinstance(text, str) and text.strip() and is_unicode(text)):
            raise UniterError(
                f"Text {number} is {text!r:.80}. Give each text as a string of words."
            )
    regions: Iterable[Any] = (
        image
        for batch in batched(map(_unwrapped, images), BATCH_SIZE)
        for image in predictor.processor.regions(list(batch))
    )
    regions = list(regions) * count if len(images) == 1 else regions
    texts = list(texts) * count if len(texts) == 1 else texts
    return np.concatenate(list(embedder.batches(regions, texts)))


class PairEmbedder:
    """Embeds each side of a pair, and gives the direction halfway between the two.

    A contrastive model has an embedding for each side. For any other model it is the mean of that
    side's final states, and the two attend to each other if they did in training.
    """

    def __init__(self, predictor: "Predictor") -> None:
        self._model: Any = predictor.model
        config, self._processor = self._model.config, predictor.processor
        if not config.has_encoder:
            raise UniterError("This model reads ready vectors alone, and embeds no photo or text.")
        self._encoder = self._model if isinstance(self._model, UniterModel) else self._model.uniter
        self._is_contrastive = getattr(self._model, "is_contrastive", False)
        self._is_joint = getattr(getattr(self._model, "fusion", None), "encoding", "") != "separate"
        if not self._is_contrastive:
            # The encoder needs none of what a task adds: more images, choices or a text tower.
            sizes = {n: getattr(config, n) for n in ("feature_size", "max_position_embeddings")}
            self._processor = UniterProcessor(UniterConfig(**sizes), self._processor.tokenizer)

    def batches(self, regions: Iterable[Any], texts: Iterable[str]) -> Iterator[np.ndarray]:
        """Yield unit vectors [batch, width] in float32. Either side may be empty."""
        images, words = batched(regions, BATCH_SIZE), batched(texts, BATCH_SIZE)
        while True:
            batch = {"text": list(next(words, ())), "images": list(next(images, ()))}
            if not (sides := {name: values for name, values in batch.items() if values}):
                return
            parts = [sides] if self._is_joint else [{n: values} for n, values in sides.items()]
            vectors = torch.stack([vector for part in parts for vector in self._sides(part)])
            if not vectors.isfinite().all():
                raise UniterError("The model gives NaN or infinity. Use --precision fp32.")
            yield F.normalize(F.normalize(vectors, dim=2).sum(0)).cpu().numpy()

    @torch.inference_mode()
    def _sides(self, sides: dict[str, Any]) -> list[Tensor]:
        """Return [batch, width] for each of the processor's arguments in `sides`."""
        inputs = self._processor(**sides).to(self._model.device)
        if self._is_contrastive:
            vectors = dict(
                zip(["text", "images"], self._model.get_embeddings(**inputs), strict=True)
            )
            return [vectors[side].float() for side in sides]
        output = self._encoder(**inputs)
        states = {"text": output.text_states, "images": output.region_states}
        masks = {"text": "attention_mask", "images": "region_mask"}
        return [masked_mean(states[side].float(), inputs[masks[side]].bool()) for side in sides]


def _as_column(values: Any) -> Any:
    """Return a collection that has a length. One image or text becomes a list of one."""
    is_one = isinstance(values, str | bytes | dict) or getattr(values, "ndim", 0) in (2, 3)
    if is_one or not isinstance(values, Iterable):
        return [] if values is None else [values]
    return values if isinstance(values, Sized) else list(values)


def _unwrapped(image: Any) -> Any:
    """Open Hugging Face's {"bytes", "path"}, which is how pandas reads its Parquet files."""
    photo = as_photo(image) if isinstance(image, dict) else None
    return (photo.content or photo.name) if photo else image
