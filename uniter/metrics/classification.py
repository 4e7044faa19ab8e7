"""Accuracy, the four kinds of F1, and errors of regression. F1 counts 0 / 0 as 0."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np


def single_label_scores(true: Sequence[str], predicted: Sequence[str]) -> dict[str, float]:
    accuracy = float(np.mean(np.array(true) == np.array(predicted)))
    return {"accuracy": accuracy} | _f1(true, predicted, ("micro", "macro", "weighted"))


def multi_label_scores(
    true: Sequence[Collection[str]], predicted: Sequence[Collection[str]]
) -> dict[str, float]:
    """Over the labels that are true or predicted at least once."""
    from sklearn.preprocessing import MultiLabelBinarizer  # a second to import

    binarizer = MultiLabelBinarizer(sparse_output=True).fit([*true, *predicted])
    used = list(range(max(len(binarizer.classes_), 1)))
    # Two spare columns, or scikit-learn would take one label's table for a list of classes.
    tables = [binarizer.transform(side) for side in (true, predicted)]
    for table in tables:
        table.resize(len(true), len(used) + 2)
    return _f1(tables[0], tables[1], ("micro", "macro", "weighted", "samples"), labels=used)


def regression_scores(true: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
    errors, spread = predicted - true, true.std() * predicted.std()
    covariance = np.mean((true - true.mean()) * (predicted - predicted.mean()))
    return {
        "mae": float(np.abs(errors).mean()),
        "rmse": float(np.sqrt(np.square(errors).mean())),
        "correlation": float(covariance / spread) if spread else 0.0,
    }


def _f1(true: Any, predicted: Any, averages: Sequence[str], **options: Any) -> dict[str, float]:
    from sklearn.metrics import f1_score

    return {
        f"{average}_f1": float(
            f1_score(true, predicted, average=average, zero_division=0, **options)
        )
        for average in averages
    }
