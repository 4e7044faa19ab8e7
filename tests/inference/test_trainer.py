"""The processor's standard arguments, and transformers' Trainer with its default arguments."""

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import (
    MODEL_FOR_AUDIO_TOKENIZATION_MAPPING,
    AutoProcessor,
    BertTokenizer,
    Trainer,
    TrainingArguments,
)

from tests.model.tiny import SOUND, WIDTH, WORDS, inputs_for, tiny
from uniter import UniterProcessor
from uniter.data.store import Regions
from uniter.errors import UniterError
from uniter.extract.decode import decode_image
from uniter.train.checkpoints import Saver

TEXTS = [" ".join(map(str, range(n, 2 * n))) for n in (1, 5, 2, 7, 3)]
RNG = np.random.default_rng(0)
IMAGES = [Regions(RNG.random((n, WIDTH)), RNG.random((n, 4)), (9, 9)) for n in (4, 1, 6, 2, 3)]
SOUNDS = [{"sound": RNG.random((n, 2))} for n in (1, 3, 2, 4, 2)]


def processor_for(model):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *map(str, range(WORDS - 5))]
    tokenizer = BertTokenizer(vocab={word: i for i, word in enumerate(words)})
    processor = UniterProcessor(model.config, tokenizer if model.config.has_encoder else None)
    towers = {"tower:siglip": lambda texts: np.float32([[len(text) / 9] * WIDTH for text in texts])}
    processor.finder.text_embedders = towers if model.config.text_towers else {}
    return processor


@pytest.mark.parametrize(
    "options",
    [
        {"padding": True, "truncation": True},
        {"padding": "longest", "truncation": True, "max_length": 5},
        {"padding": "max_length", "truncation": True, "max_length": 6},
        {"padding": "max_length", "max_length": 12},
        {"padding": True, "truncation": False, "max_length": 5},
    ],
)
@pytest.mark.parametrize("kind", ["pt", "np"])
def test_text_is_padded_and_cut_as_the_tokenizer_does(options, kind):
    processor = processor_for(tiny("vqa"))
    ours = processor(images=IMAGES, text=np.array(TEXTS), return_tensors=kind, **options)
    theirs = processor.tokenizer(TEXTS, return_tensors=kind, **options)
    assert {type(values) for values in ours.values()} == {type(theirs.input_ids)}
    for name in ("input_ids", "attention_mask"):
        assert ours[name].tolist() == theirs[name].tolist()
    assert processor.batch_decode(ours.input_ids, skip_special_tokens=True)[0] == TEXTS[0]


def test_casting_inputs_and_bad_arguments():
    processor = processor_for(tiny("probe"))
    inputs = processor(IMAGES, TEXTS).to("cpu", torch.bfloat16)
    assert inputs.input_ids.dtype == torch.long
    assert inputs.region_features.dtype == inputs.vectors["tower:siglip"].dtype == torch.bfloat16
    for bad in {"padding": "left"}, {"return_tensors": "tf"}, {"max_length": 2}, {"stride": 2}:
        with pytest.raises(UniterError, match=next(iter(bad))):
            processor(IMAGES, TEXTS, **bad)
    with pytest.raises(UniterError, match="label is not an array of numbers"):
        processor.pad([{"input_ids": [2, 3], "label": "cat"}])


def test_vqa_takes_the_numbers_of_answers_as_labels():
    inputs, numbers = inputs_for(model := tiny("vqa")), torch.tensor([2, 0, 1, 2])
    assert (
        model(**inputs, labels=numbers).loss == model(**inputs, labels=torch.eye(3)[numbers]).loss
    )


def test_arrays_and_tensors_are_images():
    pixels = RNG.integers(256, size=(5, 7, 3), dtype=np.uint8)
    planes = torch.from_numpy(pixels).permute(2, 0, 1)
    for image in pixels, pixels.astype(int), pixels / 255, planes, (planes / 255).requires_grad_():
        assert np.array_equal(decode_image(image), pixels)
    assert decode_image(pixels[..., 0]) == decode_image(Image.fromarray(pixels[..., 0]))
    for image in pixels / 127 - 1, pixels.ravel(), np.zeros((5, 7, 9)), np.full((5, 7), np.nan):
        with pytest.raises(UniterError, match="not normalised"):
            decode_image(image)


