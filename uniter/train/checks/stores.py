"""Checks of a feature store's values, alone or against another store's for the same images."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc
import torch
from scipy.optimize import linear_sum_assignment
from torchvision.ops import box_iou
from tqdm import tqdm

from uniter.batch import starts_of
from uniter.config import Url
from uniter.data.image_keys import match_keys
from uniter.data.store import FeatureStore
from uniter.data.store.shards import REMEDY, DamagedShards
from uniter.errors import UniterError
from uniter.train.checks import MAX_SHOWN, Finding, Findings, Severity

QUICK_IMAGES = 32
IMAGES_PER_BATCH = 256
BOX_SLACK = 0.05  # of the image's side, by which annotated boxes may stick out
MIN_MATCH_IOU = 0.5
MAX_COMPARED_IMAGES = 5000  # a sample this large fixes each figure to about 0.01

EXTRACT_AGAIN = "Correct their source, and extract or import them into a new store."
PROBLEMS: dict[str, tuple[Severity, str, str]] = {
    "damaged-features": ("fault", "arrays that do not have their checksums", REMEDY),
    "non-finite-features": ("fault", "values that are NaN or infinite", EXTRACT_AGAIN),
    "bad-boxes": (
        "fault",
        "boxes that leave the image, or end before they start",
        f"A box is x1, y1, x2, y2, divided by the image's width and height. {EXTRACT_AGAIN}",
    ),
    "blank-features": ("warning", "features that are all zero", "Check the detector's weights."),
}


def read_store(folder: Path | Url, findings: Findings, quick: bool) -> FeatureStore | None:
    """Open a store and add its problems to `findings`. Return None if it cannot be read."""
    with findings.catching("unreadable-store", folder):
        try:
            findings.add(check_store(store := FeatureStore(folder), quick))
            return store
        except DamagedShards as error:
            shards = [f"{shard.name} {problem}" for shard, problem in error.problems.items()]
            count, first = len(shards), shards[:MAX_SHOWN]
            problem, kind = f"{count:,} shards are damaged.", "damaged-shards"
            findings.add([Finding("fault", kind, str(folder), problem, REMEDY, count, first)])
    return None


def check_store(store: FeatureStore, quick: bool) -> Iterator[Finding]:
    """Find values that cannot be right. A quick check reads a few images, spread evenly."""
    size = min(len(store), QUICK_IMAGES) if quick else len(store)
    rows = np.arange(size) * len(store) // max(size, 1)
    is_bad = {kind: np.zeros(size, bool) for kind in PROBLEMS}
    with tqdm(desc="Reading features", total=size, delay=2, leave=False, disable=quick) as progress:
        for start in range(0, size, IMAGES_PER_BATCH):
            batch = slice(start, start + IMAGES_PER_BATCH)
            for kind, has_problem in _find_problems(store, rows[batch]):
                is_bad[kind][batch] |= has_problem
            progress.update(len(rows[batch]))

    sampled = f" of {size} sampled" if size < len(store) else ""
    for kind, (severity, what, remedy) in PROBLEMS.items():
        if bad := rows[is_bad[kind]].tolist():
            problem = f"{len(bad):,}{sampled} images have {what}."
            first = [
                f"{store.keys[row].as_py()!r} in {store.shard_of(row).name}"
                for row in bad[:MAX_SHOWN]
            ]
            yield Finding(severity, kind, str(store.folder), problem, remedy, len(bad), first)
    if not quick:
        yield from _check_keys(store)


def _find_problems(store: FeatureStore, rows: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Yield kinds with [rows], true where an image has one. Damaged values are only damaged."""
    starts = starts_of(store.counts[rows])
    for name in store.manifest.shapes(0):
        views, is_damaged = store.views_and_damage(name, rows)
        yield "damaged-features", is_damaged
        values = np.concatenate(views).reshape(store.counts[rows].sum(), -1)
        regions = {"non-finite-features": ~np.isfinite(values).all(1)}
        if name == "boxes":
            is_outside = (values < -BOX_SLACK) | (values > 1 + BOX_SLACK)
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
        first = list(map(repr, repeated[:MAX_SHOWN].to_pylist()))
        yield Finding("warning", "repeated-keys", folder, problem, remedy, count, first)
    if not len(store):
        yield Finding("fault", "empty-store", folder, "It has no images.", "Repeat the extraction.")


class Agreement(NamedTuple):
    """How well two sets of regions of one image agree. Features of other widths have no cosines.

    Attributes:
        overlaps: [regions of the first], each one's IoU with the closest box of the second.
        matches: how many regions are paired one to one, with an IoU of `MIN_MATCH_IOU` or more.
        cosines: [matches], of their features.
        unmatched_cosines: of the pairs that overlap less, as the level that means nothing.
    """

    overlaps: np.ndarray
    matches: int
    cosines: np.ndarray = np.zeros(0)
    unmatched_cosines: np.ndarray = np.zeros(0)


def compare_regions(
    store: FeatureStore, row: int, other: FeatureStore, other_row: int
) -> Agreement:
    def read(name: str) -> list[np.ndarray]:
        return store.views(name, np.array([row])) + other.views(name, np.array([other_row]))

    overlaps = box_iou(*map(torch.tensor, read("boxes"))).nan_to_num().numpy()
    is_close = overlaps >= MIN_MATCH_IOU
    pairs = linear_sum_assignment(overlaps * is_close, maximize=True)
    closest, matches = overlaps.max(1), int(is_close[pairs].sum())
    if store.manifest.feature_size != other.manifest.feature_size:
        return Agreement(closest, matches)
    cosines = np.inner(*map(_normalise, read("features")))
    return Agreement(closest, matches, cosines[pairs][is_close[pairs]], cosines[~is_close])


def compare_stores(first: FeatureStore, second: FeatureStore) -> dict[str, Any]:
    """Compare the regions of the images that both hold. A figure that cannot be had is None."""
    others = match_keys(first.keys, second.keys)
    if not len(shared := np.flatnonzero(others >= 0)):
        names = " and ".join(str(store.keys[:2].to_pylist()) for store in (first, second))
        raise UniterError(
            f"{first.folder} and {second.folder} share no image: their keys are like {names}. "
            "Extract some of the same photos into both, under the same names."
        )
    rows = np.sort(np.random.default_rng(0).permutation(shared)[:MAX_COMPARED_IMAGES])
    progress = tqdm(rows.tolist(), "Comparing", delay=2, leave=False)
    images = [compare_regions(first, row, second, others[row]) for row in progress]
    overlaps, matches, cosines, unmatched_cosines = zip(*images, strict=True)
    worst = np.argsort(list(map(np.mean, overlaps)), kind="stable")[:MAX_SHOWN]
    return {
        "same_detector": first.manifest.detector == second.manifest.detector,
        "shared_images": len(shared),
        "compared_images": len(rows),
        "regions_per_image": [first.counts[rows].mean(), second.counts[others[rows]].mean()],
        "box_iou": _mean(overlaps),
        "matched_share": sum(matches) / int(first.counts[rows].sum()),
        "feature_cosine": _mean(cosines),
        "unmatched_cosine": _mean(unmatched_cosines),
        "least_overlap": first.keys.take(rows[worst]).to_pylist(),
    }


def _normalise(features: np.ndarray) -> np.ndarray:
    features = features.astype(np.float32)
    return features / np.linalg.norm(features, axis=1, keepdims=True).clip(min=1e-12)


def _mean(parts: tuple[np.ndarray, ...]) -> float | None:
    count = sum(map(len, parts))
    return sum(float(part.sum(dtype=np.float64)) for part in parts) / count if count else None
