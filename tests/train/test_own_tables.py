"""A user's own labels, splits and texts: nothing is merged, dropped or misread in silence."""

import json
import re
import shutil
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash
from safetensors.torch import load_file, save_file

from tests.runs import finetune, pretrain
from tests.tasks.problems import COLUMNS
from uniter import Predictor
from uniter.cli.main import main
from uniter.data.examples import ExampleTable, examples_schema, write_batches, write_examples
from uniter.data.store import FeatureStore, StoreWriter
from uniter.files import read_json, write_json
from uniter.importers import vqa
from uniter.tasks import classification
from uniter.tasks.finetuning.task import FinetuningPlan
from uniter.tasks.vqa import is_benchmark
from uniter.train.checks.report import check
from uniter.train.config import FinetuneConfig
from uniter.train.config_file import load_config
from uniter.train.engine import World
from uniter.train.evaluate import evaluate
from uniter.train.finetune import build_finetuning

COLUMN = {"vqa": "answers", "classification": "label", "multilabel": "labels"}
THAI = "นี่คืออะไร?"


class Project:
    """Tables of a few rows about the shared images, and runs on them."""

    def __init__(self, problems, folder):
        self.problems, self.folder, self.features = problems, folder, problems.folder / "features"

    def table(self, name, rows):
        """Splits are stored as they are given, as in a table that an earlier release imported."""
        defaults = {"text": "what", "split": "train"}
        rows = [
            defaults | {"id": str(i), "images": [f"{i % 200}.jpg"]} | row
            for i, row in enumerate(rows)
        ]
        schema = examples_schema({k: v for k, v in COLUMNS.items() if k in rows[0]})
        write_batches(self.folder / name, [pa.RecordBatch.from_pylist(rows, schema)], schema)
        return self.folder / name

    def train(self, task, table, *overrides, name="run"):
        settings = [f"data.examples={table}", "steps=2", "examples_per_step=4", *overrides]
        assert finetune(self.problems.config(task), self.folder / name, *settings) == 0
        return self.folder / name / "model"

    def build(self, task, table, *overrides):
        settings = [f"output={self.folder}/run", f"data.examples={table}", *overrides]
        config = load_config(FinetuneConfig, self.problems.config(task), settings)
        model, _, run = build_finetuning(config, World("fp32"))
        return model.to(World().device), run


@pytest.fixture
def project(problems, tmp_path):
    return Project(problems, tmp_path)


@pytest.fixture(scope="module")
def pets(problems, tmp_path_factory):
    """A model that knows cat and dog, and its table."""
    project = Project(problems, tmp_path_factory.mktemp("pets"))
    table = project.table("table", labelled("vqa", ["cat", "dog"] * 3))
    return project.train("vqa", table), table


def labelled(task, names, **fields):
    return [{COLUMN[task]: name if task == "classification" else [name]} | fields for name in names]


def labels_of(model):
    names = read_json(model / "config.json")["id2label"]
    return [names[str(number)] for number in range(len(names))]


def starting_from(model):
    return "model.from_scratch=false", f"model.checkpoint={model}"


@pytest.mark.parametrize("task", COLUMN)
def test_training_scoring_and_analysis_compare_labels_by_one_rule(project, task):
    names = ["B+", "B-", "-5", "5", "5.0", "5", "ice cream", "café", "cafe\u0301"]
    held_out = labelled(task, ["B-", "5.0", "Ice\xa0cream", "5-"], split="val", text="cat")
    model, run = project.build(task, project.table("table", labelled(task, names) + held_out))
    known = model.config.labels
    assert sorted(known) == ["-5", "5", "B+", "B-", "café", "ice cream"]
    assert model.config.task["spelling"] == "careful"

    targets = run.train.labels(np.arange(len(names)))
    numbers = targets if task == "classification" else targets.argmax(1)
    assert [known[n] for n in numbers] == [*names[:4], "5", "5", "ice cream", "café", "café"]
    assert run.validation.label_sets(np.arange(3)) == [["B-"], ["5"], ["ice cream"]]
    assert run.validation.beyond_the_head().tolist() == [False, False, False, True]

    guesses = np.array([known.index(name) for name in ("B+", "5", "ice cream", "5")])
    outputs = guesses[:, None] if task == "vqa" else np.eye(len(known))[guesses]
    scores = run.validation.scores(np.arange(4), outputs)
    assert scores["micro_f1" if task == "multilabel" else "accuracy"] == 0.5


