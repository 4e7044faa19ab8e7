"""The WebDataset shards that img2dataset downloads Conceptual Captions and SBU to."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from uniter.errors import UniterError
from uniter.importers.flaws import Flaws
from uniter.importers.format import Example, Format, LeftOut
from uniter.importers.tar_shards import tar_members

IMAGE_SUFFIXES = set("jpg jpeg jfif png webp avif heic heif gif bmp tif tiff ppm pgm".split())
NO_CAPTION = LeftOut("they have no caption")
NO_IMAGE = LeftOut("they have no image")

_DOT_IN_FILE_NAME = re.compile(r"\.(?!.*/)")


def read(path: Path, _: Mapping[str, str]) -> Iterator[Example | LeftOut]:
    shards = sorted(path.rglob("[!.]*.tar")) if path.is_dir() else [path]
    if not shards:
        raise UniterError(
            f"{path} has no .tar shards. Run img2dataset with --output_format webdataset."
        )
    flaws = Flaws(path)
    for shard in shards:
        yield from _read_shard(shard, flaws)
    yield from flaws.left_out()


def _read_shard(path: Path, flaws: Flaws) -> Iterator[Example | LeftOut]:
    members = tar_members(path)
    images = [name for name in members if name.rpartition(".")[2].lower() in IMAGE_SUFFIXES]
    captions = [name for name in members if name.lower().endswith(".txt")]
    if images and not captions:
        raise UniterError(f"{path} has no .txt captions. Run img2dataset with --caption_col.")
    samples, used = _samples(images, captions), set()
    with path.open("rb") as file:
        for image in images:
            if image not in samples:
                yield NO_CAPTION
                continue
            key, caption = samples[image]
            used.add(caption)
            file.seek(members[caption].offset_data)
            with flaws:
                text = _text(file.read(members[caption].size), path, caption)
                yield {"id": key, "images": [image], "text": text} if text else NO_CAPTION
    yield from [NO_IMAGE] * (len(captions) - len(used))


def _samples(images: list[str], captions: list[str]) -> dict[str, tuple[str, str]]:
    """Find the key and the caption's name of each image that has a caption.

    WebDataset ends a key at the first dot, as in 2.image.png, but a key such as a.1 has dots of
    its own. So a caption of the same stem comes first, and then the longest key that just one
    image and one caption share.
    """
    by_stem = {name.rpartition(".")[0]: name for name in captions}
    stems = {name.rpartition(".")[0]: name for name in images}
    samples = {image: (stem, by_stem[stem]) for stem, image in stems.items() if stem in by_stem}
    if len(samples) < len(images):
        lone_images, lone_captions = _alone_under_key(images), _alone_under_key(captions)
        for key in sorted(lone_images.keys() & lone_captions.keys(), key=len, reverse=True):
            samples.setdefault(lone_images[key], (key, lone_captions[key]))
    return samples


def _alone_under_key(names: list[str]) -> dict[str, str]:
    """Cut each name at every dot after its folder, and keep the keys that only one name gives."""
    groups = defaultdict[str, list[str]](list)
    for name in names:
        for dot in _DOT_IN_FILE_NAME.finditer(name):
            groups[name[: dot.start()]].append(name)
    return {key: group[0] for key, group in groups.items() if len(group) == 1}


def _text(content: bytes, shard: Path, name: str) -> str:
    try:
        return content.decode("utf-8-sig").strip()
    except UnicodeDecodeError as error:
        raise UniterError(
            f"{shard}: {name} is not UTF-8 text. Download the shard again."
        ) from error


FORMAT = Format(read)
