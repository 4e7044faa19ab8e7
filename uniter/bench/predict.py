"""The speed of prediction from ready features, beside transformers' `BertEncoder` at its best."""

from collections.abc import Sequence
from itertools import batched, cycle
from typing import Any

import torch

from uniter.bench.generated import ANSWERS
from uniter.bench.throughput import BASELINES, with_padded_encoder
from uniter.bench.timing import Stepper, compare_speeds
from uniter.bench.workload import Options, generated_run
from uniter.inference.examples import Example
from uniter.inference.export import export
from uniter.inference.exported import require_extra
from uniter.inference.predictor import Predictor
from uniter.inference.processor import UniterProcessor
from uniter.ops.devices import DTYPES

EXAMPLES = 64
STEPS = {1: 16, EXAMPLES: 1}  # the batches in a timed pass, for each size of batch
BASELINE_TOKENS = 1024  # in a part of a batch on a CPU, at which the baselines are fastest
EXPORTS = {"uniter-onnx": False, "uniter-int8": True}  # whether each is in 8 bits


def bench_predict(model: str, repeats: int) -> dict[str, Any]:
    """Time whole calls of a `Predictor` for VQA, from texts and regions to ranked answers.

    A baseline differs only in its encoder. It too gets each batch sorted by length, and on a CPU
    cut into parts that have little padding. It runs in bf16 too wherever that is not emulated.
    """
    if not torch.cuda.is_available():
        require_extra("onnx", "onnxscript", "onnxruntime")
    task = {"name": "vqa", "min_answer_count": 1}
    sizes = {"images": EXAMPLES, "captions_per_image": -(-ANSWERS // EXAMPLES), "num_classes": 0}
    with generated_run(Options(model, "paper", repeats, []), task, **sizes) as run:
        folder, device = run.config.output, run.world.device
        processor = UniterProcessor(run.model.config, run.plan.train.corpus.encoder.tokenizer)
        Predictor(run.model, processor).save_pretrained(folder)
        ours = {"uniter": Predictor.from_pretrained(folder)}
        baselines = {}
        for precision in dict.fromkeys(["fp32", run.world.precision]):
            suffix = "" if precision == "fp32" else f"-{precision}"
            if suffix and device.type == "cpu":
                ours[f"uniter{suffix}"] = Predictor.from_pretrained(folder, precision=precision)
            for name, compiled in BASELINES.items():
                padded = with_padded_encoder(run.model).to(device, DTYPES[precision])
                if compiled:
                    padded.uniter.encoder.compile_blocks()
                baselines[name + suffix] = Predictor(padded, processor, kernels=False)
                baselines[name + suffix].cpu_tokens = BASELINE_TOKENS
        for name, int8 in EXPORTS.items() if device.type == "cpu" else ():
            export(folder, folder.with_name(name), int8)
            ours[name] = Predictor.from_pretrained(folder.with_name(name))

        examples, results = _examples(run.plan.train), {}
        for size, steps in STEPS.items():
            batches = list(batched(examples, size))[:steps]
            timed, rivals = (
                {name: _predict(predictor, batches) for name, predictor in group.items()}
                for group in (ours, baselines)
            )
            results[str(size)] = compare_speeds(timed, rivals, "examples", steps, repeats, device)
    return {key: results["1"][key] for key in ("device", "threads", "torch")} | {
        "model": model,
        **{
            key: {size: result[key] for size, result in results.items()}
            for key in ("examples_per_second", "range", "speedups")
        },
    }


def _examples(task: Any) -> list[Example]:
    """Return a question about each image, with its regions in memory."""
    corpus = task.corpus
    [store], firsts = corpus.store.stores, corpus.first_examples
    pairs = zip(corpus.images[firsts, 0].tolist(), task.values("text", firsts), strict=True)
    return [{"image": store[image], "text": text} for image, text in pairs]


def _predict(predictor: Predictor, batches: Sequence[Sequence[Example]]) -> Stepper:
    for batch in cycle(batches):
        yield len(predictor.batch(batch))
