"""The speed of each Triton kernel beside its library counterpart, and the error of both.

Differentiable kernels are timed forward and backward with dropout, and checked without it, since
no two of them draw the same mask.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.benchmark import Timer
from tqdm import tqdm

from uniter.batch import Layout, to_device
from uniter.bench.generated import REGIONS, TEXT_TOKENS
from uniter.bench.timing import describe_machine
from uniter.ops.attention import FlashAttention, GroupedAttention, ReferenceAttention
from uniter.ops.ipot import ipot, reference_ipot
from uniter.ops.kernels import HEAD_SIZE, device_fits

DROPOUT = 0.1
EPS = 1e-12
LEARNING_RATE = 0.01
ADAMW: dict[str, Any] = {"betas": (0.9, 0.98), "eps": 1e-6, "weight_decay": 0.01}

Run = Callable[[], Sequence[Tensor]]


@dataclass(frozen=True)
class Workload:
    """The sizes to run at, by default a step of UNITER-base. `backend` compiles the baselines."""

    device: torch.device
    dtype: torch.dtype = torch.bfloat16
    examples: int = 400
    width: int = 768
    parameters: int = 112_000_000
    backend: str = "inductor"

    def lengths(self) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng(0)
        return TEXT_TOKENS.draw(self.examples, rng), REGIONS.draw(self.examples, rng)

    @property
    def tokens(self) -> int:
        return int(np.sum(self.lengths()))

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype)

    def compiled(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return torch.compile(function, backend=self.backend, fullgraph=True, dynamic=False)


class Case(NamedTuple):
    """The functions to time and those to check against `reference`, by implementation."""

    timed: dict[str, Run]
    checked: dict[str, Run]
    reference: Run


def bench_kernels() -> dict[str, Any]:
    """Compare each kernel, or only batched IPOT where there is no GPU that the kernels support."""
    on_gpu = torch.cuda.is_available()
    work = Workload(torch.device("cuda" if on_gpu else "cpu"))
    fits = device_fits(work.device)
    cases: dict[str, Callable[[Workload], Case]] = (
        CASES if fits else {"batched_ipot": partial(_transport, ipot, _one_at_a_time)}
    )
    torch.manual_seed(0)
    return describe_machine(work.device) | {
        "triton_kernels": fits,
        "examples": work.examples,
        "tokens": work.tokens,
        "cases": [
            {"name": name} | compare(build(work), graphs=fits)
            for name, build in tqdm(cases.items(), "Timing")
        ],
    }


def compare(case: Case, graphs: bool) -> dict[str, Any]:
    """Return the errors, as fractions of the reference's largest value, and the median times.

    `eager` includes the host's time to launch, and `graphed` is the GPU's time alone.
    """
    expected = case.reference()
    errors = {name: _error(run(), expected) for name, run in case.checked.items()}
    timers = {"eager": _time_eager} | ({"graphed": _time_graphed} if graphs else {})
    microseconds = {
        mode: {name: timer(run) for name, run in case.timed.items()}
        for mode, timer in timers.items()
    }
    speedup = {mode: times["baseline"] / times["uniter"] for mode, times in microseconds.items()}
    return {"largest_error": errors, "microseconds": microseconds, "speedup": speedup}


def _error(results: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    pairs = zip(results, expected, strict=True)
    # Unlike Python's `max`, torch's does not pass over a NaN.
    return torch.stack([(x - y).abs().max() / y.abs().max() for x, y in pairs]).max().item()


def _time_eager(run: Run) -> float:
    run()  # compiles
    timer = Timer("run()", globals={"run": run}, num_threads=torch.get_num_threads())
    return 1e6 * timer.blocked_autorange(min_run_time=0.5).median


def _time_graphed(run: Run) -> float:
    from triton.testing import do_bench_cudagraph

    return 1e3 * do_bench_cudagraph(run, return_mode="median")


def _layer(
    ours: Callable, library: Callable, reference: Callable, inputs: list[Tensor], gradient: Tensor
) -> Case:
    """Build the case of a differentiable layer, called as `function(*inputs, dropout)`."""

    def forward_backward(
        function: Callable, probability: float, dtype: torch.dtype
    ) -> Sequence[Tensor]:
        leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in inputs]
        output = function(*leaves, probability)
        return output.detach(), *torch.autograd.grad(output, leaves, gradient.to(dtype))

    def runs(probability: float) -> dict[str, Run]:
        sides = {"uniter": ours, "baseline": library}
        return {
            name: partial(forward_backward, f, probability, gradient.dtype)
            for name, f in sides.items()
        }

    return Case(runs(DROPOUT), runs(0.0), partial(forward_backward, reference, 0.0, torch.float32))


def _attention(work: Workload) -> Case:
    from uniter.ops.kernels.attention import ShortAttention

    segments = to_device(Layout.of(*work.lengths()).segments, work.device)
    heads = work.width // HEAD_SIZE
    on_gpu = work.device.type == "cuda"
    library = FlashAttention(segments) if on_gpu else GroupedAttention(segments, heads)
    qkv = work.normal(work.tokens, 3, heads, HEAD_SIZE)
    gradient = work.normal(work.tokens, heads, HEAD_SIZE)
    return _layer(ShortAttention(segments), library, ReferenceAttention(segments), [qkv], gradient)


def _norm(work: Workload) -> Case:
    from uniter.ops.kernels.norm import dropout_add_norm

    def ours(*arguments: Any) -> Tensor:
        update, bias, residual, weight, shift, probability = arguments
        return dropout_add_norm(update, bias, residual, weight, shift, EPS, probability)

    def plain(*arguments: Any) -> Tensor:
        update, bias, residual, weight, norm_bias, probability = arguments
        summed = F.dropout(update + bias, probability) + residual
        return F.layer_norm(summed, weight.shape, weight, norm_bias, EPS)

    matrix, vector = (work.tokens, work.width), (work.width,)
    inputs = [work.normal(*shape) for shape in (matrix, vector, matrix, vector, vector)]
    return _layer(ours, work.compiled(plain), plain, inputs, work.normal(*matrix))


def _gelu(work: Workload) -> Case:
    from uniter.ops.kernels.gelu import bias_gelu

    def plain(values: Tensor, bias: Tensor, _: float) -> Tensor:
        return F.gelu(values + bias)

    matrix = work.tokens, 4 * work.width
    inputs, gradient = [work.normal(*matrix), work.normal(matrix[1])], work.normal(*matrix)
    return _layer(lambda x, b, _: bias_gelu(x, b), work.compiled(plain), plain, inputs, gradient)


def _transport(ours: Callable, baseline: Callable, work: Workload) -> Case:
    """Build a case of IPOT on cosine costs, padded to the longest text and the most regions."""
    sides = TEXT_TOKENS.maximum, REGIONS.maximum
    x, y = (F.normalize(work.normal(work.examples, n, work.width).float(), dim=2) for n in sides)
    masks = [
        torch.from_numpy(np.arange(side) < lengths[:, None]).to(work.device)
        for side, lengths in zip(sides, work.lengths(), strict=True)
    ]
    costs = 1 - x @ y.mT
    runs: dict[str, Run] = {
        "uniter": lambda: [ours(costs, *masks)],
        "baseline": lambda: [baseline(costs, *masks)],
    }
    return Case(runs, runs, lambda: [_one_at_a_time(costs.double(), *masks)])


def _one_at_a_time(costs: Tensor, row_mask: Tensor, column_mask: Tensor) -> Tensor:
    plans = torch.zeros_like(costs)
    sizes = zip(row_mask.sum(1).tolist(), column_mask.sum(1).tolist(), strict=True)
    for i, (m, n) in enumerate(sizes):
        plans[i, :m, :n] = reference_ipot(costs[i, :m, :n])
    return plans


def _ipot(work: Workload) -> Case:
    from uniter.ops.kernels.ipot import ipot as fused_ipot

    return _transport(fused_ipot, ipot, work)


def _adamw(work: Workload) -> Case:
    """Build the case of AdamW. Its first step, which moves every weight, is what is checked."""
    from uniter.ops.kernels.adamw import adamw_step

    start, gradient = (LEARNING_RATE * work.normal(work.parameters).float() for _ in range(2))
    scalars = {"step": 0, "learning_rate": LEARNING_RATE, "grad_scale": 1, "overflow": 0}
    options: dict[str, Any] = ADAMW | {
        name: start.new_tensor(value) for name, value in scalars.items()
    }
    master, copy = start.clone(), start.to(work.dtype)
    exp_avg, exp_avg_sq = torch.zeros_like(start), torch.zeros_like(start)

    def ours() -> list[Tensor]:
        adamw_step(master, gradient, exp_avg, exp_avg_sq, copy, **options)
        return [master]

    def torch_step(dtype: torch.dtype, **options: Any) -> Run:
        weights = start.to(dtype, copy=True)
        weights.grad = gradient.to(dtype)
        optimizer = torch.optim.AdamW([weights], LEARNING_RATE, **ADAMW, **options)

        def run() -> list[Tensor]:
            optimizer.step()
            copy.copy_(weights)
            return [weights]

        return run

    library = torch_step(torch.float32, fused=True, capturable=start.is_cuda)
    runs: dict[str, Run] = {"uniter": ours, "baseline": library}
    return Case(runs, runs, lambda: torch_step(torch.float64)())


CASES: dict[str, Callable[[Workload], Case]] = {
    "attention": _attention,
    "dropout_add_norm": _norm,
    "bias_gelu": _gelu,
    "ipot": _ipot,
    "adamw": _adamw,
}
