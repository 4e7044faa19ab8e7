import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from uniter.data.image_keys import match_keys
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
    ],
)
def test_ambiguous_names_are_refused(names, keys, message):
    with pytest.raises(UniterError, match=message):
        match(names, keys)


paths = st.tuples(
    st.lists(st.sampled_from(["a", "b", "ab"]), min_size=1, max_size=3),
    st.sampled_from(["", ".jpg", ".png"]),
)


@settings(max_examples=150)
@given(paths, st.lists(paths, max_size=5, unique_by=str))
def test_agrees_with_comparing_every_pair(name, keys):
    def fits(key):
        depth = min(len(name[0]), len(key[0]))
        return name[0][-depth:] == key[0][-depth:] and len({name[1], key[1]} - {""}) < 2

    rows = [keys.index(name)] if name in keys else [n for n, key in enumerate(keys) if fits(key)]
    written = ["/".join(parts) + extension for parts, extension in [name, *keys]]
    if len(rows) > 1:
        with pytest.raises(UniterError, match="fits both"):
            match(written[:1], written[1:])
    else:
        assert match(written[:1], written[1:]) == (rows or [-1])
