"""The image files of folders, zips, tar shards and tables are listed here, and read on demand."""

import logging
import os
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import attrgetter
from pathlib import Path, PurePosixPath
from tempfile import TemporaryFile
from typing import Any, NamedTuple

from tqdm import tqdm

from uniter.data.archives import by_key, damaged_archive, is_hidden, tar_members
from uniter.data.tables import Column, Table, open_table
from uniter.errors import UniterError
from uniter.extract.decode import SUFFIXES, as_png

logger = logging.getLogger(__name__)


class SourceFile(NamedTuple):
    """An image file in the folder, archive or table `source`. Any thread may call `read`."""

    key: str
    source: Path | Table
    read: Callable[[], bytes]


@contextmanager
def open_images(
    sources: Sequence[Path | Table], scratch: Path | None = None
) -> Iterator[list[SourceFile]]:
    """List every image first, so that a damaged archive stops a run before its slow part.

    `scratch` is as for `held_photos`.
    """
    images: dict[str, SourceFile] = {}
    others: Counter[str] = Counter()
    opened = [open_table(source) if _is_parquet(source) else source for source in sources]
    tables = [source for source in opened if isinstance(source, Table)]
    paths = [source for source in opened if isinstance(source, Path)]
    with ExitStack() as stack:
        images |= stack.enter_context(held_photos(tables, scratch))
        for file in (file for path in paths for file in _files(path, stack)):
            if (suffix := PurePosixPath(file.key).suffix.lower()) not in SUFFIXES:
                others[suffix or "without extension"] += 1
                continue
            if (key := file.key) in images:
                raise _held_twice(key, images[key].source, file.source)
            images[key] = file
        for table in tables:
            images |= _named_photos(table, images)
        if others:
            counts = ", ".join(f"{count:,} {suffix}" for suffix, count in others.most_common())
            logger.info("Ignoring other files: %s.", counts)
        if not images:
            raise UniterError(
                f"Found no images in {', '.join(map(str, sources))}. Give the photos as a folder, "
                "a .zip, uncompressed .tar shards, or a table that has their bytes or paths."
            )
        yield list(images.values())


@contextmanager
def held_photos(tables: Sequence[Table], scratch: Path | None) -> Iterator[dict[str, SourceFile]]:
    """Yield the distinct photos in the tables' cells, by key.

    A table can be read only in order, so they wait in a temporary file. It is in or above the
    folder `scratch`, if one is given, because the system's temporary folder is often in memory.
    """
    files: dict[str, SourceFile] = {}
    if not (tables := [table for table in tables if table.photo_headings]):
        yield files
        return
    folder = scratch and next(filter(Path.is_dir, [scratch, *scratch.absolute().parents]))
    with TemporaryFile(dir=folder) as spool:
        for table in tables:
            source, seen = table.path or table, set()
            photos = tqdm(table.photos(), "Reading", unit=" photos", leave=False, delay=2)
            for key, photo in photos:
                if key in seen:
                    continue
                seen.add(key)
                content = photo if isinstance(photo, bytes) else as_png(photo, key)
                if key not in files:
                    read = partial(os.pread, spool.fileno(), len(content), spool.tell())
                    files[key] = SourceFile(key, source, read)
                    spool.write(content)
                elif files[key].read() != content:
                    raise _held_twice(key, files[key].source, source)
            spool.flush()
        yield files


def _named_photos(table: Table, known: dict[str, SourceFile]) -> dict[str, SourceFile]:
    """Return the files that a table's cells name, beside those that are `known`."""
    rows = table.rows(list(map(Column, table.photo_headings or ["*"])))
    cells = (cell for row in rows for cell in row.values.values())
    items = (item for cell in cells for item in (cell if isinstance(cell, list) else [cell]))
    names = (item.strip() for item in items if isinstance(item, str))
    suffixes, files, missing = tuple(SUFFIXES), {}, []
    for name in dict.fromkeys(name for name in names if name.lower().endswith(suffixes)):
        path = table.folder / name
        if name in known:
            # Tables in two folders may each have a 1.jpg beside them.
            if not table.photo_headings and known[name].source != table.folder:
                raise _held_twice(name, known[name].source, table.folder)
        elif os.path.isfile(path):  # noqa: PTH113 (a name may be too long for `is_file`)
            files[name] = SourceFile(name, table.folder, path.read_bytes)
        else:
            missing.append(name)
    if missing:
        message = "%s photos that %s names are not files from %s, such as %r."
        logger.warning(message, f"{len(missing):,}", table, table.folder.absolute(), missing[0])
    return files


def _is_parquet(source: Path | Table) -> bool:
    return (
        isinstance(source, Path)
        and source.suffix.lower() in (".parquet", ".pq")
        and source.is_file()
    )


def _held_twice(key: str, first: Path | Table, second: Path | Table) -> UniterError:
    return UniterError(
        f"{first} and {second} both hold {key}. Rename one, or extract them to different stores."
    )


def _files(source: Path, stack: ExitStack) -> Iterator[SourceFile]:
    if not source.exists():
        raise UniterError(f"{source} does not exist. Give a folder, a .zip or .tar shards.")
    if source.suffix.lower() == ".zip" and source.is_file():
        yield from _zip_files(source, stack)
        return
    folder = source if source.is_dir() else source.parent
    paths = map(Path, walk_folder(str(source))) if source.is_dir() else [source]
    names = ((path.relative_to(folder).as_posix(), path) for path in paths)
    for key, path in by_key(folder, names).items():
        if path.suffix.lower() == ".tar":
            yield from _tar_files(path)
        else:
            yield SourceFile(key, folder, path.read_bytes)


def walk_folder[Name: (str, bytes)](
    folder: Name, skip: tuple[Name, ...] = ()
) -> Iterator[os.DirEntry[Name]]:
    """Yield the visible files at any depth of `folder`, sorted by name.

    Unlike `rglob`, this follows links and fails on a folder that it may not read. It makes no
    `Path`s, because every search walks its whole folder.

    Args:
        skip: the real paths of folders to leave out.
    """
    if (real := os.path.realpath(folder)) in skip:
        return
    visited: Any = (*skip, real)
    for entry in sorted(os.scandir(folder), key=attrgetter("name")):
        if is_hidden(os.fsdecode(entry.name)):
            continue
        # `entry.is_dir` would fail on a link to itself, which is only an unreadable file.
        if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():  # noqa: PTH112
            subfolder: Any = entry.path
            yield from walk_folder(subfolder, visited)
        else:
            yield entry


def _zip_files(path: Path, stack: ExitStack) -> Iterator[SourceFile]:
    try:
        archive = stack.enter_context(zipfile.ZipFile(path))
    except zipfile.BadZipFile as error:
        raise damaged_archive(path, error) from error
    members = ((member.filename, member) for member in archive.infolist() if not member.is_dir())
    for key, member in by_key(path, members).items():
        yield SourceFile(key, path, partial(archive.read, member))


def _tar_files(path: Path) -> Iterator[SourceFile]:
    for key, member in tar_members(path).items():
        read = partial(_read_range, path, member.offset_data, member.size)
        yield SourceFile(key, path, read)


def _read_range(path: Path, offset: int, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(size)
