"""`extract` runs a detector over image files, and adds their regions to a feature store."""

import json
import sys
from collections.abc import Container, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from uniter.data.store import FeatureStore, Manifest, StoreWriter
from uniter.data.tables import TableSource, as_sources
from uniter.errors import UniterError
from uniter.extract.box_rule import BoxRule
from uniter.extract.changed_photos import PhotoReader, find_changed
from uniter.extract.detectors import Detector, choose_detector
from uniter.extract.loop import BATCH_SIZE, find_regions
from uniter.extract.sources import SourceFile, open_images
from uniter.extract.supplied_boxes import SuppliedBoxes


@dataclass
class Summary:
    """A summary says what became of the images of one part. Each is counted once.

    Attributes:
        unreadable_list: the file that lists the `unreadable` keys with reasons, if there are any.
    """

    unreadable_list: Path
    extracted: int = 0
    already_stored: int = 0
    without_boxes: int = 0
    unreadable: list[str] = field(default_factory=list)

    def add_unreadable(self, file: SourceFile, error: Exception) -> None:
        self.unreadable.append(file.key)
        tqdm.write(f"Skipping {file.key} in {file.source}: {error}", sys.stderr)
        with self.unreadable_list.open("a") as listing:
            row = {"key": file.key, "source": str(file.source), "error": str(error)}
            print(json.dumps(row), file=listing)

    def __str__(self) -> str:
        counts = {
            "already stored": self.already_stored,
            "skipped for lack of supplied boxes": self.without_boxes,
            f"unreadable and skipped (listed in {self.unreadable_list})": len(self.unreadable),
        }
        rest = "".join(f"; {count:,} {what}" for what, count in counts.items() if count)
        return f"Images: {self.extracted:,} extracted{rest}."


def extract(
    images: TableSource | Sequence[TableSource],
    out: Path | str,
    detector: Detector | str | None = None,
    boxes: BoxRule | SuppliedBoxes | None = None,
    batch_size: int = BATCH_SIZE,
    part: int = 0,
    num_parts: int = 1,
    replace: bool = False,
    only: Container[str] | None = None,
) -> Summary:
    """Add to the feature store `out` the images that it lacks.

    Args:
        images: folders, zips, tar shards, or Parquet files, DataFrames and `datasets` objects that
            have photos' bytes or paths. Or the list from `open_images`.
        detector: by default the store's own, or `siglip` for a new store.
        boxes: by default, UNITER's rule of 10 to 100 boxes.
        part: which of `num_parts` equal shares of the images to take, counting from 0.
        replace: whether to extract anew a photo that differs from the one stored under its name.
            Otherwise that is an error.
        only: the keys of the images to take, if not all.
    """
    if batch_size < 1:
        raise UniterError(f"The batch size is {batch_size}. Give 1 or more.")
    if not 0 <= part < num_parts:
        raise UniterError(f"There is no part {part} of {num_parts}. Count parts from 0.")
    if replace and num_parts > 1:
        raise UniterError("--replace rewrites shards that parts share. Run it in one process.")
    boxes = boxes or BoxRule()
    summary = Summary(Path(out) / f"unreadable-{part:04d}.jsonl")

    is_open = isinstance(images, list) and any(isinstance(file, SourceFile) for file in images)
    with nullcontext(images) if is_open else open_images(as_sources(images), Path(out)) as listed:
        files = [file for file in listed if only is None or file.key in only]
        all_keys = [file.key for file in files]
        with_boxes = set(all_keys) if isinstance(boxes, BoxRule) else boxes.match(all_keys)
        if isinstance(boxes, SuppliedBoxes):
            boxes.check_sample(files)
        if detector is None or isinstance(detector, str):
            detector = choose_detector(out, detector)
        rule_or_boxes = boxes if isinstance(boxes, BoxRule) else boxes.normalised
        detect = partial(find_regions, detector, boxes=rule_or_boxes, batch_size=batch_size)
        start, end = (len(files) * number // num_parts for number in (part, part + 1))
        reader = PhotoReader(files[start:end])

        with StoreWriter(out, _manifest(detector, boxes), part) as writer:
            if stored := [key for key in reader.files if key in writer.keys and key in with_boxes]:
                quietly = partial(detect, on_error=lambda key, error: None)
                changed = find_changed(stored, reader, FeatureStore(out, share=False), quietly)
                _remove_changed(writer, [reader.files[key] for key in changed], replace)
            new = [key for key in reader.files if key not in writer.keys]
            to_do = [key for key in new if key in with_boxes]
            summary.already_stored = len(reader.files) - len(new)
            summary.without_boxes = len(new) - len(to_do)
            summary.unreadable_list.unlink(missing_ok=True)

            def skip(key: str, error: Exception) -> None:
                summary.add_unreadable(reader.files[key], error)
                progress.update()

            with tqdm(desc="Extracting", total=len(to_do), unit=" images") as progress:
                for key, regions in detect(to_do, reader.read, on_error=skip, soft_labels=True):
                    writer.add(key, regions, reader.photos.pop(key))
                    summary.extracted += 1
                    progress.update()
    return summary


def _remove_changed(writer: StoreWriter, changed: list[SourceFile], replace: bool) -> None:
    if not changed:
        return
    if not replace:
        first, *others = changed
        more = f" The same goes for {len(others):,} more." if others else ""
        raise UniterError(
            f"{first.key} in {first.source} is not the photo that {writer.folder} holds under "
            f"that name.{more} If it has been edited, extract it with --replace. To keep both, "
            "rename it, or extract the folder above both into a new store."
        )
    writer.remove([file.key for file in changed])


def _manifest(detector: Detector, boxes: BoxRule | SuppliedBoxes) -> Manifest:
    if isinstance(boxes, BoxRule) and boxes.min_boxes > detector.num_proposals:
        raise UniterError(
            f"This detector proposes only {detector.num_proposals} boxes, not {boxes.min_boxes}. "
            "Ask for fewer, or choose another, as with --proposer detr."
        )
    settings: dict[str, Any] = asdict(boxes) if isinstance(boxes, BoxRule) else boxes.settings
    return Manifest(
        detector=detector.identity,
        settings=settings,
        feature_size=detector.feature_size,
        num_classes=detector.num_classes,
    )
