"""Exporting a model to ONNX, in a folder that a `Predictor` can load."""

import logging
import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from uniter.data.store import Regions
from uniter.errors import ExportedModelError, UniterError
from uniter.files import atomic
from uniter.inference.examples import Example, required_columns, task_class
from uniter.inference.exported import FILE, MASKS, VECTORS, OnnxModel, graph_inputs, require_extra
from uniter.inference.int8 import quantise_encoder
from uniter.inference.predictor import Predictor, check_new_folder
from uniter.tasks.referring import PADDING_SCORE

MAX_BYTES = 2**31 - 2**24  # ONNX's limit for one file, less some room for the graph
# Of the largest logit, if that is above 1. That of int8 only finds a broken export.
TOLERANCE, INT8_TOLERANCE = 1e-4, 0.25
# The number of examples, and the most words, regions and steps of a vector that one has.
TRACED, CALIBRATED, CHECKED = (3, 8), (8, 24), [(1, 1), (5, 13)]


def export(
    model: str | os.PathLike, out: str | os.PathLike, int8: bool = False, **options: Any
) -> float:
    """Write `out/model.onnx` with the model's config and processor, once it agrees with torch.

    Args:
        model: a folder, a hub id, or a `.pt` file of the original code.
        int8: whether the transformer multiplies in 8 bits.
        options: those of `UniterProcessor.from_pretrained`.

    Returns:
        The largest difference from torch's logits, on generated examples of other shapes.
    """
    require_extra("onnx", "onnxscript", "onnxruntime")
    check_new_folder(out)
    predictor = Predictor.from_pretrained(model, "cpu", **options)
    if isinstance(predictor.model, OnnxModel):
        raise ExportedModelError(model)
    graph, config = _Graph(predictor).eval().requires_grad_(False), predictor.model.config
    if int8 and not config.has_encoder:
        raise UniterError(f"{model} has no transformer to run in 8 bits. Leave out --int8.")
    checks = [_sample(predictor, *size) for size in CHECKED]
    expected = [graph(graph_inputs(inputs)) for inputs in checks]
    if int8:
        inputs = graph_inputs(_sample(predictor, *CALIBRATED))
        quantise_encoder(graph.model.uniter, lambda: graph(inputs))
    if (size := sum(t.nbytes for t in (*graph.parameters(), *graph.buffers()))) > MAX_BYTES:
        raise UniterError(
            f"{model} has {size / 2**30:.1f} GiB of weights, and an ONNX file holds 2. "
            + ("Export a smaller model." if int8 else "Try --int8.")
        )

    with atomic(Path(out)) as folder:
        config.save_pretrained(folder)
        predictor.processor.save_pretrained(folder)
        _write(graph, graph_inputs(_sample(predictor, *TRACED)), folder / FILE)
        exported = OnnxModel(folder / FILE, config)
        return max(
            _difference(exported(**inputs).logits, logits, INT8_TOLERANCE if int8 else TOLERANCE)
            for inputs, logits in zip(checks, expected, strict=True)
        )


class _Graph(nn.Module):
    """A model that takes and gives what its export does."""

    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        self.model: Any = predictor.model
        self.is_pretrained = predictor.task == "pretraining"
        self.outputs = ["logits", "mlm_logits"] if self.is_pretrained else ["logits"]
        self.mask_token: Any = getattr(predictor.processor.encoder, "mask", None)

    def forward(self, inputs: dict[str, Tensor]) -> list[Tensor]:
        arguments: dict[str, Any] = {k: v for k, v in inputs.items() if "/" not in k}
        if names := [key.removeprefix(MASKS) for key in inputs if key.startswith(MASKS)]:
            arguments["vectors"] = {n: (inputs[VECTORS + n], inputs[MASKS + n]) for n in names}
        if not self.is_pretrained:
            return [self.model(**arguments).logits]
        encoded = self.model.uniter(**arguments)
        masks = (inputs["input_ids"] == self.mask_token).flatten().nonzero()[:, 0]
        states = encoded.text_states.flatten(0, 1).index_select(0, masks)
        return [self.model.itm_output(encoded.pooler_output), self.model.cls["predictions"](states)]


def _write(graph: _Graph, inputs: dict[str, Tensor], file: Path) -> None:
    from onnxscript import opset20

    def remainder(values: Any, divisor: Any) -> Any:
        """Take a size as the divisor, which the exporter's own translation cannot."""
        return opset20.Mod(values, divisor)

    def axes(name: str) -> dict[int, str]:
        side = "regions" if name.startswith("region") else "text"
        number = list(inputs).index(name.replace(MASKS, VECTORS, 1))
        return {0: "batch", 1: f"steps_{number}" if "/" in name else side}

    # The exporter's notes are about its own workings.
    for library in "torch.onnx", "onnxscript", "onnx_ir":
        logging.getLogger(library).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program: Any = torch.onnx.export(
                graph,
                kwargs={"inputs": inputs},
                input_names=list(inputs),
                output_names=graph.outputs,
                dynamic_shapes={"inputs": {name: axes(name) for name in inputs}},
                opset_version=opset20.version,
                custom_translation_table={torch.ops.aten.remainder.Scalar: remainder},
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UniterError(
            f"torch cannot export this model's head ({cause}). Predict from the model as it is."
        ) from error
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.save(file, external_data=False)


def _sample(predictor: Predictor, count: int, longest: int) -> dict[str, Any]:
    """Return the model's inputs for random examples, which get shorter after the first."""
    config, processor = predictor.model.config, predictor.processor
    required, rng = required_columns(config, ["rationale_choices"]), np.random.default_rng(count)
    images = processor.finder.store_count(1) if required.store_per_image else required.images

    def text(words: int) -> str:
        encoder: Any = processor.encoder
        ending = " [MASK]" if task_class(config).keeps_masks else ""
        return encoder.tokenizer.decode(rng.choice(encoder.words, words)) + ending

    def regions(boxes: int) -> Regions:
        corners = np.sort(rng.random((boxes, 2, 2)), axis=1).reshape(boxes, 4)
        return Regions(rng.normal(size=(boxes, config.feature_size)), corners, np.ones(boxes))

    def example(length: int) -> Example:
        texts = {name: [text(length) for _ in range(n)] for name, n in required.texts.items()}
        vectors = {
            v["name"]: rng.normal(v["mean"], v["deviation"], (length, len(v["mean"])))
            for v in (config.fusion or {}).get("vectors", [])
        }
        return {name: texts[0] if len(texts) == 1 else texts for name, texts in texts.items()} | {
            "image": [regions(length) for _ in range(images)] or None,
            "vectors": vectors or None,
        }

    lengths = np.linspace(longest, 1, count).astype(int)
    return dict(predictor.inputs(predictor.open(list(map(example, lengths)))))


def _difference(logits: Any, expected: list[Tensor], tolerance: float) -> float:
    """Return the largest difference between the export's logits and torch's, if it is tolerable."""
    largest = 0.0
    outputs = logits.values() if isinstance(logits, dict) else [logits]
    for ours, theirs in zip(outputs, expected, strict=True):
        difference = float((ours - theirs).abs().max()) if ours.shape == theirs.shape else np.inf
        if not difference <= tolerance * theirs[theirs != PADDING_SCORE].abs().max().clamp(min=1):
            raise UniterError(
                f"The export's logits differ from torch's by {difference:.2g}, so it was not "
                "written. Check that the weights are finite, and leave out any --int8."
            )
        largest = max(largest, difference)
    return largest
