"""Matching the image names that people write in tables to the keys of a feature store."""

from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from uniter.errors import UniterError

Strings: TypeAlias = pa.Array | pa.ChunkedArray

# Only these count as extensions: "scan.2" and "scan" are different images.
_EXTENSION = r"(?i)\.(jpe?g|jfif|png|webp|bmp|gif|tiff?|avif|heic|p[bgp]m)$"
_ABSOLUTE = r"^([/\\~]|[A-Za-z]+:[/\\])"


def match_keys(names: Strings, keys: Strings) -> np.ndarray:
    """For each name, its row in `keys`, or -1.

    A name matches the key that equals it. Failing that, it matches when one path ends with the
    other, with either kind of slash, and with or without the extension. Raises UniterError if a
    name fits several keys, or if names in different folders fit one key.
    """
    rows = _index_in(names, keys)
    unmatched = rows < 0
    if unmatched.any() and len(keys):
        rest = names.filter(pa.array(unmatched))
        distinct = pc.unique(rest)
        found = _match_loosely(distinct, keys, taken=rows[~unmatched])
        rows[unmatched] = found[_index_in(rest, distinct)]
    return rows


def _index_in(values: Strings, among: Strings) -> np.ndarray:
    return np.array(pc.index_in(values, among).fill_null(-1), np.int64)


def _match_loosely(names: Strings, keys: Strings, taken: np.ndarray) -> np.ndarray:
    """`taken` lists the keys that other names equal."""
    name_paths, key_paths = _parse(names, "name"), _parse(keys, "key")
    name, key = _fitting_pairs(name_paths, key_paths)
    if clash := _first_clash(name, key):
        raise UniterError(
            f"The image name {names[name[clash[0]]].as_py()!r} fits both "
            f"{_both(keys.take(key[clash]))}. Write it with its folder and extension."
        )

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

    found = np.full(len(names), -1)
    found[name] = key
    return found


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
    pairs = pairs.filter(pc.equal(pairs["name_ending"], pairs["key_ending"]).fill_null(True))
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
