"""A model that `uniter export` wrote, which runs on onnxruntime in the place of torch's."""

import os
from collections.abc import Collection, Mapping
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from uniter.batch import Vectors
from uniter.errors import ExportedModelError, UniterError
from uniter.inference.examples import task_class
from uniter.model.config import UniterConfig
from uniter.model.padding import PaddedInputs
from uniter.tasks.finetuning.model import TaskOutput
from uniter.tasks.pretraining_model import PreTrainingOutput, UniterForPreTraining

FILE = "model.onnx"
VECTORS, MASKS = "vectors/", "masks/"  # before a ready vector's name, in the graph's inputs
# Each kind of type id, the mask of its real positions, and its default.
TYPE_IDS = {"token_type_ids": ("attention_mask", 0), "region_type_ids": ("region_mask", 1)}
# A batch's tokens times the model's width. Small batches have little padding.
STATES_PER_BATCH = 256 * 768
SESSION_SETTINGS = {
    "session.load_model_format": "ONNX",
    # A graph can name other files as its weights. It finds none in this, which is no folder.
    "session.model_external_initializers_file_folder_path": os.devnull,
    "session.force_spinning_stop": "1",  # after each call, to leave the cores to the detector
}


class OnnxModel:
    """An export, with as much of a model's interface as prediction needs. It runs on the CPU."""

    device = torch.device("cpu")

    def __init__(self, file: Path, config: UniterConfig) -> None:
        self.file, self.config = file, config
        self.batch_tokens = STATES_PER_BATCH // config.hidden_size
        require_extra("onnxruntime")
        self._open(torch.get_num_threads())
        self._names = {argument.name for argument in self._session.get_inputs()}
        with torch.device("meta"):  # Its class says how to read the logits.
            self._head: Any = task_class(config).model_class(config)

    def _open(self, threads: int) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self.threads = threads
        options.log_severity_level = 4  # Its errors come as exceptions too.
        for setting in SESSION_SETTINGS.items():
            options.add_session_config_entry(*setting)
        try:
            self._session = onnxruntime.InferenceSession(
                self.file.read_bytes(), options, ["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:  # onnxruntime's have no base of their own
            self._refuse(error)
        self._session._model_bytes = None  # a second copy of the weights

    @cached_property
    def single_threaded(self) -> Self:
        """Return a copy, with weights of its own, that many threads can call side by side.

        That is faster than all threads on one batch, which wait for each other at every operator.
        """
        model = object.__new__(type(self))
        vars(model).update(vars(self))
        model._open(threads=1)
        return model

    def __call__(self, **inputs: Any) -> TaskOutput | PreTrainingOutput:
        """Return the logits. A pretrained model's "mlm" are those at the mask tokens."""
        if isinstance(self._head, UniterForPreTraining):
            inputs.pop("labels", None)  # with which torch's model is told where the masks are
        feed = graph_inputs(inputs, self._names)
        if feed.keys() != self._names:
            takes, has = (", ".join(sorted(names)) for names in (self._names, feed))
            raise UniterError(f"{self.file} takes {takes}, but was given {has}.")
        if self.config.has_encoder:
            PaddedInputs.pack(self.config, **inputs)  # for its checks, which a graph cannot make
        try:
            arrays = self._session.run(None, {name: t.numpy() for name, t in feed.items()})
        except Exception as error:
            self._refuse(error)
        logits, *words = map(torch.from_numpy, arrays)
        if words:
            return PreTrainingOutput(logits={"itm": logits, "mlm": words[0]})
        return TaskOutput(logits=logits)

    def match_logits(self, **inputs: Any) -> Tensor:
        return type(self._head).match_logits(self, **inputs)

    def eval(self) -> Self:
        return self

    def __getattr__(self, name: str) -> Any:
        if name in ("link", "summarise", "is_contrastive", "itc_output"):  # for `Task.predict`
            return getattr(self._head, name)
        raise ExportedModelError(vars(self).get("file"))

    def _refuse(self, error: Exception) -> NoReturn:
        cause = str(error).strip().partition("\n")[0]
        raise UniterError(
            f"onnxruntime cannot run {self.file} ({cause}). It must be whole, hold its own weights "
            "and belong to its config. Export the model again."
        ) from error


def graph_inputs(inputs: Mapping[str, Any], needed: Collection[str] = ()) -> dict[str, Tensor]:
    """Name the arguments of `forward` as a graph does, in float32 and int64.

    Type ids that are all the default are left out, unless they are `needed`.
    """
    tensors = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
    for name, (mask, default) in TYPE_IDS.items():
        may_go = {name, mask} <= tensors.keys() and name not in needed
        if may_go and (tensors[name][tensors[mask].bool()] == default).all():
            del tensors[name]
    for name, values in (inputs.get("vectors") or {}).items():
        vectors = Vectors.of(values)
        tensors |= {VECTORS + name: vectors.values, MASKS + name: vectors.mask}
    return {name: t.float() if t.is_floating_point() else t.long() for name, t in tensors.items()}


def require_extra(*libraries: str) -> None:
    """Say how to install these libraries if one is absent. Call this before importing them."""
    if absent := [name for name in libraries if not find_spec(name)]:
        raise UniterError(
            f"ONNX models need {absent[0]}. Install the extra: pip install 'uniter-vl[onnx]'."
        )
    # Otherwise, onnxruntime reports its use to its makers.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
