import csv
import gzip
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from uniter.data.tables import Column, open_table
from uniter.data.tables.row import as_text
from uniter.data.text_files import MAX_LINE_LENGTH
from uniter.errors import UniterError

COLUMNS = [
    Column("image", ("file_name", "path")),
    Column("caption", ("text",)),
    Column("id", required=False),
]
CLEAN = "image,caption\n007,A café\n2.jpg,NA\n"
ROWS = [{"image": "007", "caption": "A café"}, {"image": "2.jpg", "caption": "NA"}]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")

    def read(content, name="table.csv", **mapping):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        rows = open_table(folder / name).rows(COLUMNS, mapping)
        return {row.line: {name: as_text(row[name]) for name in row.values} for row in rows}

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        CLEAN.encode("utf-16"),
        ("\ufeff" + CLEAN).encode("utf-16-be"),
        "\ufeff" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        "My photos, 2024\nimage\n\n" + CLEAN,
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "| "),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n", "\n\n  \n,\n"),
        CLEAN.replace("\n", ",\n").replace("caption,", "caption"),
        f"```csv\n{CLEAN}```\n",
        "| image | caption |\n|---|:--|\n| 007 | A café |\n| 2.jpg | NA |\n",
        CLEAN.replace("image", '"File\nname"'),
        CLEAN.replace("2.jpg,NA", "Caption,Image\nNA,2.jpg"),
        CLEAN.replace("image,caption", " File Name ,TEXT"),
        CLEAN.replace("2.jpg", "\ufeffimage,caption\n2.jpg"),
        '"image", "caption"\n"007", "A café"\n"2.jpg", "NA"\n',
        "text,caption,image\nx,A café,007\nx,NA,2.jpg\n",
        '{"image": "007", "Text": "A caf\\u00e9"}\n\n{"caption": " NA", "image": "2.jpg"}\n',
    ],
)
def test_ordinary_files_read_like_the_clean_one(read, content):
    assert list(read(content).values()) == ROWS


def test_gzip(read):
    packed = gzip.compress(CLEAN.encode())
    assert list(read(packed, "table.csv.gz").values()) == ROWS
    with pytest.raises(UniterError, match="cut off"):
        read(packed[:-10], "table.csv.gz")


@pytest.mark.parametrize("delimiter", ",\t")
def test_rows_have_the_number_of_their_first_line(read, delimiter):
    content = 'Title\nimage,caption\n1,"two\nlines"\n\n2,b\n'.replace(",", delimiter)
    assert list(read(content)) == [3, 6]


def test_quotes_in_plain_tsv_are_text(read):
    captions = ['"Stop" it says', '"never closed', "plain", 'a 5 inch nail"', 'say "hi"', '"']
    rows = read("image\tcaption\n" + "".join(f"1\t{caption}\n" for caption in captions))
    assert [row["caption"] for row in rows.values()] == captions


@settings(max_examples=150)
@given(
    st.sampled_from([",", ";", "\t"]),
    st.lists(st.tuples(*[st.text('a"\n,; ', max_size=6).map("a{}z".format)] * 2), max_size=4),
)
def test_reads_what_a_spreadsheet_writes(read, delimiter, rows):
    content = io.StringIO()
    csv.writer(content, delimiter=delimiter).writerows([("image", "caption"), *rows])
    assert [tuple(row.values()) for row in read(content.getvalue()).values()] == rows


def test_json_scalars_become_text(read):
    assert read('{"id": 7.0, "image": ["a", 1], "caption": null}') == {
        1: {"id": "7", "image": ["a", 1], "caption": ""}
    }


def test_mapping(read):
    content = "id,path,Alt Text,caption\n1,p,alt,c\n"
    assert read(content, caption="alt_text", id="") == {2: {"image": "p", "caption": "alt"}}
    assert read(content, image="id") == {2: {"image": "1", "caption": "c"}}
    with pytest.raises(UniterError, match="no column is headed 'uid'"):
        read(content, id="uid")
    with pytest.raises(UniterError, match="no column 'photo' to map"):
        read(content, photo="path")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n \n", "is empty"),
        ("Title\nimage,words\n1,a\n", "line 2: no column is headed 'caption'.*'words'.*--column"),
        ("path,file_name,caption\n", "line 1: several columns could be 'image'"),
        ("image,caption,caption\n", "line 1: several columns could be 'caption'"),
        (CLEAN + "3.jpg,a dog, a cat\n", "line 4: .* row has 3.*double quotes"),
        ("image,caption,\n3.jpg,a dog, a cat\n", "line 2: .* row has 3"),
        (CLEAN + "3.jpg,a dog,\n", "line 4: .* row has 3"),
        ("image,caption".encode("utf-16-le"), "line 1: .* NUL characters.*--encoding"),
        (CLEAN + "3.jpg\n", "line 4: .* row has 1"),
        (CLEAN + '3.jpg,"a dog\n4.jpg,a cat\n', "line 4: a quote is not closed"),
        (CLEAN + '3.jpg,"a dog\n4.jpg,"a cat"\n', "line 4: a quote is not closed"),
        ('image\tcaption\n1\t"a dog\nand\n2\tb\n', "line 2: a quote is not closed"),
        (CLEAN.encode() * 1000 + CLEAN.encode("cp1252"), "line 3002: this is not UTF-8"),
        (CLEAN + "a" * (MAX_LINE_LENGTH + 1), "line 4: it has over 1,048,576 characters"),
        ('{"image": "1", "caption": "a"}\n{"image": "2", "cap', "line 2: this is not JSON"),
        ('{"image": "1", "caption": "a"}\n[1]', "line 2: this is not a JSON object"),
        ('{"image": "1", "caption": "a"}\n{"image": "2"}', "line 2: no column .* 'caption'"),
    ],
    ids=lambda value: repr(value[-24:]),
)
def test_broken_files_name_the_line_and_the_cause(read, content, message):
    with pytest.raises(UniterError, match=rf"table\.csv,? {message}"):
        read(content)
