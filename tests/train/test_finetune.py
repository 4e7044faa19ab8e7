"""`uniter finetune` and `uniter evaluate`, apart from what is particular to a task."""

import json
import re
import shutil
from functools import partial
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

from tests.forks import finish, fork
from tests.runs import assert_same_run, finetune, interrupted_copy, log_lines, weights
from uniter.cli.main import main
from uniter.config import CONFIGS
from uniter.files import read_json, sha256
from uniter.train.config import FinetuneConfig
from uniter.train.config_file import load_config
from uniter.train.evaluate import evaluate

on_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs the CPU's exact sums")
SETTINGS = [
    "steps=30",
    "validate_every=5",
    "save_every=10",
    "keep_checkpoints=3",
    "model.dropout=0.1",
]


@pytest.fixture(scope="module")
def run(problems, tmp_path_factory):
    output = tmp_path_factory.mktemp("vqa")
    assert finetune(problems.config("vqa"), output, *SETTINGS) == 0
    return output


def starting_from(run):
    return ["model.from_scratch=false", f"model.checkpoint={run}/model"]


def test_the_model_is_the_best_one_in_validation(run):
    accuracies = {line["step"]: line["vqa/accuracy"] for line in log_lines(run, "validation")}
    best = max(accuracies, key=accuracies.get)
    assert best < 30, "this run must peak early for the test to mean anything"
    assert read_json(run / "model" / "training.json") == {"step": best, "merit": accuracies[best]}
    last = load_file(run / "checkpoints" / "30" / "model.safetensors")
    assert not weights(run)["vqa_output.3.weight"].equal(last["vqa_output.3.weight"])


@on_cpu
def test_resuming_is_exact(run, problems, tmp_path):
    resumed = interrupted_copy(run, tmp_path / "resumed", step=10)
    step = read_json(run / "model" / "training.json")["step"]
    shutil.copytree(run / "model", resumed / "best" / str(step))
    assert finetune(problems.config("vqa"), resumed, *SETTINGS) == 0
    assert_same_run(resumed, run, tolerance=0)


def test_a_run_does_not_resume_on_a_table_that_has_changed(problems, tmp_path, capsys):
    config, examples = problems.config("vqa"), tmp_path / "examples"
    shutil.copytree(problems.folder / "vqa", examples)
    settings = ["steps=2", "save_every=1", f"data.examples={examples}"]
    assert finetune(config, tmp_path / "run", *settings) == 0
    resumed = interrupted_copy(tmp_path / "run", tmp_path / "resumed", step=1)
    table = pq.read_table(examples / "examples.parquet")
    pq.write_table(table.slice(1), examples / "examples.parquet")
    assert finetune(config, resumed, *settings) == 1
    assert f"{examples} holds other examples" in capsys.readouterr().err


def moved_by_one_step(run, problems, output, *overrides):
    settings = ["steps=1", "optimizer={learning_rate: 1.0e-3, weight_decay: 0, eps: 1.0e-12}"]
    assert finetune(problems.config("vqa"), output, *starting_from(run), *settings, *overrides) == 0
    before = weights(run)
    return {
        name: (after - before[name]).abs().max().item() for name, after in weights(output).items()
    }


def test_the_head_has_its_own_learning_rate(run, problems, tmp_path):
    moved = moved_by_one_step(run, problems, tmp_path, "optimizer.head_multiplier=10")
    assert moved["uniter.pooler.dense.weight"] == pytest.approx(1e-3, rel=0.01)
    assert moved["vqa_output.3.bias"] == pytest.approx(1e-2, rel=0.01)


def test_a_frozen_encoder_is_saved_unchanged(run, problems, tmp_path):
    moved = moved_by_one_step(
        run, problems, tmp_path, "model.freeze_encoder=true", "precision=bf16"
    )
    assert all((distance == 0) == name.startswith("uniter.") for name, distance in moved.items())


def test_a_reordered_answer_list_is_refused(run, problems, tmp_path, capsys):
    answers = list(read_json(run / "model" / "config.json")["id2label"].values())
    (tmp_path / "answers.json").write_text(json.dumps(answers[::-1]))
    settings = [*starting_from(run), "steps=1", f"task.answers={tmp_path}/answers.json"]
    assert finetune(problems.config("vqa"), tmp_path / "run", *settings) == 1
    assert "not the list of answers" in capsys.readouterr().err
    assert finetune(problems.config("vqa"), tmp_path / "run", *settings, "model.new_head=true") == 0
    config = read_json(tmp_path / "run" / "model" / "config.json")
    assert list(config["id2label"].values()) == answers[::-1]


def test_another_tasks_model_gets_a_new_head(run, problems, tmp_path, caplog):
    assert finetune(problems.config("snli-ve"), tmp_path, *starting_from(run), "steps=1") == 0
    assert "untrained: vqa_output" in caplog.text
    assert read_json(tmp_path / "model" / "config.json")["task"]["name"] == "snli-ve"


