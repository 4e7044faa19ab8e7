import numpy as np
import pyarrow as pa
import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

from uniter.data.store import Manifest, Regions, StoreWriter
from uniter.importers.holdout import hold_out

SPELLINGS = ["p/a{}.png", "./p/a{}.png", "P\\A{}.PNG", "a{}", "/home/x/p/a{}.png", "p//a{}.png"]


def splits_of(images, fraction=0.25):
    splits = pa.chunked_array([["train"] * len(images)])
    return hold_out(pa.chunked_array([images]), splits, fraction, None).to_pylist()


def photos_in(split, photos, splits):
    return {n for row, side in zip(photos, splits, strict=True) if side == split for n in row}


mentions = st.tuples(st.integers(0, 30), st.sampled_from(SPELLINGS))


@settings(max_examples=60)
@given(st.lists(st.lists(mentions, min_size=1, max_size=2), min_size=1), st.floats(0.05, 0.9))
def test_no_photo_is_on_both_sides(rows, fraction):
    splits = splits_of([[form.format(n) for n, form in row] for row in rows], fraction)
    photos = [[n for n, _ in row] for row in rows]
    assert not photos_in("train", photos, splits) & photos_in("val", photos, splits)


@given(st.lists(mentions, min_size=1), st.lists(mentions))
def test_a_photo_keeps_its_side_when_rows_are_added(rows, more):
    images = [[form.format(n)] for n, form in rows + more]
    assert splits_of(images)[: len(rows)] == splits_of(images[: len(rows)])


def test_unrelated_examples_go_by_the_hash_of_their_first_name():
    images = [[f"IMG_{n}.JPG", f"other/{n}.png"][: 1 + n % 2] for n in range(100)]
    expected = [xxhash.xxh3_64_intdigest(row[0].encode()) < 2**62 for row in images]
    assert [split == "val" for split in splits_of(images)] == expected


def test_spellings_and_mirrored_pairs_through_the_command(write, imported):
    rows = (f"a{n}.png,./A{n ^ 1}.PNG,two squares,true\n" for n in range(80))
    write("pairs.csv", "left,right,sentence,label\n" + "".join(rows))
    splits = imported("pairs", "pairs.csv", "--holdout", 0.25)["split"]
    assert splits[::2] == splits[1::2] and 8 <= splits.count("val") <= 32
    assert set(splits) == {"train", "val"}


@pytest.mark.parametrize(("steps", "max_lost"), [([1], 2), ([1, 7, 31], 200)])
def test_pairs_that_join_all_photos_are_cut(steps, max_lost, caplog):
    photos = [(n, (n + step) % 200) for n in range(200) for step in steps]
    splits = splits_of([[f"{n}.png" for n in row] for row in photos])
    trained, held, lost = map(splits.count, ["train", "val", "between"])
    assert not photos_in("train", photos, splits) & photos_in("val", photos, splits)
    assert held / (held + trained) == pytest.approx(0.25, abs=0.02)
    assert 0 < lost <= max_lost and f"{lost} examples have a photo of train" in caplog.text


def test_copies_that_a_store_shows_stay_together(write, imported):
    with StoreWriter("store", Manifest(detector={}, feature_size=1, num_classes=0)) as writer:
        for n in range(60):
            writer.add(f"{n}.png", Regions(np.full((1, 1), n // 2), np.ones((1, 4)), np.ones(1)))
    write("a.csv", "image,caption\n" + "".join(f"{n}.png,a\n" for n in range(60)))
    splits = imported("captions", "a.csv", "--holdout", 0.5, "--only-in", "store")["split"]
    assert splits[::2] == splits[1::2] and set(splits) == {"train", "val"}
