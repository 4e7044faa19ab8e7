"""Reading a feature store's values, to find those that cannot be right."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
from tqdm import tqdm

from uniter.batch import starts_of
from uniter.config import Url
from uniter.data.store import FeatureStore
from uniter.data.store.shards import REMEDY, DamagedShards
from uniter.train.checks.findings import SHOWN, Finding, Findings, Severity

SAMPLE = 32  # images that a quick check reads
BATCH = 256
SLACK = 0.05  # of the image's side, by which annotated boxes may stick out

AGAIN = "Correct their source, and extract or import them into a new store."
PROBLEMS: dict[str, tuple[Severity, str, str]] = {
    "damaged-features": ("fault", "arrays that do not have their checksums", REMEDY),
    "non-finite-features": ("fault", "values that are NaN or infinite", AGAIN),
    "bad-boxes": (
        "fault",
        "boxes that leave the image, or end before they start",
        f"A box is x1, y1, x2, y2, divided by the image's width and height. {AGAIN}",
    ),
    "blank-features": ("warning", "features that are all zero", "Check the detector's weights."),
}


def read_store(folder: Path | Url, findings: Findings, quick: bool) -> FeatureStore | None:
    """Open and check it. None if it cannot be read."""
    with findings.catching("unreadable-store", folder):
        try:
            findings.add(check_store(store := FeatureStore(folder), quick))
            return store
        except DamagedShards as error:
            listed = [f"{shard.name} {problem}" for shard, problem in error.problems.items()]
            count, first = len(listed), listed[:SHOWN]
            problem, kind = f"{count:,} shards are damaged.", "damaged-shards"
            findings.add([Finding("fault", kind, str(folder), problem, REMEDY, count, first)])
    return None


def check_store(store: FeatureStore, quick: bool) -> Iterator[Finding]:
    """A quick check reads `SAMPLE` images, spread evenly."""
    size = min(len(store), SAMPLE) if quick else len(store)
    rows = np.arange(size) * len(store) // max(size, 1)
    found = defaultdict(list)
    with tqdm(desc="Reading features", total=size, delay=2, leave=False, disable=quick) as progress:
        for start in range(0, size, BATCH):
            batch = rows[start : start + BATCH]
            for kind, is_bad in _problems(store, batch):
                found[kind].append(batch[is_bad])
            progress.update(len(batch))

    for kind, (severity, what, remedy) in PROBLEMS.items():
        if found and len(bad := np.unique(np.concatenate(found[kind]))):
            among = f" of {size} sampled" if size < len(store) else ""
            problem = f"{len(bad):,}{among} images have {what}."
            first = [
                f"{store.keys[row].as_py()!r} in {store.shard_of(row).name}"
                for row in bad[:SHOWN].tolist()
            ]
            yield Finding(severity, kind, str(store.folder), problem, remedy, len(bad), first)
    if not quick:
        yield from _check_keys(store)


def _problems(store: FeatureStore, rows: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Each kind, with [rows], true where an image has it. Damaged values count only as damaged."""
    starts = starts_of(store.counts[rows])
    for name in store.manifest.shapes(0):
        views, is_damaged = store.views_and_damage(name, rows)
        yield "damaged-features", is_damaged
        values = np.concatenate(views).reshape(store.counts[rows].sum(), -1)
        regions = {"non-finite-features": ~np.isfinite(values).all(1)}
        if name == "boxes":
            is_outside = (values < -SLACK) | (values > 1 + SLACK)
            regions["bad-boxes"] = is_outside.any(1) | (values[:, 2:] < values[:, :2]).any(1)
        for kind, is_bad in regions.items():
            yield kind, np.logical_or.reduceat(is_bad, starts) & ~is_damaged
        if name == "features":
            has_values = np.logical_or.reduceat(values.view(np.uint16).any(1), starts)
            yield "blank-features", ~has_values & ~is_damaged


def _check_keys(store: FeatureStore) -> Iterator[Finding]:
    folder, counts = str(store.folder), pc.value_counts(store.keys)
    repeated = counts.field("values").filter(pc.greater(counts.field("counts"), 1))
    if count := len(repeated):
        problem = f"{count:,} keys occur more than once. Only the first image of each is read."
        remedy = "If they are different images, extract each source into its own store."
        first = list(map(repr, repeated[:SHOWN].to_pylist()))
        yield Finding("warning", "repeated-keys", folder, problem, remedy, count, first)
    if not len(store):
        yield Finding("fault", "empty-store", folder, "It has no images.", "Repeat the extraction.")
