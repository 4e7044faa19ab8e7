"""The objective of docs/extending.md, run as it is written but on a small model from scratch."""

import json
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
import yaml
from transformers import BertTokenizer

from tests.docs.pages import blocks, run_python
from tests.forks import fork, on_cpu
from tests.runs import log_lines, weights
from uniter import Predictor, UniterForPreTraining
from uniter.bench.generated import SPECIAL_TOKENS
from uniter.data.examples import write_examples
from uniter.data.store import FeatureStore, Manifest, Regions, StoreWriter
from uniter.demo.scenes import Scene
from uniter.objectives import OBJECTIVES
from uniter.train.evaluate import evaluate

CONFIG, PROGRAM, EVALUATION, *_ = (block.text for block in blocks("docs/extending.md"))
RUN = Path("runs/order")
MODEL = RUN / "model"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Work in a folder with the data and the config that the program reads."""
    monkeypatch.chdir(tmp_path)
    rng, rows = np.random.default_rng(0), []
    manifest = Manifest(detector={"name": "generated"}, feature_size=8, num_classes=0)
    with StoreWriter(Path("data/features"), manifest) as store:
        for image in range(60):
            regions = Regions(rng.random((1, 8)), np.array([[0, 0, 1, 1.0]]), np.ones(1), None)
            store.add(f"{image}.jpg", regions)
            shared = {"images": [f"{image}.jpg"], "split": "val" if image < 20 else "train"}
            for text in Scene.random(rng).captions():
                rows.append(shared | {"id": str(len(rows)), "text": text})
    write_examples(Path("data/captions"), rows)

    words = SPECIAL_TOKENS + sorted({word for row in rows for word in row["text"].split()})
    BertTokenizer(vocab={word: i for i, word in enumerate(words)}).save_pretrained("tokenizer")
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    Path("small.json").write_text(json.dumps(sizes | {"intermediate_size": 48}))
    model = {"preset": "small.json", "from_scratch": True, "tokenizer": "tokenizer", "dropout": 0}
    small = {"model": model, "optimizer": {"learning_rate": 3e-3}, "precision": "fp32"}
    Path("order.yaml").write_text(yaml.safe_dump(yaml.safe_load(CONFIG) | small))


def assert_learned_and_saved():
    """Check the run in `RUN`, in a program that has the objective."""
    first, *_, last = log_lines(RUN, "train")
    assert last["mine/word_order/loss"] < first["mine/word_order/loss"] / 2
    assert last["mine/mlm/loss"] < first["mine/mlm/loss"]

    model, saved = UniterForPreTraining.from_pretrained(MODEL), weights(RUN)
    untrained = ["mrfr", "mrc", "mrc_kl", "itm"]
    assert model.config.task == {"objectives": ["word_order"], "untrained": untrained}
    assert torch.equal(model.word_order.weight, saved["word_order.weight"])
    assert torch.equal(model.word_order.bias, saved["word_order.bias"])

    # The run validated the weights in its engine, and `evaluate` reads those in the file.
    scores = evaluate(MODEL, "data/captions", "data/features", split="val", precision="fp32")
    [validation] = log_lines(RUN, "validation")
    loss = validation["mine/word_order/loss"]
    assert scores["val/word_order/loss"] == pytest.approx(loss, rel=1e-3)
    assert scores["val/word_order/accuracy"] > 0.85


def test_it_trains_and_its_model_opens_in_a_program_without_it(caplog):
    assert len(PROGRAM.splitlines()) < 40
    with patch.dict(OBJECTIVES):
        run_python(PROGRAM)
        assert_learned_and_saved()
        expected = evaluate(MODEL, "data/captions", "data/features", split="val")

    caplog.clear()
    predictor = Predictor.from_pretrained(MODEL)
    assert "Unused, as not in this model: word_order" in caplog.text
    [answer] = predictor(FeatureStore("data/features")[0], "one red [MASK]", top=1)
    assert answer["mask"] == 0
    scores = evaluate(MODEL, "data/captions", "data/features", split="val")
    assert scores == {name: score for name, score in expected.items() if "word_order" not in name}


@on_cpu
@pytest.mark.slow
def test_it_trains_on_two_ranks_under_zero_1():
    ended = fork(partial(exec, f"{PROGRAM}\n{EVALUATION}", {"__name__": "manual"}), ranks=2)
    assert ended.statuses == [0, 0], ended.messages
    record = json.loads((RUN / "run.json").read_text())
    assert (record["engine"], record["world_size"], record["zero_stage"]) == ("deepspeed", 2, 1)

    with patch.dict(OBJECTIVES):
        run_python(PROGRAM)  # adds the objective, and finds the run finished
        assert_learned_and_saved()
