"""Reads files by URL through fsspec, and turns its failures into messages without credentials."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import fsspec

from uniter.config import Url
from uniter.data.cache import cached_file
from uniter.errors import UniterError

VERSION_FIELDS = ("size", "etag", "generation", "mtime", "created", "modify", "last-modified")


def read_bytes(url: Url, start: int | None = None, end: int | None = None) -> bytes:
    """Return a range of a file, or all of it if the server ignores range requests."""
    with _connect(url) as (files, path):
        try:
            return files.cat_file(path, start=start, end=end)
        except ValueError:  # as the HTTP backend reports such a server
            return files.cat_file(path)


def file_version(url: Url) -> dict[str, Any]:
    """Return a file's size, and whatever else its server tells versions apart by."""
    with _connect(url) as (files, path):
        files.invalidate_cache()
        return _version(files.info(path))


def list_folder(url: Url) -> dict[str, dict[str, Any]]:
    """Return the `file_version` of each name in a folder. A web server lists no sizes."""
    with _connect(url) as (files, path):
        files.invalidate_cache()
        listing = files.ls(path, detail=True)
    return {info["name"].partition("?")[0].rpartition("/")[2]: _version(info) for info in listing}


def local_copy(url: Url) -> Path:
    """Return a cached copy of a file, which is downloaded again when the file has changed."""

    def download(target: Path) -> None:
        with _connect(url) as (files, path):
            files.get_file(path, str(target))

    return cached_file("downloads", (str(url), file_version(url)), url.name, download)


@contextmanager
def _connect(url: Url) -> Iterator[tuple[fsspec.AbstractFileSystem, str]]:
    """Yield the file system and the path in it. A missing file raises FileNotFoundError."""
    # No error is chained, because a backend's message may quote the credentials.
    try:
        yield fsspec.url_to_fs(url.address)
    except ImportError as error:
        raise UniterError(f"Reading {url} needs another package: {error}") from None
    except Exception as error:  # Each backend has its own kinds.
        # The HTTP backend reports any failure to ask about a file as the file's absence.
        cause = (error.__cause__ or error) if isinstance(error, FileNotFoundError) else error
        if isinstance(cause, FileNotFoundError):
            raise FileNotFoundError(f"There is no {url}") from None
        reason = url.without_secrets(f"{type(cause).__name__}: {cause}")
        raise UniterError(
            f"{url} cannot be read ({reason}). Check the address, the network and the credentials."
        ) from None


def _version(info: dict[str, Any]) -> dict[str, Any]:
    return {key.lower(): info[key] for key in sorted(info) if key.lower() in VERSION_FIELDS}
