"""Reading LMDB databases, and reporting the records that cannot be decoded."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import lmdb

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
    """The number of records, and each one's key and value. Nothing is written, not even a lock."""
    file = folder / DATA_FILE
    if not file.is_file():
        raise UniterError(f"{folder} has no {DATA_FILE}. Give the folder of an LMDB database.")
    with _damage_reported(file), lmdb.open(str(folder), readonly=True, lock=False) as database:
        size, count = file.stat().st_size, database.stat()["entries"]
        # The file is mapped, so reading a page that it lacks would kill the process.
        if size < (needed := (database.info()["last_pgno"] + 1) * database.stat()["psize"]):
            raise UniterError(
                f"{file} is cut off: it has {size:,} bytes, not {needed:,}. Copy it again."
            )
        yield count, _records(file, database)


@contextmanager
def decoding(place: str) -> Iterator[None]:
    """Says where an error in reading one record happened."""
    try:
        yield
    except UniterError as error:
        raise UniterError(f"{place}: {error}") from error
    except _DECODING_ERRORS as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UniterError(
            f"{place} cannot be read ({problem}). Check the format, or copy the source again."
        ) from error


def _records(file: Path, database: lmdb.Environment) -> Iterator[tuple[str, bytes]]:
    with _damage_reported(file):
        for key, value in database.begin().cursor():
            yield key.decode(), value


@contextmanager
def _damage_reported(file: Path) -> Iterator[None]:
    try:
        yield
    except (lmdb.Error, UnicodeDecodeError) as error:
        raise UniterError(f"{file} is cut off or damaged ({error}). Copy it again.") from error
