import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from uniter.data import examples
from uniter.data.examples import examples_path, open_examples, write_examples
from uniter.errors import UniterError


def rows(count, **fields):
    for n in range(count):
        yield {"id": str(n), "text": f"text {n}", "images": [f"{n}.jpg"], "split": "train"} | fields


@pytest.fixture
def table(tmp_path):
    write_examples(tmp_path, rows(500))
    return examples_path(tmp_path)


def test_round_trip_over_several_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(examples, "ROWS_PER_BATCH", 2)
    assert write_examples(tmp_path, rows(5, label=3), {"label": pa.int8()}) == {"train": 5}
    for path in (tmp_path, tmp_path / "examples.parquet"):
        file = open_examples(path)
        assert file.num_row_groups == 3
        assert file.read().to_pylist() == list(rows(5, label=3))


def test_split_names_become_canonical(tmp_path):
    names = ["Train", "DEV", "valid", "Validation", "TEST", "testA"]
    named = (row | {"split": name} for row, name in zip(rows(6), names, strict=True))
    assert write_examples(tmp_path, named) == {"train": 1, "val": 3, "test": 1, "testA": 1}


@pytest.mark.parametrize(
    ("bad", "message"),
    [([], "no examples"), ([*rows(3), *rows(1)], "the id '0'"), ([*rows(1, label=1)], "label")],
)
def test_a_refused_table_leaves_the_old_one(table, monkeypatch, bad, message):
    monkeypatch.setattr(examples, "ROWS_PER_BATCH", 2)
    before = table.read_bytes()
    with pytest.raises(UniterError, match=message):
        write_examples(table.parent, bad, overwrite=True)
    assert list(table.parent.iterdir()) == [table]
    assert table.read_bytes() == before


def test_only_a_different_table_needs_overwrite(table):
    write_examples(table.parent, rows(500))
    with pytest.raises(UniterError, match="--overwrite"):
        write_examples(table.parent, rows(2))
    assert open_examples(table).metadata.num_rows == 500
    write_examples(table.parent, rows(2), overwrite=True)
    assert open_examples(table).metadata.num_rows == 2


def test_missing_table(tmp_path):
    with pytest.raises(UniterError, match="uniter import"):
        open_examples(tmp_path)


@pytest.mark.parametrize("kept", [0, 0.5, 0.999])
def test_cut_off_table(table, kept):
    content = table.read_bytes()
    table.write_bytes(content[: int(len(content) * kept)])
    with pytest.raises(UniterError, match="cut off"):
        open_examples(table)


def test_flipped_bit(table):
    content = bytearray(table.read_bytes())
    content[content.index(b"text 0")] ^= 1
    table.write_bytes(content)
    with pytest.raises(UniterError, match="damaged"):
        open_examples(table)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [({}, "not an example table"), ({"uniter_examples_version": "2"}, "version 2.*Upgrade")],
)
def test_foreign_or_newer_table(table, metadata, message):
    pq.write_table(pq.read_table(table).replace_schema_metadata(metadata), table)
    with pytest.raises(UniterError, match=message):
        open_examples(table)


def test_columns_are_read_across_row_groups(tmp_path, monkeypatch):
    monkeypatch.setattr(examples, "ROWS_PER_BATCH", 4)
    records = [{"id": str(i), "text": "", "images": [], "split": "ab"[i // 9]} for i in range(18)]
    write_examples(tmp_path, records)
    table = examples.ExampleTable(tmp_path)
    assert table.rows("b").tolist() == list(range(9, 18))
    for chosen in ([], [17, 4, 4, 7, 12], list(range(18))):
        assert table.column("id", np.array(chosen, int)).to_pylist() == list(map(str, chosen))
