"""Streams region features that were extracted elsewhere into a feature store."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq
from tqdm import tqdm

from uniter.data.annotations import MAX_FLAWS, Flaws, SourceError
from uniter.data.store import Manifest, Regions, StoreWriter
from uniter.data.store.format import DTYPES, checksum, finished_shards, index_path
from uniter.errors import UniterError
from uniter.importers.databases import decoding
from uniter.importers.feature_formats import FEATURE_FORMATS, EncodedImage

# How many of a source's first records decide its layout.
HEAD_RECORDS = MAX_FLAWS + 1


@dataclass
class FeatureSummary:
    """What became of the sources' records. `already_stored` includes those that come twice."""

    out: Path
    manifest: Manifest
    imported: int = 0
    already_stored: int = 0
    flawed: int = 0

    def __str__(self) -> str:
        lines = [f"Wrote the features of {self.imported:,} images to {self.out}"]
        if self.already_stored:
            lines.append(f"Skipped {self.already_stored:,} images that were already there")
        if self.flawed:
            lines.append(f"Left out {self.flawed:,} flawed records")
        if not self.manifest.num_classes:
            lines.append("The images have no class probabilities, so MRC cannot train on them")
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
        heads = {path: list(islice(images, HEAD_RECORDS)) for path, (images, _) in opened.items()}
        manifests = {path: _usual_manifest(path, head) for path, head in heads.items()}
        importer = _Importer(stack.enter_context(StoreWriter(out, next(iter(manifests.values())))))
        for path, manifest in manifests.items():
            importer.check_fits(str(path), manifest)
        for path, (rest, total) in opened.items():
            images = chain(heads.pop(path), rest)
            with tqdm(images, path.name, total, disable=None, unit=" images") as progress:
                importer.add_all(path, progress)
    return importer.summary


class _Importer:
    """Adds images, and makes sure that a key which is stored already means the same image."""

    def __init__(self, writer: StoreWriter) -> None:
        self.summary = FeatureSummary(writer.folder, writer.manifest)
        self._writer = writer
        self._stored: dict[str, _Checksums] = {}
        # For the keys that this run has met, where it did.
        self._sources: dict[str, Path] = {}
        columns = ["key", *(f"{name}_checksum" for name in _Checksums._fields)]
        for shard in finished_shards(writer.folder):
            keys, *checksums = (
                pq.read_table(index_path(shard), columns=columns).to_pydict().values()
            )
            self._stored.update(zip(keys, map(_Checksums, *checksums), strict=True))

    def check_fits(self, place: str, manifest: Manifest) -> None:
        writer = self._writer
        for field, value in manifest:
            if value != (stored := getattr(writer.manifest, field)):
                raise UniterError(
                    f"{place} has {field} {value}, but {writer.folder} has {stored}. "
                    "Import it into another folder; or, if it is cut off, copy it again."
                )

    def add_all(self, path: Path, images: Iterable[EncodedImage]) -> None:
        flaws, manifest = Flaws(path), self._writer.manifest
        for image in images:
            # Another kind of boxes is no flaw of one record.
            self.check_fits(image.place, manifest.model_copy(update={"settings": image.settings}))
            with flaws:
                self._add(path, image)
        self.summary.flawed += flaws.report()

    def _add(self, path: Path, image: EncodedImage) -> None:
        with decoding(image.place):
            regions = image.decode()
            manifest, checksums = _manifest(image, regions), _checksums(regions)
        self.check_fits(image.place, manifest)
        stored, met_in = self._stored.get(image.key), self._sources.get(image.key)
        if stored is None:
            with decoding(image.place):
                self._writer.add(image.key, regions)
            self._stored[image.key] = checksums
            self.summary.imported += 1
        elif checksums.boxes != stored.boxes:
            if met_in == path:
                raise UniterError(f"{image.place} repeats {image.key!r}, with other boxes.")
            raise self._other_image(image, "boxes")
        # An image that a download has twice was extracted twice, and may be rounded otherwise.
        elif checksums.features != stored.features and not met_in:
            raise self._other_image(image, "features")
        else:
            self.summary.already_stored += 1
        self._sources.setdefault(image.key, path)

    def _other_image(self, image: EncodedImage, arrays: str) -> SourceError:
        return SourceError(
            f"{image.place}: {self._writer.folder} already has an image {image.key!r}, "
            f"with other {arrays}. Import each set of features into its own folder."
        )


class _Checksums(NamedTuple):
    boxes: int
    features: int


def _checksums(regions: Regions) -> _Checksums:
    with np.errstate(over="ignore"):
        arrays = [np.array(getattr(regions, n), DTYPES[n], order="C") for n in _Checksums._fields]
    if not all(np.isfinite(array).all() for array in arrays):
        raise UniterError("it has values that are NaN or too large. Extract the image again.")
    return _Checksums(*map(checksum, arrays))


def _usual_manifest(path: Path, head: list[EncodedImage]) -> Manifest:
    """Find what most of a source's first images agree on, as any one of them may be cut off."""
    if not head:
        raise UniterError(f"{path} holds no images. Check it, or leave it out.")
    manifests, errors = [], []
    for image in head:
        try:
            with decoding(image.place):
                manifests.append(_manifest(image, image.decode()))
        except UniterError as error:
            errors.append(error)
    if not manifests:
        raise errors[0]
    return max(manifests, key=lambda m: (manifests.count(m), m.feature_size, m.num_classes))


def _manifest(image: EncodedImage, regions: Regions) -> Manifest:
    return Manifest(
        detector={"name": "bottom-up-attention"},
        settings=image.settings,
        feature_size=regions.features.shape[1],
        num_classes=0 if regions.soft_labels is None else regions.soft_labels.shape[1],
    )
