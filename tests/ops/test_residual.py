import pytest
import torch
import torch.nn.functional as F

from uniter.ops.residual import branch


@pytest.mark.parametrize("frozen", [None, 0, 1, 2])
def test_a_branch_has_the_values_and_gradients_of_a_linear_layer_and_its_input(frozen):
    torch.manual_seed(0)
    shapes = (5, 3), (3, 3), (3,)
    inputs = [torch.randn(shape, requires_grad=i != frozen) for i, shape in enumerate(shapes)]
    leaves = [tensor for tensor in inputs if tensor.requires_grad]

    def results(update, residual):
        output = update.tanh() * residual
        return output, *torch.autograd.grad(output.square().sum(), leaves)

    torch.testing.assert_close(results(*branch(*inputs)), results(F.linear(*inputs), inputs[0]))
