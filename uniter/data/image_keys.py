"""Matches the image names that people write in tables to the keys of a feature store."""

import logging
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import permutations
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from uniter.data.image_folders import find_namesakes
from uniter.errors import UniterError

logger = logging.getLogger(__name__)

type Strings = pa.Array | pa.ChunkedArray

MATCHING_VERSION = 4  # rises with each change to the rules, so that no cached match outlives them

# Only these count as extensions: "scan.2" and "scan" are different images.
_EXTENSION = r"(?i)\.(jpe?g|jfif|png|webp|bmp|gif|tiff?|avif|hei[cf]|hif|mpo|p[bgp]m)$"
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
        _IN_FOLDER + r"(?i:coco)_[a-z]+\d{4}_(?P<id>\d{12})(?:\.jpg)?",
        _IN_FOLDER + r"(?P<id>000000\d{6})(?:\.jpg)?",
        r"(?P<id>[1-9]\d{0,5})",
    ],
    [r"vg_(?P<id>\d+)\.npz", _NUMBERED_FILE],
    [r"flickr30k_(?P<id>\d+)\.npz", _NUMBERED_FILE],
    [r"nlvr2_(?P<id>.+)\.npz", _ANY_FILE],
    [f"vcr_gt_{_VCR}", f"vcr_{_VCR}", _ANY_FILE],
]
_OF_A_DATA_SET = r"\.npz$|\d{12}"  # fits one at least of any two spellings of an image
_EQUAL, _PATH, _SPELLED = range(3)


def match_keys(
    names: Strings,
    keys: Strings,
    all_names: Callable[[], Strings] | None = None,
    *,
    any_folder: bool = False,
) -> np.ndarray:
    """Return each name's row in `keys`, or -1.

    A name matches the key that equals it. Failing that, it matches when one path ends with the
    other, with either kind of slash, and with or without the extension. Failing that, it matches
    another of the `_SPELLINGS` of its image. It does not match a namesake that lies apart from the
    other names' images. Raises UniterError if a name fits several keys, or if names of different
    images fit one key.

    Args:
        all_names: gives the whole table's names, if `names` are only some. A name then means the
            same image in every split.
        any_folder: whether namesakes match too, for a caller to whom a missed match is a leak.
    """
    rows = index_in(names, keys)
    if (rows >= 0).all() or not len(keys):
        return rows
    distinct = pc.unique(all_names() if all_names else names)
    places = index_in(names, distinct)
    pairs = _find_pairs(distinct, keys)
    is_asked = np.isin(pairs.name, places, kind="table")
    _check_one_key_each(pairs.where(is_asked), distinct, keys)
    is_shared = np.bincount(pairs.key)[pairs.key] > 1
    shared = pairs.where(is_shared & np.isin(pairs.key, pairs.key[is_asked], kind="table"))
    _check_one_folder_each(shared, distinct, keys)
    _check_one_spelling_each(shared, distinct, keys)

    is_namesake = np.zeros(len(is_asked), bool)
    if not any_folder:
        is_namesake = find_namesakes(_with_slashes(distinct), _with_slashes(keys), *pairs[:2])
    for pair in np.flatnonzero(is_namesake & is_asked)[:1]:
        logger.warning(
            "The image name %r is not taken to mean %r, which is in another folder than the other "
            "images. If it does, write it so.",
            distinct[pairs.name[pair]].as_py(),
            keys[pairs.key[pair]].as_py(),
        )
    key_of = np.full(len(distinct), -1)
    key_of[pairs.name[~is_namesake]] = pairs.key[~is_namesake]
    return key_of[places]


def link_spellings(names: pa.Array) -> np.ndarray:
    """Return [2, pairs], the places of distinct names that may mean one image.

    This errs towards a link, so it ignores letter case and extensions, unlike `match_keys`.
    """
    paths = pc.replace_substring_regex(_with_slashes(pc.utf8_lower(names)), _EXTENSION, "")
    stems = pa.table({"stem": paths, "name": np.arange(len(names))})
    firsts = index_in(paths, paths)
    links = [np.stack([np.arange(len(names)), firsts]), _spelled_pairs(names, names)]
    depths = pc.count_substring(paths, "/")
    if len(pc.unique(depths)) > 1:  # else no path can end with another
        for tail in _tails(stems):
            links.append(np.stack([tail["name"].to_numpy(), index_in(tail["stem"], paths)]))
    one, other = pairs = np.hstack(links)
    return pairs[:, (other >= 0) & (one != other)]


class _Pairs(NamedTuple):
    """The rows of names and of keys that fit each other, and how they fit. All are [pairs]."""

    name: np.ndarray
    key: np.ndarray
    how: np.ndarray

    def where(self, is_kept: np.ndarray) -> "_Pairs":
        return _Pairs(*(column[is_kept] for column in self))


def index_in(values: Strings, among: Strings) -> np.ndarray:
    """Return each value's first position in `among`, or -1."""
    return np.array(pc.index_in(values, among).fill_null(-1), np.int64)


def _find_pairs(names: pa.Array, keys: Strings) -> _Pairs:
    """Pair each name with the keys that fit it in the strictest way that any does."""
    rest, pairs = np.arange(len(names)), []
    for how, find in (_EQUAL, _equal_pairs), (_PATH, _path_pairs), (_SPELLED, _spelled_pairs):
        name, key = find(names.take(rest), keys)
        pairs.append(np.stack([rest[name], key, np.full(len(key), how)]))
        if not len(rest := np.delete(rest, name)):
            break
    return _Pairs(*np.hstack(pairs))


def _equal_pairs(names: Strings, keys: Strings) -> np.ndarray:
    rows = index_in(names, keys)
    return np.stack([np.flatnonzero(rows >= 0), rows[rows >= 0]])