@pytest.mark.parametrize(
    ("task", "override", "message"),
    [
        ("vqa", "task.name=vqaa", "must be one of vqa, retrieval"),
        ("vqa", "task.variant=pair", "unknown key 'variant'"),
        ("vqa", "task.metric=f1", "must be one of accuracy"),
        ("vqa", "task.name=nlvr2", "has label"),
        ("vqa", "task.name=vcr", "no column 'answer_choices'"),
        ("vqa", "task.min_answer_count=9999", "Lower task.min_answer_count"),
        ("vqa", "data.validation_split=blind", "has no labels"),
        ("vqa", "data.validation_split=train", "both trained and validated"),
        ("classification", "task.name=snli-ve", "a label that the model lacks"),
        ("classification", "task.name=nlvr2", "do not have the 2 image"),
    ],
)
def test_bad_settings(problems, tmp_path, capsys, task, override, message):
    assert finetune(problems.config(task), tmp_path, override) == 1
    assert message in capsys.readouterr().err


def test_evaluating_a_head_that_was_never_trained_is_refused(run, problems, capsys):
    data = [f"--examples={problems.folder}/vqa", f"--features={problems.folder}/features"]
    for task in ("snli-ve", "retrieval", "pretraining"):
        assert main(["evaluate", str(run / "model"), *data, "--task", task]) == 1
        assert "no trained head" in capsys.readouterr().err


@pytest.mark.parametrize("preset", [path.stem for path in (CONFIGS / "finetune").iterdir()])
def test_presets_are_valid_and_state_their_batch(preset):
    config = load_config(FinetuneConfig, preset, ["task.metric=any"])
    assert config.task.metric == "any"
    assert "examples_per_step" in config.model_fields_set
    assert ("large" in preset) == ("large" in f"{config.model.checkpoint} {config.model.preset}")


@pytest.mark.hub
def test_from_the_originals_files_to_a_submission(real_data, tmp_path):
    """Its databases, and a checkpoint in its layout whose features are of another width."""
    databases, data = real_data / "uniter-lmdb", [tmp_path / "examples", tmp_path / "features"]
    assert main(["import", "npz", str(databases / "npz/nlvr2_dev"), f"--out={data[1]}"]) == 0
    command = ["import", "txt-db-nlvr2", str(databases / "txt_db/nlvr2_dev.db"), "--split=train"]
    assert main([*command, f"--out={data[0]}"]) == 0
    tensors = torch.load(Path(__file__).parents[1] / "model" / "parity" / "nlvr2_pair.pt")
    tensors["uniter.embeddings.word_embeddings.weight"] = torch.randn(28996, 128) / 50
    torch.save(tensors, tmp_path / "nlvr2.pt")

    settings = [f"model.checkpoint={tmp_path}/nlvr2.pt", "model.new_projection=true", "task=nlvr2"]
    settings += [f"data.examples={data[0]}", f"data.features={data[1]}", "steps=2"]
    assert finetune("nlvr2-base", tmp_path / "run", *settings) == 0
    assert read_json(tmp_path / "run" / "run.json")["checkpoint_sha256"] == sha256(
        tmp_path / "nlvr2.pt"
    )
    assert read_json(tmp_path / "run" / "model" / "config.json")["task"]["variant"] == "pair"
    evaluate(tmp_path / "run" / "model", *data, "train", out=tmp_path)
    lines = (tmp_path / "submission.csv").read_text().splitlines()
    assert len(lines) == 8 and all(
        re.fullmatch(r"\w+(-\d+){3},(True|False)", line) for line in lines
    )


@on_cpu
@pytest.mark.parametrize(
    ("task", "stage", "overrides"),
    [
        ("retrieval", 3, ["task.candidates=4", "task.negatives=2", "task.validation_images=20"]),
        ("nlvr2", 3, ["optimizer.head_multiplier=3"]),
        ("referring", 3, ["fusion={name: smro, vectors: [sound], options: {branch: lmf}}"]),
        ("vcr", 2, ["model.freeze_encoder=true"]),
    ],
)
def test_two_ranks_match_one_process(problems, tmp_path, task, stage, overrides):
    settings = ["steps=4", "examples_per_step=7", "log_every=1", "optimizer.eps=1e-3", *overrides]
    assert finetune(problems.config(task), tmp_path / "one", *settings) == 0
    settings += [f"deepspeed=zero{stage}", "tokens_per_pack=130"]
    finish("finetune", problems.config(task), tmp_path / "two", *settings, ranks=2)
    assert_same_run(tmp_path / "two", tmp_path / "one")


@on_cpu
def test_two_ranks_evaluate_each_example_once(run, problems, tmp_path):
    data = problems.folder / "vqa", problems.folder / "features"
    evaluate(run / "model", *data, out=tmp_path / "one", precision="fp32")
    options = ["--examples", data[0], "--features", data[1], "--precision=fp32"]
    arguments = ["evaluate", run / "model", *options, "--out", tmp_path / "two"]
    ended = fork(partial(main, list(map(str, arguments))), ranks=2)
    assert ended.statuses == [0, 0], ended.messages
    for name in ("scores.json", "submission.json"):
        assert read_json(tmp_path / "two" / name) == read_json(tmp_path / "one" / name)


def test_a_key_that_the_record_lacks_counts_as_its_default(run, problems, tmp_path, capsys):
    older = shutil.copytree(run, tmp_path / "older")
    record = read_json(older / "run.json")
    del record["recipe"]["optimizer.schedule"], record["config"]["optimizer"]["schedule"]
    (older / "run.json").write_text(json.dumps(record))
    assert finetune(problems.config("vqa"), older, *SETTINGS) == 0
    assert finetune(problems.config("vqa"), older, *SETTINGS, "optimizer.schedule=cosine") == 1
    assert "optimizer.schedule: linear there, cosine here" in capsys.readouterr().err
