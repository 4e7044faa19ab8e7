"""Retrieval with embeddings: their loss, the negatives that they find, and the shortlist."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from tests import forks
from tests.runs import assert_same_run, finetune
from uniter import UniterForImageTextRetrieval
from uniter.errors import UniterError
from uniter.metrics.scores import recalls
from uniter.objectives import itc
from uniter.tasks.retrieval import hard_negatives, rerank
from uniter.train.evaluate import evaluate, open_evaluation

CONTRASTIVE = ["task.contrastive=true", "task.group=16", "task.feature_dropout=0.05"]


@pytest.fixture(scope="module")
def trained(problems, tmp_path_factory):
    """The arguments of `evaluate`."""
    run = tmp_path_factory.mktemp("contrastive")
    assert finetune(problems.config("retrieval"), run, *CONTRASTIVE, "steps=120") == 0
    return run / "model", problems.folder / "retrieval", problems.folder / "features"


def test_the_loss_is_cross_entropy_both_ways_without_an_images_other_captions():
    embeddings = F.normalize(torch.randn(2, 4, 2, 8), dim=3).requires_grad_()
    image_ids = torch.tensor([[0, 1, 2, 3], [5, 6, 5, 7]])
    expected = []
    for (texts, images), ids in zip(embeddings.transpose(1, 2), image_ids, strict=True):
        for i in range(4):
            others = [i, *(ids != ids[i]).nonzero()[:, 0].tolist()]
            both = torch.stack([images[others] @ texts[i], texts[others] @ images[i]])
            expected.append(F.cross_entropy(both / itc.TEMPERATURE, torch.zeros(2).long()))
    results = itc.loss(embeddings, image_ids).flatten(), torch.stack(expected)
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(loss.sum(), embeddings) for loss in results))


def test_negatives_follow_the_softmax_and_are_never_of_the_same_image():
    similarities, owners = np.log(np.arange(1, 17).reshape(4, 4)), np.array([0, 0, 1, 2])
    rng = np.random.default_rng(0)
    drawn = np.stack([hard_negatives(similarities, owners, 1, rng)[..., 0] for _ in range(1000)])
    assert (owners[drawn] != owners[:, None]).all()
    assert (drawn[:, 0, 0] == 3).mean() == pytest.approx(13 / (9 + 13), abs=0.05)
    assert (drawn[:, 3, 1] == 2).mean() == pytest.approx(15 / (13 + 14 + 15), abs=0.05)
    assert sorted(hard_negatives(similarities, owners, 5, rng)[0, 0]) == [-1, -1, -1, 2, 3]


@given(st.integers(1, 6), st.integers(1, 9), st.integers(1, 10), st.integers(0, 99))
def test_a_query_reranks_its_own_shortlist_and_leaves_the_rest_in_order(images, texts, size, seed):
    similarities, joint = np.random.default_rng(seed).normal(size=(2, images, texts))
    for_captions, for_images = rerank(similarities, lambda *pairs: joint[pairs], size)
    queries = (for_captions.T, similarities.T, joint.T), (for_images, similarities, joint)
    for scores, rough, correction in (row for side in queries for row in zip(*side, strict=True)):
        listed, rest = np.split((-rough).argsort(), [size])
        best_first = listed[(-(rough + correction)[listed]).argsort()]
        assert (-scores).argsort().tolist() == [*best_first, *rest]


def test_it_learns_and_says_when_it_used_a_shortlist(trained, caplog):
    with caplog.at_level("INFO", "uniter"):
        everything = evaluate(*trained, precision="fp32", shortlist=0)
        assert "shortlist" not in everything and "shortlist" not in caplog.text
        assert everything["image_r@10"] >= 0.9  # chance is 0.25
        shortlisted = evaluate(*trained, precision="fp32")
    assert shortlisted["shortlist"] == 20 and "shortlist of 20" in caplog.text
    assert shortlisted["mean_recall"] == pytest.approx(everything["mean_recall"], abs=0.02)
    whole = evaluate(*trained, precision="fp32", shortlist=1000)
    assert whole == pytest.approx(everything | {"shortlist": 1000}, abs=0.01)  # twin captions tie


def test_the_public_call_gives_the_scores_that_evaluation_ranks_by(trained):
    saved = open_evaluation(*trained, precision="fp32", shortlist=0)
    corpus, task = saved.task.corpus, saved.task
    scores, _ = task.rankings(saved.world.runner(saved.model))
    assert recalls(scores, corpus.image_numbers)["image_r@10"] >= 0.9

    regions = corpus.store.stores[0][corpus.images[corpus.first_examples[3], 0]]
    text = {"input_ids": torch.from_numpy(corpus.text(np.array([7])).input_ids)[None]}
    image = {
        "region_features": torch.tensor(regions.features)[None],
        "region_boxes": torch.tensor(regions.boxes)[None],
    }
    model = UniterForImageTextRetrieval.from_pretrained(trained[0])
    assert model(**text, **image).logits.item() == pytest.approx(scores[3, 7], abs=1e-3)
    apart = model.get_embeddings(**text)[0], model.get_embeddings(**image)[1]
    torch.testing.assert_close(model.get_embeddings(**text, **image), apart)


def test_only_a_contrastive_model_has_a_shortlist(problems, tmp_path):
    assert finetune(problems.config("retrieval"), tmp_path, "steps=1") == 0
    data = problems.folder / "retrieval", problems.folder / "features"
    with pytest.raises(UniterError, match=r"task\.contrastive=true"):
        evaluate(tmp_path / "model", *data, shortlist=5)


def test_groups_must_fill_a_step(problems, tmp_path, capsys):
    config = problems.config("retrieval")
    assert finetune(config, tmp_path, *CONTRASTIVE, "examples_per_step=40") == 1
    assert "multiple of task.group" in capsys.readouterr().err


@forks.on_cpu
def test_groups_and_negatives_are_the_same_on_two_ranks(problems, tmp_path):
    """Three groups, so that a rank has an empty pack."""
    config = problems.config("retrieval")
    run = ["task.contrastive=true", "task.group=4", "examples_per_step=12", "steps=4"]
    run += ["log_every=1", "optimizer.eps=1e-4", "task.shortlist=3"]
    assert finetune(config, tmp_path / "one", *run) == 0
    forks.finish("finetune", config, tmp_path / "two", *run, ranks=2)
    assert_same_run(tmp_path / "two", tmp_path / "one")
