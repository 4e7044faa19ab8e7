"""Scores of predictions: F1, errors of regression, recall in retrieval, and box overlap."""

from statistics import fmean

import numpy as np

RECALL_CUTOFFS = (1, 5, 10)


class LabelCounts:
    """Running counts for F1, in memory that grows with the labels alone. 0 / 0 counts as 0."""

    def __init__(self, labels: int) -> None:
        self._true, self._predicted, self._hits = np.zeros((3, labels), np.int64)
        self.rows, self._sum_of_row_f1 = 0, 0.0

    def add(self, true_rows: np.ndarray, true: np.ndarray, predicted: np.ndarray) -> None:
        """Count one batch.

        Args:
            true_rows, true: [n], the row and the index of each true label.
            predicted: [rows, the model's labels], true where a label is predicted. Labels that the
                model lacks have higher indices.
        """
        rows, width = predicted.shape
        is_hit = (true < width) & predicted[true_rows, true.clip(max=width - 1)]
        np.add.at(self._true, true, 1)
        np.add.at(self._hits, true[is_hit], 1)
        self._predicted[:width] += predicted.sum(0)
        sizes = np.bincount(true_rows, minlength=rows) + predicted.sum(1)
        self._sum_of_row_f1 += _f1(np.bincount(true_rows[is_hit], minlength=rows), sizes).sum()
        self.rows += rows

    def f1_scores(self) -> dict[str, float]:
        """Return each kind of F1, over the labels that are true or predicted at least once."""
        sizes = self._true + self._predicted
        by_label = _f1(self._hits, sizes)
        return {
            "micro_f1": float(_f1(self._hits.sum(), sizes.sum())),
            "macro_f1": float(by_label.sum() / max(np.count_nonzero(sizes), 1)),
            "weighted_f1": float(by_label @ self._true / max(self._true.sum(), 1)),
            "samples_f1": float(self._sum_of_row_f1 / self.rows),
        }


def regression_scores(true: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
    errors, spread = predicted - true, true.std() * predicted.std()
    covariance = np.mean((true - true.mean()) * (predicted - predicted.mean()))
    return {
        "mae": float(np.abs(errors).mean()),
        "rmse": float(np.sqrt(np.square(errors).mean())),
        "correlation": float(covariance / spread) if spread else 0.0,
    }


def _f1(hits: np.ndarray | np.integer, true_and_predicted: np.ndarray | np.integer) -> np.ndarray:
    return 2 * hits / np.maximum(true_and_predicted, 1)


def recalls(
    scores: np.ndarray, caption_images: np.ndarray, text_scores: np.ndarray | None = None
) -> dict[str, float]:
    """Return recall at 1, 5 and 10 in both directions, and the mean of those.

    Ties and NaN count against the model. An image is ranked by the best of its captions.

    Args:
        scores: [images, captions].
        caption_images: [captions], the image of each caption.
        text_scores: [images, captions], if an image ranks captions by other scores.
    """
    true = scores[caption_images, np.arange(len(caption_images))]
    image_ranks = len(scores) - 1 - (scores < true).sum(0)
    text_ranks = np.empty(len(scores), int)
    for image, row in enumerate(scores if text_scores is None else text_scores):
        is_match = caption_images == image
        text_ranks[image] = np.count_nonzero(~(row[~is_match] < row[is_match].max()))
    recall = {
        f"{target}_r@{k}": float((ranks < k).mean())
        for target, ranks in (("image", image_ranks), ("text", text_ranks))
        for k in RECALL_CUTOFFS
    }
    return recall | {"mean_recall": fmean(recall.values())}


def iou(boxes: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Return the IoU [n] of `boxes` [n, 4] with `other` [4], as x, y, width and height in pixels.

    This follows RefCOCO's scorer, which counts inclusive pixels, and so gives 0 to an overlap that
    is one pixel wide or less.
    """
    start = np.maximum(boxes[:, :2], other[:2])
    sides = np.minimum(boxes[:, :2] + boxes[:, 2:], other[:2] + other[2:]) - start
    intersection = np.where((sides > 1).all(1), sides.prod(1), 0)
    union = boxes[:, 2:].prod(1) + other[2:].prod() - intersection
    return intersection / np.maximum(union, 1e-9)
