"""Reads the official downloads of COCO, Visual Genome and Flickr, and img2dataset's shards."""

import re
from collections import defaultdict
from itertools import islice
from pathlib import Path

from uniter.data.annotations import CocoImages, Flaws, read_array
from uniter.data.archives import tar_members
from uniter.data.tables import HEADER_WITHIN_LINES
from uniter.data.tables.delimited import read_records
from uniter.data.text_files import TextFile, line_error, read_lines
from uniter.errors import UniterError
from uniter.importers.format import Items, LeftOut, download_format

IMAGE_SUFFIXES = set("jpg jpeg jfif png webp avif heic heif gif bmp tif tiff ppm pgm".split())
NO_CAPTION = LeftOut("they have no caption")

_EXPECTED_TOKEN = "expected `name#n<TAB>caption`"
_TOKEN_ID = re.compile(r"(?P<image>.*\S) *#\d+")
# A spreadsheet may have saved the file with another delimiter.
_FIRST_TOKEN_CELL = re.compile(r"""(?:\.\w+|^\S+?)#\d+"? *(?P<delimiter>[\t,;|])""")
_DOT_IN_FILE_NAME = re.compile(r"\.(?!.*/)")


def read_coco(path: Path, flaws: Flaws) -> Items:
    """Read captions in COCO's layout, such as captions_train2017.json."""
    names = CocoImages(path, lambda image: image.text("file_name"))
    for annotation in read_array(path, "annotations"):
        with flaws:
            # VizWiz flags the texts that do not describe their image.
            for flag in ("is_rejected", "is_precanned"):
                if annotation.values.get(flag) in (True, "true", "True"):
                    yield LeftOut(f"they are marked as {flag.removeprefix('is_')}")
                    break
            else:
                id_, image = annotation.text("id"), names.of(annotation)
                yield {"id": id_, "images": [image], "text": annotation.text("caption")}


def read_visual_genome(path: Path, flaws: Flaws) -> Items:
    """Read region_descriptions.json. Each phrase is a caption of the whole image."""
    for image in read_array(path):
        with flaws:
            images = [f"{image.text('id')}.jpg"]
            for region in image.records("regions"):
                with flaws:
                    if region.is_empty("phrase"):
                        yield LeftOut("their phrase is empty")
                        continue
                    id_ = region.text("region_id" if "region_id" in region.values else "id")
                    yield {"id": id_, "images": images, "text": region.text("phrase")}


def read_flickr(file: TextFile, flaws: Flaws) -> Items:
    """Read a token file of Flickr8k or Flickr30k, with `name#n<TAB>caption` on each line."""
    path, (start, delimiter) = file.path, _first_token_line(file)
    for number, cells in read_records(path, read_lines(*file), delimiter, width=2):
        if number < start:
            yield "Lines passed over before the first caption"
            continue
        with flaws:
            match = _TOKEN_ID.fullmatch(cells[0])
            if not match or len(cells) < 2 or any(cells[2:]):
                problem = f"{_EXPECTED_TOKEN}, found {'<TAB>'.join(cells)[:80]!r}"
                raise line_error(path, number, f"{problem}. Correct the line.")
            if not cells[1]:
                raise line_error(path, number, "the caption is empty. Correct the line.")
            yield {"id": cells[0], "images": [match["image"]], "text": cells[1]}


def _first_token_line(file: TextFile) -> tuple[int, str]:
    """Return the number of the first caption's line, below any title, and its delimiter."""
    for number, line in islice(read_lines(*file), HEADER_WITHIN_LINES):
        if match := _FIRST_TOKEN_CELL.search(line):
            return number, match["delimiter"]
    raise UniterError(
        f"{file.path}: {_EXPECTED_TOKEN} in one of its first {HEADER_WITHIN_LINES} lines. "
        "For a table of images and captions, use `uniter import captions`."
    )


def _flickr8k_split_files(path: Path) -> dict[str, Path]:
    lists = {s: path.with_name(f"Flickr_8k.{s}Images.txt") for s in ("train", "dev", "test")}
    return {split: file for split, file in lists.items() if file.is_file()}


def read_img2dataset(path: Path, flaws: Flaws) -> Items:
    """Read the WebDataset shards that img2dataset downloads Conceptual Captions and SBU to."""
    shards = sorted(path.rglob("[!.]*.tar")) if path.is_dir() else [path]
    if not shards:
        raise UniterError(
            f"{path} has no .tar shards. Run img2dataset with --output_format webdataset."
        )
    for shard in shards:
        yield from _read_shard(shard, flaws)


def _read_shard(path: Path, flaws: Flaws) -> Items:
    members = tar_members(path)
    images = [name for name in members if name.rpartition(".")[2].lower() in IMAGE_SUFFIXES]
    captions = [name for name in members if name.lower().endswith(".txt")]
    if images and not captions:
        raise UniterError(f"{path} has no .txt captions. Run img2dataset with --caption_col.")
    samples, used = _pair_captions(images, captions), set()
    with path.open("rb") as file:
        for image in images:
            if image not in samples:
                yield NO_CAPTION
                continue
            key, caption = samples[image]
            used.add(caption)
            file.seek(members[caption].offset_data)
            with flaws:
                text = _decode_caption(file.read(members[caption].size), path, caption)
                yield {"id": key, "images": [image], "text": text} if text else NO_CAPTION
    yield from [LeftOut("they have no image")] * (len(captions) - len(used))


def _pair_captions(images: list[str], captions: list[str]) -> dict[str, tuple[str, str]]:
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


def _decode_caption(content: bytes, shard: Path, name: str) -> str:
    try:
        return content.decode("utf-8-sig").strip()
    except UnicodeDecodeError as error:
        raise UniterError(
            f"{shard}: {name} is not UTF-8 text. Download the shard again."
        ) from error


COCO = download_format(read_coco)
VISUAL_GENOME = download_format(read_visual_genome)
FLICKR = download_format(read_flickr, split_files=_flickr8k_split_files, open=TextFile)
IMG2DATASET = download_format(read_img2dataset)
