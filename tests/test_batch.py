import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from uniter.batch import Capacity, Layout


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(0, 9)), max_size=6), st.integers(0, 40))
def test_layout(sizes, spare):
    text, regions = np.array(sizes, int).reshape(-1, 2).T
    capacity = Capacity(*(size + spare for size in Capacity.holding(text, regions)))
    layout = Layout.of(text, regions, capacity)

    words = [f"{i}w{k}" for i, count in enumerate(text) for k in range(count)]
    boxes = [f"{i}r{k}" for i, count in enumerate(regions) for k in range(count)]
    names = np.array(words + [""] * (capacity.text - len(words)) + boxes)
    states = layout.source[:, None]
    for (spans, real), expected in ((layout.text(states), words), (layout.regions(states), boxes)):
        assert names[spans[real][:, 0].numpy()].tolist() == expected
    assert layout.position_ids[: len(words)].tolist() == [k for n in text for k in range(n)]

    segments = layout.segments
    assert segments.lengths[: len(sizes)].tolist() == (text + regions).tolist()
    assert segments.offsets[-1] == capacity.tokens, "every row lies in a segment"
    assert segments.lengths.max() <= segments.longest
    assert segments.offsets.dtype == torch.int32
    assert (
        segments.offsets.shape == Layout.of(text[:0], regions[:0], capacity).segments.offsets.shape
    )
