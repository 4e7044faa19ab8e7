"""The public Python calls, ready to be timed in a folder where the commands have run."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from uniter.bench.command_inputs import Size
from uniter.data.store import FeatureStore
from uniter.fusion import build_fusion
from uniter.inference.explain import explain
from uniter.inference.predictor import Predictor
from uniter.inference.search import PhotoSearch
from uniter.metrics import vqa_accuracy
from uniter.model.config import UniterConfig
from uniter.model.uniter import UniterModel
from uniter.train.checkpoints import Saver


def python_calls(size: Size) -> Iterator[tuple[str, str, Callable[[], Any]]]:
    """Each call's name, its input in words, and the call."""
    count, facts = size.batch, size.derived()
    batch, text = f"a batch of {count}", facts["text"]
    store = FeatureStore("features")
    images = [store[row] for row in range(count)]
    texts = [f"w{number} w1 w2 w3 w4 w5 w6 w7 w8 w9" for number in range(count)]
    stored = f"{len(store):,} images"
    yield "FeatureStore()", stored, lambda: FeatureStore("features")
    yield "store[row]", stored, lambda: [store[row] for row in range(len(store))]

    load = partial(Predictor.from_pretrained, device="cpu")
    predictor, retriever = load("vqa/model"), load("retrieval/model")
    answers = f"{len(predictor.model.config.labels):,} answers"
    yield "Predictor.from_pretrained", answers, lambda: load("vqa/model")
    examples = [{"image": image, "text": own} for image, own in zip(images, texts, strict=True)]
    yield "UniterProcessor", batch, lambda: predictor.processor(images, texts)
    yield "Predictor", batch, lambda: predictor.batch(examples)
    yield "explain()", f"{facts['words']} words", lambda: explain(predictor, images[0], text)
    search = PhotoSearch(retriever, "features")
    yield "PhotoSearch", stored, lambda: search(text)

    inputs, infer = predictor.processor(images, texts), torch.inference_mode()
    yield "forward, VQA", batch, infer(lambda: predictor.model(**inputs))
    yield "forward, contrastive", batch, infer(lambda: retriever.model(**inputs))
    new = UniterModel(UniterConfig.from_preset(size.model))
    Saver(new, None).write(Path("encoder"), new.state_dict())
    yield "from_pretrained", size.model, lambda: UniterModel.from_pretrained("encoder")
    encoder, one = UniterModel.from_pretrained("encoder"), predictor.processor(images[0], texts[0])
    yield "forward, one example", size.model, infer(lambda: encoder(**one))

    widths = [8 * count] * 3
    fusion, vectors = build_fusion("lmf", widths, 32), [torch.randn(count, w) for w in widths]
    yield "build_fusion", f"LMF, {widths[0]:,} wide", lambda: build_fusion("lmf", widths, 32)
    yield "fusion()", f"{batch}, {widths[0]:,} wide", infer(lambda: fusion(vectors))
    votes = [[f"{n % 50} dogs", "Two dogs.", *["a dog"] * 8] for n in range(facts["examples"])]
    yield (
        "vqa_accuracy",
        f"{len(votes):,} questions",
        lambda: [vqa_accuracy("dog", v) for v in votes],
    )