def test_auto_processor_says_what_to_import(tmp_path, monkeypatch):
    model = tiny("vqa")
    Saver(model, processor_for(model).tokenizer).write(tmp_path, model.state_dict())
    assert AutoProcessor.from_pretrained(tmp_path).config.feature_size == WIDTH
    monkeypatch.setattr(MODEL_FOR_AUDIO_TOKENIZATION_MAPPING, "_extra_content", {})
    with pytest.raises(ValueError, match="run `import uniter` first"):
        AutoProcessor.from_pretrained(tmp_path)


VECTORS_ONLY = {"name": "linear_sum", "states": None, "vectors": SOUND}
# The kind of model, its config, what the processor gets of example i, and that example's label.
CASES = {
    "classification": ("classification", {}, lambda i: {}, lambda i: i % 3),
    "probe": ("probe", {}, lambda i: {}, lambda i: i % 3),
    "vqa": ("vqa", {}, lambda i: {}, lambda i: [i / 4, 0.0, 1.0]),
    "referring": ("referring", {}, lambda i: {}, lambda i: 0),
    "fusion": (
        "classification",
        {"task": {"name": "classification"}, "fusion": {"name": "gmu", "vectors": SOUND}},
        lambda i: {"vectors": SOUNDS[i]},
        lambda i: i % 3,
    ),
    "vectors": (
        "classification",
        {"task": {"name": "classification"}, "fusion": VECTORS_ONLY},
        lambda i: {"images": None, "text": None, "vectors": SOUNDS[i]},
        lambda i: i % 3,
    ),
    "nlvr2": (
        "nlvr2",
        {"task": {"name": "nlvr2"}, "num_labels": 2},
        lambda i: {"images": (IMAGES[i], IMAGES[i - 1])},
        lambda i: i % 2,
    ),
    "vcr": (
        "vcr",
        {"task": {"name": "vcr"}, "vocab_size": WORDS + 81},
        lambda i: {"answer_choices": TEXTS[:4]},
        lambda i: [0, 1, 0, 0],
    ),
    "retrieval": ("retrieval", {}, lambda i: {"images": IMAGES[:3]}, lambda i: [1, 0, 0]),
}


@pytest.mark.parametrize("case", CASES)
def test_trainer_trains_and_predicts_examples_of_different_lengths(case, tmp_path):
    datasets = pytest.importorskip("datasets")
    kind, fields, arguments, label = CASES[case]
    processor = processor_for(model := tiny(kind, **fields))

    def encode(i, **options):
        return processor(**{"images": IMAGES[i], "text": TEXTS[i]} | arguments(i), **options)

    data = datasets.Dataset.from_dict({"i": range(5), "label": list(map(label, range(5)))})
    if case == "probe":
        data = data.map(lambda _: processor(IMAGES, TEXTS, return_tensors=None), batched=True)
    elif case == "vqa":
        data = data.map(lambda _: processor(IMAGES, TEXTS), batched=True).with_format("torch")
    elif case == "retrieval" or not fields:
        data = data.map(lambda row: encode(row["i"]))
    else:
        data = data.map(lambda row: encode(row["i"], return_tensors=None))
    trainer = Trainer(
        model, TrainingArguments(tmp_path), train_dataset=data, processing_class=processor
    )
    before = trainer.evaluate(data)["eval_loss"]
    trainer.train()
    predicted = trainer.predict(data)
    assert predicted.metrics["test_loss"] != before
    assert len(predicted.predictions) == len(predicted.label_ids) == 5
    for i, logits in enumerate(predicted.predictions):
        alone = model.cpu()(**encode(i)).logits.detach().flatten()
        np.testing.assert_allclose(logits.ravel()[: len(alone)], alone, atol=1e-3)
