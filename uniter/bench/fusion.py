"""The speed of each fusion, forward and backward, beside a direct form of its formula.

The direct forms are also the references in the fusions' tests.
"""

import time
from collections.abc import Callable
from functools import reduce
from statistics import median
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from tqdm import tqdm

from uniter.bench.timing import describe_machine
from uniter.fusion import Input, Padded, build_fusion

STEPS = 50  # of each sequence
UNPROJECTED = {"max_width": 1024}


class Case(NamedTuple):
    """A fusion to time. Its first `sequences` inputs are sequences, with up to half padding."""

    fusion: str
    input_dims: list[int]
    output_dim: int
    batch: int
    options: dict[str, Any] = {}
    sequences: int = 0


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


def bench_fusion(repeats: int) -> dict[str, Any]:
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda" if on_gpu else "cpu")
    # With one thread, CPU time is the same measure, less what other programs take.
    clock = "cpu" if not on_gpu and torch.get_num_threads() == 1 else "wall"
    timer = time.process_time if clock == "cpu" else time.perf_counter
    return describe_machine(device) | {
        "clock": clock,
        "cases": [_compare(case, repeats, device, timer) for case in tqdm(CASES, "Timing")],
    }


def _compare(
    case: Case, repeats: int, device: torch.device, timer: Callable[[], float]
) -> dict[str, Any]:
    torch.manual_seed(0)
    fusion = build_fusion(case.fusion, case.input_dims, case.output_dim, **case.options).to(device)
    formula = FORMULAS[case.fusion](fusion)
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

    # The two alternate, so that a slow spell of the machine falls on both. Turn 0 warms up.
    forwards = [lambda: fusion(inputs), lambda: formula.compute(inputs, *weights)]
    turns = [list(map(milliseconds, forwards)) for _ in range(repeats + 1)]
    ours, direct = map(median, zip(*turns[1:], strict=True))
    sizes = {key: getattr(case, key) for key in ("fusion", "input_dims", "output_dim", "batch")}
    return sizes | {"milliseconds": {"uniter": ours, "direct": direct}, "speedup": direct / ours}


def _inputs(case: Case, device: torch.device) -> list[Input]:
    def normal(*shape: int) -> Tensor:
        return torch.randn(case.batch, *shape, device=device, requires_grad=True)

    lengths = torch.randint(STEPS // 2, STEPS + 1, (case.batch, 1), device=device)
    mask = torch.arange(STEPS, device=device) < lengths
    return [
        Padded(normal(STEPS, width), mask) if m < case.sequences else normal(width)
        for m, width in enumerate(case.input_dims)
    ]


class Formula(NamedTuple):
    """A direct form of a fusion: `compute(inputs, *weights)` equals the fusion's output."""

    compute: Callable[..., Tensor]
    weights: list[Tensor]


def _linear_sum(fusion: Any) -> Formula:
    """Apply one linear layer to the concatenated inputs."""
    weight = torch.cat([layer.weight for layer in fusion.projections], 1)
    return Formula(
        lambda x, W, b: F.linear(torch.cat(x, 1), W, b), [weight, fusion.projections[0].bias]
    )


def _gmu(fusion: Any) -> Formula:
    """Compute each gate with its own matrix product."""

    def compute(x: list[Tensor], *weights: Tensor) -> Tensor:
        h = [F.linear(x_m, W).tanh() for x_m, W in zip(x, weights, strict=False)]
        joined = torch.cat(x, 1)
        z = [F.linear(joined, Z).sigmoid() for Z in weights[len(x) :]]
        if fusion.bimodal:
            return z[0] * h[0] + (1 - z[0]) * h[1]
        return reduce(torch.add, map(torch.mul, z, h))

    gates = fusion.gate.weight.split(fusion.output_dim)
    return Formula(compute, [*(layer.weight for layer in fusion.projections), *gates])


def _tfn(fusion: Any) -> Formula:
    """Build the whole outer product, then apply a linear layer. No input may be projected."""

    def compute(x: list[Tensor], W: Tensor, b: Tensor) -> Tensor:
        z = map(_with_one, x)
        return F.linear(reduce(lambda p, q: (p[:, :, None] * q[:, None]).flatten(1), z), W, b)

    weight = fusion.weight.permute(0, *(1 + fusion.axes.index(m) for m in sorted(fusion.axes)))
    return Formula(compute, [weight.flatten(1), fusion.bias])


def _lmf(fusion: Any) -> Formula:
    """Multiply the inputs by factors [R, d + 1, h] rank by rank, as the authors' code does."""

    def compute(x: list[Tensor], w: Tensor, b: Tensor, *factors: Tensor) -> Tensor:
        product = reduce(torch.mul, map(torch.matmul, map(_with_one, x), factors))
        return w @ product.transpose(0, 1) + b

    factors = [
        torch.cat([layer.weight, layer.bias[:, None]], 1).unflatten(0, (fusion.rank, -1)).mT
        for layer in fusion.factors
    ]
    return Formula(compute, [fusion.weight, fusion.bias, *factors])


def _mldl_early(fusion: Any) -> Formula:
    """Fuse step by step, then run a packed BiLSTM. Padding must be on the right."""

    def compute(x: list[Padded]) -> Tensor:
        steps = zip(*(stream.values.unbind(1) for stream in x), strict=True)
        fused = torch.stack([_gated(fusion, step[:-1], step[-1]) for step in steps], 1)
        return fusion.output(read(Padded(fused, x[0].mask)))

    read = _packed_bilstm(fusion.lstm)
    return Formula(compute, [])


def _mldl_late(fusion: Any) -> Formula:
    """Run a packed BiLSTM on each stream, then fuse. Padding must be on the right."""

    def compute(x: list[Any]) -> Tensor:
        pooled = [read(stream) for read, stream in zip(readers, x, strict=False)]
        return fusion.output(_gated(fusion, pooled, x[-1]))

    readers = list(map(_packed_bilstm, fusion.lstms))
    return Formula(compute, [])


def _with_one(x: Tensor) -> Tensor:
    return torch.cat([x, x.new_ones(len(x), 1)], 1)


def _gated(fusion: Any, x: Any, side: Tensor) -> Tensor:
    d = fusion.gate(side).softmax(1)
    return torch.cat([d[:, [m]] * fusion.phi(W(x[m])) for m, W in enumerate(fusion.projections)], 1)


def _packed_bilstm(ours: Any) -> Callable[[Padded], Tensor]:
    """Return an `AttentiveBiLSTM` rebuilt on torch's bidirectional LSTM, sharing its weights."""
    lstm = nn.LSTM(ours.forwards.input_size, ours.forwards.hidden_size, bidirectional=True)
    for direction, suffix in (ours.forwards, ""), (ours.backwards, "_reverse"):
        for name, parameter in direction.named_parameters():
            setattr(lstm, name + suffix, parameter)

    def read(sequence: Padded) -> Tensor:
        values, mask = sequence
        packed = pack_padded_sequence(values, mask.sum(1).cpu(), True, enforce_sorted=False)
        states, _ = pad_packed_sequence(lstm(packed)[0], True, total_length=mask.shape[1])
        attention = ours.score(states).masked_fill(~mask[..., None], -torch.inf).softmax(1)
        return (attention * states).sum(1)

    return read


FORMULAS = {
    "linear_sum": _linear_sum,
    "gmu": _gmu,
    "tfn": _tfn,
    "lmf": _lmf,
    "mldl_early": _mldl_early,
    "mldl_late": _mldl_late,
}
