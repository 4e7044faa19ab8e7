"""A saved folder's `state.json`: the checksums of its files, and a few numbers of its own."""

import hashlib
import json
from pathlib import Path
from typing import Any

from uniter.errors import UniterError
from uniter.files import check_format_version, read_json, sha256, write_json

FORMAT_VERSION = 1
STATE = "state.json"
FIRST_FIELDS = {"format_version", "updates", "loss_scale", "sha256"}  # before `own_sha256` came


def seal(folder: Path, **fields: Any) -> None:
    checksums = {file.name: sha256(file) for file in sorted(folder.iterdir())}
    fields = {"format_version": FORMAT_VERSION, **fields, "sha256": checksums}
    write_json(folder / STATE, fields | {"own_sha256": _checksum(fields)})


def find_damage(folder: Path) -> str | None:
    """A sentence on the first file that is not as it was sealed. A newer format is an error."""
    checksums = _read_checksums(folder)
    if checksums is None:
        return _damaged(folder / STATE)
    for name, checksum in checksums.items():
        if not (folder / name).is_file() or sha256(folder / name) != checksum:
            return _damaged(folder / name)
    return None


def _read_checksums(folder: Path) -> dict[str, str] | None:
    try:
        fields = read_json(folder / STATE)
    except (UniterError, FileNotFoundError):
        return None
    version = fields.get("format_version") if isinstance(fields, dict) else None
    if not isinstance(version, int) or version < 1:
        return None
    check_format_version(folder, version, FORMAT_VERSION)
    is_whole = set(fields) == FIRST_FIELDS or fields.pop("own_sha256", None) == _checksum(fields)
    return fields["sha256"] if is_whole else None


def _checksum(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def _damaged(path: Path) -> str:
    return f"{path} is missing, cut off or damaged."
