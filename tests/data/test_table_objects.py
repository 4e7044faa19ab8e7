"""Tables that are Python objects, and photos that are held in a table's cells."""

import io
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from uniter.data.examples import open_examples
from uniter.data.tables import as_sources
from uniter.errors import UniterError
from uniter.extract import decode_image
from uniter.extract.sources import open_images
from uniter.importers import import_examples

pd, datasets = pytest.importorskip("pandas"), pytest.importorskip("datasets")

COLOURS = [(255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 0, 0)]
LABELS = ["red", "green", "blue", "red"]
PICTURES = [Image.new("RGB", (4, 3), colour) for colour in COLOURS]


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


FILES = list(map(png, PICTURES))


def columns(images):
    return {"image": images, "text": ["a", "b", "c", "d"], "label": LABELS}


def named(names):
    return [{"bytes": file, "path": name} for file, name in zip(FILES, names, strict=True)]


def dataset(images):
    typed = datasets.Dataset.from_dict(columns(images)).cast_column("image", datasets.Image())
    return typed.cast_column("label", datasets.ClassLabel(names=["blue", "green", "red"]))


def parquet(table, name="a.parquet"):
    pq.write_table(pa.table(table), name)
    return name


def saved():
    for label, picture in zip(LABELS, PICTURES, strict=True):
        picture.save(f"{label}.png")
    return [f"{label}.png" for label in LABELS]


def imported(source, format="classification", **options):
    import_examples(format, source, "out", overwrite=True, **options)
    return open_examples(Path("out")).read().to_pydict()


def colours(source):
    with open_images(as_sources(source)) as files:
        return {file.key: decode_image(file.read()).getpixel((0, 0)) for file in files}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


