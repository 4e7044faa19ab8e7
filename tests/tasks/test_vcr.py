"""What VCR feeds the model, and how it counts."""

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from tests.tasks.problems import COLOURS, KINDS, WORDS
from uniter.tasks.vcr import Vcr
from uniter.train.config import PretrainConfig
from uniter.train.engine import World
from uniter.train.evaluate import evaluate
from uniter.train.pretrain import build_pretraining


def test_vcr_segments(build):
    _, tokenizer, _, task = build("vcr")
    batch = task.global_batch(np.array([0]), None)
    [answers], [reasons], [true] = (
        task.values(name, np.array([0]))
        for name in ("answer_choices", "rationale_choices", "answer_label")
    )
    first, fifth = (batch.sequences.part(slice(i, i + 1)) for i in (0, 4))
    question = "[CLS] what colour [person_2] [SEP]"
    assert tokenizer.decode(first.input_ids) == f"{question} {answers[0]} [SEP]"
    assert first.token_type_ids.tolist() == [0, 0, 0, 0, 2, 2, 2]
    assert (
        tokenizer.decode(fifth.input_ids) == f"{question} {answers[true]} [SEP] {reasons[0]} [SEP]"
    )
    assert fifth.token_type_ids.tolist() == [0, 0, 0, 0, 2, 2, 3, 3, 3, 3]
    assert first.input_ids[3] == 5 + len(WORDS) + 2
    assert batch.labels.sum() == 2 and batch.labels[0, true] == 1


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
        data["mix"] = {"mlm": 1}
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


def test_scores_are_those_worked_out_by_hand(build):
    # True answer, true rationale, chosen answer, and the rationale chosen given each answer.
    cases = [
        (0, 1, 0, [1, 0, 0, 0]),  # both are right
        (3, 2, 3, [0, 0, 0, 2]),  # both are right
        (1, 3, 1, [3, 0, 3, 3]),  # the rationale is right only given the wrong answers
        (2, 0, 2, [1, 1, 1, 1]),  # only the answer is right
        (2, 1, 2, [1, 1, 0, 1]),  # only the answer is right
        (1, 2, 0, [0, 2, 0, 0]),  # only the rationale, given the true answer, is right
        (3, 0, 1, [1, 0, 1, 1]),  # the true rationale is chosen for a wrong answer: neither counts
        (0, 3, 2, [0, 1, 2, 0]),  # neither is right
    ]
    choices = {"answer_choices": COLOURS, "rationale_choices": KINDS[:4], "images": ["0.jpg"] * 2}
    rows = [choices | {"answer_label": case[0], "rationale_label": case[1]} for case in cases]
    *_, task = build("vcr", rows=rows)
    outputs = np.eye(4)[[[answer, *rationales] for _, _, answer, rationales in cases]]
    scores = task.scores(np.arange(8), outputs.reshape(8, 20))
    assert scores == {"q_a": 5 / 8, "qa_r": 3 / 8, "q_ar": 2 / 8}
    some = np.array([1, 5, 6])
    assert task.scores(some, outputs[some].reshape(3, 20)) == {
        "q_a": 1 / 3,
        "qa_r": 2 / 3,
        "q_ar": 1 / 3,
    }


def test_candidates_come_in_the_order_that_scores_assume(build):
    row = {"answer_choices": COLOURS, "rationale_choices": KINDS[:4], "images": ["0.jpg"] * 2}
    _, tokenizer, _, task = build("vcr", rows=[row | {"answer_label": 0, "rationale_label": 0}])
    sequences = task.sequences(np.array([0]))
    texts = [sequences.part(slice(i, i + 1)).input_ids for i in range(20)]
    assert [tokenizer.decode(ids, skip_special_tokens=True) for ids in texts] == [
        *(f"what {answer}" for answer in COLOURS),
        *(f"what {answer} {rationale}" for answer in COLOURS for rationale in KINDS[:4]),
    ]
