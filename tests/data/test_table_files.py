"""Every type of file gives the same rows."""

import csv
import json
import math
from datetime import date

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st

from uniter.data import text_files
from uniter.data.tables import Column, open_table
from uniter.errors import UniterError

COLUMNS = [Column("image"), Column("caption"), Column("split", required=False)]
GRID = [["Image", "Caption"], [7, "A café"], [8, "NaN"]]
OBJECTS = [dict(zip(GRID[0], row, strict=True)) for row in GRID[1:]]
ROWS = [("7", "A café"), ("8", "NaN")]
SUFFIXES = ["csv", "jsonl", "json", "parquet", "xlsx"]


def read(path, *options):
    rows = open_table(path, *options).rows(COLUMNS)
    return [tuple(map(row.single, row.values)) for row in rows]


def write_workbook(path, **sheets):
    with xlsxwriter.Workbook(path) as book:
        for name, grid in sheets.items():
            sheet = book.add_worksheet(name)
            for number, row in enumerate(grid):
                sheet.write_row(number, 0, row)
    return path


def write(path, grid):
    objects = [dict(zip(grid[0], row, strict=True)) for row in grid[1:]]
    match path.suffix.lower():
        case ".csv":
            with path.open("w", newline="") as file:
                csv.writer(file).writerows(grid)
        case ".jsonl":
            path.write_text("\n".join(map(json.dumps, objects)))
        case ".json":
            path.write_text(json.dumps(objects))
        case ".parquet":
            pq.write_table(pa.Table.from_pylist(objects), path)
        case ".xlsx":
            write_workbook(path, data=grid)
    return path


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_each_type_gives_the_same_rows_and_skips_empty_ones(tmp_path, suffix):
    path = write(tmp_path / f"a.{suffix.upper()}", [*GRID[:2], [None, None], GRID[2]])
    assert read(path) == ROWS


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_row_with_only_other_columns_is_not_empty(tmp_path, suffix):
    grid = [["image", "caption", "note"], [1, "a", None], [None, None, "b"]]
    with pytest.raises(UniterError, match=r"(line|row) [23]: the image is empty"):
        read(write(tmp_path / f"a.{suffix}", grid))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_the_row_limit_is_exact(tmp_path, suffix):
    table = open_table(write(tmp_path / f"a.{suffix}", GRID))
    table.check_size(2)
    with pytest.raises(UniterError, match="has over 1 rows"):
        table.check_size(1)


@pytest.mark.parametrize("suffix", ["json", "parquet", "xlsx"])
def test_cut_off_files_are_named(tmp_path, suffix):
    path = write(tmp_path / f"a.{suffix}", GRID)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(UniterError, match=f"a.{suffix} is (cut off|not whole)"):
        read(path)


def test_a_code_page_must_be_named_and_a_byte_order_mark_overrules_it(tmp_path):
    path, text = tmp_path / "a.csv", "image,caption\r\n7,A café\r\n8,NaN\r\n"
    path.write_bytes(text.encode("cp1252"))
    with pytest.raises(UniterError, match=r"line 2: .*--encoding cp1252"):
        read(path)
    with pytest.raises(UniterError, match="no encoding 'hex'"):
        read(path, "hex")
    assert read(path, "cp1252") == ROWS
    path.write_bytes(text.encode("utf-16"))
    assert read(path, "cp1252") == ROWS


@settings(max_examples=60, derandomize=True)
@given(
    st.lists(st.lists(st.sampled_from(["NaN", *'"\\,é\n😀'])).map("".join), min_size=1),
    st.sampled_from(["utf-8", "utf-16"]),
    st.integers(3, 20),
)
def test_chunks_may_end_anywhere(tmp_path_factory, texts, encoding, size):
    objects = [{"image": math.nan, "caption": f"a{text}z"} for text in texts]
    text = json.dumps(objects, indent=1, ensure_ascii=False)
    path = tmp_path_factory.getbasetemp() / "chunks.json"
    path.write_text(text, encoding, newline="\r\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_files, "CHUNK_BYTES", size)
        assert [line for _, line in text_files.read_lines(path)] == text.splitlines(keepends=True)
        rows = [row.values for row in open_table(path).rows(COLUMNS)]
    assert rows == [row | {"image": None} for row in objects]


def test_a_json_object_may_wrap_the_rows_or_the_splits(tmp_path):
    path = tmp_path / "a.json"
    path.write_text(json.dumps({"licenses": [{"id": 1}], "data": OBJECTS}, indent=2))
    assert read(path) == ROWS
    path.write_text(json.dumps({"train": OBJECTS[:1], "test": OBJECTS[1:]}))
    assert read(path) == [("train", *ROWS[0]), ("test", *ROWS[1])]


def test_the_sheet_and_its_header_are_found(tmp_path):
    grid = [["My photos"], [], *(["", *row] for row in GRID)]
    path = write_workbook(tmp_path / "a.xlsx", notes=[["Read me"]], data=grid)
    assert read(path) == ROWS
    assert next(open_table(path).rows(COLUMNS)).place == f"{path}, sheet 'data', row 4"


def test_several_sheets_are_read_only_if_they_are_splits(tmp_path):
    path = write_workbook(tmp_path / "a.xlsx", Train=GRID[:2], Test=GRID[::2])
    assert read(path) == [("Train", *ROWS[0]), ("Test", *ROWS[1])]
    with pytest.raises(UniterError, match=r"several sheets: \['raw', 'clean'\]"):
        read(write_workbook(path, raw=GRID, clean=GRID))


def test_merged_cells_dates_and_formulas(tmp_path):
    def saved(result):
        with xlsxwriter.Workbook(tmp_path / "a.xlsx", {"default_date_format": "d/m/yy"}) as book:
            sheet = book.add_worksheet()
            sheet.write_row("A1", GRID[0])
            sheet.merge_range("A2:A3", "1.png")
            sheet.write("B2", date(2024, 2, 1))
            sheet.write_formula("B3", "=C3", value=result)
            book.add_worksheet().write_row("A1", GRID[0])
            book.worksheets()[1].hide()
        return tmp_path / "a.xlsx"

    assert read(saved("A dog")) == [("1.png", "2024-02-01"), ("1.png", "A dog")]
    with pytest.raises(UniterError, match=r"row 3: the caption .*#N/A"):
        read(saved("#N/A"))


def test_hugging_faces_images_and_classes(tmp_path):
    features = {"caption": {"names": ["cat", "dog"], "_type": "ClassLabel"}}
    images = [{"bytes": b"pixels", "path": f"{n}.png"} for n in range(2)]
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    table = pa.table({"image": images, "caption": [1, -1]}, metadata=metadata)
    pq.write_table(table, tmp_path / "a.parquet")
    first, second = open_table(tmp_path / "a.parquet").rows(COLUMNS)
    assert (first.single("image"), first.text("caption")) == ("0.png", "dog")
    assert not second.has("caption")


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_a_row_of_totals_is_no_example(tmp_path, suffix):
    with pytest.raises(UniterError, match="3: this is a row of totals"):
        read(write(tmp_path / f"a.{suffix}", [GRID[0], [1, 2.5], ["Total", 2.5]]))
