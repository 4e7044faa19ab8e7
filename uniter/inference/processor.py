"""The processor, which turns images and text into a model's inputs as its training did.

Registering the Auto classes imports this module, so it imports `uniter.extract` only on demand.
"""

import logging
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor
from transformers import (
    AutoProcessor,
    BatchFeature,
    PreTrainedTokenizerBase,
    SequenceFeatureExtractor,
)

from uniter.batch import map_tensors
from uniter.data.sequences import Sequences
from uniter.data.store import Regions
from uniter.data.tokens import UNKNOWN_WORDS, TextEncoder
from uniter.errors import UniterError
from uniter.inference.collate import collate, split
from uniter.inference.examples import open_examples
from uniter.inference.hub import push
from uniter.loading.parts import load_tokenizer, saved_settings
from uniter.loading.processor_file import SAVED_FIELDS, saved_fields, write_processor_file
from uniter.model.checkpoint import Checkpoint, find_file, read_fields, with_bases
from uniter.model.config import UniterConfig
from uniter.model.loading import pop_hub_options
from uniter.tasks.registry import TASKS, as_trained, task_name
from uniter.tasks.task import Task

if TYPE_CHECKING:
    from uniter.extract import Detector
    from uniter.extract.decode import Photo

logger = logging.getLogger(__name__)

CHOICES = {
    "return_tensors": ("pt", "np", None),
    "padding": (True, False, "longest", "max_length", "do_not_pad"),
    "truncation": (None, True, False, "longest_first", "only_first", "do_not_truncate"),
}

type Images = Photo | np.ndarray | Tensor | Regions | Sequence[Any]


class Inputs(BatchFeature):
    """The padded tensors that a model's `forward` takes."""

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Move all tensors and cast the floats. transformers' method would not reach `vectors`."""

        def move(tensor: Tensor) -> Tensor:
            if tensor.is_floating_point():
                return tensor.to(*args, **kwargs)
            return tensor.to(tensor.new_empty(0).to(*args, **kwargs).device)

        return type(self)(map_tensors(move, self.data))

    def add_padded(self, mask_name: str, lengths: ArrayLike, **arrays: Sequence[Any]) -> None:
        """Add arrays [real, ...], each in parts, as [sequences, longest, ...] with their mask."""
        mask = np.arange(np.max(lengths)) < np.asarray(lengths)[:, None]
        for name, parts in arrays.items():
            values = np.concatenate(parts)
            padded = np.zeros((*mask.shape, *values.shape[1:]), values.dtype)
            padded[mask] = values
            self[name] = torch.from_numpy(padded)
        self[mask_name] = torch.from_numpy(mask).long()

    @classmethod
    def from_sequences(cls, sequences: Sequences) -> Self:
        """Pad the sequences that a task builds."""
        inputs, sequences = cls(), sequences.for_scoring()
        if len(images := sequences.images.ravel()):
            ids, types = [sequences.input_ids], [sequences.token_type_ids]
            lengths = sequences.text_lengths
            inputs.add_padded("attention_mask", lengths, input_ids=ids, token_type_ids=types)
            inputs.add_padded(
                "region_mask",
                sequences.region_counts,
                region_features=sequences.views("features"),
                region_boxes=sequences.views("boxes"),
                region_type_ids=[sequences.image_types.repeat(sequences.store.counts[images])],
            )
        if vectors := sequences.read_vectors(len(sequences.lengths)):
            inputs["vectors"] = {name: [rows.values, rows.mask] for name, rows in vectors.items()}
        return inputs


