from itertools import permutations, product

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from uniter.data.image_keys import link_spellings, match_keys
from uniter.errors import UniterError


def match(names, keys):
    chunked = (pa.chunked_array([s[:1], s[1:]], pa.string()) for s in (names, keys))
    return match_keys(*chunked).tolist()


def test_every_spelling_finds_its_key():
    names = ["val/1.jpg", "1.jpg", "1", "val/1", "./val/1.jpg", "val\\1.jpg", "/home/x/val/1.jpg"]
    assert match(names * 2, ["val/11.jpg", "val/1.jpg"]) == [1] * 14


def test_keys_without_extensions_windows_drives_and_macos_accents():
    assert match(["C:\\photos\\1.JPG", "caf\u00e9.jpg"], ["cafe\u0301.jpg", "1"]) == [1, 0]


@pytest.mark.parametrize("name", ["train/1.jpg", "al/1.jpg", "1.png", "1.jpg.1", "1.2", "val", ""])
def test_near_misses_do_not_match(name):
    assert match([name], ["val/1.jpg"]) == [-1]


def test_an_exact_match_is_never_ambiguous():
    assert match(["1.jpg", "a/1.jpg"], ["a/1.jpg", "1.jpg"]) == [1, 0]


def test_nothing_to_match():
    assert match([], ["1.jpg"]) == []
    assert match(["1.jpg"], []) == [-1]


@pytest.mark.parametrize(
    ("names", "keys", "message"),
    [
        (["2", "1.jpg"], ["a/1.jpg", "2", "b/1.jpg"], "'1.jpg' fits both 'a/1.jpg' and 'b/1.jpg'"),
        (["1"], ["1.jpg", "1.png"], "'1' fits both '1.jpg' and '1.png'"),
        (["a/1.jpg", "b/1.jpg"], ["1.jpg"], "'a/1.jpg' and 'b/1.jpg' both fit '1.jpg'"),
        (["/a/1.jpg", "/b/1.jpg"], ["1.jpg"], "'/a/1.jpg' and '/b/1.jpg' both fit '1.jpg'"),
        (["1.jpg", "b/1.jpg"], ["1.jpg"], "'1.jpg' and 'b/1.jpg' both fit '1.jpg'"),
        (["1"], ["vg_000000000001.npz", "coco_val2014_000000000001.npz"], "'1' fits both"),
        (["vg_000000000001.npz", "coco_val2014_000000000001.npz"], ["1"], "both fit '1'"),
        (["1.jpg", "COCO_val2014_000000000001.jpg"], ["1"], "both fit '1'"),
        (["a/1@0.jpg", "b/1@0.jpg"], ["vcr_val_1@0.npz"], "'a/1@0.jpg' and 'b/1@0.jpg' both fit"),
    ],
)
def test_ambiguous_names_are_refused(names, keys, message):
    with pytest.raises(UniterError, match=message):
        match(names, keys)


COCO = [
    "coco_val2014_000000000042.npz",
    "visual_grounding_coco_gt_000000000042.npz",
    "visual_grounding_det_coco_000000000042.npz",
    "COCO_val2014_000000000042",
    "val2014/COCO_val2014_000000000042.jpg",
    "000000000042.jpg",
]
NLVR2 = ["nlvr2_dev-42-0-img0.npz", "dev/dev-42-0-img0.png", "dev-42-0-img0"]
VCR = ["vcr_gt_val_a_00.42@0.npz", "vcr_val_a_00.42@0.npz", "movie/a_00.42@0.jpg", "a_00.42@0"]
VISUAL_GENOME, FLICKR = "vg_000000000042.npz", "flickr30k_000000000042.npz"


@pytest.mark.parametrize(
    "spellings",
    [[*COCO, "42"], NLVR2, VCR, [VISUAL_GENOME, "VG_100K/42.jpg", "42"], [FLICKR, "42.jpg", "42"]],
)
def test_any_two_spellings_of_a_data_sets_image_match(spellings):
    for name, key in permutations(spellings, 2):
        names = [name, name.replace("42", "24"), name]
        assert match(names, [key.replace("42", "43"), key]) == [1, -1, 1], (name, key)


def test_equal_numbers_in_different_data_sets_do_not_match():
    others = ["gcc_train_000000000042.npz", "gcc_val_000000000042.npz", "sbu_42.npz", "000000042"]
    pairs = [
        *product(COCO, [VISUAL_GENOME, FLICKR, "42.jpg", "photos/42", *others]),
        *permutations([VISUAL_GENOME, FLICKR, *others], 2),
        ("a/COCO_val2014_000000000042.jpg", "b/COCO_val2014_000000000042.jpg"),
    ]
    for one, other in pairs:
        assert match([one], [other]) == match([other], [one]) == [-1], (one, other)


def test_both_of_the_originals_names_for_a_vcr_image_may_share_a_key():
    assert match(VCR[:2], VCR[:1]) == match(VCR[:2], VCR[2:3]) == [0, 0]
    assert match(VCR[:2], VCR[:2]) == [0, 1]


paths = st.tuples(
    st.lists(st.sampled_from(["a", "b", "ab"]), min_size=1, max_size=3),
    st.sampled_from(["", ".jpg", ".png"]),
)