@pytest.mark.parametrize(("spelling", "accuracy"), [("careful", 1), ("exact", 0), (None, 0)])
def test_a_model_is_scored_by_the_rule_that_it_records(project, pets, spelling, accuracy):
    """The official rule, of a model that records none, compares ten equal answers exactly."""
    model = shutil.copytree(pets[0], project.folder / "model")
    config = read_json(model / "config.json")
    config["id2label"] = {"0": "hot dog", "1": "Hot Dog"}
    del config["task"]["spelling"]
    config["task"] |= {"spelling": spelling} if spelling else {}
    write_json(model / "config.json", config)
    table = project.table("table", [{"answers": ["hot\xa0dog"] * 10}])
    assert evaluate(model, table, project.features, "train") == {"accuracy": accuracy}


def test_the_benchmarks_own_data_keeps_the_official_rule(project):
    def rows(image):
        answers = ["B+", "B-"] * 5 + ["no"] * 9
        return [
            {"answers": [a] * 10, "images": [image], "id": f"42{n:03d}"}
            for n, a in enumerate(answers)
        ]

    features = project.folder / "features"
    source = FeatureStore(project.features)
    with StoreWriter(features, source.manifest) as store:
        for key in "COCO_val2014_000000000042.jpg", "mine.jpg":
            store.add(key, source[0])
    for image, expected in ("COCO_val2014_000000000042.jpg", 2), ("mine.jpg", 3):
        table = project.table(image, rows(image))
        model, _ = project.build("vqa", table, f"data.features={features}")
        assert len(model.config.labels) == expected
        assert model.config.task["min_answer_count"] == (9 if expected == 2 else 1)


@pytest.mark.parametrize(
    ("id_", "image", "kind", "expected"),
    [
        ("0", "COCO_val2014_000000000042.jpg", "other", True),
        ("42001", "42", "yes/no", True),
        ("0", "VizWiz_val_00000000.jpg", None, True),
        ("0", "COCO_val2014_000000000042.jpg", None, False),
        ("0", "000000000042.jpg", "grade", False),
        ("0", "202401011230.jpg", "number", False),
    ],
)
def test_ten_answers_alone_do_not_make_a_benchmark(tmp_path, id_, image, kind, expected):
    row = {"id": id_, "text": "what", "images": [image], "split": "train", "answer_type": kind}
    write_examples(tmp_path, [row | {"answers": ["B+"] * 10}], vqa.FORMAT.targets)
    assert is_benchmark(ExampleTable(tmp_path), np.arange(1)) == expected


@pytest.mark.parametrize(
    ("task", "fusion"),
    [("vqa", "null"), ("classification", "{name: gmu}"), ("multilabel", "{name: smro}")],
)
def test_further_finetuning_adds_new_labels_and_keeps_the_old(project, task, fusion):
    first = project.table("first", labelled(task, ["dog", "cat"]))
    start = project.train(task, first, f"fusion={fusion}")
    more = project.table("more", labelled(task, ["fox", "Cat", "ant"]))
    model, run = project.build(task, more, *starting_from(start))
    assert model.config.labels[:2] == labels_of(start)
    assert sorted(model.config.labels[2:]) == ["ant", "fox"]
    assert not run.train.beyond_the_head().any()
    for name, old in load_file(start / "model.safetensors").items():
        assert model.state_dict()[name][: len(old)].cpu().equal(old), name


def test_a_head_that_cannot_grow_refuses_new_labels(project, capsys):
    first = project.table("first", labelled("classification", ["dog", "cat"]))
    start = project.train("classification", first, "fusion.name=moe_untied")
    more = project.table("more", labelled("classification", ["fox"]))
    config, settings = project.problems.config("classification"), starting_from(start)
    assert finetune(config, project.folder / "further", *settings, f"data.examples={more}") == 1
    assert "cannot take new labels, such as 'fox'" in capsys.readouterr().err


def counts_in(text):
    """The lines of the last account of rows."""
    lines = re.findall(r"^ +(\d+)  (\D.*)$", text.rpartition(" rows of ")[2], re.MULTILINE)
    return {use: int(count) for count, use in lines}


