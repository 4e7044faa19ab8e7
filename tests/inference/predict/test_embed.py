"""Vectors of photos, texts and pairs, from Python and from the command."""

import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F

from tests.inference.predict.test_tasks import CASES
from uniter import Predictor, UniterForPreTraining
from uniter.cli import one_input
from uniter.cli.main import main
from uniter.data.examples import open_examples
from uniter.data.store import FeatureStore
from uniter.errors import UniterError
from uniter.importers import import_examples
from uniter.inference import embed
from uniter.inference.embed_table import embed_table

TEXTS = ["what colour", "cat", "the dog is left of the cat", "dog", "red cat"]
MODELS = {case: CASES[case] for case in ("vqa", "pair-attn", "vcr", "fusion")} | {
    "apart": ["classification", "fusion.name=gmu", "fusion.states=separate", "steps=1"],
    "pretrained": CASES["vqa"],
}


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def vectors_in(path):
    return np.array(pq.read_table(path)["embedding"].to_pylist())


@pytest.fixture
def regions(problems, monkeypatch):
    monkeypatch.setattr(embed, "BATCH_SIZE", 2)
    store = FeatureStore(problems.folder / "features")
    return [store[row] for row in range(len(TEXTS))]


def unpadded(predictor, image=None, text=None):
    """Return the sum of each side's mean final state at unit length, for one example."""
    inputs = {}
    if image is not None:
        inputs["region_features"] = torch.tensor(image.features[None]).float()
        inputs["region_boxes"] = torch.tensor(image.boxes[None]).float()
    if text is not None:
        inputs["input_ids"] = predictor.processor.tokenizer(text, return_tensors="pt").input_ids
    output = predictor.model.uniter(**inputs)
    sides = (states for states in (output.text_states, output.region_states) if states.numel())
    return sum(F.normalize(states.mean(1)) for states in sides).detach()


@pytest.mark.parametrize("case", MODELS)
def test_vectors_are_mean_states_whatever_the_task(case, trained, regions, problems, tmp_path):
    predictor = Predictor.from_pretrained(trained(*MODELS[case]))
    if case == "pretrained":
        predictor = Predictor(UniterForPreTraining(predictor.model.config), predictor.processor)
    photos = torch.cat([unpadded(predictor, image) for image in regions])
    texts = torch.cat([unpadded(predictor, text=text) for text in TEXTS])
    pairs = torch.cat([unpadded(predictor, *pair) for pair in zip(regions, TEXTS, strict=True)])
    if case == "apart":
        pairs = photos + texts
    close(predictor.embed(images=regions), photos)
    close(predictor.embed(texts=TEXTS), texts)
    close(predictor.embed(images=regions, texts=TEXTS), F.normalize(pairs))
    embed_table(predictor, None, tmp_path / "a.parquet", features=problems.folder / "features")
    close(vectors_in(tmp_path / "a.parquet")[: len(regions)], photos)


def test_a_contrastive_model_gives_the_embeddings_that_it_searches_with(trained, regions):
    predictor = Predictor.from_pretrained(trained("retrieval", "task.contrastive=true", "steps=1"))
    with torch.no_grad():
        texts, photos = predictor.model.get_embeddings(**predictor.processor(regions, TEXTS))
    close(predictor.embed(texts=iter(TEXTS)), texts)
    close(predictor.embed(regions), photos)
    close(predictor.embed(regions[0], np.array(TEXTS)), F.normalize(texts + photos[0]))
    close(predictor.embed(regions, TEXTS[0]), F.normalize(texts[0] + photos))


def test_what_cannot_be_embedded_is_refused(predictor, trained, regions):
    for arguments, message in [
        ((), "0 images and 0 texts"),
        ((regions, TEXTS[:2]), "5 images and 2 texts"),
        ((None, ["cat", float("nan")]), "Text 1 is nan"),
    ]:
        with pytest.raises(UniterError, match=message):
            predictor.embed(*arguments)
    with pytest.raises(UniterError, match="ready vectors alone"):
        Predictor.from_pretrained(trained(*CASES["vectors"])).embed(texts="cat")


@pytest.fixture
def command(predictor, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(one_input, "open_predictor", lambda _: predictor)
    return lambda *options: main(["embed", "model", "--out", "a.parquet", *map(str, options)])


def test_the_command_keeps_names_with_vectors(album, predictor, command, tmp_path, monkeypatch):
    monkeypatch.setattr(embed, "BATCH_SIZE", 2)
    monkeypatch.setattr("uniter.inference.embed_table.BATCHES_PER_GROUP", 2)
    names, texts, _ = map(list, zip(*album.rows, strict=True))
    store = FeatureStore(album.features)
    regions = [store[store.keys.to_pylist().index(name)] for name in names]
    assert command("--table", album.table, "--features", album.features) == 0
    table = pq.read_table("a.parquet").to_pydict()
    assert (table["line"], table["image"], table["text"]) == (list(range(2, 14)), names, texts)
    close(table["embedding"], predictor.embed(regions, texts))

    (tmp_path / "texts.txt").write_text("what, colour\n\ncat\n")
    assert command("--texts", "texts.txt") == 0
    close(vectors_in("a.parquet"), predictor.embed(texts=["what, colour", "cat"]))

    (tmp_path / "photos").mkdir()
    path = shutil.copy(album.photos / "1.png", "photos")
    assert command("--images", "photos") == 0
    close(vectors_in("a.parquet"), predictor.embed(regions[1]))
    close(predictor.embed([{"bytes": None, "path": path}]), predictor.embed(regions[1]))
    import_examples("vector-classification", "a.parquet", "out", vectors={"x": ["embedding"]})
    close(open_examples(tmp_path / "out").read()["vectors/x"].to_pylist(), vectors_in("a.parquet"))


def test_a_failed_command_leaves_the_older_file(command, tmp_path, capsys):
    pq.write_table(pa.table({"id": [7], "captions": [["cat", "dog"]]}), "texts.parquet")
    assert command("--table", "texts.parquet") == 0
    assert pq.read_table("a.parquet")["id"].to_pylist() == ["7", "7"]
    before = (tmp_path / "a.parquet").read_bytes()
    (tmp_path / "cut.png").write_bytes(b"\x89PNG")
    (tmp_path / "gap.jsonl").write_text('{"image": "cut.png"}\n{"image": "cut.png", "text": "a"}')
    for options, message in [
        (["--images", "cut.png"], "cut.png is not an image"),
        (["--table", "a.parquet"], "would replace the input"),
        (["--table", "gap.jsonl"], "line 2: only some rows have text"),
        (["--table", "texts.parquet", "--images", "."], "no image column"),
        (["--table", "texts.parquet", "--out", "a.npy"], "ends in .parquet"),
        ([], "Give --images DIR"),
    ]:
        assert command(*options) == 1
        assert message in capsys.readouterr().err
    assert (tmp_path / "a.parquet").read_bytes() == before and not list(tmp_path.glob(".*"))
