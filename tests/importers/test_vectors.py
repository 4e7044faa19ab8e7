import json

import numpy as np
import pyarrow.parquet as pq
import pytest

from uniter.cli.main import main


@pytest.fixture
def imported(tmp_path, capsys):
    """The table's columns, or the error message."""

    def imported(format, name, content, *options):
        if isinstance(content, dict):
            np.savez(tmp_path / name, **content)
        else:
            (tmp_path / name).write_text(content)
        if main(["import", format, str(tmp_path / name), f"--out={tmp_path}/out", *options]):
            return capsys.readouterr().err
        return pq.read_table(tmp_path / "out" / "examples.parquet").to_pydict()

    return imported


def test_columns_beside_an_image_and_a_text(imported):
    table = "A title\nImage;Question;Answer;MFCC_1;Year;MFCC_2;pitch\n\n"
    table += 'a.jpg;what;cat;1;1999;2;"[[1], [2]]"\n'
    table += "b.jpg;who;dog;3;2001;-4.5;[[3]]\n"
    columns = imported("vqa", "t.csv", table, "--vector=audio=mfcc_*,year", "--vector=pitch")
    assert columns["vectors/audio"] == [[1, 2, 1999], [3, -4.5, 2001]]
    assert columns["vectors/pitch"] == [[[1], [2]], [[3]]]
    assert columns["answers"] == [["cat"], ["dog"]]


def test_arrays_with_padded_sequences_and_groups(imported):
    steps = np.arange(240.0).reshape(40, 3, 2)
    steps[0, 1:] = np.nan
    arrays = {
        "label": np.arange(40) % 2,
        "text": np.eye(40),
        "video": steps,
        "group": np.arange(40) // 4,
    }
    options = "--vector=text", "--vector=video", "--holdout=0.5"
    columns = imported("vector-classification", "t.npz", arrays, *options)
    assert (columns["label"][:2], columns["vectors/text"]) == (["0", "1"], np.eye(40).tolist())
    assert columns["vectors/video"][:2] == [[[0, 1]], steps[1].tolist()]
    splits = np.reshape(columns["split"], (10, 4))
    assert (splits == splits[:, :1]).all() and set(splits[:, 0]) == {"train", "val"}


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ([1], "line 2: x has the shape [1]"),
        ([1, None], "finite"),
        ([[1], [1, 2]], "finite"),
        ("1,5", "decimal"),
    ],
)
def test_bad_vectors(imported, second, message):
    lines = "".join(json.dumps({"value": 1, "x": x}) + "\n" for x in ([1, 2], second))
    assert message in imported("vector-regression", "t.jsonl", lines, "--vector=x")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"labels": ["a", "b"], "x": np.ones((3, 2))}, "one row for each example"),
        ({"labels": ["a", "b", "c"], "x": np.ones((2, 2))}, "one row for each example"),
        ({"labels": np.array([{}], object), "x": np.ones((1, 2))}, "numbers or strings"),
        ({"labels": np.eye(3, dtype=int), "x": np.ones((3, 2))}, "zeros and ones"),
        ({"labels": ["a"], "y": np.ones((1, 2))}, "no column is headed 'x'"),
    ],
)
def test_bad_arrays(imported, arrays, message):
    assert message in imported("vector-multilabel", "t.npz", arrays, "--vector=x")


def test_a_title_and_the_order_of_columns_change_nothing(imported):
    table = "Made in May, by us\n\nx10,value,x2\n3,7,4\n"
    columns = imported("vector-regression", "t.csv", table, "--vector=x=x*")
    assert (columns["value"], columns["vectors/x"]) == ([7], [[4, 3]])


def test_vector_formats_need_vectors(imported):
    assert "--vector" in imported("vector-regression", "t.csv", "value,x\n1,2\n")
