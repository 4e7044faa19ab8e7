from itertools import combinations

import pytest
import torch
import torch.nn.functional as F

from tests.fusion.oracles import randomised, sequences
from uniter.errors import UniterError
from uniter.fusion.interactions import decompose, largest_count, leakage, recombine


def of_grid(grid, **options):
    """Decompose logits that are given whole, as [N] * M + [Q]."""
    return decompose(lambda indices: grid[tuple(indices.T)], len(grid), grid.ndim - 1, **options)


def product_of(examples):
    """f = t * v * a, for `examples` [N, M]."""
    examples = torch.as_tensor(examples, dtype=torch.float64)
    return decompose(lambda i: examples.gather(0, i).prod(1, keepdim=True), *examples.shape)


def least_squares(grid, order):
    """On the diagonal, the best sum of terms that each see `order` modalities."""
    count, modalities = len(grid), grid.ndim - 1
    cells = torch.cartesian_prod(*[torch.arange(count)] * modalities)
    subsets = combinations(range(modalities), order)
    terms = [cells[:, subset].unique(dim=0, return_inverse=True)[1] for subset in subsets]
    design = torch.cat([F.one_hot(term) for term in terms], 1).double()
    fitted = design @ torch.linalg.pinv(design, rtol=1e-9) @ grid.flatten(0, -2)
    return fitted[(cells == cells[:, :1]).all(1)]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-10)


def test_emap_of_a_worked_grid():
    parts = of_grid(torch.tensor([[1.0, 2], [3, 8]])[..., None])
    assert parts.unimodal.flatten().tolist() == [0, 7]
    assert parts.bimodal.flatten().tolist() == [1, 1]
    assert not parts.trimodal.any()


def test_a_product_of_balanced_signs_is_all_interaction():
    parts = product_of([[1, 1], [1, -1], [-1, 1], [-1, -1]])
    assert not parts.unimodal.any()
    assert parts.shares() == {"unimodal": 0, "bimodal": 1, "trimodal": 0}


def test_an_additive_model_is_unchanged():
    fusion, inputs = randomised("linear_sum", [3, 5, 2], 2), sequences(4)
    parts = decompose(lambda indices: fusion(recombine(inputs, indices)), 4, 3)
    assert_close(parts.unimodal, fusion(inputs))
    assert_close(parts.full, fusion(inputs))


def test_the_three_parts_of_a_worked_product():
    parts = product_of([[0, 1, 0], [2, 3, 4]])
    table = torch.cat([parts.full, parts.unimodal, parts.bimodal, parts.trimodal], 1)
    assert table.T.tolist() == [[0, 24], [-6, 14], [8, 8], [-2, 2]]


def test_the_trimodal_part_of_a_product_is_the_product_of_centred_inputs():
    examples = torch.randn(5, 3)
    assert_close(product_of(examples).trimodal[:, 0], (examples - examples.mean(0)).prod(1))


@pytest.mark.parametrize("modalities", [2, 3, 4])
@pytest.mark.parametrize(("count", "outputs", "chunk"), [(3, 2, 7), (2, 1, 1), (1, 1, 4096)])
def test_the_parts_are_the_least_squares_fits(modalities, count, outputs, chunk):
    grid = torch.randn(*[count] * modalities, outputs)
    parts = of_grid(grid, chunk=chunk)
    assert_close(parts.unimodal, least_squares(grid, 1))
    assert_close(parts.unimodal + parts.bimodal, least_squares(grid, 2))
    assert_close(parts.trimodal, least_squares(grid, modalities) - least_squares(grid, 2))


def test_the_parts_are_orthogonal_over_the_whole_grid():
    grid = torch.randn(3, 3, 3, 1)
    # Rolling two axes brings every cell to the diagonal once.
    rolled = [of_grid(grid.roll((j, k), (1, 2))) for j in range(3) for k in range(3)]
    parts = torch.cat([torch.cat([p.unimodal, p.bimodal, p.trimodal], 1) for p in rolled])
    products = parts.T @ parts
    assert_close(products, products.diag().diag())
    assert products.diag().min() > 0.1


def test_low_precision_logits_are_summed_in_float64():
    grid = torch.randn(300, 300, 1).bfloat16()
    assert_close(of_grid(grid).unimodal, of_grid(grid.double()).unimodal)


def test_leakage_counts_what_a_lower_order_could_have_predicted():
    signs = torch.tensor([[1.0, 1, 1], [-1, -1, -1]])

    def orders(indices):
        t, v, a = signs.gather(0, indices).T
        return torch.stack([9 * t, 9 * t * v + 2 * t, 9 * t * v * a + 3 * v * a + t])[..., None]

    assert leakage(orders, 2, 3, deviation=2) == pytest.approx((2 + 1 + 3) / 2)


def test_a_grid_past_the_limit_is_refused():
    assert [largest_count(m) for m in (2, 3, 6)] == [31_622, 1000, 31]
    with pytest.raises(UniterError, match="1 to 1,000 examples"):
        decompose(None, 1001, 3)
