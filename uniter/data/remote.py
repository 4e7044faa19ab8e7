"""Reading files by URL through fsspec, with failures as plain messages."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import fsspec

from uniter.config import Url
from uniter.data.cache import cached_file
from uniter.errors import UniterError

CHANGES_WITH_A_FILE = ("size", "etag", "generation", "mtime", "created", "modify", "last-modified")


@contextmanager
def reaching(url: Url) -> Iterator[tuple[fsspec.AbstractFileSystem, str]]:
    """The file system and the path in it. A file that is not there raises FileNotFoundError."""
    # No error is chained, because a backend's own message may quote the credentials.
    try:
        yield fsspec.url_to_fs(url.address)
    except FileNotFoundError as error:
        # The HTTP backend reports any failure to ask about a file as the file's absence.
        cause = error.__cause__
        if cause is None or isinstance(cause, FileNotFoundError):
            raise FileNotFoundError(f"There is no {url}") from None
        raise _unreachable(url, cause) from None
    except ImportError as error:
        raise UniterError(f"Reading {url} needs another package: {error}") from None
    except Exception as error:  # each backend has its own kinds
        raise _unreachable(url, error) from None


def read_bytes(url: Url, start: int | None = None, end: int | None = None) -> bytes:
    with reaching(url) as (files, path):
        return files.cat_file(path, start=start, end=end)


def describe_file(url: Url) -> dict[str, Any]:
    """Its size, and whatever else the server tells its versions apart by."""
    with reaching(url) as (files, path):
        files.invalidate_cache()
        return _version(files.info(path))


def list_folder(url: Url) -> dict[str, dict[str, Any]]:
    """Each name, with what `describe_file` gives. A web server's listing gives no sizes."""
    with reaching(url) as (files, path):
        files.invalidate_cache()
        entries = files.ls(path, detail=True)
    return {each["name"].partition("?")[0].rpartition("/")[2]: _version(each) for each in entries}


def local_copy(url: Url) -> Path:
    """Fetched once for all processes, and again when the file has changed."""

    def fetch(target: Path) -> None:
        with reaching(url) as (files, path):
            files.get_file(path, str(target))

    return cached_file("downloads", (str(url), describe_file(url)), url.name, fetch)


def _version(info: dict[str, Any]) -> dict[str, Any]:
    return {key.lower(): info[key] for key in sorted(info) if key.lower() in CHANGES_WITH_A_FILE}


def _unreachable(url: Url, error: BaseException) -> UniterError:
    cause = url.without_secrets(f"{type(error).__name__}: {error}")
    return UniterError(
        f"{url} cannot be read ({cause}). Check the address, the network and the credentials."
    )
