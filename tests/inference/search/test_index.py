import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch
from PIL import Image

from tests.inference.search.photos import draw, names
from uniter import Predictor
from uniter.errors import UniterError
from uniter.extract import BoxRule
from uniter.inference import photo_folder
from uniter.inference.scorers import ModelScorer
from uniter.inference.search import CaptionSearch, PhotoSearch


@pytest.fixture
def embedded(monkeypatch):
    """How many photos or captions, but not queries, each batch had."""
    counts, embeddings = [], ModelScorer.embed

    def counting(self, sides):
        counts.extend(len(side) for side in sides.values() if not isinstance(side, str))
        return embeddings(self, sides)

    monkeypatch.setattr(ModelScorer, "embed", counting)
    return counts


def files(folder):
    return {path: path.stat().st_ctime_ns for path in [folder, *folder.rglob("*")]}


def test_a_later_search_needs_no_detector_and_writes_nothing(
    model, predictor, photos, tmp_path, embedded
):
    before = files(photos)
    first = PhotoSearch(predictor, photos)
    ranking, index = first("red cat"), files(first.index.folder)
    moved = shutil.copytree(model, tmp_path / "moved")
    assert PhotoSearch(moved, photos, device="cpu")("red cat") == ranking
    assert (embedded, files(photos), files(first.index.folder)) == ([12], before, index)


def test_follows_the_folder(predictor, reader, photos, embedded):
    search = PhotoSearch(predictor, photos)
    assert names(search("red cat dog", 1, 2)) == ["red/cat dog.bmp"]
    draw(photos / "NEW.BMP", "white pig cow")
    assert search("white pig cow", refresh=False).searched == 12
    assert names(search("white pig cow", 1, 2)) == ["NEW.BMP"]

    changed = photos / "red" / "cat dog.bmp"
    status = changed.stat()
    draw(changed, "white hen dog")
    os.utime(changed, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert names(search("white hen dog", 1, 2)) == ["red/cat dog.bmp"]

    shutil.rmtree(photos / "green")
    (photos / "blue").rename(photos / "sky")
    shutil.copy(changed, photos / "copy.bmp")
    present = {str(p.relative_to(photos)) for p in photos.rglob("*.*")}
    assert set(names(search("green", top=100))) == present
    assert (reader.seen, embedded) == (14, [12, 1, 1])


def test_only_unusual_pictures_are_detected_again_when_decoding_changes(
    predictor, reader, photos, monkeypatch
):
    Image.open(photos / "red" / "cat dog.bmp").convert("RGBA").save(photos / "clear.png")
    PhotoSearch(predictor, photos).refresh()
    monkeypatch.setattr(photo_folder, "DECODING", photo_folder.DECODING + 1)
    PhotoSearch(predictor, photos).refresh()
    assert reader.seen == 13 + 1


def test_follows_the_captions(predictor, photos, tmp_path, embedded):
    path, photo = tmp_path / "captions.txt", photos / "red" / "cat dog.bmp"
    path.write_text("red cat dog\nblue hen\ngreen pig\n")
    search = CaptionSearch(predictor, path)
    search.refresh()
    CaptionSearch(predictor, path).refresh()
    path.write_text("blue hen\ngreen pig\nred dog\n")
    search.refresh()
    assert embedded == [3, 1]
    assert search(photo, 1, 1).hits[0]["caption"] == "red dog"


def test_another_model_shares_only_the_features(model, predictor, reader, photos, embedded):
    PhotoSearch(predictor, photos).refresh()
    other = Predictor.from_pretrained(model, "cpu")
    with torch.no_grad():
        for weights in other.model.itc_output.parameters():
            weights.neg_()  # Scores stay, and the first model's embeddings would rank backwards.
    assert names(PhotoSearch(other, photos)("red cat dog", 1, 2)) == ["red/cat dog.bmp"]
    assert (reader.seen, embedded) == (12, [12, 12])


def test_another_detector_or_box_rule_shares_nothing(model, predictor, reader, photos):
    PhotoSearch(predictor, photos).refresh()
    PhotoSearch(model, photos, detector=reader, rule=BoxRule(1, 1)).refresh()
    reader.identity = {"name": "another"}
    PhotoSearch(model, photos, detector=reader, allow_other_detector=True).refresh()
    assert reader.seen == 36


def test_what_is_left_out_is_named_every_time(model, predictor, photos, caplog):
    (photos / "a cut.jpg").write_bytes(b"not a photo")
    (photos / "z cut.png").write_bytes(b"")
    (photos / "gone.jpg").symlink_to("nowhere")
    (photos / "phone.MOV").touch()
    (photos / "loop").symlink_to(photos)
    for source in (predictor, model):
        caplog.clear()
        ranking = PhotoSearch(source, photos, photos / "index")("red")
        assert (ranking.searched, len(ranking.left_out)) == (12, 4)
        for words in ("a cut.jpg: The file is not an image", "z cut.png", "gone.jpg", "1 .mov"):
            assert words in caplog.text
    draw(photos / "z cut.png", "white cow")
    assert names(PhotoSearch(predictor, photos, photos / "index")("white cow", 1)) == ["z cut.png"]


def test_a_photo_that_changes_during_indexing_is_not_misfiled(predictor, photos, monkeypatch):
    search, photo = PhotoSearch(predictor, photos), photos / "red" / "cat dog.bmp"
    with monkeypatch.context() as patch:
        patch.setattr(
            "uniter.inference.photo_folder.decode_reduced",
            lambda _: draw(photo, "white pig"),
        )
        assert "changed while" in search("red").left_out[0]
    draw(photo, "red cat dog")
    assert names(search("red cat dog", 1)) == ["red/cat dog.bmp"]


def test_an_interrupted_or_damaged_index_is_completed(
    predictor, reader, photos, tmp_path, embedded
):
    expected = PhotoSearch(predictor, photos, tmp_path / "whole")("red cat", 3, 4)
    PhotoSearch(predictor, photos, tmp_path / "cut").refresh()
    [piece], [shard] = (list(tmp_path.glob(f"cut/{name}")) for name in ("emb*/*", "*/*.parquet"))
    piece.write_bytes(piece.read_bytes()[:-8] + bytes(8))
    leftover = piece.with_name(".a.bin.0.partial")
    leftover.write_bytes(b"half")
    shard.unlink()
    assert PhotoSearch(predictor, photos, tmp_path / "cut")("red cat", 3, 4) == expected
    assert (reader.seen, embedded, leftover.exists()) == (36, [12] * 3, False)


def test_searches_at_once_share_the_work(predictor, reader, photos, tmp_path, embedded):
    together = Barrier(3)

    def search(_):
        together.wait()
        return PhotoSearch(predictor, photos, tmp_path / "index")("red cat")

    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(search, range(3))
    assert (others, reader.seen, embedded) == ([first] * 2, 12, [12])


def test_refuses_other_folders_versions_and_sizes(predictor, photos, tmp_path, monkeypatch):
    with pytest.raises(UniterError, match="holds other files"):
        PhotoSearch(predictor, photos, photos)
    (tmp_path / "search-index.json").write_text('{"format_version": 2}')
    with pytest.raises(UniterError, match="format version 2"):
        PhotoSearch(predictor, photos, tmp_path)
    monkeypatch.setattr("uniter.inference.search.MAX_ITEMS", 11)
    with pytest.raises(UniterError, match="over 11 items"):
        PhotoSearch(predictor, photos).refresh()