def test_every_command_accounts_for_every_row(project, capsys):
    rows = labelled("vqa", ["cat", "dog"] * 5 + ["rare"]) + [{"answers": None}] * 2
    rows += [*labelled("vqa", ["cat", "cat", "fox"], split="val"), {"split": "val"}]
    rows += labelled("vqa", ["cat"] * 4, split="extra")
    table = project.table("table", rows)
    model = project.train("vqa", table, "task.min_answer_count=2")
    log = capsys.readouterr().err
    expected = {
        "for training": 10,
        "for training, though the model cannot give their labels": 1,
        "not used: they have no label to train on": 2,
        "for validation": 2,
        "for validation, though the model cannot give their labels": 1,
        "not used: they have no label to validate with": 1,
        "not used: the split 'extra' is not in data.train_split or data.validation_split": 4,
    }
    assert counts_in(log) == expected
    assert "at least 3 of the rows for training are never seen" in log
    assert log.index("unused-splits") < log.index("Training on")

    settings = ["output=unused", f"data.examples={table}", "task.min_answer_count=2"]
    assert check(str(project.problems.config("vqa")), settings)["rows"][0]["uses"] == expected

    data = [f"--examples={table}", f"--features={project.features}", "--split=val"]
    assert main(["evaluate", str(model), *data]) == 0
    assert list(counts_in(capsys.readouterr().err).values()) == [2, 1, 1, 13, 4]


def test_a_check_counts_faulty_rows_and_a_sampled_validation(project):
    rows = [{}] * 4 + [{"images": ["lost.jpg"]}] + [{"split": "val"}] * 5
    settings = ["output=unused", f"data.examples={project.table('table', rows)}"]
    config = project.problems.config("retrieval")
    [account] = check(str(config), [*settings, "task.validation_images=3"])["rows"]
    assert account["uses"] == {
        "not used: they have a fault": 1,
        "for training": 4,
        "for validation": 3,
        "not used: validation takes a sample": 2,
    }


def test_pretraining_accounts_for_its_rows(small_config, small_data, tmp_path, capsys):
    assert pretrain(small_config, tmp_path, "steps=1", "data.small.mix={mlm: 1}") == 0
    splits = pq.read_table(small_data / "examples" / "examples.parquet")["split"].to_pylist()
    expected = {"for training": splits.count("train"), "for validation": splits.count("val")}
    assert counts_in(log := capsys.readouterr().err) == expected
    assert "draws only 11 examples" in log


def test_a_run_of_the_first_release_ends_by_the_rules_it_began_with(project):
    rows = labelled("vqa", ["B+", "B-", "5", "-5"] * 5 + ["rare"])
    table = project.table("table", rows + labelled("vqa", ["fox"] * 9, split="Training"))
    old = project.folder / "old"
    (old / "checkpoints" / "0").mkdir(parents=True)
    write_json(old / "run.json", {"recipe": {}})
    model, run = project.build("vqa", table, f"output={old}")
    assert model.config.labels == ["B+", "5"] and len(run.train.corpus) == len(rows)
    assert model.config.task["spelling"] is None

    model, run = project.build("vqa", table)
    assert len(model.config.labels) == 6 and len(run.train.corpus) == len(rows) + 9


def test_unknown_words_are_pointed_out_by_every_command(project, capsys, caplog):
    table = project.table("table", labelled("vqa", ["cat", "dog"], text=THAI))
    model, warning = project.train("vqa", table), "most words are unknown to the tokenizer"
    assert warning in capsys.readouterr().err
    (questions := project.folder / "q.csv").write_text(f"image,question\n0.jpg,{THAI}\n")
    for command in (
        ["evaluate", model, "--examples", table, "--split=train"],
        ["predict", model, "--table", questions],
        ["predict", model, "--image=0.jpg", f"--text={THAI}"],
    ):
        assert main([*map(str, command), f"--features={project.features}"]) == 0
        assert warning in capsys.readouterr().err

    processor = Predictor.from_pretrained(model).processor  # as a search calls it
    caplog.clear()
    for text in "what colour", THAI, THAI:
        processor(text=text)
    assert caplog.text.count(warning) == 1


