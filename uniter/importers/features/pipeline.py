"""One import of ready features: stream the sources into a feature store."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from tqdm import tqdm

from uniter.data.store import Manifest, Regions, StoreWriter
from uniter.data.store.format import DTYPES, checksum, finished_shards, index_path
from uniter.errors import UniterError
from uniter.importers.databases import decoding
from uniter.importers.features.bottom_up_tsv import open_tsv
from uniter.importers.features.img_db import open_img_db
from uniter.importers.features.npz import open_npz
from uniter.importers.features.source import FeatureFormat, Image, Source

FEATURE_FORMATS: dict[str, FeatureFormat] = {
    "img-db": open_img_db,
    "npz": open_npz,
    "bottom-up-tsv": open_tsv,
}


@dataclass
class FeatureSummary:
    """What became of the sources' images. `already_stored` includes those that come twice."""

    out: Path
    manifest: Manifest
    imported: int = 0
    already_stored: int = 0

    def __str__(self) -> str:
        lines = [f"Wrote the features of {self.imported:,} images to {self.out}"]
        if self.already_stored:
            lines.append(f"Skipped {self.already_stored:,} images that were already there")
        if not self.manifest.num_classes:
            lines.append("They have no class probabilities, so MRC cannot train on them")
        return "\n".join(lines)


def import_features(
    format: str, sources: Path | str | Sequence[Path | str], out: Path | str
) -> FeatureSummary:
    """Add to the feature store `out` the images that it lacks. An error keeps those before it."""
    paths = [sources] if isinstance(sources, Path | str) else sources
    if format not in FEATURE_FORMATS:
        names = ", ".join(FEATURE_FORMATS)
        raise UniterError(f"There is no feature format {format!r}. Choose from {names}.")
    if not paths:
        raise UniterError("Give at least one source.")

    with ExitStack() as stack:
        opened = {
            path: stack.enter_context(FEATURE_FORMATS[format](path))
            for path in dict.fromkeys(map(Path, paths))
        }
        firsts = [_first_image(path, source) for path, source in opened.items()]
        with decoding(firsts[0].place):
            manifest = _manifest(firsts[0], firsts[0].decode())
        importer = _Importer(stack.enter_context(StoreWriter(out, manifest)))
        for first, (path, source) in zip(firsts, opened.items(), strict=True):
            images = chain([first], source.images)
            with tqdm(images, path.name, source.total, disable=None, unit=" images") as progress:
                importer.add_all(iter(progress))
    return importer.summary


class _Importer:
    """Adds images, and makes sure that a key which is stored already means the same image."""

    def __init__(self, writer: StoreWriter) -> None:
        self.summary = FeatureSummary(writer.folder, writer.manifest)
        self._writer = writer
        self._box_checksums: dict[str, int] = {}
        for shard in finished_shards(writer.folder):
            index = pq.read_table(index_path(shard), columns=["key", "boxes_checksum"])
            self._box_checksums.update(zip(*index.to_pydict().values(), strict=True))
        self._earlier = frozenset(writer.keys)

    def add_all(self, images: Iterator[Image]) -> None:
        resuming = False
        for image in images:
            # One image is enough to show that an earlier run read this source.
            if resuming and image.key in self._earlier:
                self.summary.already_stored += 1
                continue
            with decoding(image.place):
                self._add(image, image.decode())
            resuming |= image.key in self._earlier

    def _add(self, image: Image, regions: Regions) -> None:
        writer = self._writer
        for field, found in _manifest(image, regions):
            if found != (stored := getattr(writer.manifest, field)):
                raise UniterError(
                    f"it has {field} {found}, but {writer.folder} has {stored}. "
                    "Import it into another folder; or, if it is cut off, copy it again."
                )
        boxes = checksum(np.array(regions.boxes, DTYPES["boxes"], order="C"))
        if self._box_checksums.setdefault(image.key, boxes) != boxes:
            raise UniterError(
                f"{writer.folder} already has an image {image.key!r}, with other boxes. "
                "Import each data set into its own folder."
            )
        if image.key in writer.keys:
            self.summary.already_stored += 1
        else:
            writer.add(image.key, regions)
            self.summary.imported += 1


def _first_image(path: Path, source: Source) -> Image:
    if (image := next(source.images, None)) is None:
        raise UniterError(f"{path} holds no images. Check it, or leave it out.")
    return image


def _manifest(image: Image, regions: Regions) -> Manifest:
    return Manifest(
        detector={"name": "bottom-up-attention"},
        settings=image.settings,
        feature_size=regions.features.shape[1],
        num_classes=0 if regions.soft_labels is None else regions.soft_labels.shape[1],
    )
