"""The kernels as torch sees them: registration, compilation, checkpointing and CUDA graphs."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.ops.kernels.support import DEVICE, ON_GPU, normal, segments_of, values_and_gradients
from uniter.ops.kernels.adamw import adamw_step
from uniter.ops.kernels.attention import ShortAttention
from uniter.ops.kernels.gelu import bias_gelu
from uniter.ops.kernels.ipot import ipot
from uniter.ops.kernels.norm import dropout_add_norm

pytestmark = pytest.mark.usefixtures("runnable")
LENGTHS = [3, 5]
TOKENS = sum(LENGTHS)


def block_of(segments):
    """Every differentiable kernel, each on inputs that are not contiguous."""

    def block(qkv, parameters):
        bias, weight, norm_bias = parameters.T
        context = ShortAttention(segments)(qkv.permute(3, 2, 1, 0), 0.25)[:, 0]
        update = bias_gelu(context.T.contiguous().T, bias)
        return dropout_add_norm(update, bias, qkv[:, 0, 0].T, weight, norm_bias, 1e-12, 0.25)

    return block


@pytest.fixture
def block():
    return block_of(segments_of(LENGTHS))


@pytest.fixture
def inputs():
    return [normal(64, 1, 3, TOKENS), normal(64, 3)]


def arguments_of(name):
    def leaf(*shape):
        return normal(*shape).requires_grad_()

    seed, real = torch.tensor(7, device=DEVICE), torch.ones(1, 3, dtype=torch.bool, device=DEVICE)
    buffers = [normal(9).float().abs() for _ in range(4)]
    scalars = [torch.tensor(value, device=DEVICE) for value in (2.0, 0.1, 4.0, 0.0)]
    matrices, vectors = [leaf(4, 32), leaf(4, 32)], [leaf(32) for _ in range(3)]
    return {
        "short_attention": (leaf(TOKENS, 3, 1, 64), segments_of([TOKENS]).offsets, seed, 0.1),
        "dropout_add_norm": (
            matrices[0],
            vectors[0],
            matrices[1],
            *vectors[1:],
            seed,
            1e-5,
            0.1,
            True,
        ),
        "bias_gelu": (matrices[0], vectors[0]),
        "cosines": (matrices[0], *torch.tensor([[0], [1], [2]], device=DEVICE), 2, 3),
        "ipot": (normal(1, 3, 3).float().abs(), real, real),
        "adamw_step": (*buffers, normal(9), *scalars, 0.9, 0.98, 1e-6, 0.01),
    }[name]


@pytest.mark.parametrize(
    "name", ["short_attention", "dropout_add_norm", "bias_gelu", "cosines", "ipot", "adamw_step"]
)
def test_registration(name):
    torch.library.opcheck(getattr(torch.ops.uniter, name), arguments_of(name))


def test_strides_do_not_matter(block, inputs):
    # In this order in memory, the views that the block takes are contiguous.
    laid_out = [inputs[0].permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0)]
    laid_out.append(inputs[1].T.contiguous().T)
    direction = normal(64, TOKENS).T
    torch.testing.assert_close(
        values_and_gradients(block, inputs, direction),
        values_and_gradients(block, laid_out, direction.contiguous()),
    )


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_compiles_whole_and_each_layer_draws_its_own_mask(block, inputs, backend):
    def layers(*inputs):
        return torch.stack([block(*inputs), block(*inputs)])

    direction = normal(2, TOKENS, 64)
    with torch._inductor.config.patch(fallback_random=True):  # draws the seeds as eager mode does
        compiled = torch.compile(layers, backend=backend, fullgraph=True)
        results = values_and_gradients(compiled, inputs, direction)
    expected = values_and_gradients(layers, inputs, direction)
    torch.testing.assert_close(results, expected, rtol=0.02, atol=0.1 if ON_GPU else 0.01)
    assert not torch.equal(*results[0])


def test_ipot_and_adamw_compile_whole():
    def step(problem, buffers, scalars):
        settings = {"betas": (0.9, 0.98), "eps": 1e-6, "weight_decay": 0.01}
        names = "step", "learning_rate", "grad_scale", "overflow"
        adamw_step(*buffers, **dict(zip(names, scalars, strict=True)), **settings)
        return ipot(*problem)

    def run(step):
        torch.manual_seed(0)
        state = arguments_of("adamw_step")
        return step(arguments_of("ipot"), state[:5], state[5:9]), state

    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(run(compiled), run(step), rtol=0, atol=0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_the_same_masks(block, inputs, reentrant):
    direction = normal(TOKENS, 64)
    _, *expected = values_and_gradients(block, inputs, direction)
    torch.manual_seed(1)
    leaves = [tensor.requires_grad_() for tensor in inputs]
    checkpoint(block, *leaves, use_reentrant=reentrant).backward(direction)
    torch.testing.assert_close([leaf.grad for leaf in leaves], expected, rtol=0, atol=0)


@pytest.mark.gpu
def test_a_graph_replays_with_new_masks_and_new_segments(inputs):
    segments, direction = segments_of(LENGTHS), normal(TOKENS, 64)
    block, problem, state = block_of(segments), arguments_of("ipot"), arguments_of("adamw_step")

    def step():
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        output = block(*leaves)
        torch.ops.uniter.adamw_step(*state)
        return output.detach(), *torch.autograd.grad(output, leaves, direction), ipot(*problem)

    step()  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()
    segments.offsets.copy_(segments_of([6, 2]).offsets)
    torch.manual_seed(5)
    graph.replay()
    torch.manual_seed(5)
    expected = step()
    torch.testing.assert_close(results, expected)
    graph.replay()
    assert not torch.equal(results[0], expected[0])
    assert state[5].item() == 2 + 4
