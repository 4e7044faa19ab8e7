import os
import shutil
import tarfile

import pytest
import webdataset

from uniter.errors import UniterError
from uniter.extract.sources import open_images

IMAGES = {"a.jpg": b"first", "deep/er/b.1.PNG": b"second" * 200, "é.WebP": b"third"}
CLUTTER = [".hidden.jpg", "__MACOSX/a.jpg", ".cache/c.jpg", "deep/._b.jpg", "captions.txt"]


def contents(*sources):
    with open_images(sources) as files:
        return {file.key: file.read() for file in files}


@pytest.fixture
def folder(tmp_path):
    for name, content in (IMAGES | dict.fromkeys(CLUTTER, b"")).items():
        path = tmp_path / "folder" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return tmp_path / "folder"


@pytest.fixture
def shards(tmp_path):
    (tmp_path / "shards").mkdir()
    for shard in range(2):
        with webdataset.TarWriter(str(tmp_path / "shards" / f"{shard:05d}.tar")) as writer:
            for key in (f"{shard}0", f"{shard}1"):
                writer.write({"__key__": key, "jpg": key.encode(), "txt": "a dog", "json": {}})
    return tmp_path / "shards"


def archive(folder, format):
    return folder.parent / shutil.make_archive(folder, format, folder)


def test_a_folder_and_its_archives_give_the_same_images(folder, caplog):
    caplog.set_level("INFO", "uniter")
    for source in (folder, archive(folder, "zip"), archive(folder, "tar")):
        assert contents(source) == IMAGES
    assert caplog.messages == ["Ignoring other files: 1 .txt."] * 3


def test_shards_come_as_a_folder_or_one_by_one(shards):
    expected = {f"{key}.jpg": key.encode() for key in ("00", "01", "10", "11")}
    assert contents(shards) == contents(*sorted(shards.iterdir())) == expected


def test_links_are_followed_but_not_in_circles(folder, tmp_path):
    (tmp_path / "links").mkdir()
    (tmp_path / "links" / "train").symlink_to(folder)
    (folder / "loop").symlink_to(folder)
    assert list(contents(tmp_path / "links")) == [f"train/{name}" for name in IMAGES]


def test_a_name_that_is_not_utf8_gets_a_storable_key(folder):
    (folder / os.fsdecode(b"caf\xe9.jpg")).write_bytes(b"latin")
    assert contents(folder)["caf\\xe9.jpg"] == b"latin"


def test_every_cut_of_a_shard_is_noticed(shards):
    shard = shards / "00001.tar"
    whole = shard.read_bytes()
    with tarfile.open(shard) as tar:
        last_header = tar.getmembers()[-1].offset
        end = tar.offset
    garbled = whole[:last_header] + b"x" * 512 + whole[last_header + 512 :]
    for content in [garbled, *(whole[:cut] for cut in range(0, end + 1, 128))]:
        shard.write_bytes(content)
        with pytest.raises(UniterError, match=r"00001\.tar is cut off or damaged"):
            contents(shards)


def test_a_cut_off_zip_is_noticed(folder):
    path = archive(folder, "zip")
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(UniterError, match=r"folder\.zip is cut off"):
        contents(path)


def test_unusable_sources_are_refused(folder):
    with pytest.raises(UniterError, match=r"both hold a\.jpg"):
        contents(folder, folder / "a.jpg")
    with pytest.raises(UniterError, match="absent does not exist"):
        contents(folder / "absent")
    with pytest.raises(UniterError, match=r"no images.*uncompressed"):
        contents(archive(folder, "gztar"))
