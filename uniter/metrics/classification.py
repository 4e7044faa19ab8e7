"""Accuracy, the four kinds of F1, and errors of regression. F1 counts 0 / 0 as 0."""

import numpy as np


class LabelCounts:
    """Counts hits and misses a batch at a time, in memory that grows with the labels alone."""

    def __init__(self, labels: int) -> None:
        self._true, self._predicted, self._hits = np.zeros((3, labels), np.int64)
        self.rows, self._sum_of_row_f1 = 0, 0.0

    def add(self, owners: np.ndarray, true: np.ndarray, predicted: np.ndarray) -> None:
        """
        Args:
            owners, true: [n], the row and the number of each true label.
            predicted: [rows, the model's labels], true where one is chosen. Other labels follow.
        """
        rows, width = predicted.shape
        is_hit = (true < width) & predicted[owners, true.clip(max=width - 1)]
        np.add.at(self._true, true, 1)
        np.add.at(self._hits, true[is_hit], 1)
        self._predicted[:width] += predicted.sum(0)
        sizes = np.bincount(owners, minlength=rows) + predicted.sum(1)
        self._sum_of_row_f1 += _f1(np.bincount(owners[is_hit], minlength=rows), sizes).sum()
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
