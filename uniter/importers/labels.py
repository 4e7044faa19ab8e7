"""Telling the user about labels that are missing."""

import logging
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

logger = logging.getLogger(__name__)

# A task's examples have one of these, which is null where they are unlabelled.
LABEL_COLUMNS = ("answers", "label", "labels", "value", "answer_label", "box")


def review_labels(examples: pa.Table, kept: np.ndarray) -> dict[str, int]:
    """Warn of a split without labels, and count the kept examples that have none."""
    name = next((name for name in LABEL_COLUMNS if name in examples.column_names), None)
    if name is None:
        return {}
    splits, labels = examples.select(["split", name]).filter(kept).columns
    unlabelled = Counter(splits.filter(labels.is_null()).to_pylist())
    labelled = pc.unique(splits.filter(labels.is_valid())).to_pylist()
    for split in ("train", "val"):
        if split in unlabelled and split not in labelled:
            message = "No %s example has a label. Name its column with --column, or give its file."
            logger.warning(message, split)
    return dict(unlabelled)
