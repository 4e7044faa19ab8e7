import pytest
import torch

from uniter.model.layers import LayerNorm, SmallEmbedding


@pytest.mark.parametrize(
    ("layer", "inputs"),
    [
        (LayerNorm(8), torch.linspace(-1, 1, 8).expand(20_000, 8)),
        (SmallEmbedding(1, 8), torch.zeros(20_000, dtype=torch.long)),
    ],
)
def test_bf16_gradients_add_up_over_many_rows(layer, inputs):
    expected = torch.autograd.grad(layer(inputs).sum(), list(layer.parameters()))
    inputs = inputs.bfloat16() if inputs.is_floating_point() else inputs
    actual = torch.autograd.grad(layer.bfloat16()(inputs).sum(), list(layer.parameters()))
    torch.testing.assert_close(actual, expected, rtol=0.01, atol=0, check_dtype=False)
