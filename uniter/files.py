"""The atomic writes, checksums and format versions that every stored file relies on."""

import errno
import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from uniter.errors import UniterError


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path for a file or folder, which takes the name `path` once it is whole.

    A file replaces an older one. A folder never replaces a folder that holds anything.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield scratch
        for written in [*scratch.rglob("*"), scratch]:
            _flush(written)
        scratch.replace(path)
        _flush(path.parent)
    finally:
        remove_path(scratch)


def remove_leftovers(folder: Path, name: str = "*") -> None:
    """Remove what killed `atomic` writes to `folder / name` left. None may be running now."""
    for leftover in folder.glob(f".{name}.*.partial"):
        remove_path(leftover)


def is_disk_full(error: Exception) -> bool:
    # safetensors and tokenizers raise errors of their own, with Rust's words for the cause.
    rust = re.search(r"\(os error (\d+)\)", str(error))
    code = int(rust[1]) if rust else getattr(error, "errno", None)
    return code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def remove_path(path: Path) -> None:
    """Remove a file or a folder, if it exists."""
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_json(path: Path, value: Any) -> None:
    with atomic(path) as scratch:
        scratch.write_text(json.dumps(value, indent=2) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UniterError(f"{path} is not valid JSON ({error}). Repair or restore it.") from error


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_format_version(source: Path | str, version: object, supported: int) -> None:
    if version != supported:
        raise UniterError(
            f"{source} has format version {version}, and this uniter reads version {supported}. "
            "Upgrade uniter."
        )
