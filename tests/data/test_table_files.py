"""Every type of file gives the same rows."""

import csv
import json
import math
import struct
import zipfile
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


@pytest.mark.parametrize(
    "document",
    [
        {"Image": [7, 8], "Caption": ["A café", "NaN"]},
        {"Image": {"0": 7, "1": 8}, "Caption": {"0": "A café", "1": "NaN"}},
        {"columns": GRID[0], "index": [0, 1], "data": GRID[1:]},
        dict(enumerate(OBJECTS)),
        {"image": "cover.png", "caption": "My photos", "most": -math.inf, "data": OBJECTS},
    ],
)
def test_json_as_pandas_and_scripts_write_it(tmp_path, document):
    (tmp_path / "a.json").write_text(json.dumps(document))
    assert read(tmp_path / "a.json") == ROWS


def write_ods(path, grid):
    row = "<table:table-row>{}</table:table-row>".format
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    rows = "".join(row("".join(map(cell.format, cells))) for cells in grid)
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        file.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        file.writestr("content.xml", f'<table:table table:name="a">{rows}</table:table>')


def write_xls(path, grid):
    """BIFF8 records, as the only stream of a compound file with sectors of 512 bytes."""

    def record(kind, content=b""):
        return struct.pack("<HH", kind, len(content)) + content

    def cell(y, x, text):
        return record(0x204, struct.pack("<4HB", y, x, 0, len(text), 1) + text.encode("utf-16-le"))

    def entry(name, kind, child, start, size):
        values = (name.encode("utf-16-le"), 2 * len(name) + 2, kind, -1, -1, child, start, size)
        return struct.pack("<64sHBx3i36xiQ", *values)

    book, sheet = (record(0x809, struct.pack("<HH12x", 0x600, kind)) for kind in (5, 16))
    book += record(0x85, struct.pack("<I2x2B", 37, 1, 0) + b"a") + record(10)
    sheet += b"".join(cell(y, x, str(c)) for y, row in enumerate(grid) for x, c in enumerate(row))
    header = bytes.fromhex("d0cf11e0a1b11ae1") + struct.pack(
        "<16x5H10x2i4x6i", 62, 3, 0xFFFE, 9, 6, 1, 1, 4096, -2, 0, -2, 0, 0
    )
    chains = struct.pack("<10i", -3, -2, *range(3, 10), -2)
    folder = entry("Root Entry", 5, 1, -2, 0) + entry("Workbook", 2, -1, 2, 4096)
    sectors = header.ljust(512, b"\xff") + chains.ljust(512, b"\xff") + folder.ljust(512, b"\0")
    path.write_bytes(sectors + (book + sheet + record(10)).ljust(4096, b"\0"))


def write_xlsb(path, grid):
    def record(kind, content=b""):
        return bytes([kind] if kind < 128 else [kind % 128 + 128, kind // 128]) + (
            bytes([len(content)]) + content
        )

    def text(value):
        return struct.pack("<I", len(value)) + value.encode("utf-16-le")

    book = record(156, bytes(8) + text("r") + text("a")) + record(144) + record(132)
    sheet = record(148, struct.pack("<4I", 0, len(grid) - 1, 0, 1)) + record(145)
    for y, row in enumerate(grid):
        sheet += record(0, struct.pack("<I21x", y))
        sheet += b"".join(
            record(6, struct.pack("<I4x", x) + text(str(c))) for x, c in enumerate(row)
        )
    kind = "http://schemas.openxmlformats.org/officeDocument/2006/relationships/"
    link = '<Relationships><Relationship Id="r" Type="{}" Target="{}"/></Relationships>'.format
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("_rels/.rels", link(f"{kind}officeDocument", "xl/workbook.bin"))
        file.writestr("xl/_rels/workbook.bin.rels", link(f"{kind}worksheet", "worksheets/a.bin"))
        file.writestr("xl/workbook.bin", book)
        file.writestr("xl/worksheets/a.bin", sheet + record(146) + record(130))


@pytest.mark.parametrize(
    ("suffix", "save"), [("ods", write_ods), ("xls", write_xls), ("xlsb", write_xlsb)]
)
def test_other_workbooks(tmp_path, suffix, save):
    save(tmp_path / f"a.{suffix}", GRID)
    assert read(tmp_path / f"a.{suffix}") == ROWS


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


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_units_and_totals_with_gaps_are_passed_over_and_named(tmp_path, suffix, caplog):
    grid = [[*GRID[0], "weight"], ["", "", "kg"], [*GRID[1], 1], [*GRID[2], 2], ["Total", "", 3]]
    assert read(write(tmp_path / f"a.{suffix}", grid)) == ROWS
    assert (
        "2 is passed over" in caplog.text and "5 is passed over as a row of totals" in caplog.text
    )


def test_parquet_with_nanoseconds_or_nameless_images(tmp_path):
    times = pa.array([1], pa.timestamp("ns"))
    table = pa.table({"image": [{"bytes": b"pixels", "path": None}], "caption": times})
    pq.write_table(table, tmp_path / "a.parquet")
    with pytest.raises(UniterError, match="row 1: the image is stored in the table"):
        read(tmp_path / "a.parquet")
