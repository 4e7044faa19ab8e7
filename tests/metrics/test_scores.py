import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score

from uniter.metrics.scores import LabelCounts


@given(st.integers(0, 999), st.floats(0.05, 0.6))
def test_counting_in_batches_agrees_with_scikit_learn(seed, share):
    """The last two labels are ones that the model lacks."""
    true, predicted = np.random.default_rng(seed).random((2, 9, 7)) < share
    true[0, 0], predicted[:, 5:] = True, False
    counts = LabelCounts(7)
    for batch in np.s_[:4], np.s_[4:4], np.s_[4:]:
        counts.add(*true[batch].nonzero(), predicted[batch, :5])
    used = np.flatnonzero((true | predicted).any(0))
    expected = {
        f"{kind}_f1": f1_score(true, predicted, labels=used, average=kind, zero_division=0)
        for kind in ("micro", "macro", "weighted", "samples")
    }
    assert counts.f1_scores() == pytest.approx(expected)
