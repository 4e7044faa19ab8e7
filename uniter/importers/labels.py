"""Telling the user about labels that are missing, or that look like mistakes."""

import logging
import re
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

logger = logging.getLogger(__name__)

# A task's examples have one of these, which is null where they are unlabelled.
LABEL_COLUMNS = ("answers", "label", "labels", "value", "answer_label", "box")


def review_labels(examples: pa.Table, kept: np.ndarray) -> dict[str, int]:
    """Warn of doubtful labels among the kept examples, and count the unlabelled in each split."""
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
    if name in ("label", "labels"):
        _warn_of_spellings(pc.list_flatten(labels) if name == "labels" else labels)
    return dict(unlabelled)


def _warn_of_spellings(labels: pa.ChunkedArray) -> None:
    spellings: dict[str, str] = {}
    for label in map(str, pc.unique(labels).drop_null().to_pylist()):
        # pandas writes 1 as 1.0 when its column has gaps.
        first = spellings.setdefault(re.sub(r"\.0?$", "", label.casefold()), label)
        if first != label:
            message = "%r and %r are two labels. If they are meant as one, write them alike."
            logger.warning(message, first, label)
