"""A folder of bounded size that a node's processes share, for pieces of remote shards."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress

from filelock import FileLock

from uniter.data.cache import cache_folder
from uniter.errors import UniterError

DEFAULT_GB = 200  # the windows of the paper's 16 streams, on one node
KEPT = 0.9  # of the limit, after making room


class PieceCache:
    """The pieces used longest ago make room. Readers check what they get, so nothing is synced."""

    def __init__(self) -> None:
        self.folder = cache_folder("pieces")
        self._own = cache_folder("pieces-state")
        self._limit = _stated_limit()

    def read(self, name: str, start: int, size: int) -> bytes | None:
        try:
            with (self.folder / name).open("rb", buffering=0) as file:
                os.utime(file.fileno())
                return os.pread(file.fileno(), size, start)
        except FileNotFoundError:
            return None

    def fetch(self, name: str, download: Callable[[], bytes]) -> bytes:
        """The piece, which only one process downloads however many want it at once."""
        stripe = name[:3]  # names are hashes, so 4,096 locks serve any number of pieces
        with FileLock(self._own / f"{stripe}.lock"):
            with suppress(FileNotFoundError):
                return (self.folder / name).read_bytes()
            content = download()
            # With a name that the next holder of this lock reuses, a kill leaves little behind.
            scratch = self._own / f"{stripe}.partial"
            scratch.write_bytes(content)
            with FileLock(self._own / "size.lock", poll_interval=0.002):
                self._make_room(len(content))
                scratch.replace(self.folder / name)
        return content

    def discard(self, name: str) -> None:
        (self.folder / name).unlink(missing_ok=True)

    def _make_room(self, size: int) -> None:
        """The tally is never below the truth, and is put right whenever it passes the limit."""
        tally = self._own / "size"
        try:
            used = int(tally.read_text())
        except (FileNotFoundError, ValueError):
            used = sum(size for _, size, _ in self._pieces())
        available = used + shutil.disk_usage(self.folder).free
        limit = self._limit or min(DEFAULT_GB * 1e9, available / 2)
        if used + size > limit:
            pieces = sorted(self._pieces())
            used = sum(size for _, size, _ in pieces)
            for _, freed, name in pieces:
                if used + size <= KEPT * limit:
                    break
                self.discard(name)
                used -= freed
        tally.write_text(str(used + size))

    def _pieces(self) -> list[tuple[int, int, str]]:
        """When each was last used, its size and its name."""
        pieces = []
        for entry in os.scandir(self.folder):
            with suppress(FileNotFoundError):
                pieces.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.name))
        return pieces


def _stated_limit() -> float | None:
    if not (text := os.environ.get("UNITER_CACHE_GB")):
        return None
    with suppress(ValueError):
        if float(text) > 0:
            return float(text) * 1e9
    raise UniterError(f"UNITER_CACHE_GB is {text!r}. Give a number of gigabytes above 0.")
