"""From image files to a feature store."""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from uniter.data.store import FeatureStore, Manifest, Regions, StoreWriter
from uniter.errors import UniterError
from uniter.extract.box_rule import BoxRule
from uniter.extract.detectors import Detector, build_detector
from uniter.extract.loop import find_regions
from uniter.extract.sources import SourceFile, open_images
from uniter.extract.stored import PhotoReader, find_changed
from uniter.extract.supplied_boxes import SuppliedBoxes


@dataclass
class Summary:
    """What became of the images of one part. Each is counted once.

    Attributes:
        unreadable_list: the file that lists the `unreadable` keys with reasons, if there are any.
    """

    unreadable_list: Path
    extracted: int = 0
    already_stored: int = 0
    without_boxes: int = 0
    unreadable: list[str] = field(default_factory=list)

    def add_unreadable(self, file: SourceFile, error: BaseException) -> None:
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
    images: Path | str | Sequence[Path | str],
    out: Path | str,
    detector: Detector | str = "detr",
    boxes: BoxRule | SuppliedBoxes | None = None,
    batch_size: int = 8,
    part: int = 0,
    num_parts: int = 1,
    replace: bool = False,
) -> Summary:
    """Add to the feature store `out` the images that it lacks.

    Args:
        images: folders, zips or tar shards.
        boxes: by default, UNITER's rule of 10 to 100 boxes.
        part: which of `num_parts` equal shares of the images to take, counting from 0.
        replace: whether to extract anew a photo that differs from the one stored under its name.
            Otherwise that is an error.
    """
    if batch_size < 1:
        raise UniterError(f"The batch size is {batch_size}. Give 1 or more.")
    if not 0 <= part < num_parts:
        raise UniterError(f"There is no part {part} of {num_parts}. Count parts from 0.")
    if replace and num_parts > 1:
        raise UniterError("--replace rewrites shards that parts share. Run it in one process.")
    boxes = boxes or BoxRule()
    sources = [images] if isinstance(images, Path | str) else images
    summary = Summary(Path(out) / f"unreadable-{part:04d}.jsonl")

    with open_images([Path(source) for source in sources]) as files:
        keys = [file.key for file in files]
        wanted = set(keys) if isinstance(boxes, BoxRule) else boxes.match(keys)
        if isinstance(boxes, SuppliedBoxes):
            boxes.check_sample(files)
        detector = build_detector(detector) if isinstance(detector, str) else detector
        detect = partial(_detect, detector, boxes, batch_size)
        with StoreWriter(out, _manifest(detector, boxes), part) as writer:
            share = files[len(files) * part // num_parts : len(files) * (part + 1) // num_parts]
            if stored := [file for file in share if file.key in writer.keys and file.key in wanted]:
                changed = find_changed(stored, FeatureStore(out, share=False), detect)
                _make_room(writer, changed, replace)
            new = [file for file in share if file.key not in writer.keys]
            reader = PhotoReader()
            to_do = [reader.watched(file) for file in new if file.key in wanted]
            summary.already_stored = len(share) - len(new)
            summary.without_boxes = len(new) - len(to_do)
            summary.unreadable_list.unlink(missing_ok=True)

            with tqdm(desc="Extracting", total=len(to_do), unit=" images") as progress:
                for key, regions in detect(to_do, summary.add_unreadable):
                    writer.add(key, regions, reader.photos.pop(key))
                    summary.extracted += 1
                    progress.update(summary.extracted + len(summary.unreadable) - progress.n)
    return summary


def _make_room(writer: StoreWriter, changed: list[SourceFile], replace: bool) -> None:
    if not changed:
        return
    if not replace:
        first, *others = changed
        more = f" The same goes for {len(others):,} more." if others else ""
        raise UniterError(
            f"{first.key} in {first.source} is not the photo that {writer.folder} holds under "
            f"that name.{more} If it has been edited, pass --replace. To keep both, rename it, or "
            "extract the folder above both into a new store."
        )
    writer.remove([file.key for file in changed])


def _detect(
    detector: Detector,
    boxes: BoxRule | SuppliedBoxes,
    batch_size: int,
    files: Sequence[SourceFile],
    on_unreadable: Callable[[SourceFile, BaseException], None] = lambda *_: None,
) -> Iterator[tuple[str, Regions]]:
    def supplied(file: SourceFile, width: int, height: int) -> Any:
        return boxes.normalised(file.key, width, height)

    where = boxes if isinstance(boxes, BoxRule) else supplied
    results = find_regions(detector, files, lambda f: f.read(), where, batch_size, on_unreadable)
    return ((file.key, regions) for file, regions in results)


def _manifest(detector: Detector, boxes: BoxRule | SuppliedBoxes) -> Manifest:
    if isinstance(boxes, BoxRule) and boxes.min_boxes > detector.num_proposals:
        raise UniterError(
            f"This detector proposes only {detector.num_proposals} boxes, not {boxes.min_boxes}. "
            "Ask for fewer."
        )
    return Manifest(
        detector=detector.identity,
        settings=asdict(boxes) if isinstance(boxes, BoxRule) else boxes.settings,
        feature_size=detector.feature_size,
        num_classes=detector.num_classes,
    )
