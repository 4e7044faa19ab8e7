import pytest
import torch
import torch.nn.functional as F

from uniter.model.layers import LayerNorm, SmallEmbedding, linear_with_residual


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


@pytest.mark.parametrize("frozen", [None, 0, 1, 2])
def test_linear_with_residual_matches_a_linear_layer_and_its_input(frozen):
    torch.manual_seed(0)
    shapes = (5, 3), (3, 3), (3,)
    inputs = [torch.randn(shape, requires_grad=i != frozen) for i, shape in enumerate(shapes)]
    leaves = [tensor for tensor in inputs if tensor.requires_grad]

    def results(update, residual):
        output = update.tanh() * residual
        return output, *torch.autograd.grad(output.square().sum(), leaves)

    torch.testing.assert_close(
        results(*linear_with_residual(*inputs)), results(F.linear(*inputs), inputs[0])
    )