@settings(max_examples=100)
@given(paths, st.lists(paths, max_size=5, unique_by=str))
def test_agrees_with_comparing_every_pair(name, keys):
    def fits(key):
        depth = min(len(name[0]), len(key[0]))
        return name[0][-depth:] == key[0][-depth:] and len({name[1], key[1]} - {""}) < 2

    def is_namesake(key):
        """Whether a folder with images would put the name nearer to where it is written."""
        ours, theirs = name[0][:-1], key[0][:-1]
        nearer = [theirs[:n] + ours for n in range(len(theirs) - len(ours))]
        nearer += [ours[n:] for n in range(len(ours) - len(theirs))]
        return any(other[0][:-1] in nearer for other in keys)

    rows = [keys.index(name)] if name in keys else [n for n, key in enumerate(keys) if fits(key)]
    written = ["/".join(parts) + extension for parts, extension in [name, *keys]]
    if len(rows) > 1:
        with pytest.raises(UniterError, match="fits both"):
            match(written[:1], written[1:])
    else:
        rows = [row for row in rows if not is_namesake(keys[row])]
        assert match(written[:1], written[1:]) == (rows or [-1])


@pytest.mark.parametrize(
    ("names", "keys"),
    [
        (["3.png", "4.png"], ["3.png", "old/4.png"]),
        (["3", "4"], ["photos/3.png", "photos/old/4.png"]),
        (["3/front.png", "4/front.png"], ["3/front.png", "old/4/front.png"]),
        (["3.png", "old/4.png"], ["3.png", "4.png"]),
        (["C:\\a\\3.png", "C:\\a\\old\\4.png"], ["3.png", "4.png"]),
        (["vg_3.npz", "vg_4.npz"], ["3.jpg", "old/4.jpg"]),
    ],
)
def test_a_missing_image_does_not_take_a_namesake_from_another_folder(names, keys, caplog):
    assert match(names, keys) == [0, -1]
    assert f"{names[1]!r} is not taken to mean {keys[1]!r}" in caplog.text


def test_folders_side_by_side_all_match_whatever_lies_above_them():
    keys = ["cover.jpg", "train2014/1.jpg", "val/2014/2.jpg"]
    assert match(["1.jpg", "2.jpg"], keys) == [1, 2]
    assert match(keys[1:], ["1.jpg", "2.jpg"]) == [0, 1]
    assert match(["1.jpg", "/home/x/2.jpg"], ["1.jpg", "2.jpg"]) == [0, 1]


def test_one_stray_beside_a_whole_folder_is_missing():
    names, home = ["1", "2", "3", "4"], ["new/1.png", "new/2.png", "new/3.png"]
    assert match(names, [*home, "old/4.png", "old/9.png"]) == [0, 1, 2, -1]
    assert match([*names, "9"], [*home, "dog/4.png", "dog/9.png"]) == [0, 1, 2, 3, 4]
    assert match(names, [*home, "val2014/4.png"]) == [0, 1, 2, 3]
    assert match(names, [*home, "dog/4.png", "new/8.png"]) == [0, 1, 2, 3]


def test_bare_names_may_mean_a_folder_for_each_class_beside_loose_photos():
    assert match(["1", "2", "3"], ["1.png", "cat/2.png", "dog/3.png"]) == [0, 1, 2]


def test_a_lone_name_goes_by_the_folders_that_hold_images():
    assert match(["4.png"], ["3.png", "old/4.png"]) == [-1]
    assert match(["old/4.png"], ["4.png", "old/5.png"]) == [-1]
    assert match(["4.png"], ["new/3.png", "old/4.png"]) == [1]


def test_a_split_is_matched_in_view_of_the_whole_table():
    def match_split(names, others, keys):
        return match_keys(pa.array(names), pa.array(keys), lambda: pa.array(others + names))

    assert match_split(["4", "5"], ["3"], ["3.png", "old/4.png", "old/5.png"]).tolist() == [-1, -1]
    assert match_split(["2"], ["1"], ["a/1.jpg", "b/1.jpg", "a/2.jpg"]).tolist() == [2]
    with pytest.raises(UniterError, match="both fit"):
        match_split(["val/1.jpg"], ["train/1.jpg"], ["1.jpg"])


folders = st.lists(st.sampled_from(["a/", "b/"]), max_size=2).map("".join)


@settings(max_examples=60)
@given(folders, st.booleans(), st.lists(st.booleans(), max_size=5), st.sampled_from([".png", ""]))
def test_a_photo_that_moved_to_a_subfolder_is_missing(root, is_in_names, is_moved, extension):
    is_moved = [False, *is_moved]
    short = [f"{n}{extension}" for n in range(len(is_moved))]
    long = [f"{root}{'old/' * moved}{n}.png" for n, moved in enumerate(is_moved)]
    found = match(long, short) if is_in_names else match(short, long)
    assert found == [-1 if moved else n for n, moved in enumerate(is_moved)]


def test_names_that_match_are_linked_as_spellings():
    for names in [*COCO, "42"], NLVR2, ["x/É.png", "./X//e\u0301.PNG", "/home/x/./É", "é.jpg"]:
        for pair in permutations(names, 2):
            assert link_spellings(pa.array(pair)).size, pair
    assert not link_spellings(pa.array(["a/1.png", "b/1.png", "11.png", "a/1.2"])).size
