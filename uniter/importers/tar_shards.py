"""Listing a tar shard, and noticing when it is cut off."""

import tarfile
from pathlib import Path

from uniter.errors import UniterError


def tar_members(path: Path) -> list[tarfile.TarInfo]:
    """The files in an uncompressed shard."""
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
    return [member for member in members if not member.isdir()]


def damaged_archive(path: Path, error: Exception) -> UniterError:
    return UniterError(
        f"{path} is cut off or damaged ({error}). Download it again or move it away, "
        "and repeat the command."
    )
