"""Reads LMDB databases, and reports the records that cannot be decoded."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import lmdb
from lmdb.verify import VerifyError, verify

from uniter.errors import UniterError

DATA_FILE = "data.mdb"

# What base64, LZ4, msgpack, zip and NumPy raise, and what a value of the wrong type does.
_DECODING_ERRORS = (
    AttributeError,
    EOFError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
    zipfile.BadZipFile,
    zlib.error,
)


@contextmanager
def open_database(folder: Path) -> Iterator[tuple[int, Iterator[tuple[str, bytes]]]]:
    """Give the number of records, and their keys and values. Not even a lock is written."""
    file = folder / DATA_FILE
    if not file.is_file():
        raise UniterError(f"{folder} has no {DATA_FILE}. Give the folder of an LMDB database.")
    # LMDB trusts its file: a page that is blank or missing would kill the process.
    try:
        if problems := verify(str(folder)):
            raise _damaged(file, problems[0])
        database = lmdb.open(str(folder), readonly=True, lock=False)
    except VerifyError as error:
        raise _damaged(file, error) from error
    except lmdb.Error as error:
        raise UniterError(f"{folder} cannot be opened ({error}). Is it given twice?") from error
    with database:
        size, statistics = file.stat().st_size, database.stat()
        if size < (needed := (database.info()["last_pgno"] + 1) * statistics["psize"]):
            raise _damaged(file, f"it has {size:,} bytes, not {needed:,}")
        records = database.begin().cursor()
        yield statistics["entries"], ((k.decode(errors="replace"), v) for k, v in records)


@contextmanager
def decoding(place: str) -> Iterator[None]:
    """Name the place in any error that comes from reading one record."""
    try:
        yield
    except UniterError as error:
        raise type(error)(f"{place}: {error}") from error
    except _DECODING_ERRORS as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UniterError(
            f"{place} cannot be read ({problem}). Check the format, or copy the source again."
        ) from error


def _damaged(file: Path, problem: object) -> UniterError:
    return UniterError(f"{file} is cut off or damaged ({problem}). Copy it again.")
