"""Fusion speed: each beside its direct formula, forward and backward, in one run."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from uniter.bench import fusion_formulas
from uniter.bench.machine import describe
from uniter.fusion import Input, Padded, build_fusion

UNPROJECTED = {"max_width": 1024}


@dataclass(frozen=True)
class Case:
    """The first `sequences` inputs have `steps` steps, of which half to all are real."""

    fusion: str
    input_dims: list[int]
    output_dim: int
    batch: int
    options: dict[str, Any] = field(default_factory=dict)
    sequences: int = 0
    steps: int = 50


CASES = [
    Case("tfn", [768, 768], 3, 64, UNPROJECTED),
    Case("tfn", [32, 32, 128], 1, 128, UNPROJECTED),
    Case("tfn", [32, 32, 128], 128, 32, UNPROJECTED),
    Case("tfn", [72, 72], 768, 64, UNPROJECTED),
    Case("lmf", [768, 768], 256, 64, {"rank": 8}),
    Case("lmf", [32, 32, 128], 64, 128),
    Case("gmu", [768, 768], 512, 64),
    Case("gmu", [300, 74, 35], 128, 64),
    Case("linear_sum", [768, 768], 512, 64),
    Case("mldl_early", [300, 74, 35, 16], 128, 32, sequences=4),
    Case("mldl_late", [300, 74, 35, 16], 128, 32, sequences=3),
]


def bench_fusion(repeats: int = 15) -> dict[str, Any]:
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda" if on_gpu else "cpu")
    # With one thread, CPU time is the same measure, less what other programs take.
    clock = "cpu" if not on_gpu and torch.get_num_threads() == 1 else "wall"
    timer = time.process_time if clock == "cpu" else time.perf_counter
    return describe(device) | {
        "clock": clock,
        "cases": [_compare(case, repeats, device, timer) for case in tqdm(CASES, "Timing")],
    }


def _compare(
    case: Case, repeats: int, device: torch.device, timer: Callable[[], float]
) -> dict[str, Any]:
    torch.manual_seed(0)
    fusion = build_fusion(case.fusion, case.input_dims, case.output_dim, **case.options).to(device)
    formula = getattr(fusion_formulas, case.fusion)(fusion)
    weights = [weight.detach().contiguous().requires_grad_() for weight in formula.weights]
    inputs = _inputs(case, device)
    leaves = [x.values if isinstance(x, Padded) else x for x in inputs]
    leaves += [*fusion.parameters(), *weights]
    gradient = torch.randn(case.batch, case.output_dim, device=device)

    def milliseconds(forward: Callable[[], Tensor]) -> float:
        for leaf in leaves:
            leaf.grad = None
        start = timer()
        forward().backward(gradient)
        if device.type == "cuda":
            torch.cuda.synchronize()
        return 1000 * (timer() - start)

    # They take turns, so that a slow spell of the machine falls on both. Turn 0 warms up.
    contenders = [lambda: fusion(inputs), lambda: formula.compute(inputs, *weights)]
    turns = [list(map(milliseconds, contenders)) for _ in range(repeats + 1)]
    ours, direct = map(median, zip(*turns[1:], strict=True))
    return {
        "fusion": case.fusion,
        "input_dims": case.input_dims,
        "output_dim": case.output_dim,
        "batch": case.batch,
        "milliseconds": {"uniter": ours, "direct": direct},
        "speedup": direct / ours,
    }


def _inputs(case: Case, device: torch.device) -> list[Input]:
    def normal(*shape: int) -> Tensor:
        return torch.randn(case.batch, *shape, device=device, requires_grad=True)

    lengths = torch.randint(case.steps // 2, case.steps + 1, (case.batch, 1), device=device)
    mask = torch.arange(case.steps, device=device) < lengths
    return [
        Padded(normal(case.steps, width), mask) if m < case.sequences else normal(width)
        for m, width in enumerate(case.input_dims)
    ]
