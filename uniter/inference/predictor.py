"""The predictor, which asks a saved model about photos and texts."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from threading import Lock
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike

from uniter.errors import ExportedModelError, UniterError
from uniter.extract import Runtime
from uniter.files import atomic
from uniter.inference.examples import Example, open_examples
from uniter.inference.exported import FILE, OnnxModel
from uniter.inference.hub import push
from uniter.inference.processor import Images, Inputs, UniterProcessor
from uniter.loading import load
from uniter.loading.card import write_card
from uniter.loading.processor_file import SAVED_FIELDS, saved_fields
from uniter.loading.self_check import kernels_can_score
from uniter.model.checkpoint import find_file
from uniter.model.config import UniterConfig
from uniter.model.encoder import encoder_of
from uniter.model.loading import UniterPreTrainedModel, pop_hub_options
from uniter.ops.devices import Precision
from uniter.tasks.registry import name_task, task_name
from uniter.tasks.task import CPU_TOKENS_PER_PACK, Prediction, Task

TOP = 5
GPU_TOKENS_PER_BATCH = 32_768
SORTED_EXAMPLES = 1024  # at a time, by length
KERNEL_EXAMPLES = 32  # Fewer gain too little to wait for the kernels' self-check and compiling.
MIN_TOKENS = 8  # what an example of ready vectors alone counts as


class Predictor:
    """A model with its processor: `Predictor.from_pretrained(folder)("photo.jpg", "Who is it?")`.

    A prediction is a list of dicts, the best first. docs/predicting.md lists each task's keys.

    Args:
        kernels: whether to use the Triton kernels on a GPU where they pass the self-check. By
            default, calls of at least `KERNEL_EXAMPLES` examples do.
    """

    def __init__(
        self,
        model: UniterPreTrainedModel | OnnxModel,
        processor: UniterProcessor,
        kernels: bool | None = None,
    ) -> None:
        name_task(model)
        self.model, self.processor, self.kernels = model.eval(), processor, kernels
        self.cpu_tokens = getattr(model, "batch_tokens", CPU_TOKENS_PER_PACK)  # in each batch
        self._verdicts: dict[tuple[torch.device, torch.dtype], bool] = {}
        words = len(processor.tokenizer or ())
        if words > model.config.vocab_size:
            raise UniterError(
                f"The tokenizer has {words} words, but the model has {model.config.vocab_size}. "
                "Name the one that it was trained with in --tokenizer."
            )

    @classmethod
    def from_pretrained(
        cls,
        source: str | os.PathLike,
        device: torch.device | str | None = None,
        precision: Precision | None = None,
        kernels: bool | None = None,
        **options: Any,
    ) -> Self:
        """Load a folder, a hub id, or a `.pt` file of the original code.

        A folder from `uniter export` runs on the CPU. `device` and `precision` are its detector's.

        Args:
            device: by default, the GPU if there is one.
            precision: by default the device's fastest, except that on a CPU the model is float32.
            options: those of `UniterProcessor.from_pretrained`.
        """
        hub, tokenizer = pop_hub_options(options), options.pop("tokenizer", None)
        runtime = Runtime(device, precision)
        options.setdefault("runtime", runtime)
        try:
            parts = load(source, tokenizer=tokenizer, **hub).trained()
        except ExportedModelError:
            processor = UniterProcessor.from_pretrained(source, tokenizer, **options, **hub)
            file = Path(str(find_file(source, FILE, **hub)))
            return cls(OnnxModel(file, processor.config), processor)
        # On a GPU, float32 would forgo both flash attention and the matrix units.
        dtype = runtime.dtype if precision or runtime.device.type == "cuda" else torch.float32
        model = parts.build(dtype=dtype).to(runtime.device)
        # The processor may be that of the model which this one started from, with another task.
        fields = {k: v for k, v in saved_fields(source, hub).items() if k not in SAVED_FIELDS}
        config = UniterConfig.from_dict(model.config.to_dict() | fields)
        return cls(model, UniterProcessor(config, parts.tokenizer, **options), kernels)

    def save_pretrained(self, folder: str | os.PathLike) -> None:
        """Write the model, its processor and its card to a new folder."""
        check_new_folder(folder)
        with atomic(Path(folder)) as scratch:
            self.model.save_pretrained(scratch)
            self.processor.save_pretrained(scratch)
            write_card(scratch, self._card_config)

    def push_to_hub(self, repo_id: str, **options: Any) -> str:
        """Upload what `save_pretrained` writes. `options` are those of `push`."""
        return push(self.save_pretrained, self._card_config, repo_id, **options)

    @property
    def _card_config(self) -> UniterConfig:
        fields = self.processor.finder.fields | {"architectures": [type(self.model).__name__]}
        return UniterConfig.from_dict(self.model.config.to_dict() | fields)

    @property
    def task(self) -> str:
        """Return the name of the model's task in `TASKS`, or "pretraining"."""
        return task_name(self.model.config)

    def __call__(
        self,
        image: Images | None = None,
        text: str | None = None,
        boxes: ArrayLike | None = None,
        top: int = TOP,
        **more: Any,
    ) -> Prediction:
        """Return the `top` answers for one example.

        Args:
            image: a path, bytes, a PIL image or `Regions`. For NLVR2, a pair of them.
            boxes: [n, 4] as x1, y1, x2, y2 in pixels, instead of those that the detector finds.
            more: for VCR, `answer_choices` and perhaps `rationale_choices`. For a fusion of ready
                vectors, `vectors` by name.
        """
        return self.batch([{"image": image, "text": text, "boxes": boxes} | more], top)[0]

    def batch(
        self, examples: Sequence[Example] | Any, top: int = TOP, **options: Any
    ) -> list[Prediction]:
        """Predict each example: a dict of the arguments of a single call, or a table's row.

        Args:
            options: for a table such as a DataFrame, those of `predict_table`, such as `images`.
        """
        if isinstance(examples, Sequence) and not isinstance(examples, str) and not options:
            return list(self.predictions(self.open(examples), top)) if examples else []
        from uniter.inference.table_inputs import open_rows

        check_top(top)
        with open_rows(examples, self.model.config, self.processor, **options) as (task, _):
            return list(self.predictions(task, top))

    def embed(self, images: Images | None = None, texts: Any = None) -> np.ndarray:
        """Return unit vectors [rows, width] of images, of texts, or of pairs if given both.

        One image goes with each of several texts, and one text with each of several images.
        """
        from uniter.inference.embed import embed

        return embed(self, images, texts)

    def open(self, examples: Sequence[Example]) -> Task:
        """Open the model's task on these examples, with their regions in `task.corpus.store`."""
        processor = self.processor
        return open_examples(self.model.config, examples, processor.encoder, processor.finder)

    def inputs(self, task: Task, examples: np.ndarray | None = None) -> Inputs:
        """Return the arguments of the model's `forward` on its device, by default for all."""
        examples = np.arange(len(task.corpus)) if examples is None else examples
        return Inputs.from_sequences(task.sequences(examples)).to(self.model.device)

    def predictions(self, task: Task, top: int = TOP) -> Iterator[Prediction]:
        """Yield the predictions in the order in which the examples were given."""
        check_top(top)
        order = task.corpus.rows.argsort()
        for start in range(0, len(order), SORTED_EXAMPLES):
            examples = order[start : start + SORTED_EXAMPLES]
            predictions: dict[int, Prediction] = {}
            with self.fast_paths(len(order)):
                batches = self._batches(task, examples)
                for batch, answers in zip(batches, self._answers(task, batches, top), strict=True):
                    predictions.update(zip(batch, answers, strict=True))
            yield from (predictions[example] for example in examples)

    def _answers(self, task: Task, batches: list[np.ndarray], top: int) -> list[list[Prediction]]:
        """Predict each batch. An export takes one on each thread, if there are enough."""

        @torch.inference_mode()
        def answer(model: Any, batch: np.ndarray) -> list[Prediction]:
            with reading:  # Stores and text towers are not made for several threads.
                inputs = dict(self.inputs(task, batch))
            return task.predict(model, inputs, batch, top)

        model, reading = self.model, Lock()
        if not (isinstance(model, OnnxModel) and 1 < model.threads <= len(batches)):
            return [answer(model, batch) for batch in batches]
        with ThreadPoolExecutor(model.threads) as pool:
            return list(pool.map(partial(answer, model.single_threaded), batches))

    @contextmanager
    def fast_paths(self, examples: int) -> Iterator[None]:
        """Use the kernels for a job of this size if they pass, and leave the model as it was."""
        model: Any = self.model
        is_wanted = examples >= KERNEL_EXAMPLES if self.kernels is None else self.kernels
        # The kernels read the layers' weights, and would miss an adapter that is not merged.
        is_plain = isinstance(model, UniterPreTrainedModel) and not hasattr(model, "peft_config")
        if not (is_wanted and is_plain and self._kernels_pass(model.device, model.dtype)):
            yield
            return
        encoder_of(model).use_kernels()
        try:
            yield
        finally:
            encoder_of(model).use_kernels(False)

    def _kernels_pass(self, device: torch.device, dtype: torch.dtype) -> bool:
        if (device, dtype) not in self._verdicts:
            self._verdicts[device, dtype] = kernels_can_score(self.model.config, device, dtype)
        return self._verdicts[device, dtype]

    def _batches(self, task: Task, examples: np.ndarray) -> list[np.ndarray]:
        """Cut the examples into even batches of like lengths, so that little is padding."""
        lengths = task.sequences(examples).lengths.clip(min=MIN_TOKENS)
        lengths = lengths.reshape(len(examples), -1).sum(1)
        order = lengths.argsort(kind="stable")
        on_cpu, ends = self.model.device.type == "cpu", lengths[order].cumsum()
        count = -(-ends[-1] // (self.cpu_tokens if on_cpu else GPU_TOKENS_PER_BATCH))
        numbers = (ends - 1) * count // ends[-1]
        return np.split(examples[order], np.flatnonzero(np.diff(numbers)) + 1)


def check_new_folder(folder: str | os.PathLike) -> None:
    if Path(folder).is_file() or (Path(folder).exists() and any(Path(folder).iterdir())):
        raise UniterError(f"{folder} is not empty. Name a new folder.")


def check_top(top: int) -> None:
    if top < 1:
        raise UniterError(f"Cannot give the top {top}. Ask for 1 or more.")
