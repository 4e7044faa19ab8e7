"""Images and text to a model's inputs, exactly as its training made them."""

import logging
import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import ArrayLike
from transformers import AutoProcessor, BatchFeature, PreTrainedTokenizerBase

from uniter.batch import to_device
from uniter.data.store import Regions
from uniter.data.tokens import UNKNOWN_WORDS, TextEncoder
from uniter.errors import UniterError
from uniter.extract import Detector
from uniter.extract.decode import Photo
from uniter.files import check_format_version, read_json, write_json
from uniter.inference.examples import open_examples
from uniter.inference.hub import push
from uniter.inference.inputs import region_inputs, sequence_inputs, text_inputs
from uniter.inference.regions import RegionFinder
from uniter.loading.parts import load_tokenizer, saved_settings
from uniter.model.checkpoint import Checkpoint, find_file, read_fields
from uniter.model.config import UniterConfig
from uniter.model.loading import HUB_OPTIONS
from uniter.tasks.registry import TASKS, as_trained, task_name
from uniter.tasks.task import Task

logger = logging.getLogger(__name__)

FILE, FORMAT_VERSION = "processor_config.json", 1
SAVED_FIELDS = ("feature_size", "max_position_embeddings", "task", "fusion")

Images = Photo | Regions | Sequence[Any]


class Inputs(BatchFeature):
    def to(self, device: torch.device | str) -> Self:
        """transformers' own would not reach a fusion's ready vectors."""
        return type(self)(to_device(self.data, device))


