"""What `fit` makes of a table: its task, its columns and its photos."""

import json
import zipfile

import pytest

from uniter.auto.examples import find_photos, read_examples
from uniter.errors import UniterError
from uniter.tasks.finetuning.predictions import write_csv

KEYS = [f"{number}.jpg" for number in range(60)]
PHOTO, ID = "{n}.jpg", "{n}"
SENTENCE, QUESTION = "a dog, number {n}, runs on the grass", "Welche Farbe hat es?"
COLOUR, TAGS = ["red", "green", "blue"], ["a, b", "a", "b", "b, c", "c", "a, c"]


def table_of(folder, **columns):
    """Write 60 rows. A column is a pattern for the row's number `n`, or values that take turns."""
    cells = [[c] if isinstance(c, str) else c for c in columns.values()]
    rows = [[str(c[n % len(c)]).format(n=n) for c in cells] for n in range(60)]
    return write_csv(folder / "table.csv", [list(columns), *rows])


def read(path, task=None, keys=KEYS, **columns):
    return read_examples(path, keys, task, columns, "utf-8")


@pytest.mark.parametrize(
    "columns, task, first",
    [
        ({"image_id": ID, "question": "why", "answer": COLOUR}, "vqa", {"answers": ["red"]}),
        ({"Bild": PHOTO, "Frage": QUESTION, "Antwort": COLOUR}, "vqa", {"text": QUESTION}),
        ({"file": PHOTO, "question": "why", "category": TAGS, "answer": COLOUR}, "vqa", {}),
        ({"photo": PHOTO, "comment_number": [0, 1, 2], "comment": SENTENCE}, "retrieval", {}),
        ({"x": PHOTO, "y": SENTENCE, "url": "example.org/{n}"}, "retrieval", {}),
        ({"x": PHOTO, "y": "一只狗在第{n}块草地上跑"}, "retrieval", {}),
        ({"x": PHOTO, "y": SENTENCE, "z": COLOUR}, "classification", {"label": "red"}),
        ({"row": ID, "pic": PHOTO, "kind": COLOUR}, "classification", {"text": "a photo"}),
        ({"id": ID, "label": [0, 1, 2]}, "classification", {"images": ["0.jpg"], "label": "0"}),
        ({"image": PHOTO, "town": ["Paris, France", "Rome, Italy"]}, "classification", {}),
        ({"image": PHOTO, "z": TAGS}, "multilabel", {"labels": ["a", "b"]}),
        ({"id": ID, "genres": ["a|b", "c"], "plot": SENTENCE}, "multilabel", {}),
        ({"image": PHOTO, "title": "hat", "price": "{n},5"}, "regression", {"value": 0.5}),
        ({"image": PHOTO, "rating": [1, 2, 3]}, "regression", {}),
        ({"image": PHOTO, "age": range(20, 50)}, "regression", {}),
        (
            {"image": PHOTO, "part": ["Test", "train"], "z": COLOUR},
            "classification",
            {"split": "Test"},
        ),
    ],
)
def test_the_task_is_worked_out(tmp_path, columns, task, first):
    examples = read(table_of(tmp_path, **columns))
    assert examples.task == task and task in examples.choice
    assert len(examples.rows) == 60 and first.items() <= examples.rows[0].items()


@pytest.mark.parametrize(
    "columns, question, options",
    [
        ({"image": PHOTO, "a": COLOUR, "b": COLOUR}, "--column label=", {"label": "b"}),
        ({"image": PHOTO, "a": SENTENCE, "b": SENTENCE}, "--column text=", {"text": "a"}),
        ({"a": PHOTO, "b": KEYS[::-1], "label": COLOUR}, "--column image=", {"image": "b"}),
        ({"image": PHOTO, "z": [1, 2, 3]}, "--task regression", {"task": "regression"}),
        ({"image": PHOTO, "z": [1, 2, 3]}, "classes or amounts", {"value": "z"}),
        ({"image": PHOTO, "z": QUESTION}, "no clear label", {"task": "retrieval"}),
        ({"image": PHOTO, "label": COLOUR, "split": "dev"}, "--column split=", {"split": ""}),
    ],
)
def test_what_is_unclear_is_asked(tmp_path, columns, question, options):
    with pytest.raises(UniterError, match=question):
        read(path := table_of(tmp_path, **columns))
    assert len(read(path, **options).rows) == 60


@pytest.mark.parametrize(
    "columns, options, message",
    [
        ({"x": "{n}.png", "label": COLOUR}, {}, "Check --images"),
        ({"image": PHOTO, "label": COLOUR}, {"keys": KEYS[:50]}, "10 of the 60 photos"),
        ({"0.jpg": PHOTO, "red": COLOUR}, {}, "line of headings"),
        ({"image": PHOTO, "label": COLOUR}, {"text": "txt"}, "no column 'txt'"),
        ({"image": PHOTO, "label": COLOUR}, {"colour": "label"}, "no column 'colour'"),
        ({"image": PHOTO, "text": ["a", ""], "label": COLOUR}, {}, "line 3: the text is empty"),
    ],
)
def test_bad_tables_are_refused(tmp_path, columns, options, message):
    with pytest.raises(UniterError, match=message):
        read(table_of(tmp_path, **columns), **options)


def test_a_few_missing_photos_are_counted(tmp_path, caplog):
    examples = read(table_of(tmp_path, image=PHOTO, label=COLOUR), keys=KEYS[2:])
    assert (len(examples.rows), len(examples.remarks)) == (58, 2) and "'0.jpg'" in caplog.text


def test_a_files_name_gives_no_split_and_its_ids_may_repeat(tmp_path):
    rows = [{"id": 1, "file_name": key, "tags": ["a", "b"][: len(key) % 3]} for key in KEYS]
    (path := tmp_path / "dev.jsonl").write_text("\n".join(map(json.dumps, rows)))
    examples = read(path)
    assert examples.task == "multilabel" and {row["split"] for row in examples.rows} == {"train"}


def test_a_name_stands_for_a_longer_one_only_where_that_is_safe():
    keys = ["1_a.jpg", "2_a.jpg", "2_b.jpg", "3.jpg"]
    assert find_photos(["1.jpg", "2.jpg"], keys) == {"1.jpg": "1_a.jpg"}
    assert find_photos(["1.jpg", "3.jpg"], keys) == {"3.jpg": "3.jpg"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "table, images, task, rows",
    [
        ("daquar/data.csv", "daquar/images", "vqa", 12_468),
        ("flickr8k/esnlive_dev.csv", "flickr8k/images", "classification", 3217),
        ("flickr8k/Flickr8k.token.txt", "flickr8k/images", "retrieval", 40_455),
        ("movies/movies.csv", "movies/posters.zip", "multilabel", 6296),
    ],
)
def test_real_tables_need_no_options(real_data, table, images, task, rows):
    if (source := real_data / images).is_dir():
        keys = [path.name for path in source.iterdir()]
    else:
        with zipfile.ZipFile(source) as archive:
            keys = archive.namelist()
    examples = read(real_data / table, keys=keys)
    assert (examples.task, len(examples.rows)) == (task, rows)
