"""Matching the image names that people write in tables to the keys of a feature store."""

from collections.abc import Iterator
from functools import cache, partial
from itertools import permutations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from uniter.errors import UniterError

type Strings = pa.Array | pa.ChunkedArray

# Only these count as extensions: "scan.2" and "scan" are different images.
_EXTENSION = r"(?i)\.(jpe?g|jfif|png|webp|bmp|gif|tiff?|avif|heic|p[bgp]m)$"
_ABSOLUTE = r"^([/\\~]|[A-Za-z]+:[/\\])"

_IN_FOLDER = r"(?:.*[/\\])?"
_NUMBERED_FILE = _IN_FOLDER + r"(?P<id>[1-9]\d*)(?:\.jpg)?"
_ANY_FILE = _IN_FOLDER + r"(?P<id>[^/\\]+?)(?:\.jpg|\.png)?"
_VCR = r"(?:train|val|test)_(?P<id>.+)\.npz"
# The ways to write one image of a data set. The npz names are those of the original UNITER.
_SPELLINGS = [
    [
        r"coco_[a-z]+\d{4}_(?P<id>\d{12})\.npz",
        r"visual_grounding_coco_gt_(?P<id>\d{12})\.npz",
        r"visual_grounding_det_coco_(?P<id>\d{12})\.npz",
        _IN_FOLDER + r"COCO_[a-z]+\d{4}_(?P<id>\d{12})(?:\.jpg)?",
        _IN_FOLDER + r"(?P<id>000000\d{6})(?:\.jpg)?",
        r"(?P<id>[1-9]\d{0,5})",
    ],
    [r"vg_(?P<id>\d+)\.npz", _NUMBERED_FILE],
    [r"flickr30k_(?P<id>\d+)\.npz", _NUMBERED_FILE],
    [r"nlvr2_(?P<id>.+)\.npz", _ANY_FILE],
    [f"vcr_gt_{_VCR}", f"vcr_{_VCR}", _ANY_FILE],
]


def match_keys(names: Strings, keys: Strings) -> np.ndarray:
    """For each name, its row in `keys`, or -1.

    A name matches the key that equals it. Failing that, it matches when one path ends with the
    other, with either kind of slash, and with or without the extension. Failing that, it matches
    another of the `_SPELLINGS` of its image. Raises UniterError if a name fits several keys, or if
    names of different images fit one key.
    """
    rows = _index_in(names, keys)
    if (rows >= 0).all() or not len(keys):
        return rows
    rest = names.filter(pa.array(rows < 0))
    distinct = pc.unique(rest)
    found = _match_loosely(distinct, keys, taken=rows[rows >= 0])
    respelled = _match_spellings(distinct.filter(pa.array(found < 0)), keys)
    found[found < 0] = respelled
    rows[rows < 0] = found[_index_in(rest, distinct)]

    shared = np.isin(rows, respelled[respelled >= 0], kind="table")
    _check_one_image_each(names.filter(pa.array(shared)), rows[shared], keys)
    return rows


def _index_in(values: Strings, among: Strings) -> np.ndarray:
    return np.array(pc.index_in(values, among).fill_null(-1), np.int64)


def _match_loosely(names: Strings, keys: Strings, taken: np.ndarray) -> np.ndarray:
    """`taken` lists the keys that other names equal."""
    name_paths, key_paths = _parse(names, "name"), _parse(keys, "key")
    name, key = _fitting_pairs(name_paths, key_paths)
    found = _only_keys(name, key, names, keys)

    # A name longer than its key says which folder the image is in, and so does a name that equals
    # its key, unless the other name is absolute. They must agree.
    stems = name_paths["stem"].take(name)
    longer = np.asarray(
        pc.greater(pc.binary_length(stems), pc.binary_length(key_paths["stem"]).take(key))
    )
    relative = ~np.asarray(pc.match_substring_regex(names, _ABSOLUTE))[name]
    for pair in np.flatnonzero(longer & relative & np.isin(key, taken, kind="table"))[:1]:
        raise _different_folders([keys[key[pair]], names[name[pair]]], keys[key[pair]])
    if clash := _first_clash(key[longer], _index_in(stems, stems)[longer]):
        raise _different_folders(names.take(name[longer][clash]), keys[key[longer][clash[0]]])
    return found


