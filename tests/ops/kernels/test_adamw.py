import pytest
import torch

from tests.ops.kernels.support import DEVICE, HALF, ON_GPU, normal
from uniter.ops.kernels.adamw import adamw_step

pytestmark = pytest.mark.usefixtures("runnable")
SIZE = 10_000_128 if ON_GPU else 700
SETTINGS = {"betas": (0.9, 0.999), "eps": 1e-6, "weight_decay": 0.1}


def scalars(**values):
    return {name: torch.tensor(float(value), device=DEVICE) for name, value in values.items()}


@pytest.mark.filterwarnings("ignore:divide by zero")  # the interpreter's, at a beta of 0
@pytest.mark.parametrize(("betas", "half"), [((0.9, 0.999), True), ((0.0, 0.98), False)])
def test_matches_torch_and_skips_an_overflow(betas, half):
    master, settings = normal(SIZE).float(), SETTINGS | {"betas": betas}
    expected = master.double().requires_grad_()
    optimizer = torch.optim.AdamW([expected], **settings)
    moments, copy = torch.zeros(2, SIZE, device=DEVICE), master.to(HALF) if half else None
    state = scalars(step=0)
    for rate, scale, overflow in (0.1, 1, 0), (0.2, 65536, 0), (0.3, torch.inf, 1), (0.05, 3, 0):
        gradient = normal(SIZE).float()
        options = scalars(learning_rate=rate, grad_scale=scale, overflow=overflow)
        adamw_step(master, gradient * scale, *moments, copy, **state, **options, **settings)
        if not overflow:
            expected.grad, optimizer.param_groups[0]["lr"] = gradient.double(), rate
            optimizer.step()
        theirs = optimizer.state[expected]
        torch.testing.assert_close(
            [master, *moments],
            [expected.float(), theirs["exp_avg"].float(), theirs["exp_avg_sq"].float()],
            rtol=2e-6,
            atol=5e-7,
        )
        assert state["step"].item() == theirs["step"].item()
        assert not half or torch.equal(copy, master.to(HALF))


def test_buffers_of_different_sizes_are_refused():
    options = scalars(step=0, learning_rate=1, grad_scale=1, overflow=0)
    with pytest.raises(ValueError, match="one size"):
        adamw_step(*torch.zeros(4, 8, device=DEVICE), normal(7), **options, **SETTINGS)