def _path_pairs(names: Strings, keys: Strings) -> np.ndarray:
    """Return [2, pairs], the rows of each name and key of which one ends with the other."""
    ours, theirs = _parse(names, "name"), _parse(keys, "key")
    joins = [(ours, theirs)]
    joins += [(tail, theirs) for tail in _tails(ours)] + [(ours, tail) for tail in _tails(theirs)]
    pairs = pa.concat_tables(left.join(right, "stem", join_type="inner") for left, right in joins)
    return _rows(pairs.filter(pc.equal(pairs["name_ending"], pairs["key_ending"]).fill_null(True)))


def _spelled_pairs(names: Strings, keys: Strings) -> np.ndarray:
    pairs = [np.zeros((2, 0), np.int64)]
    if not (_any_fits(names, _OF_A_DATA_SET) or _any_fits(keys, _OF_A_DATA_SET)):
        return pairs[0]
    name_ids, key_ids = cache(partial(_ids, names, "name")), cache(partial(_ids, keys, "key"))
    for spellings in _SPELLINGS:
        for one, other in permutations(spellings, 2):
            if len(key_ids(other)) and len(name_ids(one)):
                pairs.append(_rows(name_ids(one).join(key_ids(other), "id", join_type="inner")))
    return np.hstack(pairs)


def _ids(paths: Strings, side: str, spelling: str) -> pa.Table:
    ids = pc.struct_field(pc.extract_regex(paths.cast(pa.string()), f"^{spelling}$"), "id")
    return pa.table({"id": pc.utf8_ltrim(ids, "0"), side: np.arange(len(paths))}).drop_null()


def _check_one_key_each(pairs: _Pairs, names: Strings, keys: Strings) -> None:
    if clash := _first_clash(pairs.name, pairs.key):
        raise UniterError(
            f"The image name {names[pairs.name[clash[0]]].as_py()!r} fits both "
            f"{_both(keys.take(pairs.key[clash]))}. Write it with its folder and extension."
        )


def _check_one_folder_each(pairs: _Pairs, names: Strings, keys: Strings) -> None:
    """Refuse names that place one key in different folders.

    A name longer than its key says which folder the image is in. So does a name that equals its
    key, unless the other name is absolute.
    """
    name, key, _ = pairs.where(pairs.how == _PATH)
    stems, key_stems = (
        _parse(paths, "row")["stem"] for paths in (names.take(name), keys.take(key))
    )
    longer = np.asarray(pc.greater(pc.binary_length(stems), pc.binary_length(key_stems)))
    relative = ~np.asarray(pc.match_substring_regex(names, _ABSOLUTE))[name]
    is_taken = np.isin(key, pairs.key[pairs.how == _EQUAL], kind="table")
    for pair in np.flatnonzero(longer & relative & is_taken)[:1]:
        raise _different_folders([keys[key[pair]], names[name[pair]]], keys[key[pair]])
    if clash := _first_clash(key[longer], index_in(stems, stems)[longer]):
        raise _different_folders(names.take(name[longer][clash]), keys[key[longer][clash[0]]])


def _check_one_spelling_each(pairs: _Pairs, names: Strings, keys: Strings) -> None:
    name, key, _ = pairs.where(np.isin(pairs.key, pairs.key[pairs.how == _SPELLED], kind="table"))
    # The original's VCR examples name their image twice, once for each store.
    images = pc.replace_substring_regex(names.take(name), "^vcr_gt_", "vcr_")
    if clash := _first_clash(key, index_in(images, images)):
        raise UniterError(
            f"The image names {_both(names.take(name[clash]))} both fit "
            f"{keys[key[clash[0]]].as_py()!r}. If they are one image, write them alike. "
            "If not, give each data set its own table and features."
        )


def _with_slashes(paths: Strings) -> Strings:
    """Write paths in one way: with single forward slashes, and no dots that stand for folders."""
    paths = paths.cast(pa.string())
    # Each step is skipped if no path needs it, as finding that out is several times quicker.
    if not pc.all(pc.string_is_ascii(paths)).as_py():
        paths = pc.utf8_normalize(paths, "NFD")  # as macOS stores the accents of file names
    if not _any_fits(paths, r"\\|[./]/"):
        return paths
    paths = pc.replace_substring(paths, "\\", "/")
    return pc.replace_substring_regex(paths, r"^(?:\.\.?/+)+|(/)(?:\.?/)+", r"\1")


def _any_fits(paths: Strings, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(paths, pattern)).as_py())


def _parse(paths: Strings, side: str) -> pa.Table:
    """Split paths into stems and extensions. The column named `side` numbers them."""
    whole = _with_slashes(paths)
    stem = pc.replace_substring_regex(whole, _EXTENSION, "")
    ending = pc.if_else(pc.equal(whole, stem), None, pc.utf8_slice_codeunits(whole, -4))
    return pa.table({"stem": stem, side: np.arange(len(paths)), f"{side}_ending": ending})


def _rows(pairs: pa.Table) -> np.ndarray:
    return np.stack([pairs["name"].to_numpy(), pairs["key"].to_numpy()])


def _tails(paths: pa.Table) -> Iterator[pa.Table]:
    """Yield the paths without their first folder, then without their first two, and so on."""
    while len(paths := paths.filter(pc.match_substring(paths["stem"], "/"))):
        tails = pc.list_element(pc.split_pattern(paths["stem"], "/", max_splits=1), 1)
        paths = paths.set_column(0, "stem", tails)
        yield paths


def _first_clash(groups: np.ndarray, values: np.ndarray) -> list[int]:
    """Return two places that have the same group and different values, or none."""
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