class UniterProcessor:
    """A model's tokenizer and detector. The detector loads when the first photo comes.

    Args:
        tokenizer: None for a model of ready vectors alone.
        options: those of `RegionFinder`.
    """

    def __init__(
        self, config: UniterConfig, tokenizer: PreTrainedTokenizerBase | None, **options: Any
    ) -> None:
        self.config, self.tokenizer = config, tokenizer
        self._warned_of = ""
        self.finder = RegionFinder(config, **options)
        if tokenizer and (task := TASKS.get(task_name(config))):
            task.extend_tokenizer(tokenizer)

    @classmethod
    def from_pretrained(
        cls, source: str | os.PathLike, tokenizer: str | os.PathLike | None = None, **options: Any
    ) -> Self:
        """From a model's folder, a hub id, or a `.pt` file of the original code.

        Args:
            tokenizer: a folder or hub id. The default is the model's own, or the original's.
            options: those of `RegionFinder`, and the hub's, such as `revision`.
        """
        hub = {key: options.pop(key) for key in HUB_OPTIONS if key in options}
        for key in ("_from_auto", "_from_pipeline", "trust_remote_code"):  # from the Auto classes
            options.pop(key, None)
        # Unlike `load`, this reads no weights from a folder, which may hold the processor alone.
        fields = saved_fields(source, hub)
        if Path(source).is_file():
            fields = as_trained(Checkpoint.read(source)).fields
        elif not fields or find_file(source, "config.json", **hub):
            fields = read_fields(source, **hub) | fields
        config, settings = UniterConfig.from_dict(fields), saved_settings(source, tokenizer)
        return cls(
            config, load_tokenizer(settings, **hub) if config.has_encoder else None, **options
        )

    def save_pretrained(self, folder: str | os.PathLike) -> None:
        fields = {name: getattr(self.config, name) for name in SAVED_FIELDS} | self.finder.fields
        header = {"format_version": FORMAT_VERSION, "processor_class": "UniterProcessor"}
        write_json(Path(folder) / FILE, header | fields)
        if self.tokenizer:
            self.tokenizer.save_pretrained(folder)

    def push_to_hub(self, repo_id: str, **options: Any) -> str:
        """Uploads the tokenizer, the detector's settings and the model's card. See `push`."""
        return push(self.save_pretrained, self.config, repo_id, **options)

    @property
    def detector(self) -> Detector:
        return self.finder.detector

    @cached_property
    def encoder(self) -> TextEncoder | None:
        return TextEncoder(self.tokenizer) if self.tokenizer else None

    def regions(self, images: Images, boxes: ArrayLike | None = None) -> list[Regions]:
        """Of one image or a list, with features rounded as a store rounds them.

        Args:
            boxes: [n, 4] as x1, y1, x2, y2 in pixels of the upright image; a list of such for a
                list of images.
        """
        if not isinstance(images, list | tuple):
            return self.finder.find([images], [boxes])  # type: ignore[list-item]
        return self.finder.find(images, _one_each("lists of boxes", boxes, len(images)))

    def __call__(
        self,
        images: Images | None = None,
        text: str | Sequence[str] | None = None,
        boxes: ArrayLike | None = None,
        keep_masks: bool = False,
        return_tensors: str = "pt",
        **more: Any,
    ) -> Inputs:
        """The arguments of the model's `forward`. Either side may be left out.

        One image goes with each of a list of texts, and one text with each of a list of images.

        Args:
            images: paths, bytes, PIL images or `Regions`. For NLVR2, pairs of them.
            keep_masks: whether "[MASK]" in a text is the mask token, and not just text.
            more: what else the model's task takes, as in `Predictor.__call__`; lists of such for
                a list of texts.
        """
        if return_tensors != "pt":
            raise UniterError('UniterProcessor gives torch tensors only: return_tensors="pt".')
        task = TASKS.get(task_name(self.config))
        is_special = task and (task.required.images > 1 or len(task.required.texts) > 1)
        if more or (is_special and images is not None and text is not None):
            inputs = self._task_inputs({"image": images, "text": text, "boxes": boxes} | more)
        else:
            inputs = self._plain_inputs(images, text, boxes, keep_masks)
        if "region_features" in inputs:
            inputs["region_features"] = inputs["region_features"].float()
        return Inputs(inputs)

    def _plain_inputs(self, images: Any, text: Any, boxes: Any, keep_masks: bool) -> dict[str, Any]:
        texts = [] if text is None else [text] if isinstance(text, str) else list(text)
        regions = [] if images is None else self.regions(images, boxes)
        count = max(len(texts), len(regions))
        if not count or {len(texts), len(regions)} - {0, 1, count}:
            raise UniterError(
                f"There are {len(regions)} images and {len(texts)} texts. Give as many of each, "
                "or one of either, or one side alone."
            )
        inputs: dict[str, Any] = {}
        if texts:
            rows = self._token_ids(texts, keep_masks) * (count // len(texts))
            inputs |= text_inputs(np.concatenate(rows), np.array([len(row) for row in rows]))
        if regions:
            regions *= count // len(regions)
            features, corners = [r.features for r in regions], [r.boxes for r in regions]
            inputs |= region_inputs(features, corners, np.array([len(own) for own in corners]))
        return inputs

    def _token_ids(self, texts: list[str], keep_masks: bool) -> list[list[int]]:
        if not (self.encoder and self.tokenizer):
            raise UniterError("This model reads ready vectors alone. Give it no text.")
        if not all(isinstance(text, str) for text in texts):
            raise UniterError("Give text as a string, or as a list of strings.")
        pieces = self.encoder.encode_table(pa.table({"text": texts}), keep_masks)
        which = repr(texts[0][:80]) if len(texts) == 1 else "some of the texts"
        # A search encodes its query again for each batch of photos, but should warn once.
        if which != self._warned_of and pieces.mostly(self.tokenizer.unk_token_id).any():
            self._warned_of = which
            logger.warning(UNKNOWN_WORDS, which)
        room = Task.max_wordpieces(self.config)
        if cut := (pieces.lengths > room).sum():
            logger.warning("%d texts are cut to %d wordpieces", cut, room)
        rows = np.split(pieces.ids, pieces.starts[1:, 0])
        return [[self.encoder.cls, *row[:room].tolist(), self.encoder.sep] for row in rows]

    def _task_inputs(self, given: dict[str, Any]) -> dict[str, Any]:
        examples = [given]
        if isinstance(texts := given["text"], list | tuple):
            columns = [_one_each(name, values, len(texts)) for name, values in given.items()]
            examples = [dict(zip(given, row, strict=True)) for row in zip(*columns, strict=True)]
        task = open_examples(self.config, examples, self.encoder, self.finder)
        return sequence_inputs(task.sequences(np.arange(len(examples))))


def _one_each(name: str, values: Any, count: int) -> list[Any]:
    if values is None:
        return [None] * count
    if not isinstance(values, list | tuple | np.ndarray | torch.Tensor) or len(values) != count:
        raise UniterError(f"Give {name} as a list of {count}, with one for each example.")
    return list(values)


def saved_fields(source: str | os.PathLike, hub: dict[str, Any]) -> dict[str, Any]:
    """Those of `save_pretrained`. A model that training wrote has them all in its config."""
    if Path(source).is_file() or not (path := find_file(source, FILE, **hub)):
        return {}
    fields = read_json(path)
    version = fields.get("format_version") if isinstance(fields, dict) else None
    check_format_version(path, version, FORMAT_VERSION)
    return {name: fields.get(name) for name in (*SAVED_FIELDS, "detector", "box_settings")}


AutoProcessor.register(UniterConfig, UniterProcessor)