def _match_spellings(names: Strings, keys: Strings) -> np.ndarray:
    pairs = [np.zeros((2, 0), np.int64)]
    name_ids, key_ids = cache(partial(_ids, names, "name")), cache(partial(_ids, keys, "key"))
    for spellings in _SPELLINGS if len(names) else []:
        for one, other in permutations(spellings, 2):
            if len(key_ids(other)) and len(name_ids(one)):
                pairs.append(_rows(name_ids(one).join(key_ids(other), "id", join_type="inner")))
    name, key = np.hstack(pairs)
    return _only_keys(name, key, names, keys)


def _ids(paths: Strings, side: str, spelling: str) -> pa.Table:
    ids = pc.struct_field(pc.extract_regex(paths.cast(pa.string()), f"^{spelling}$"), "id")
    return pa.table({"id": pc.utf8_ltrim(ids, "0"), side: np.arange(len(paths))}).drop_null()


def _only_keys(name: np.ndarray, key: np.ndarray, names: Strings, keys: Strings) -> np.ndarray:
    """For each name, the one key that it is paired with, or -1."""
    if clash := _first_clash(name, key):
        raise UniterError(
            f"The image name {names[name[clash[0]]].as_py()!r} fits both "
            f"{_both(keys.take(key[clash]))}. Write it with its folder and extension."
        )
    found = np.full(len(names), -1)
    found[name] = key
    return found


def _check_one_image_each(names: Strings, rows: np.ndarray, keys: Strings) -> None:
    # The original's VCR examples name their image twice, once for each store.
    images = pc.replace_substring_regex(names, "^vcr_gt_", "vcr_")
    if clash := _first_clash(rows, _index_in(images, images)):
        raise UniterError(
            f"The image names {_both(names.take(clash))} both fit "
            f"{keys[rows[clash[0]]].as_py()!r}. If they are one image, write them alike. "
            "If not, give each data set its own table and features."
        )


def _parse(paths: Strings, side: str) -> pa.Table:
    # macOS stores the accents of file names as separate characters.
    whole = pc.replace_substring(pc.utf8_normalize(paths.cast(pa.string()), "NFD"), "\\", "/")
    whole = pc.replace_substring_regex(whole, r"^(\.\.?/)+", "")
    stem = pc.replace_substring_regex(whole, _EXTENSION, "")
    ending = pc.if_else(pc.equal(whole, stem), None, pc.utf8_slice_codeunits(whole, -4))
    return pa.table({"stem": stem, side: np.arange(len(paths)), f"{side}_ending": ending})


def _fitting_pairs(names: pa.Table, keys: pa.Table) -> np.ndarray:
    """[2, pairs]: the rows of each name and key of which one ends with the other."""
    joins = [(names, keys)]
    joins += [(tail, keys) for tail in _tails(names)] + [(names, tail) for tail in _tails(keys)]
    pairs = pa.concat_tables(left.join(right, "stem", join_type="inner") for left, right in joins)
    return _rows(pairs.filter(pc.equal(pairs["name_ending"], pairs["key_ending"]).fill_null(True)))


def _rows(pairs: pa.Table) -> np.ndarray:
    return np.stack([pairs["name"].to_numpy(), pairs["key"].to_numpy()])


def _tails(paths: pa.Table) -> Iterator[pa.Table]:
    """The paths without their first folder, then without their first two, and so on."""
    while len(paths := paths.filter(pc.match_substring(paths["stem"], "/"))):
        tails = pc.list_element(pc.split_pattern(paths["stem"], "/", max_splits=1), 1)
        paths = paths.set_column(0, "stem", tails)
        yield paths


def _first_clash(groups: np.ndarray, values: np.ndarray) -> list[int]:
    """Two places that have the same group and different values, or none."""
    order = np.lexsort([values, groups])
    clashes = np.flatnonzero((np.diff(groups[order]) == 0) & (np.diff(values[order]) != 0))
    return order[clashes[0] : clashes[0] + 2].tolist() if len(clashes) else []


def _both(paths: Strings) -> str:
    return " and ".join(repr(path.as_py()) for path in paths)


def _different_folders(names: Strings, key: pa.Scalar) -> UniterError:
    return UniterError(
        f"The image names {_both(names)} both fit {key.as_py()!r}. If they are one image, write "
        "them alike. If not, extract from the folder above both, so that the keys tell them apart."
    )
