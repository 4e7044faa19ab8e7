"""Label names, which a model carries in its config."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from uniter.data.corpus import Corpus
from uniter.errors import UniterError
from uniter.files import read_json

MAX_LABELS = 100_000


def label_fields(names: Sequence[str]) -> dict[str, Any]:
    if len(names) > MAX_LABELS:
        raise UniterError(
            f"There are {len(names):,} different labels, and the limit is {MAX_LABELS:,}. "
            "Check that the right column was imported as the label."
        )
    return {"id2label": dict(enumerate(names)), "label2id": {n: i for i, n in enumerate(names)}}


def read_label_names(path: Path) -> list[str]:
    """A JSON list of names, or an object from name to index, as the original's ans2label.json."""
    names = read_json(path)
    if isinstance(names, dict) and set(map(str, names.values())) == set(
        map(str, range(len(names)))
    ):
        names = sorted(names, key=lambda name: int(names[name]))
    is_list = isinstance(names, list) and all(isinstance(name, str) for name in names)
    if not is_list or not names or len(set(names)) != len(names):
        raise UniterError(f"{path} must list each label once, or map each to its index from 0.")
    return names


def label_numbers(
    corpus: Corpus, labels: pa.Array, names: list[str], owners: np.ndarray
) -> np.ndarray:
    """Each label's place in `names`. `owners` are the examples that the labels belong to."""
    numbers = np.asarray(pc.index_in(labels, pa.array(names)).fill_null(-1), np.int64)
    if (unknown := numbers < 0).any():
        corpus.data.refuse(
            corpus.rows[np.unique(owners[unknown])],
            f"have a label that the model lacks, such as {labels[unknown.argmax()].as_py()!r}",
            f"Its labels are {', '.join(names[:20])}. Correct them, or set model.new_head=true.",
        )
    return numbers