SOURCES = {
    "pandas, PIL": lambda: pd.DataFrame(columns(PICTURES)),
    "pandas, bytes": lambda: pd.DataFrame(columns(FILES), index=[9, 3, 3, 0]),
    "pandas, bytearrays": lambda: pd.DataFrame(columns(list(map(bytearray, FILES)))),
    "pandas, pixels": lambda: pd.DataFrame(columns(list(map(np.asarray, PICTURES)))),
    "pandas, paths": lambda: pd.DataFrame(columns(list(map(Path, saved())))).set_index("image"),
    "pandas, from Parquet": lambda: pd.read_parquet(parquet(columns(named("abca")))),
    "pandas, Arrow's types": lambda: pd.read_parquet(
        parquet(columns(FILES)), dtype_backend="pyarrow"
    ),
    "polars": lambda: pytest.importorskip("polars").DataFrame(columns(FILES)),
    "arrow, lists": lambda: pa.table(columns([[photo] for photo in named("abca")])),
    "Parquet, bytes": lambda: parquet(columns(FILES)),
    "Parquet, any heading": lambda: parquet(
        pa.table(columns(FILES)).rename_columns({"image": "x"})
    ),
    "Parquet, names": lambda: parquet(columns(named("abca"))),
    "Parquet, namesakes": lambda: parquet(columns(named("aabc"))),
    "Parquet, paths": lambda: parquet(columns(saved())),
    "Parquet, from datasets": lambda: dataset(FILES).to_parquet("a.parquet") and "a.parquet",
    "Dataset": lambda: dataset(FILES),
    "Dataset, paths": lambda: dataset(saved()).with_format("numpy"),
    "Dataset, indices": lambda: dataset(FILES).select([3, 2, 1, 0]).sort("text"),
    "IterableDataset": lambda: dataset(FILES).to_iterable_dataset(),
    "IterableDataset, untyped": lambda: datasets.IterableDataset.from_generator(
        lambda: iter(pd.DataFrame(columns(PICTURES)).to_dict("records"))
    ),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_import_names_each_photo_as_extraction_does(kind):
    source = SOURCES[kind]()
    examples, photos = imported(source), colours(source)
    assert (examples["text"], examples["label"]) == (list("abcd"), LABELS)
    assert [photos[key] for [key] in examples["images"]] == COLOURS
    assert len(photos) == 3


def test_names_are_keys_where_they_tell_photos_apart():
    assert imported(parquet(columns(named("abca"))))["images"] == [["a"], ["b"], ["c"], ["a"]]


def test_a_dict_gives_splits_whose_photos_may_have_one_name():
    whole = dataset(named("abab"))
    parts = {"train": whole.select([1, 0]), "validation": whole.select([2]).remove_columns("label")}
    examples = imported(source := datasets.DatasetDict(parts))
    assert examples["split"] == ["train", "train", "val"]
    assert examples["label"] == ["green", "red", None]
    assert [colours(source)[key] for [key] in examples["images"]] == [COLOURS[n] for n in (1, 0, 2)]
    test = datasets.Dataset.from_dict(columns(FILES), split="test")
    assert imported([whole, test])["split"] == ["train"] * 4 + ["test"] * 4


def test_shards_may_repeat_a_photo_but_not_give_its_name_to_another():
    first = parquet(columns(named("abca")))
    assert list(colours([first, parquet(columns(named("adca")), "b.parquet")])) == list("abcd")
    with pytest.raises(UniterError, match=r"a\.parquet and c\.parquet both hold b"):
        colours([first, parquet(columns(named("bdeb")), "c.parquet")])


def test_a_column_of_names_goes_before_one_of_photos(caplog):
    source = parquet({"jpg": FILES, "file_name": list("abca"), "caption": LABELS})
    assert imported(source, "captions")["images"] == [["a"], ["b"], ["c"], ["a"]]
    assert "--column image=jpg" in caplog.text
    [key] = imported(source, "captions", columns={"image": "jpg"})["images"][1]
    assert colours(source)[key] == COLOURS[1]


def test_other_bytes_are_no_photos():
    sounds = [{"bytes": b"RIFF\xff\xff\0\0WAVE", "path": "a.wav"}] * 4
    source = parquet(columns(FILES) | {"text": [b"BMW"] * 4, "sound": sounds})
    assert len(colours(source)) == 3 and imported(source)["text"] == ["BMW"] * 4


def test_a_pil_image_is_upright_and_has_its_palette():
    turned, (red, blue) = PICTURES[0].copy(), (Image.new("P", (4, 3)) for _ in range(2))
    turned.getexif()[274] = 6
    red.putpalette([255, 0, 0])
    blue.putpalette([0, 0, 255])
    with open_images(as_sources(pd.DataFrame({"x": [PICTURES[0], turned, red, blue]}))) as files:
        images = [decode_image(file.read()) for file in files]
    assert [image.size for image in images] == [(4, 3), (3, 4), (4, 3), (4, 3)]
    assert images[3].getpixel((0, 0)) == (0, 0, 255)


def test_pandas_gaps_arrays_and_mixed_cells_are_read_as_a_files_are():
    frame = pd.DataFrame(
        {
            "Image": ["a.jpg", 7, None, np.int64(8)],
            "question": pd.Categorical(["why", "how", None, "who"]),
            "answers": [np.array(["x", "y"]), pd.NA, np.nan, ("z", np.float32(2))],
            "id": pd.array([1, 2, None, 2**60 + 1], "Int64"),
            0: [np.ones(2), np.zeros(2), None, np.ones(2)],
        }
    )
    examples = imported(frame, "vqa", vectors={"v": ["0"]})
    assert examples["images"] == [["a.jpg"], ["7"], ["8"]]
    assert examples["answers"] == [["x", "y"], None, ["z", "2"]]
    assert examples["id"] == ["1", "2", str(2**60 + 1)]
    assert examples["vectors/v"] == [[1, 1], [0, 0], [1, 1]]


@pytest.mark.parametrize(
    "source, message",
    [
        (None, "NoneType is not a table"),
        (columns(FILES), r"dict is not a table.*pandas\.DataFrame"),
        ([{"image": "a.jpg"}], "dict is not a table"),
        (pd.Series(["a.jpg"]), "Series is not a table"),
        (pa.table(columns(FILES)).to_reader(), r"RecordBatchReader is not a table.*read_all"),
        (pd.DataFrame(), "the DataFrame: no column is headed 'image'"),
        (pd.DataFrame(columns(FILES))[:0], "the DataFrame holds no examples"),
        (pd.DataFrame(columns([*FILES[:3], None])), "the DataFrame, row 4: the image is empty"),
        (pd.DataFrame(columns([Image.open(io.BytesIO(FILES[0][:45]))] * 4)), "closed or damaged"),
    ],
    ids=range(9),
)
def test_wrong_objects_are_refused(source, message):
    with pytest.raises(UniterError, match=message):
        imported(source)


def test_a_download_is_no_object():
    with pytest.raises(UniterError, match="reads a download's files"):
        imported(pd.DataFrame(columns(FILES)), "coco")
