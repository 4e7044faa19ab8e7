"""Reading the text files that people supply: UTF-8, and optionally gzipped."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from uniter.errors import UniterError

MAX_LINE_LENGTH = 2**20

Lines = Iterator[tuple[int, str]]


@contextmanager
def open_source(path: Path, mode: str, **options: Any) -> Iterator[IO[Any]]:
    if path.is_dir() or not path.exists():
        raise UniterError(f"{path} is not a file. Check the path.")
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, mode, **options) as file:
            yield file
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UniterError(f"{path} is cut off or damaged ({error}). Copy it again.") from error


def read_lines(path: Path) -> Lines:
    """Yield each line with its number. Every kind of line ending reads as a newline."""
    number = 0
    with open_source(path, "rt", encoding="utf-8-sig") as file:
        try:
            while line := file.readline(MAX_LINE_LENGTH + 1):
                number += 1
                if len(line) > MAX_LINE_LENGTH:
                    problem = f"it has over {MAX_LINE_LENGTH:,} characters"
                    raise line_error(path, number, f"{problem}. Put each row on its own line.")
                # Files that were joined with `cat` have byte-order marks inside.
                yield number, line.removeprefix("\ufeff")
        except UnicodeDecodeError as error:
            number += 1 + error.object.count(b"\n", 0, error.start)
            raise line_error(
                path, number, 'this is not UTF-8 text. Save it as UTF-8 ("CSV UTF-8" in Excel).'
            ) from error


def line_error(path: Path, number: int, problem: str) -> UniterError:
    return UniterError(f"{path}, line {number}: {problem}")
