"""Lists the files in archives of photos, and notices a tar shard that is cut off."""

import logging
import os
import tarfile
from collections.abc import Iterable
from pathlib import Path

from uniter.errors import UniterError

logger = logging.getLogger(__name__)


def tar_members(path: Path) -> dict[str, tarfile.TarInfo]:
    """Return the visible files of an uncompressed shard, by name."""
    if path.suffix.lower() in (".gz", ".tgz"):
        raise UniterError(f"{path} is compressed. Turn it into a .tar with gunzip.")
    try:
        with path.open("rb") as file, tarfile.open(fileobj=file, mode="r:") as archive:
            members = archive.getmembers()
            # tarfile takes a missing or damaged header for the end, which is really a zero block.
            file.seek(archive.offset)
            end = file.read(tarfile.RECORDSIZE)
            if len(end) < tarfile.BLOCKSIZE or any(end):
                raise tarfile.ReadError(f"no header or end marker at byte {archive.offset:,}")
    except tarfile.TarError as error:
        raise damaged_archive(path, error) from error
    return by_key(path, ((member.name, member) for member in members if not member.isdir()))


def by_key[Member](source: Path, members: Iterable[tuple[str, Member]]) -> dict[str, Member]:
    """Key the visible files by their names. As in unpacking, the last of one name counts."""
    files, replaced = {}, []
    for name, member in members:
        parts = [part for part in name.split("/") if part not in ("", ".")]
        if not any(map(is_hidden, parts)):
            path = "/" * name.startswith("/") + "/".join(parts)
            # A name that is not UTF-8 could not be stored.
            key = os.fsencode(path).decode(errors="backslashreplace")
            if key in files:
                replaced.append(key)
            files[key] = member
    if replaced:
        message = "%s repeats %s names, such as %s. The last file of each name is used."
        logger.warning(message, source, f"{len(replaced):,}", replaced[0])
    return files


def is_hidden(name: str) -> bool:
    """Tell whether a file or folder is hidden, as the sidecars that macOS adds to archives are."""
    return (name.startswith(".") and name != "..") or name == "__MACOSX"


def damaged_archive(path: Path, error: Exception) -> UniterError:
    return UniterError(
        f"{path} is cut off or damaged ({error}). Download it again or move it away, "
        "and repeat the command."
    )
