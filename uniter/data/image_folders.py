"""Tells the image that a name means from a namesake in another folder.

A table and a store may start their paths at different folders, so `4.png` can mean `photos/4.png`.
But if the table's `3.png` means `photos/3.png`, then its `4.png` does not mean `photos/old/4.png`:
that photo is missing. Folders side by side, such as `train2014` and `val2014`, are all allowed,
unless the names are the whole of one folder and a single stray.
"""

import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

Folder = tuple[str, ...]

MIN_HOME_IMAGES = 3  # images of one folder, beside which a single one from elsewhere is a stray
_OF_A_SPLIT = r"(?i)train|val|dev|test"  # such a folder is meant, however few images it gives


class _Shift(NamedTuple):
    """The difference between the folder of a name and that of a key that fits it.

    Attributes:
        in_name, in_key: the leading folders that only this side has. At least one is empty.
        depth: how many folders both have.
    """

    in_name: Folder
    in_key: Folder
    depth: int

    @classmethod
    def between(cls, name: Folder, key: Folder) -> "_Shift":
        depth = min(len(name), len(key))
        return cls(name[: len(name) - depth], key[: len(key) - depth], depth)

    def shorter(self) -> list["_Shift"]:
        """List the shifts that stop at a folder above this one's."""
        # An absolute name does not start at the folder where relative ones do.
        is_absolute = bool(self.in_name) and (
            self.in_name[0] in ("", "~") or self.in_name[0].endswith(":")
        )
        lengths = range(is_absolute, len(self.in_name + self.in_key))
        return [_Shift(self.in_name[:n], self.in_key[:n], self.depth) for n in lengths]


def find_namesakes(
    names: pa.Array, keys: pa.Array, name: np.ndarray, key: np.ndarray
) -> np.ndarray:
    """Return [pairs], true where a key fits a name but is another image.

    Args:
        names, keys: paths with forward slashes. The names are distinct.
        name, key: [pairs], the rows of all names and keys that fit each other.
    """
    (name_folders, of_name), (key_folders, of_key) = _folders(names), _folders(keys)
    codes, code_of = np.unique(of_name[name] * len(key_folders) + of_key[key], return_inverse=True)
    places = (divmod(code, len(key_folders)) for code in codes.tolist())
    shifts = [_Shift.between(name_folders[ours], key_folders[theirs]) for ours, theirs in places]
    used = set(shifts)
    if len(names) == 1:
        namesakes = {s for s in used if _has_nearer_folder(s, name_folders[0], key_folders)}
    else:
        namesakes = {shift for shift in used if not used.isdisjoint(shift.shorter())}
    is_namesake = np.array([shift in namesakes for shift in shifts], bool)[code_of]
    if len(namesakes) > 1 and is_namesake.mean() > 0.5:
        # The table leaves its folders out, as where one split has a subfolder for each class.
        return np.zeros(len(name), bool)
    if not namesakes and len(shifts) == len(used) == 2 and all(map(_may_hold_a_stray, shifts)):
        return _is_stray(of_key, key)
    return is_namesake


def _may_hold_a_stray(shift: _Shift) -> bool:
    return bool(shift.in_key) and not re.match(_OF_A_SPLIT, shift.in_key[-1])


def _is_stray(folder_of: np.ndarray, key: np.ndarray) -> np.ndarray:
    """Return [pairs], true for the one key outside a folder whose images are all named."""
    home = np.bincount(folder_of[key]).argmax()
    is_home = folder_of[key] == home
    is_whole = len(np.unique(key[is_home])) == (folder_of == home).sum() >= MIN_HOME_IMAGES
    return ~is_home & is_whole & (len(np.unique(key[~is_home])) == 1)


def _has_nearer_folder(shift: _Shift, name: Folder, key_folders: list[Folder]) -> bool:
    """Tell whether a folder of images lies nearer. A lone name has nothing else to go by."""
    nearer = {shift.in_key[:n] + name for n in range(len(shift.in_key))}
    nearer |= {name[n:] for n in range(len(shift.in_name))}
    return not nearer.isdisjoint(key_folders)


def _folders(paths: pa.Array) -> tuple[list[Folder], np.ndarray]:
    """Return the distinct folders, and each path's place among them."""
    folders = pc.replace_substring_regex(paths, "[^/]+$", "")
    distinct = pc.unique(folders)
    parts = [tuple(folder.split("/")[:-1]) for folder in distinct.to_pylist()]
    return parts, np.asarray(pc.index_in(folders, distinct), np.int64)
