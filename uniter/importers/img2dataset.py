"""The WebDataset shards that img2dataset downloads Conceptual Captions and SBU to."""

from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

from uniter.errors import UniterError
from uniter.importers.format import Example, Format, Note
from uniter.importers.tar_shards import tar_members

IMAGE_SUFFIXES = {"jpg", "jpeg", "png", "webp"}


def read(path: Path, _: Mapping[str, str]) -> Iterator[Example | Note]:
    shards = sorted(path.rglob("[!.]*.tar")) if path.is_dir() else [path]
    if not shards:
        raise UniterError(
            f"{path} has no .tar shards. Run img2dataset with --output_format webdataset."
        )
    for shard in shards:
        yield from _read_shard(shard)


def _read_shard(path: Path) -> Iterator[Example | Note]:
    images, captions = {}, {}
    members = tar_members(path)
    with path.open("rb") as file:
        for member in members:
            key, _, suffix = (name := str(PurePosixPath(member.name))).rpartition(".")
            if suffix.lower() in IMAGE_SUFFIXES:
                images[key] = name
            elif suffix == "txt":
                file.seek(member.offset_data)
                try:
                    captions[key] = file.read(member.size).decode("utf-8-sig").strip()
                except UnicodeDecodeError as error:
                    raise UniterError(
                        f"{path}: {name} is not UTF-8 text. Download the shard again."
                    ) from error
    if images and not captions:
        raise UniterError(f"{path} has no .txt captions. Run img2dataset with --caption_col.")
    for key in images | captions:
        if key in images and captions.get(key):
            yield {"id": key, "images": [images[key]], "text": captions[key]}
        else:
            yield f"Samples left out because they have no {'caption' if key in images else 'image'}"


FORMAT = Format(read)
