import pytest
import torch

from tests.ops.kernels.support import DEVICE, assert_drops, assert_uncorrelated
from uniter.ops.kernels.common import draw_seed, dropped_levels, keep_mask

triton, tl = pytest.importorskip("triton"), pytest.importorskip("triton.language")
pytestmark = pytest.mark.usefixtures("runnable")
SIDE = 1024
ROWS = 4 if DEVICE.type == "cuda" else SIDE  # the interpreter's time goes by the program


@triton.jit
def write_mask(mask, seed, ROWS: tl.constexpr, SIDE: tl.constexpr, DROPPED: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    places = rows[:, None] * SIDE + tl.arange(0, SIDE)[None, :]
    tl.store(mask + places, keep_mask(tl.load(seed), rows, 0, SIDE, DROPPED).to(tl.int8))


def mask_of(seed, probability=0.1):
    mask = torch.empty(SIDE, SIDE, dtype=torch.int8, device=DEVICE)
    seed = torch.tensor(seed, device=DEVICE)
    write_mask[(SIDE // ROWS,)](mask, seed, ROWS, SIDE, dropped_levels(probability))
    return mask.bool()


@pytest.mark.parametrize("probability", [0.001, 0.1, 0.5, 0.9, 1])
def test_rate(probability):
    assert_drops(mask_of(0, probability), probability)


@pytest.mark.parametrize("other", [1, 2, 1 << 16, 1 << 32, 1 << 61])
def test_seeds_one_bit_apart_give_unrelated_masks(other):
    first, second = mask_of(0), mask_of(other)
    assert_uncorrelated(first, second)
    # A mask that was only the other's rearranged would keep as many.
    assert first.sum() != second.sum()


@pytest.mark.parametrize("probability", [0.1, 0.5])
def test_no_shift_of_a_mask_resembles_it(probability):
    mask = mask_of(3, probability).double()
    mask = (mask - mask.mean()) / mask.std()
    # The correlation at every shift in both directions, in standard errors.
    scores = torch.fft.ifft2(torch.fft.fft2(mask).abs() ** 2).real.flatten()[1:] / SIDE
    assert scores.abs().max() < 6
    assert scores.std().item() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("axis", [0, 1])
def test_rows_and_columns_are_as_varied_and_unrelated_as_chance_makes_them(axis):
    signs = mask_of(4, 0.5).movedim(axis, 0).double() * 2 - 1
    assert signs.sum(1).var().item() == pytest.approx(SIDE, rel=0.2)
    scores = (signs @ signs.T).triu(1) / SIDE**0.5
    assert scores.abs().max() < 6


@pytest.mark.parametrize("gap", [1, 2, 4, 64])
def test_runs_along_a_row_take_every_pattern_equally_often(gap):
    bits = mask_of(5, 0.5).long().view(-1, 8, gap)
    patterns = (bits << torch.arange(8, device=DEVICE)[:, None]).sum(1).flatten()
    expected = len(patterns) / 256
    chi_squared = ((patterns.bincount(minlength=256) - expected) ** 2 / expected).sum()
    assert abs(chi_squared - 255) < 5 * (2 * 255) ** 0.5


def test_bad_probability_is_refused():
    with pytest.raises(ValueError, match="from 0 to 1"):
        draw_seed(1.5, DEVICE)
