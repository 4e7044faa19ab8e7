import io
import tarfile

import pytest

from uniter.extract.sources import open_images

SAMPLE = {"000.jpg": b"image", "000.json": b"{}", "000.txt": "A café\n".encode()}


@pytest.fixture
def shard(tmp_path):
    def shard(name, members):
        with tarfile.open(tmp_path / name, "w") as archive:
            for member, content in members.items():
                info = tarfile.TarInfo(member)
                info.size = len(content)
                archive.addfile(info, io.BytesIO(content))
        return tmp_path / name

    return shard


def test_images_have_the_keys_that_extraction_gives(shard, imported, tmp_path, capsys):
    shard("00000.tar", SAMPLE)
    shard("00001.tar", {"./a/1.txt": b"A cat", "./a/1.webp": b"", "2.jpg": b"", "3.txt": b"Gone"})
    table = imported("img2dataset", tmp_path)
    assert table["text"] == ["A café", "A cat"]
    with open_images([tmp_path]) as images:
        assert table["images"] == [[image.key] for image in images[:2]]
    summary = capsys.readouterr().out
    assert all(
        f"1 examples because they have no {part}" in summary for part in ("caption", "image")
    )


@pytest.mark.parametrize("size", [0, 600, 1024, 2563, 3072])
def test_a_cut_off_shard(shard, refused, size):
    path = shard("00000.tar", SAMPLE)
    path.write_bytes(path.read_bytes()[:size])
    assert "00000.tar is cut off" in refused("img2dataset", path)


@pytest.mark.parametrize(
    ("members", "message"),
    [({"0.jpg": b""}, "--caption_col"), (SAMPLE | {"000.txt": b"\xe9"}, "000.txt is not UTF-8")],
)
def test_bad_captions(shard, refused, members, message):
    assert message in refused("img2dataset", shard("00000.tar", members))


def test_a_folder_without_shards(refused, tmp_path):
    assert "--output_format webdataset" in refused("img2dataset", tmp_path)


def test_dotted_names(shard, imported, capsys):
    pairs = {
        "1": ("1.png", "1.txt"),
        "2": ("2.image.png", "2.txt"),
        "3": ("3.image.TIF", "3.caption.TXT"),
        "v1.0/4": ("v1.0/4.jpg", "v1.0/4.caption.txt"),
        "a.1": ("a.1.jpg", "a.1.txt"),
        "a.2": ("a.2.image.jpg", "a.2.txt"),
    }
    members = {name: key.encode() for key, names in pairs.items() for name in names}
    unpaired = ["1.mask.png", "a.3.jpg", "a.4.txt", "5.left.png", "5.right.png", "5.txt"]
    table = imported("img2dataset", shard("0.tar", members | dict.fromkeys(unpaired, b"no")))
    assert table["id"] == table["text"] == list(pairs)
    assert table["images"] == [[image] for image, _ in pairs.values()]
    summary = capsys.readouterr().out
    assert "4 examples because they have no caption" in summary
    assert "2 examples because they have no image" in summary


def test_sidecars_and_a_garbled_caption_do_not_block_the_rest(shard, imported, capsys):
    sidecars = dict.fromkeys(["._000.jpg", "._000.txt", "__MACOSX/000.txt"], b"\0\5\x16\xb0")
    path = shard("0.tar", sidecars | SAMPLE | {"1.jpg": b"", "1.txt": b"\xe9"})
    assert imported("img2dataset", path)["text"] == ["A café"]
    out, err = capsys.readouterr()
    assert "1 written, 1 left out" in out and "1.txt is not UTF-8" in err


def test_a_member_that_was_added_again_replaces_the_first(shard, imported, caplog):
    path = shard("0.tar", SAMPLE | {"./000.jpg": b"newer", "./000.txt": b"Newer"})
    assert imported("img2dataset", path)["text"] == ["Newer"]
    with open_images([path]) as [image]:
        assert image.read() == b"newer"
    assert "repeats 2 names, such as 000.jpg" in caplog.text
