"""How well two stores' regions of the same images agree."""

from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torchvision.ops import box_iou
from tqdm import tqdm

from uniter.data.image_keys import match_keys
from uniter.data.store import FeatureStore
from uniter.errors import UniterError
from uniter.train.checks.findings import SHOWN

MIN_IOU = 0.5
MOST_IMAGES = 5000  # a sample this large fixes each figure to about 0.01


class Agreement(NamedTuple):
    """
    Attributes:
        overlaps: [regions of the first], each one's IoU with the closest box of the second.
        cosines: [matches], of the features of regions paired one to one, with an IoU of `MIN_IOU`
            or more. Empty if the features differ in width.
        unmatched_cosines: of the pairs that overlap less, as the level that means nothing.
    """

    overlaps: np.ndarray
    matches: int
    cosines: np.ndarray
    unmatched_cosines: np.ndarray


def agreement(first: FeatureStore, row: int, second: FeatureStore, other_row: int) -> Agreement:
    sides = (first, np.array([row])), (second, np.array([other_row]))
    boxes = (torch.tensor(store.views("boxes", rows)[0]) for store, rows in sides)
    overlaps = box_iou(*boxes).nan_to_num().numpy()
    is_close = overlaps >= MIN_IOU
    pairs = linear_sum_assignment(overlaps * is_close, maximize=True)
    is_match = is_close[pairs]
    if first.manifest.feature_size != second.manifest.feature_size:
        return Agreement(overlaps.max(1), int(is_match.sum()), np.zeros(0), np.zeros(0))
    ours, theirs = (_unit(store.views("features", rows)[0]) for store, rows in sides)
    cosines = ours @ theirs.T
    return Agreement(
        overlaps.max(1), int(is_match.sum()), cosines[pairs][is_match], cosines[~is_close]
    )


def compare_stores(first: FeatureStore, second: FeatureStore) -> dict[str, Any]:
    """Over the images that both hold. A figure that cannot be had is None."""
    others = match_keys(first.keys, second.keys)
    if not len(shared := np.flatnonzero(others >= 0)):
        names = " and ".join(str(store.keys[:2].to_pylist()) for store in (first, second))
        raise UniterError(
            f"{first.folder} and {second.folder} share no image: their keys are like {names}. "
            "Extract some of the same photos into both, under the same names."
        )
    rows = np.sort(np.random.default_rng(0).permutation(shared)[:MOST_IMAGES])
    images = [
        agreement(first, row, second, others[row])
        for row in tqdm(rows.tolist(), "Comparing", delay=2, leave=False)
    ]
    overlaps, cosines = ([getattr(i, name) for i in images] for name in ("overlaps", "cosines"))
    least = np.argsort([each.mean() for each in overlaps], kind="stable")[:SHOWN]
    return {
        "same_detector": first.manifest.detector == second.manifest.detector,
        "shared_images": len(shared),
        "compared_images": len(rows),
        "regions_per_image": [first.counts[rows].mean(), second.counts[others[rows]].mean()],
        "box_iou": _mean(overlaps),
        "matched_share": sum(each.matches for each in images) / int(first.counts[rows].sum()),
        "feature_cosine": _mean(cosines),
        "unmatched_cosine": _mean([each.unmatched_cosines for each in images]),
        "least_overlap": first.keys.take(rows[least]).to_pylist(),
    }


def _unit(features: np.ndarray) -> np.ndarray:
    features = features.astype(np.float32)
    return features / np.linalg.norm(features, axis=1, keepdims=True).clip(min=1e-12)


def _mean(parts: list[np.ndarray]) -> float | None:
    count = sum(map(len, parts))
    return sum(float(part.sum(dtype=np.float64)) for part in parts) / count if count else None
