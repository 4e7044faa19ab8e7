"""What each task feeds the model, and how it counts."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from tests.tasks.problems import COLUMNS, WORDS
from uniter.batch import to_device
from uniter.data.examples import write_examples
from uniter.metrics.scores import recalls
from uniter.tasks.finetuning.predictions import write_csv
from uniter.tasks.retrieval import all_pairs
from uniter.tasks.steps import Packer
from uniter.tasks.vcr import Vcr
from uniter.train.config import FinetuneConfig, PretrainConfig
from uniter.train.config_file import load_config
from uniter.train.engine import World
from uniter.train.evaluate import evaluate
from uniter.train.finetune import build_finetuning
from uniter.train.pretrain import build_pretraining


@pytest.fixture
def build(problems, tmp_path):
    def build(task, *overrides, rows=None):
        """The model, the tokenizer, the run, and its task on the training split."""
        if rows:
            defaults = {"text": "what", "images": ["0.jpg"], "split": "train"}
            rows = [{"id": str(i), **defaults, **row} for i, row in enumerate(rows)]
            write_examples(tmp_path, rows, {k: v for k, v in COLUMNS.items() if k in rows[0]})
            overrides += (f"data.examples={tmp_path}",)
        config = load_config(FinetuneConfig, problems.config(task), ["output=unused", *overrides])
        model, tokenizer, run = build_finetuning(config, World("fp32"))
        return model.to(World().device), tokenizer, run, run.train

    return build


def test_vqa_targets_follow_the_votes(build):
    votes = ["one"] + ["Two", "2"] + ["cat"] * 3 + ["the dog"] * 4
    rows = [{"answers": votes}, *({"answers": [name]} for name in ("1", "2", "cat", "dog"))]
    *_, task = build("vqa", "task.min_answer_count=1", rows=rows)
    many, single = (
        dict(zip(task.label_names, row, strict=True)) for row in task.labels(np.array([0, 3]))
    )
    assert many == pytest.approx({"1": 0.3, "2": 0.6, "cat": 0.9, "the dog": 1})
    assert single == {"1": 0, "2": 0, "cat": 1, "the dog": 0}


def test_vcr_segments(build):
    _, tokenizer, _, task = build("vcr")
    draft = task.global_batch(np.array([0]), None)
    [answers], [reasons], [true] = (
        task.values(name, np.array([0]))
        for name in ("answer_choices", "rationale_choices", "answer_label")
    )
    first, fifth = (draft.sequences.part(slice(i, i + 1)) for i in (0, 4))
    question = "[CLS] what colour [person_2] [SEP]"
    assert tokenizer.decode(first.input_ids) == f"{question} {answers[0]} [SEP]"
    assert first.token_type_ids.tolist() == [0, 0, 0, 0, 2, 2, 2]
    assert (
        tokenizer.decode(fifth.input_ids) == f"{question} {answers[true]} [SEP] {reasons[0]} [SEP]"
    )
    assert fifth.token_type_ids.tolist() == [0, 0, 0, 0, 2, 2, 3, 3, 3, 3]
    assert first.input_ids[3] == 5 + len(WORDS) + 2
    assert draft.labels.sum() == 2 and draft.labels[0, true] == 1


@pytest.mark.hub
def test_person_tags_have_the_originals_ids():
    tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-cased")
    Vcr.extend_tokenizer(tokenizer)
    assert tokenizer.encode("[person_2] dog")[1:-1] == [28998, tokenizer.vocab["dog"]]


def test_vcr_reads_true_regions_then_detected_ones(build, problems):
    store = problems.folder / "features"
    *_, task = build("vcr", f"data.features=[{store}, {store}]")
    sequences = task.sequences(np.array([0]))
    assert (sequences.region_counts == 2 * len(problems.kinds[2])).all()


def test_vcr_second_stage_masks_each_segment_and_keeps_the_mlm_head(problems, tmp_path):
    def start(table, data_format, **model):
        examples, folder = problems.config(table).with_suffix(""), problems.folder
        data = {"examples": examples, "features": folder / "features", "format": data_format}
        model |= {"tokenizer": str(folder / "tokenizer")}
        config = PretrainConfig(output="unused", steps=1, model=model, data={"vcr": data})
        return build_pretraining(config, World("fp32"))

    preset = str(problems.folder / "model.json")
    first, *_ = start("retrieval", "captions", preset=preset, from_scratch=True)
    torch.nn.init.normal_(first.cls.predictions.bias)
    first.save_pretrained(tmp_path)
    second, _, task = start("vcr", "vcr", checkpoint=str(tmp_path))
    old, new = first.cls.predictions, second.cls.predictions
    assert new.bias.equal(torch.cat([old.bias, torch.zeros(81)]))
    torch.testing.assert_close(new.transform.state_dict(), old.transform.state_dict())

    second.save_pretrained(tmp_path / "second")
    data = problems.folder / "vcr", problems.folder / "features"
    scores = evaluate(tmp_path / "second", *data, tokenizer=str(problems.folder / "tokenizer"))
    assert scores["test/mlm/loss"] > 0

    [pack] = task.sources[0].packer.load(task.sources[0].step(0, 1)).packs
    targets = pack.targets["mlm"]
    assert pack.batch.token_type_ids[:10].tolist() == [0, 0, 0, 0, 2, 2, 3, 3, 3, 3]
    assert set(pack.batch.token_type_ids[targets.rows[targets.real]].tolist()) == {0, 2, 3}


def test_referring_reports_its_ceiling(build):
    boxes = [[0, 0, 100, 100], [100, 0, 100, 100], [110, 0, 100, 100], [0, 150, 40, 40]]
    *_, run, _ = build(
        "referring",
        "data.train_split=some",
        rows=[{"box": boxes[0], "split": "some", "images": ["1.jpg"]}]
        + [{"box": box, "split": "val"} for box in boxes],
    )
    validation = run.validation
    assert validation.scores(np.arange(4), np.zeros((4, 1), int)) == {
        "accuracy": 0.25,
        "ceiling": 0.75,
    }


def test_nlvr2_consistency_groups_by_set_and_sentence(build):
    ids = ["dev-1-0-0", "dev-1-1-0", "dev-1-0-1", "dev-2-0-0"]
    *_, task = build(
        "nlvr2", rows=[{"id": i, "images": ["0.jpg", "1.jpg"], "label": "True"} for i in ids]
    )
    scores = task.scores(np.arange(4), np.eye(2)[[1, 0, 1, 1]])
    assert scores == pytest.approx({"accuracy": 3 / 4, "consistency": 2 / 3})


def pair_scores(model, task, texts, shown):
    """Through the ordinary packed path."""
    runner = World().runner(model)
    return task.sweep(runner, lambda i: task.pair_sequences(texts[i], shown[i]), len(texts))[:, 0]


def test_all_pairs_equal_single_pairs_and_resume(build, tmp_path):
    model, _, run, _ = build("retrieval", "tokens_per_pack=300")
    task, runner = run.validation, World().runner(model)
    pairs = all_pairs.AllPairs(task.corpus, runner, task.sharding)
    scores = pairs.scores(tmp_path)
    shown, texts = np.meshgrid(pairs.firsts, np.arange(len(task.corpus)), indexing="ij")
    expected = pair_scores(model, task, texts.ravel(), shown.ravel())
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
    offered = np.stack([pair_scores(model, task, *pair).reshape(5, 20) for pair in pairs], axis=1)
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
    found = recalls(scores, owners)
    for k in (1, 5, 10):
        by_caption = [owner in np.argsort(-scores[:, c])[:k] for c, owner in enumerate(owners)]
        by_image = [image in owners[np.argsort(-row)[:k]] for image, row in enumerate(scores)]
        assert found[f"image_r@{k}"] == pytest.approx(np.mean(by_caption))
        assert found[f"text_r@{k}"] == pytest.approx(np.mean(by_image))


@pytest.mark.parametrize("value", [0.0, np.nan])
def test_a_model_that_cannot_tell_recalls_nothing(value):
    assert recalls(np.full((20, 20), value), np.arange(20))["mean_recall"] == 0


def test_an_id_that_looks_like_a_formula_stays_text(tmp_path):
    assert write_csv(tmp_path / "a.csv", [["=1+1", -0.5]]).read_text() == "'=1+1,-0.5\n"
