"""Retrieval's negatives, its loss, and its scores over all pairs."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.runs import finetune
from uniter.batch import to_device
from uniter.data.examples import write_examples
from uniter.data.packing import Packer
from uniter.metrics.scores import recalls
from uniter.tasks.finetuning.task import FinetuningPlan
from uniter.tasks.retrieval_model import AllPairs
from uniter.train.engine import World


def test_all_pairs_equal_single_pairs_and_resume(build, tmp_path):
    model, _, run, _ = build("retrieval", "tokens_per_pack=300")
    task, runner = run.validation, World().runner(model)
    pairs = AllPairs(task.corpus, runner, task.sharding)
    scores = pairs.scores(tmp_path)
    shown, texts = np.meshgrid(
        task.corpus.first_examples, np.arange(len(task.corpus)), indexing="ij"
    )
    expected = task.joint_scores(runner, texts.ravel(), shown.ravel())
    np.testing.assert_allclose(scores.ravel(), expected, atol=1e-5)

    (tmp_path / "16.npy").unlink()
    embedded = []
    model.uniter.img_embeddings.register_forward_hook(lambda *_: embedded.append(1))
    np.testing.assert_array_equal(pairs.scores(tmp_path), scores)
    assert len(embedded) == 16


def test_negatives_are_never_true_pairs_and_mining_keeps_the_hardest(build):
    model, *_, task = build(
        "retrieval", "task.candidates=20", "task.negatives=2", "examples_per_step=5"
    )
    runner, anchors = World().runner(model), np.arange(0, 50, 10)
    step = task.step(anchors, np.random.default_rng(0), Packer("", {"": 1}, task.sharding))
    wrong, true = task.negatives(anchors, 20, np.random.default_rng(0)), anchors.repeat(20)
    pairs = (true, wrong[:, 0].ravel()), (wrong[:, 1].ravel(), true)
    offered = np.stack([task.joint_scores(runner, *pair).reshape(5, 20) for pair in pairs], axis=1)
    [pack] = to_device(step.then(runner).packs, model.device)
    logits = runner.call("logits", runner.call("embed", pack.batch))
    kept = logits.view(5, 5)[:, 1:].cpu().numpy()
    np.testing.assert_allclose(kept.reshape(5, 2, 2), -np.sort(-offered)[..., :2], atol=1e-5)

    examples, images = np.arange(len(task.corpus)), task.corpus.images[:, 0]
    negatives = task.negatives(examples, 200, np.random.default_rng(0))
    assert (images[negatives] != images[:, None, None]).all()
    assert len(np.unique(negatives[:, 1])) == len(examples)


def test_the_triplet_loss(build):
    model, *_ = build("retrieval")
    scores = torch.tensor([0.6, 0.5, 0.1]).logit()[:, None]
    assert model.losses(scores, torch.tensor([[1, 0, 0]])).item() == pytest.approx(0.05)


@given(st.integers(2, 14), st.integers(0, 99))
def test_recall_agrees_with_sorting(images, seed):
    rng = np.random.default_rng(seed)
    owners = np.concatenate([np.arange(images), rng.integers(images, size=20)])
    scores = rng.random((images, len(owners)))
    recall = recalls(scores, owners)
    for k in (1, 5, 10):
        by_caption = [owner in np.argsort(-scores[:, c])[:k] for c, owner in enumerate(owners)]
        by_image = [image in owners[np.argsort(-row)[:k]] for image, row in enumerate(scores)]
        assert recall[f"image_r@{k}"] == pytest.approx(np.mean(by_caption))
        assert recall[f"text_r@{k}"] == pytest.approx(np.mean(by_image))


@pytest.mark.parametrize("value", [0.0, np.nan])
def test_a_model_that_cannot_tell_recalls_nothing(value):
    assert recalls(np.full((20, 20), value), np.arange(20))["mean_recall"] == 0


@pytest.mark.parametrize(
    "kind", ["task.candidates=0", "task.candidates=2", "task.contrastive=true"]
)
@pytest.mark.parametrize(
    ("training", "validation", "sample"), [(1, 2, 400), (2, 1, 400), (2, 2, 1)]
)
def test_one_image_is_refused_before_the_first_step(
    problems, tmp_path, capsys, monkeypatch, kind, training, validation, sample
):
    splits = ["train"] * training + ["val"] * validation
    rows = [
        {"id": f"{image}-{text}", "text": text, "images": [f"{image}.jpg"], "split": split}
        for image, split in enumerate(splits)
        for text in ("red", "blue")
    ]
    write_examples(tmp_path / "table", rows)
    monkeypatch.setattr(FinetuningPlan, "step", lambda *_: pytest.fail("A step was loaded."))
    settings = [f"data.examples={tmp_path}/table", f"task.validation_images={sample}", kind]
    assert finetune(problems.config("retrieval"), tmp_path / "run", *settings) == 1
    assert "has only one image" in capsys.readouterr().err
