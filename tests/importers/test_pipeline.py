import re
import subprocess
import sys

import pyarrow as pa
import pytest

from uniter.cli.main import main
from uniter.data.examples import open_examples
from uniter.data.store import FeatureStore
from uniter.importers import FORMATS, Format, LeftOut, Selection, Summary, import_examples
from uniter.importers.feature_formats import FEATURE_FORMATS


def test_a_users_format_with_targets_and_image_pairs(write, tmp_path):
    def read(path, _):
        for label, line in enumerate(path.read_text().splitlines()):
            yield {"text": "Two dogs", "images": line.split(), "label": label}

    write("pairs", "a b\nc d\ne f\n")
    write("list", "d\n")
    pairs = Format(read, targets={"label": pa.int8()})
    summary = import_examples(pairs, "pairs", "out", Selection(exclude=[tmp_path / "list"]))
    assert summary == Summary({"train": 2}, excluded=1, without_features=0)
    assert open_examples(tmp_path / "out").read(["images", "label"]).to_pydict() == {
        "images": [["a", "b"], ["e", "f"]],
        "label": [0, 2],
    }


def test_unknown_format(refused):
    assert "Choose from captions, vqa, " in refused("csv", "a.csv")


def test_columns_of_a_format_that_has_none(refused):
    assert "no columns to map" in refused("coco", "a.json", "--column", "image=url")


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("x_dev.csv", "val"),
        ("Test.csv", "test"),
        ("latest.csv", "train"),
        ("val_test.csv", "train"),
        ("myTestPhotos.csv", "test"),
        ("test/captions.csv", "test"),
        ("val2017/captions.csv", "val"),
        ("test/train.csv", "train"),
        ("dev/project/captions.csv", "train"),
    ],
)
def test_a_files_name_gives_the_split_that_its_rows_lack(write, imported, name, split):
    write(name, "image,caption\n1,a\n")
    assert imported("captions", name)["split"] == [split]


def test_an_image_folder_gives_splits_and_keeps_like_names_apart(write, imported, tmp_path):
    for split in ("train", "test"):
        write(f"{split}/metadata.jsonl", '{"file_name": "1.png", "text": "a square"}')
        write(f"{split}/1.png", "")
    table = imported("captions", "train/metadata.jsonl", tmp_path / "test/metadata.jsonl")
    assert table["split"] == ["train", "test"]
    assert table["images"] == [["train/1.png"], ["test/1.png"]]


def test_a_project_in_a_folder_called_dev_is_no_split(write, imported, tmp_path):
    write("dev/captions.csv", "image,caption\n1,a\n")
    assert imported("captions", tmp_path / "dev/captions.csv")["split"] == ["train"]


def test_the_summary_accounts_for_every_record(write, tmp_path):
    def read(*_):
        yield from ({"text": "A dog", "images": [name]} for name in "abc")
        yield from [LeftOut("they are spam")] * 2

    write("list", "b\n")
    summary = import_examples(Format(read), "x", "out", Selection(exclude=[tmp_path / "list"]))
    assert str(summary).splitlines()[1:] == [
        "Left out 2 examples because they are spam",
        "Left out 1 examples whose image is excluded",
        "Read 5 examples: 2 written, 3 left out",
    ]


def test_help_lists_exactly_the_formats(capsys):
    with pytest.raises(SystemExit):
        main(["import", "--help"])
    listed = re.findall(r"^  ([a-z][\w-]*(?:, [\w-]+)*)", capsys.readouterr().out, re.MULTILINE)
    assert sorted(", ".join(listed).split(", ")) == sorted([*FORMATS, *FEATURE_FORMATS])


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [("--help", {"pyarrow", "numpy"}), ("captions a.csv --out out", {"torch", "transformers"})],
)
def test_the_command_avoids_slow_imports(write, arguments, unwanted):
    write("a.csv", "image,caption\n1,a\n")
    command = [sys.executable, "-X", "importtime", "-m", "uniter", "import", *arguments.split()]
    log = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    modules = set(re.findall(r"\| +(\w+)", log))
    assert "uniter" in modules
    assert not modules & unwanted


def test_features_take_no_options(refused):
    assert "takes no option but --out" in refused("npz", "folder", "--holdout", 0.1)


def test_real_features(real_data, tmp_path, capsys):
    source = real_data / "formats" / "bottom-up-tsv" / "train2014_obj36.tsv"
    assert main(["import", "bottom-up-tsv", str(source), "--out", str(tmp_path)]) == 0
    assert "10 images" in capsys.readouterr().out
    assert len(FeatureStore(tmp_path).keys) == 10
