"""Models that start from a baseline: the linear probe, and a backbone's own similarity."""

import json
import shutil

import numpy as np
import pytest
import torch
from scipy import sparse
from sklearn.linear_model import LogisticRegression

from tests.forks import finish, on_cpu
from tests.inference.predict.test_tasks import rows_of
from tests.runs import assert_same_run, finetune, interrupted_copy, log_lines, weights
from tests.tasks.problems import COLOURS, KINDS
from uniter import PhotoSearch, Predictor, UniterForClassification
from uniter.analysis.analyse import analyse
from uniter.data.store import FeatureStore, StoreWriter
from uniter.extract.detectors.text_vectors import TextEmbedder
from uniter.train import probe
from uniter.train.evaluate import evaluate

PROBE = ["probe={sentence_encoder: null}", "steps=4", "examples_per_step=8", "log_every=1"]
SIGLIP = {"name": "siglip", "weights": "google/siglip2-base-patch16-224"}


@pytest.fixture
def aligned(problems, tmp_path, monkeypatch):
    """The problems' features as a store of SigLIP's, with a text tower aligned to them."""

    def encode(self, texts):
        counts = [[text.split().count(word) for word in COLOURS + KINDS] for text in texts]
        return torch.nn.functional.normalize(torch.tensor(counts) + 1e-3).numpy()

    monkeypatch.setattr(TextEmbedder, "width", 9)
    monkeypatch.setattr(TextEmbedder, "_encode", encode)
    monkeypatch.setenv("UNITER_CACHE", str(tmp_path / "cache"))
    store = FeatureStore(problems.folder / "features")
    with StoreWriter(
        tmp_path / "aligned", store.manifest.model_copy(update={"detector": SIGLIP})
    ) as out:
        for row, key in enumerate(store.keys.to_pylist()):
            out.add(key, store[row])
    return tmp_path / "aligned"


def test_the_fit_is_scikit_learns_logistic_regression(monkeypatch):
    monkeypatch.setattr(probe, "ITERATIONS", 300)
    rng = np.random.default_rng(0)
    words = sparse.csr_array(rng.random((80, 6)) < 0.3, dtype=np.float32)
    image, labels = torch.tensor(rng.normal(5, 2, (80, 4))).float(), rng.integers(3, size=80)

    def loss(outputs, rows):
        return torch.nn.functional.cross_entropy(
            outputs, torch.tensor(labels[rows]), reduction="sum"
        )

    problem = probe.ProbeProblem(words, {"image": image}, {}, 3, loss, torch.device("cpu"))
    problem.fit(np.arange(80), strength=2.0)
    fitted = torch.nn.ParameterDict(
        {"sparse": torch.zeros(6, 3), "dense": torch.zeros(4, 3), "bias": torch.zeros(3)}
    )
    problem.write_to(fitted)
    ours = torch.tensor(words.toarray()) @ fitted.sparse + image @ fitted.dense + fitted.bias

    scaled = image * probe.LENGTHS["image"] / image.var(0, correction=0).sum().sqrt()
    inputs = np.hstack([words.toarray(), scaled])
    expected = LogisticRegression(alpha=1 / 2.0, tol=1e-8, max_iter=2000).fit(inputs, labels)
    np.testing.assert_allclose(ours.softmax(1).detach(), expected.predict_proba(inputs), atol=2e-3)


@pytest.mark.parametrize(
    "task, metric, sign, bound",
    [
        ("vqa", "accuracy", 1, 0.95),
        ("snli-ve", "accuracy", 1, 0.95),
        ("multilabel", "micro_f1", 1, 0.9),
        ("regression", "mae", -1, -150),
    ],
)
def test_training_cannot_end_worse_than_the_probe(problems, tmp_path, task, metric, sign, bound):
    assert finetune(problems.config(task), tmp_path, *PROBE, "optimizer.learning_rate=30") == 0
    start, end = log_lines(tmp_path, "validation")
    name = f"{task}/{metric}"
    assert start["step"] == 0 and sign * start[name] > max(bound, sign * end[name])
    data = problems.folder / task, problems.folder / "features"
    assert evaluate(tmp_path / "model", *data, "val", precision="fp32")[metric] == pytest.approx(
        start[name]
    )


