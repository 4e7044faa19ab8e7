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
    assert (
        "no caption: 1\nSamples left out because they have no image: 1" in capsys.readouterr().out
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