def spoil(features, folder, row):
    """A copy of a store with a NaN under a valid checksum, as another program could write it."""
    shutil.copytree(features, folder)
    [path], values = folder.glob("*.index.parquet"), FeatureStore(features)[row].features.copy()
    index, values[-1, -1] = pq.read_table(path), np.nan
    rows = index.to_pylist()
    with next(folder.glob("*.tar")).open("r+b") as file:
        file.seek(rows[row]["features_at"])
        file.write(values.tobytes())
    rows[row]["features_checksum"] = xxhash.xxh3_64_intdigest(values.tobytes())
    pq.write_table(pa.Table.from_pylist(rows, index.schema), path)
    return folder


def test_every_command_that_scores_a_store_names_an_image_with_nan(project, pets, capsys):
    (model, table), store = pets, spoil(project.features, project.folder / "store", 3)
    (questions := project.folder / "q.csv").write_text("image,question\n3.jpg,what\n")
    pretrained = project.folder / "pretrained"
    settings = load_config(FinetuneConfig, project.problems.config("vqa"), ["output=unused"])
    config = {"steps": 1, "examples_per_step": 2, "model": settings.model.model_dump()}
    config["data"] = {"mine": {"examples": str(table), "features": str(project.features)}}
    write_json(project.folder / "pretrain.yaml", config)
    assert pretrain(project.folder / "pretrain.yaml", pretrained, "data.mine.mix={itm: 1}") == 0
    data = ["--examples", table, "--split=train"]
    for command in (
        ["evaluate", model, *data],
        ["analyse", model, *data],
        ["evaluate", pretrained / "model", *data],
        ["evaluate", pretrained / "model", *data, "--task=retrieval"],
        ["predict", model, "--table", questions],
        ["predict", model, "--image=3.jpg", "--text=what"],
        ["explain", model, "--image=3.jpg", "--text=what", f"--out={project.folder}/a.html"],
    ):
        assert main([*map(str, command), f"--features={store}"]) == 1
        assert re.search(r"3\.jpg.*NaN", capsys.readouterr().err), command
    assert main(["search", str(pretrained / "model"), f"--images={store}", "--text=what"]) == 1
    assert re.search(r"3\.jpg.*NaN", capsys.readouterr().err)


def test_a_model_that_gives_nan_is_not_scored(project, pets):
    model = shutil.copytree(pets[0], project.folder / "model")
    tensors = load_file(model / "model.safetensors")
    tensors["vqa_output.3.bias"][1] = np.nan
    save_file(tensors, model / "model.safetensors")
    with pytest.raises(ValueError, match="gives NaN for the example '0'"):
        evaluate(model, pets[1], project.features, "train")


@pytest.mark.parametrize("task", ["classification", "multilabel"])
def test_validation_never_holds_rows_times_labels(project, monkeypatch, task):
    count = 1000
    names = [f"c{number}" for number in range(count)]
    rows = labelled(task, names) + labelled(task, names, split="val", text="cat")
    model, run = project.build(task, project.table("table", rows))
    runner = World("fp32").runner(model.eval())
    validation, examples = run.validation, np.arange(count)
    outputs = validation.sweep(runner, validation.sequences, count)
    monkeypatch.setattr(classification, "MAX_OUTPUTS", 40 * count)
    tracemalloc.start()
    scores = validation.evaluate(runner).scores
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < outputs.nbytes / 2
    assert scores == pytest.approx(validation.scores(examples, outputs), abs=1e-4)


def test_predictions_come_in_the_tables_order(project):
    rows = [{"label": name, "images": [f"{9 - i}.jpg"]} for i, name in enumerate("ab" * 3)]
    table = project.table("table", rows)
    evaluate(project.train("classification", table), table, project.features, "train", out=table)
    lines = (table / "predictions.jsonl").read_text().splitlines()
    assert [json.loads(line)["id"] for line in lines] == list("012345")
    assert not list(table.glob(".progress*"))


@pytest.mark.parametrize("save_every", [2, 500])
def test_a_failed_validation_costs_no_training(project, pets, monkeypatch, capsys, save_every):
    def fail(*_):
        assert checkpoint.exists() == (save_every == 2), "a kill here would leave this much"
        raise MemoryError

    checkpoint = project.folder / "run" / "checkpoints" / "2"
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(FinetuningPlan, "validate", fail)
        project.train("vqa", pets[1], f"save_every={save_every}")
    assert project.train("vqa", pets[1]).exists()
    assert f"Resuming from {checkpoint}" in capsys.readouterr().err