def test_a_saved_model_is_whole_and_every_way_to_it_agrees(problems, aligned, tmp_path):
    run, table = tmp_path / "run", problems.folder / "snli-ve"
    settings = [*PROBE, "probe={}", f"data.features={aligned}", "data.validation_split=null"]
    assert finetune(problems.config("snli-ve"), run, *settings, "task.name=classification") == 0
    model = shutil.move(run / "model", tmp_path / "moved")
    evaluate(model, table, aligned, out=tmp_path, precision="fp32")
    expected = [json.loads(line)["score"] for line in (tmp_path / "predictions.jsonl").open()]
    assert analyse(model, table, aligned, count=4)["interactions"]["modalities"] == [
        "text",
        "image",
    ]
    shutil.rmtree(tmp_path / "cache")

    predictor, [_, examples] = Predictor.from_pretrained(model), rows_of(problems, "snli-ve")
    assert [tower["name"] for tower in predictor.model.config.text_towers] == ["siglip", "sentence"]
    scores = [answers[0]["score"] for answers in predictor.batch(examples)]
    assert scores == pytest.approx(expected[: len(scores)], abs=1e-5)
    images, texts = [row["image"][0] for row in examples], [row["text"] for row in examples]
    logits = UniterForClassification.from_pretrained(model)(
        **predictor.processor(images, texts)
    ).logits
    assert not any(weight.requires_grad for weight in predictor.model.probe.parameters())
    assert logits.softmax(1).amax(1).tolist() == pytest.approx(scores, abs=1e-5)


def test_the_network_learns_the_rest_and_resumes(problems, tmp_path):
    config, settings = (
        problems.config("classification"),
        [*PROBE, "save_every=2", "data.validation_split=null"],
    )
    assert finetune(config, tmp_path / "a", *settings) == 0
    assert weights(tmp_path / "a")["classifier.3.weight"].any()
    resumed = interrupted_copy(tmp_path / "a", tmp_path / "b", step=2)
    assert finetune(config, resumed, *settings) == 0
    torch.testing.assert_close(weights(resumed), weights(tmp_path / "a"))


@on_cpu
@pytest.mark.slow
def test_two_ranks_under_zero_3_equal_one(problems, tmp_path):
    config, settings = problems.config("classification"), [*PROBE, "optimizer.eps=1e-4"]
    assert finetune(config, tmp_path / "one", *settings) == 0
    finish("finetune", config, tmp_path / "two", *settings, "deepspeed=zero3", ranks=2)
    assert_same_run(tmp_path / "two", tmp_path / "one", tolerance=1e-4)


def test_retrieval_starts_as_the_backbones_cosine(problems, aligned, tmp_path):
    settings = [*PROBE, f"data.features={aligned}", "task.contrastive=true", "steps=1"]
    assert (
        finetune(
            problems.config("retrieval"),
            tmp_path / "run",
            *settings,
            "optimizer.learning_rate=1e-12",
        )
        == 0
    )
    store, [text] = FeatureStore(aligned), TextEmbedder(SIGLIP).embed(["red cat"])
    regions = [store[row] for row in range(len(store))]
    areas = [(image.boxes[:, 2:] - image.boxes[:, :2]).prod(1) for image in regions]
    largest = np.array([r.features[a.argmax()] for r, a in zip(regions, areas, strict=True)], float)
    cosines = largest @ text / np.linalg.norm(largest, axis=1)
    hits = PhotoSearch(tmp_path / "run" / "model", aligned)("red cat").hits
    assert [hit["score"] for hit in hits] == pytest.approx(100 * np.sort(cosines)[:-6:-1], abs=1e-3)


@pytest.mark.parametrize(
    "task, override, message",
    [
        ("nlvr2", "seed=0", "a task of one image"),
        ("retrieval", "task.contrastive=true", "--detector siglip"),
        ("vqa", "probe.sentence_encoder=somebody/encoder", "well-known publisher"),
    ],
)
def test_what_cannot_have_a_probe_is_refused(problems, tmp_path, capsys, task, override, message):
    assert finetune(problems.config(task), tmp_path, *PROBE, override) == 1
    assert message in capsys.readouterr().err


def test_a_fusion_starts_at_zero_too_and_further_training_keeps_what_was_chosen(problems, tmp_path):
    config, first = problems.config("multilabel"), tmp_path / "first"
    settings = [*PROBE, "fusion.name=linear_sum", "optimizer.learning_rate=1e-12"]
    assert finetune(config, first, *settings, "task.threshold=0.3", "task.default_text=what") == 0
    predictor, image = (
        Predictor.from_pretrained(first / "model"),
        FeatureStore(problems.folder / "features")[0],
    )
    assert predictor.model.fusion([torch.randn(2, 32)] * 2).abs().max() < 1e-8
    assert predictor(image) == predictor(image, "what")

    start = [f"model.checkpoint={first / 'model'}", "model.from_scratch=false", "steps=1"]
    assert finetune(config, tmp_path / "second", *start) == 0
    further = Predictor.from_pretrained(tmp_path / "second" / "model").model
    assert (further.settings["threshold"], further.config.default_text) == (0.3, "what")
    torch.testing.assert_close(further.probe.state_dict(), predictor.model.probe.state_dict())
