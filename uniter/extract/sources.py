"""The image files of folders, zips and tar shards are listed here, and read on demand."""

import logging
import os
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import attrgetter
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from uniter.data.archives import by_key, damaged_archive, is_hidden, tar_members
from uniter.errors import UniterError
from uniter.extract.decode import SUFFIXES

logger = logging.getLogger(__name__)


class SourceFile(NamedTuple):
    """An image file in the folder or archive `source`. Any thread may call `read`."""

    key: str
    source: Path
    read: Callable[[], bytes]


@contextmanager
def open_images(sources: Sequence[Path]) -> Iterator[list[SourceFile]]:
    """List every image first, so that a damaged archive stops a run before its slow part."""
    images: dict[str, SourceFile] = {}
    others: Counter[str] = Counter()
    with ExitStack() as stack:
        for file in (file for source in sources for file in _files(source, stack)):
            if (suffix := PurePosixPath(file.key).suffix.lower()) not in SUFFIXES:
                others[suffix or "without extension"] += 1
                continue
            if (key := file.key) in images:
                raise UniterError(
                    f"{images[key].source} and {file.source} both hold {key}. "
                    "Rename one, or extract them to different stores."
                )
            images[key] = file
        if others:
            counts = ", ".join(f"{count:,} {suffix}" for suffix, count in others.most_common())
            logger.info("Ignoring other files: %s.", counts)
        if not images:
            raise UniterError(
                f"Found no images in {', '.join(map(str, sources))}. "
                "Give a folder, a .zip or uncompressed .tar shards."
            )
        yield list(images.values())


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
