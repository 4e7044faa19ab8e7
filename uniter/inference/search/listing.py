"""The photos in a folder as it is now. Every search pays for this, so it makes no `Path`s."""

import os
import stat
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path

from uniter.data.store.format import file_stamp
from uniter.extract.decode import SUFFIXES
from uniter.inference.search.search import check_size

ENDINGS = tuple(suffix.encode() for suffix in SUFFIXES)


@dataclass
class Listing:
    """
    Attributes:
        stamps: one for each of `paths`, which changes whenever that file does.
        others: how many files that are not photos have each extension.
        problems: what is wrong with a photo, by its path.
    """

    folder: Path
    paths: list[bytes] = field(default_factory=list)
    stamps: list[int] = field(default_factory=list)
    others: Counter[bytes] = field(default_factory=Counter)
    problems: dict[bytes, str] = field(default_factory=dict)

    def path(self, number: int) -> Path:
        return Path(os.fsdecode(self.paths[number]))

    def name(self, number: int) -> str:
        return self.path(number).relative_to(self.folder).as_posix()

    def left_out(self) -> list[str]:
        lines = [f"{_shown(path)}: {problem}" for path, problem in sorted(self.problems.items())]
        kinds = self.others.most_common()
        counts = ", ".join(f"{n:,} {_shown(kind) or 'without extension'}" for kind, n in kinds)
        return [f"files that are not in a known photo format: {counts}"] * bool(kinds) + lines


def list_photos(folder: Path, skip: Path) -> Listing:
    """The files that `uniter extract` would take, except those in archives or in `skip`."""
    listing = Listing(folder)
    for entry in _walk(os.fsencode(folder), (os.path.realpath(os.fsencode(skip)),)):
        if not entry.name.lower().endswith(ENDINGS):
            _, dot, ending = entry.name.lower().rpartition(b".")
            listing.others[dot and dot + ending] += 1
            continue
        try:
            status = entry.stat()
        except OSError as error:
            listing.problems[entry.path] = str(error.strerror)
            continue
        if not stat.S_ISREG(status.st_mode):
            listing.problems[entry.path] = "This is not a plain file."
            continue
        listing.stamps.append(file_stamp(entry.name, status))
        listing.paths.append(entry.path)
    check_size(len(listing.paths), folder)
    return listing


def _walk(folder: bytes, above: tuple[bytes, ...]) -> Iterator[os.DirEntry[bytes]]:
    if (real := os.path.realpath(folder)) in above:
        return
    for entry in sorted(os.scandir(folder), key=attrgetter("name")):
        if entry.name.startswith(b".") or entry.name == b"__MACOSX":
            continue
        if entry.is_dir():
            yield from _walk(entry.path, (*above, real))
        else:
            yield entry


def _shown(name: bytes) -> str:
    return repr(name.decode(errors="replace"))[1:-1]
