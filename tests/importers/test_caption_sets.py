"""COCO, Visual Genome, Flickr and img2dataset's shards."""

import io
import json
import re
import tarfile
from collections import Counter

import pytest

from uniter.extract.sources import open_images

COCO = json.dumps(
    {
        "annotations": [{"id": 9, "image_id": 2, "caption": "A dog.\n"}],
        "images": [{"id": 1, "file_name": "1.jpg"}, {"id": 2, "file_name": "2.jpg"}],
    }
)


@pytest.mark.parametrize(
    ("name", "split"),
    [("captions_train2014", "train"), ("captions_val2017", "val"), ("festival", "train")],
)
def test_split_comes_from_the_file_name(write, imported, name, split):
    write(f"{name}.json", "\ufeff" + COCO)
    assert imported("coco", f"{name}.json") == {
        "id": ["9"],
        "text": ["A dog."],
        "images": [["2.jpg"]],
        "split": [split],
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (COCO[:-5], "not whole, valid JSON"),
        ("[]", "lists no 'images'"),
        (COCO.replace("caption", "bbox"), "annotations[0] has no 'caption'"),
        (COCO.replace("A dog.", ""), "annotations[0]: the caption is empty"),
        (COCO.replace('"id": 2', '"id": 3'), "annotations[0]: no image has the id 2"),
        (COCO.replace('"id": 1', '"id": 2'), "images[1]: another image has the id 2"),
    ],
)
def test_bad_coco_files(write, refused, content, message):
    write("a.json", content)
    assert message in refused("coco", "a.json")


def test_vizwiz_flags_and_flawed_annotations_are_counted(write_json, imported, capsys):
    sound = {"image_id": 1, "caption": "A dog.", "is_rejected": False, "is_precanned": False}
    changes = [{"is_rejected": True}, {"is_precanned": True}, {"caption": ""}, {"image_id": 7}]
    changes += [{"image_id": 2}, {}]
    images = [{"id": id_, "file_name": f"{n}.jpg"} for n, id_ in enumerate([1, 2, 2])]
    annotations = [sound | {"id": n} | change for n, change in enumerate(changes)]
    write_json("a.json", {"images": images, "annotations": annotations})
    assert imported("coco", "a.json")["id"] == ["5"]
    out, err = capsys.readouterr()
    for count, reason in [(1, "rejected"), (1, "precanned"), (3, "flawed")]:
        assert re.search(f"Left out {count} .*{reason}", out)
    assert "annotations[2]: the caption is empty" in err


def test_real_coco(real_data, imported):
    folder = real_data / "formats" / "coco"
    source = folder / "annotations" / "captions_val2017.json"
    table, notes = imported("coco", source), json.loads(source.read_bytes())["annotations"]
    assert table["text"] == [note["caption"].strip() for note in notes]
    assert table["images"] == [[f"{note['image_id']:012d}.jpg"] for note in notes]


def test_visual_genomes_regions(write_json, imported, capsys):
    regions = [{"region_id": 5, "phrase": "a clock"}, {"region_id": 6, "phrase": " "}]
    older = [{"id": 7, "phrase": "a van"}]
    write_json("a.json", [{"regions": regions, "id": 1}, {"id": 2, "regions": older}])
    assert imported("visual-genome", "a.json") == {
        "id": ["5", "7"],
        "text": ["a clock", "a van"],
        "images": [["1.jpg"], ["2.jpg"]],
        "split": ["train"] * 2,
    }
    assert "1 examples because their phrase is empty" in capsys.readouterr().out


def test_flawed_records_do_not_block_the_rest(write_json, imported, capsys):
    regions = [{"region_id": 5}, {"region_id": 6, "phrase": "a van"}]
    write_json("a.json", [{"id": 1}, {"id": 2, "regions": regions}])
    assert imported("visual-genome", "a.json")["id"] == ["6"]
    assert "1 written, 2 left out" in capsys.readouterr().out


def test_another_of_visual_genomes_files(write_json, refused):
    write_json("a.json", [{"id": 1, "qas": []}])
    assert "a.json, [0] has no 'regions'" in refused("visual-genome", "a.json")


TOKENS = '\ufeff1.jpg#0\t" Stop " , it says .\r\n\r\n2.jpg#0\tA #1 fan\r\n3.jpg#0\tA cat\r\n'


def test_token_file(write, imported):
    write("a.token", TOKENS)
    assert imported("flickr", "a.token") == {
        "id": ["1.jpg#0", "2.jpg#0", "3.jpg#0"],
        "text": ['" Stop " , it says .', "A #1 fan", "A cat"],
        "images": [["1.jpg"], ["2.jpg"], ["3.jpg"]],
        "split": ["train"] * 3,
    }


def test_official_lists_are_the_default(write, imported, capsys):
    write("a.token", TOKENS)
    write("Flickr_8k.trainImages.txt", "2.jpg\n")
    write("Flickr_8k.devImages.txt", "1.jpg\n")
    assert imported("flickr", "a.token")["split"] == ["val", "train", "unlisted"]
    assert "Flickr_8k.devImages.txt" in capsys.readouterr().err
    assert imported("flickr", "a.token", "--split", "test")["split"] == ["test"] * 3


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("4.jpg,A dog", "expected `name#n<TAB>caption`"),
        ("4.jpg#0\tA dog\tx", "expected"),
        ("4.jpg#0\t", "the caption is empty"),
    ],
)
def test_a_bad_line_is_named_and_left_out(write, imported, capsys, line, message):
    write("a.token", f"{TOKENS}{line}\n5.jpg#0\tA pig")
    assert len(imported("flickr", "a.token")["id"]) == 4
    out, err = capsys.readouterr()
    assert f"a.token, line 5: {message}" in err and "5 examples: 4 written, 1 left out" in out


@pytest.mark.parametrize("delimiter", "\t,;")
@pytest.mark.parametrize("title", ["", "image\tcaption\n", "Set #2\t\n\nimage#n\tcaption\n"])
def test_titles_and_delimiters(write, imported, capsys, title, delimiter):
    write("a.txt", f"{title}1.png#0\tA square\n1.png#1\tA red box\n".replace("\t", delimiter))
    assert imported("flickr", "a.txt")["text"] == ["A square", "A red box"]
    assert ("before the first caption" in capsys.readouterr().out) == bool(title)


def test_a_code_page(tmp_path, imported):
    (tmp_path / "a.txt").write_text("1.png#0\tA café", encoding="cp1252")
    assert imported("flickr", tmp_path / "a.txt", "--encoding", "cp1252")["text"] == ["A café"]


def test_a_plain_table_is_sent_to_its_format(write, refused):
    write("a.txt", "image,caption\n1.png,A #1 fan\n")
    assert "uniter import captions" in refused("flickr", "a.txt")


def test_real_flickr8k(real_data, imported):
    source = real_data / "flickr8k" / "Flickr8k.token.txt"
    table, lines = imported("flickr", source), source.read_text().splitlines()
    assert table["text"] == [line.split("\t")[1].strip() for line in lines]
    assert Counter(table["split"]) == {"train": 30000, "val": 5000, "test": 5000, "unlisted": 460}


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
