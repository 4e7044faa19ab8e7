import numpy as np
import pytest

from uniter.data import examples
from uniter.data.store import Manifest, Regions, StoreWriter


@pytest.fixture(autouse=True)
def source(write, monkeypatch):
    monkeypatch.setattr(examples, "ROWS_PER_BATCH", 3)
    write("a.csv", "image,caption\nx/1.jpg,a\nx/2.jpg,b\nx/3.jpg,c\nx/1.jpg,d\n")
    write("one", "\ufeff1\r\n\r\n1\r\n")
    write("two", "2.jpg\n9.jpg\n")
    write("all", "1\n2\n3\n")


def test_split_files(imported, capsys):
    table = imported("captions", "a.csv", "--split-file", "dev=one", "--split-file", "test=two")
    assert table["split"] == ["val", "test", "unlisted", "val"]
    out, err = capsys.readouterr()
    assert " ".join(out.splitlines()[1:4]).split() == ["val", "2", "test", "1", "unlisted", "1"]
    assert "'unlisted': 1 of them, such as x/3.jpg" in err
    assert "1 of the 2 names in two fit no image, such as '9.jpg'" in err


def test_one_split_from_overlapping_files(imported):
    table = imported("captions", "a.csv", "--split-file", "val=one", "--split-file", "dev=all")
    assert table["split"] == ["val"] * 4


def test_exclude(imported, capsys):
    assert imported("captions", "a.csv", "--exclude", "one", "--exclude", "two")["text"] == ["c"]
    assert "Left out 3 examples whose image is excluded" in capsys.readouterr().out


def test_exclude_reaches_subfolders_and_other_letter_case(write, imported, capsys):
    write("b.csv", "image,caption\n3.png,a\nold/4.png,b\n./A.PNG,c\nb.png,d\nB.png,e\n5.png,f\n")
    write("list", "3.png\n4.png\na.png\nB.png\n")
    assert imported("captions", "b.csv", "--exclude", "list")["text"] == ["f"]
    assert "fit no image" not in capsys.readouterr().err


def test_exclude_knows_cocos_spellings(write, imported):
    write("b.csv", "image,caption\nCOCO_val2014_000000000042.jpg,a\n000000000007.jpg,b\n8,c\n")
    write("list", "42\nCOCO_train2014_000000000007.JPG\n")
    assert imported("captions", "b.csv", "--exclude", "list")["text"] == ["c"]


def test_only_in(imported, capsys):
    with StoreWriter("store", Manifest(detector={}, feature_size=1, num_classes=0)) as writer:
        writer.add("3.jpg", Regions(np.ones((1, 1)), np.ones((1, 4)), np.ones(1)))
    assert imported("captions", "a.csv", "--only-in", "store", "--exclude", "two")["text"] == ["c"]
    assert "Left out 2 examples whose image has no features" in capsys.readouterr().out


def test_holdout_moves_whole_training_images_whatever_else_the_table_holds(write, imported):
    def splits(images):
        rows = (f"{n}.jpg,a,{'train' if n >= 50 else 'test'}\n" for n in images)
        write("b.csv", "image,caption,split\n" + "".join(rows))
        table = imported("captions", "b.csv", "--holdout", 0.25)
        return set(zip(images, table["split"], strict=True))

    whole = splits([*range(450)] * 2)
    assert len(whole) == 450
    assert {n for n, split in whole if split == "test"} == set(range(50))
    assert 75 < sum(split == "val" for _, split in whole) < 125
    assert splits(range(300, 100, -1)) < whole


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--split-file train=all --split-file test=two", "'x/2.jpg' is in both all and two"),
        ("--split val --split-file test=two", "not both"),
        ("--split-file =two", "needs a name"),
        ("--holdout 5", "Give a fraction"),
        ("--exclude all", "All the examples are left out: 4 by --exclude"),
        ("--exclude missing", "missing is not a file"),
        ("--only-in missing", "not a feature store"),
    ],
)
def test_bad_options(refused, options, message):
    assert message in refused("captions", "a.csv", *options.split())


def test_renamed_splits_take_part_in_the_holdout(write, imported, refused):
    write("dev.csv", "image,caption\n" + "".join(f"{n},a\n" for n in range(30)))
    write("test.csv", "image,caption\n30,a\n")
    command = ["captions", "dev.csv", "test.csv", "--holdout", 0.3, "--rename-split"]
    *dev, test = imported(*command, "dev=train")["split"]
    assert (set(dev), test) == ({"train", "val"}, "test")
    assert "no split 'extra' to rename" in refused(*command, "extra=train")


def test_either_image_of_a_pair_counts(write, imported, refused):
    write("b.csv", "left,right,sentence,label\n1,4,a,1\n5,2,b,0\n6,7,c,1\n")
    lists = ["--split-file", "val=one", "--split-file", "test=two"]
    assert imported("pairs", "b.csv", *lists)["split"] == ["val", "test", "unlisted"]
    assert imported("pairs", "b.csv", "--exclude", "all")["text"] == ["c"]
    write("b.csv", "left,right,sentence,label\n1,2,a,1\n")
    assert "'1' with '2' is in both one and two" in refused("pairs", "b.csv", *lists)
