"""Reads the text files that people supply, in any encoding and perhaps gzipped."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from uniter.errors import UniterError

MAX_LINE_LENGTH = 2**20
CHUNK_BYTES = 2**16

Lines = Iterator[tuple[int, str]]


class TextFile(NamedTuple):
    """A path, with the encoding to assume where the file has no byte order mark."""

    path: Path
    encoding: str = "utf-8"

    def __str__(self) -> str:
        return str(self.path)


@contextmanager
def open_source(path: Path, mode: str, **options: Any) -> Iterator[IO[Any]]:
    """Open a file, through gzip if its name ends in .gz."""
    if path.is_dir() or not path.exists():
        raise UniterError(f"{path} is not a file. Check the path.")
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, mode, **options) as file:
            yield file
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UniterError(f"{path} is cut off or damaged ({error}). Copy it again.") from error


def read_text(path: Path, encoding: str = "utf-8") -> Iterator[str]:
    """Yield the text in chunks. Every kind of line ending reads as a newline."""
    import webencodings

    try:
        "a".encode(encoding)
    except (LookupError, UnicodeError):
        raise UniterError(
            f"There is no encoding {encoding!r}. Give one such as cp1252, cp1251, gbk or cp932."
        ) from None
    assumed = webencodings.Encoding(encoding, codecs.lookup(encoding))
    newlines, line = io.IncrementalNewlineDecoder(None, translate=True), 1
    with open_source(path, "rb") as file:
        blocks = iter(partial(file.read, CHUNK_BYTES), b"")
        try:
            for chunk in map(
                newlines.decode, webencodings.iter_decode(blocks, assumed, "strict")[0]
            ):
                line += chunk.count("\n")
                yield chunk
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                line += error.object.count(b"\n", 0, error.start)
            raise line_error(
                path,
                line,
                f"this is not {encoding.upper()} text. Name its code page with --encoding, such "
                "as --encoding cp1252 for Excel's plain CSV in Western Europe and the Americas, "
                'or save it as "CSV UTF-8". A workbook or Parquet file needs its usual extension.',
            ) from error
    yield newlines.decode("", final=True)


def read_lines(path: Path, encoding: str = "utf-8") -> Lines:
    """Yield each line's number and text, with its newline."""
    number, rest = 0, ""
    for chunk in read_text(path, encoding):
        *lines, rest = (rest + chunk).split("\n")
        # A chunk is shorter than the limit, so only a line that began earlier can be too long.
        if len(lines[0] if lines else rest) > MAX_LINE_LENGTH:
            problem = f"it has over {MAX_LINE_LENGTH:,} characters. Put each row on its own line."
            raise line_error(path, number + 1, problem)
        for line in lines:
            number += 1
            # Files that were joined with `cat` have byte order marks inside.
            yield number, line.removeprefix("\ufeff") + "\n"
    if rest:
        yield number + 1, rest.removeprefix("\ufeff")


def count_lines(path: Path, encoding: str, most: int) -> int:
    """Count the lines, but stop soon after `most`."""
    count, last = 0, "\n"
    for chunk in filter(None, read_text(path, encoding)):
        count, last = count + chunk.count("\n"), chunk[-1]
        if count > most:
            break
    return count + (last != "\n")


@contextmanager
def open_json(path: Path, chunks: Iterator[str] | None = None) -> Iterator[Any]:
    """Open a file for ijson, and explain its errors. `chunks` replace the file's own text."""
    import ijson

    try:
        yield ijson.from_iter(chunk.encode() for chunk in chunks or read_text(path) if chunk)
    except (ijson.JSONError, UnicodeDecodeError) as error:
        problem = " ".join(str(error).split())
        raise UniterError(
            f"{path} is not whole, valid JSON ({problem}). Correct it, or download it again."
        ) from error


def line_error(path: Path, number: int, problem: str) -> UniterError:
    return UniterError(f"{path}, line {number}: {problem}")
