"""A NumPy .npz file as a table: each array is a column, with a row along its first axis."""

import zipfile
from pathlib import Path

import numpy as np

from uniter.errors import UniterError


def array_names(path: Path) -> list[str]:
    try:
        with zipfile.ZipFile(path) as archive:
            return [name.removesuffix(".npy") for name in archive.namelist()]
    except zipfile.BadZipFile as error:
        raise UniterError(f"{path} is cut off, or is no .npz file. Save it again.") from error


def read_arrays(path: Path, names: list[str]) -> list[np.ndarray]:
    try:
        with np.load(path, allow_pickle=False) as file:
            arrays = [np.atleast_1d(file[name]) for name in names]
    except (ValueError, zipfile.BadZipFile) as error:
        raise UniterError(
            f"{path} cannot be read ({error}). Save it again, with arrays of numbers or strings."
        ) from error
    if len(lengths := {len(array): name for name, array in zip(names, arrays, strict=True)}) > 1:
        found = " and ".join(f"{length} in {name}" for length, name in lengths.items())
        raise UniterError(f"{path} has {found}. Give every array one row for each example.")
    return [array.astype(str) if array.dtype.kind == "S" else array for array in arrays]