class UniterProcessor(SequenceFeatureExtractor):
    """A model's tokenizer and detector. The detector loads when the first photo comes.

    Its base class is what makes transformers' Trainer collate examples with `pad`.

    Args:
        tokenizer: None for a model of ready vectors alone.
        options: those of `RegionFinder`.
    """

    model_input_names = [
        "input_ids",
        "attention_mask",
        "region_features",
        "region_boxes",
        "region_mask",
    ]
    __repr__ = object.__repr__  # the base class would write the detector as JSON

    def __init__(
        self, config: UniterConfig, tokenizer: PreTrainedTokenizerBase | None, **options: Any
    ) -> None:
        from uniter.inference.regions import RegionFinder

        self.config, self.tokenizer = config, tokenizer
        self.finder = RegionFinder(config, **options)
        self._task, self._warned_of = TASKS.get(task_name(config), Task), ""
        if tokenizer:
            self._task.extend_tokenizer(tokenizer)

    @classmethod
    def from_pretrained(  # type: ignore[override]
        cls, source: str | os.PathLike, tokenizer: str | os.PathLike | None = None, **options: Any
    ) -> Self:
        """Load the processor of a model's folder, a hub id, or a `.pt` file of the original code.

        Args:
            tokenizer: a folder or hub id. The default is the model's own, or the original's.
            options: those of `RegionFinder`, and the hub's, such as `revision`.
        """
        hub = pop_hub_options(options)
        for key in ("_from_auto", "_from_pipeline", "trust_remote_code"):  # from the Auto classes
            options.pop(key, None)
        # Unlike `load`, this reads no weights from a folder, which may hold the processor alone.
        fields = saved_fields(source, hub)
        has_config = not Path(source).is_file() and find_file(source, "config.json", **hub)
        if Path(source).is_file() or (not has_config and len(with_bases(source, hub)) > 1):
            fields = as_trained(Checkpoint.read(source, **hub)).fields | fields
        elif has_config or not fields:
            fields = read_fields(source, **hub) | fields
        config, settings = UniterConfig.from_dict(fields), saved_settings(source, tokenizer)
        words = load_tokenizer(settings, **hub) if config.has_encoder else None
        return cls(config, words, **options)

    def save_pretrained(self, folder: str | os.PathLike) -> None:  # type: ignore[override]
        fields = {name: getattr(self.config, name) for name in SAVED_FIELDS} | self.finder.fields
        write_processor_file(folder, **fields)
        if self.tokenizer:
            self.tokenizer.save_pretrained(folder)

    def push_to_hub(self, repo_id: str, **options: Any) -> str:
        """Upload the tokenizer, the detector's settings and the model's card, as `push` does."""
        return push(self.save_pretrained, self.config, repo_id, **options)

    @property
    def detector(self) -> "Detector":
        return self.finder.detector

    @cached_property
    def encoder(self) -> TextEncoder | None:
        return TextEncoder(self.tokenizer) if self.tokenizer else None

    def regions(self, images: Images, boxes: ArrayLike | None = None) -> list[Regions]:
        """Return the regions of one image or of a list, rounded as a store rounds them.

        Args:
            boxes: [n, 4] as x1, y1, x2, y2 in pixels of the upright image; a list of such for a
                list of images.
        """
        if not isinstance(images := _listed(images), list | tuple):
            return self.finder.find([images], [boxes])
        return self.finder.find(images, _per_example("lists of boxes", boxes, len(images)))

    def __call__(
        self,
        images: Images | None = None,
        text: str | Sequence[str] | None = None,
        boxes: ArrayLike | None = None,
        keep_masks: bool = False,
        return_tensors: str | None = "pt",
        padding: bool | str = True,
        truncation: bool | str | None = None,
        max_length: int | None = None,
        **more: Any,
    ) -> Inputs:
        """Return the arguments of the model's `forward`. Either side may be left out.

        One image goes with each of a list of texts, and one text with each of a list of images.

        Args:
            images: paths, bytes, PIL images, arrays or `Regions`. For NLVR2, pairs of them.
            keep_masks: whether "[MASK]" in a text is the mask token, and not just text.
            return_tensors: "pt", "np", or None for a list of examples, as `Dataset.map` needs.
            padding: "max_length" pads texts to `max_length`. Any other pads to the longest.
            truncation, max_length: texts are cut to `max_length` tokens, unless `truncation` is
                False. They are always cut where the model has no more positions.
            more: what else the model's task takes, as in `Predictor.__call__`; lists of such for
                a list of texts.
        """
        for (name, choices), value in zip(
            CHOICES.items(), (return_tensors, padding, truncation), strict=True
        ):
            if value not in choices:
                raise UniterError(f"{name} cannot be {value!r}. Use one of {choices}.")
        if unknown := more.keys() - {*self._task.required.texts, "vectors"}:
            raise UniterError(f"This model's processor has no use for {min(unknown)}.")
        images, text = _listed(images), _listed(self.config.default_text if text is None else text)
        has_layout = self._task.required.images > 1 or len(self._task.required.texts) > 1
        if more or (has_layout and images is not None and text is not None):
            examples = _as_examples({"image": images, "text": text, "boxes": boxes} | more)
            task = open_examples(self.config, examples, self.encoder, self.finder)
            inputs = Inputs.from_sequences(task.sequences(np.arange(len(examples))))
            count, is_batch = len(examples), isinstance(text, list | tuple)
        else:
            texts = [] if text is None else [text] if isinstance(text, str) else list(text)
            regions = [] if images is None else self.regions(images, boxes)
            inputs = self._pair(regions, texts, keep_masks)
            count = max(len(texts), len(regions))
            is_batch = isinstance(text, list | tuple) or isinstance(images, list | tuple)
        if "region_features" in inputs:
            inputs["region_features"] = inputs["region_features"].float()
        if "input_ids" in inputs:
            may_cut = truncation not in (False, "do_not_truncate")
            self._resize_text(inputs, max_length, may_cut, padding == "max_length")
        if return_tensors is None:
            rows = split(inputs, count)
            return Inputs(
                {name: [row[name] for row in rows] for name in rows[0]} if is_batch else rows[0]
            )
        return inputs if return_tensors == "pt" else Inputs(map_tensors(np.asarray, inputs.data))

    def pad(self, examples: Sequence[Mapping[str, Any]], **_: Any) -> Inputs:  # type: ignore[override]
        """Collate examples, which may have labels too, into a batch of tensors.

        It pads to the longest whatever a collator asks for, since the model drops all padding.
        """
        return Inputs(collate(examples))

    def decode(self, ids: Any, **options: Any) -> Any:
        """Return the text of token ids [L], or a list of texts for ids [B, L]."""
        if not self.tokenizer:
            raise UniterError("This model reads ready vectors alone, and has no tokenizer.")
        return self.tokenizer.decode(ids, **options)

    batch_decode = decode

    def _resize_text(self, inputs: Inputs, length: int | None, cut: bool, pad: bool) -> None:
        positions, width = self.config.max_position_embeddings, inputs["input_ids"].shape[1]
        if (length := positions if length is None else length) < 3:
            raise UniterError("max_length must leave room for a word between CLS and SEP.")
        if cut and width > length:
            if len(self._task.required.texts) > 1:
                raise UniterError(
                    f"max_length={length} would cut off a choice. Use {width} or more."
                )
            assert self.encoder
            inputs["input_ids"][inputs["attention_mask"][:, length] == 1, length - 1] = (
                self.encoder.sep
            )
        elif not (pad and width < length):
            return
        for name in inputs.keys() & {"input_ids", "attention_mask", "token_type_ids"}:
            inputs[name] = F.pad(inputs[name], (0, length - width))  # which also crops

    def _pair(self, regions: list[Regions], texts: list[str], keep_masks: bool) -> Inputs:
        """Pad the two sides without a task, whose sequences cannot leave a side out."""
        inputs, count = Inputs(), max(len(texts), len(regions))
        if not count or {len(texts), len(regions)} - {0, 1, count}:
            raise UniterError(
                f"There are {len(regions)} images and {len(texts)} texts. Give as many of each, "
                "or one of either, or one side alone."
            )
        if texts:
            ids = self._token_ids(texts, keep_masks) * (count // len(texts))
            inputs.add_padded("attention_mask", list(map(len, ids)), input_ids=ids)
            if embedders := self.finder.text_embedders:
                inputs["vectors"] = {
                    name: torch.from_numpy(embed(tuple(texts))).repeat(count // len(texts), 1)
                    for name, embed in embedders.items()
                }
        if regions:
            regions *= count // len(regions)
            features, boxes = [r.features for r in regions], [r.boxes for r in regions]
            counts = list(map(len, boxes))
            inputs.add_padded("region_mask", counts, region_features=features, region_boxes=boxes)
        return inputs

    def _token_ids(self, texts: list[str], keep_masks: bool) -> list[list[int]]:
        if not (encoder := self.encoder):
            raise UniterError("This model reads ready vectors alone. Give it no text.")
        if not all(isinstance(text, str) for text in texts):
            raise UniterError("Give text as a string, or as a list of strings.")
        pieces = encoder.encode_table(pa.table({"text": texts}), keep_masks)
        which = repr(texts[0][:80]) if len(texts) == 1 else "some of the texts"
        # A search encodes its query again for each batch of photos, but should warn once.
        if which != self._warned_of and pieces.mostly(encoder.tokenizer.unk_token_id).any():
            self._warned_of = which
            logger.warning(UNKNOWN_WORDS, which)
        limit = Task.max_wordpieces(self.config)
        if cut := (pieces.lengths > limit).sum():
            logger.warning("%d texts are cut to %d wordpieces", cut, limit)
        rows = np.split(pieces.ids, pieces.starts[1:, 0])
        return [[encoder.cls, *row[:limit].tolist(), encoder.sep] for row in rows]


def _listed(values: Any) -> Any:
    """Return a column, or a stack of images [B, ...], as a list. Return anything else as it is."""
    is_column = isinstance(values, Sequence) and not isinstance(values, str | bytes | tuple)
    return list(values) if is_column or getattr(values, "ndim", 0) in (1, 4) else values


def _as_examples(arguments: dict[str, Any]) -> list[dict[str, Any]]:
    """Split a call's arguments into an example for each text."""
    if not isinstance(texts := arguments["text"], list | tuple):
        return [arguments]
    columns = [_per_example(name, values, len(texts)) for name, values in arguments.items()]
    return [dict(zip(arguments, row, strict=True)) for row in zip(*columns, strict=True)]


def _per_example(name: str, values: Any, count: int) -> list[Any]:
    if values is None:
        return [None] * count
    if not isinstance(values, list | tuple | np.ndarray | torch.Tensor) or len(values) != count:
        raise UniterError(f"Give {name} as a list of {count}, with one for each example.")
    return list(values)


AutoProcessor.register(UniterConfig, UniterProcessor)
