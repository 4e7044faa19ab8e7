"""The fusions written directly from their formulas: baselines for speed, references for tests.

Each function takes a fusion, and gives its formula and its weights in the formula's layout.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from uniter.fusion import Padded


class Formula(NamedTuple):
    """`compute(inputs, *weights)` is the fusion's output."""

    compute: Callable[..., Tensor]
    weights: list[Tensor]


def linear_sum(fusion: Any) -> Formula:
    """One linear layer on the concatenated inputs."""
    weight = torch.cat([layer.weight for layer in fusion.projections], 1)
    return Formula(
        lambda x, W, b: F.linear(torch.cat(x, 1), W, b), [weight, fusion.projections[0].bias]
    )


def gmu(fusion: Any) -> Formula:
    """A GEMM for each gate."""

    def compute(x: list[Tensor], *weights: Tensor) -> Tensor:
        h = [F.linear(x_m, W).tanh() for x_m, W in zip(x, weights, strict=False)]
        joined = torch.cat(x, 1)
        z = [F.linear(joined, Z).sigmoid() for Z in weights[len(x) :]]
        if fusion.bimodal:
            return z[0] * h[0] + (1 - z[0]) * h[1]
        return reduce(torch.add, map(torch.mul, z, h))

    gates = fusion.gate.weight.split(fusion.output_dim)
    return Formula(compute, [*(layer.weight for layer in fusion.projections), *gates])


def tfn(fusion: Any) -> Formula:
    """The whole outer product, then a linear layer. For a fusion that projects no input."""

    def compute(x: list[Tensor], W: Tensor, b: Tensor) -> Tensor:
        z = map(_with_one, x)
        return F.linear(reduce(lambda p, q: (p[:, :, None] * q[:, None]).flatten(1), z), W, b)

    weight = fusion.weight.permute(0, *(1 + fusion.axes.index(m) for m in sorted(fusion.axes)))
    return Formula(compute, [weight.flatten(1), fusion.bias])


def lmf(fusion: Any) -> Formula:
    """Factors [R, d + 1, h] that meet the inputs rank by rank, as in the authors' code."""

    def compute(x: list[Tensor], w: Tensor, b: Tensor, *factors: Tensor) -> Tensor:
        product = reduce(torch.mul, map(torch.matmul, map(_with_one, x), factors))
        return w @ product.transpose(0, 1) + b

    factors = [
        torch.cat([layer.weight, layer.bias[:, None]], 1).unflatten(0, (fusion.rank, -1)).mT
        for layer in fusion.factors
    ]
    return Formula(compute, [fusion.weight, fusion.bias, *factors])


def mldl_early(fusion: Any) -> Formula:
    """Static fusion step by step, then a packed BiLSTM. For sequences padded on the right."""

    def compute(x: list[Padded]) -> Tensor:
        steps = zip(*(stream.values.unbind(1) for stream in x), strict=True)
        fused = torch.stack([_weighed(fusion, step[:-1], step[-1]) for step in steps], 1)
        return fusion.output(read(Padded(fused, x[0].mask)))

    read = _packed_bilstm(fusion.lstm)
    return Formula(compute, [])


def mldl_late(fusion: Any) -> Formula:
    """A packed BiLSTM for each stream, then static fusion. For sequences padded on the right."""

    def compute(x: list[Any]) -> Tensor:
        pooled = [read(stream) for read, stream in zip(readers, x, strict=False)]
        return fusion.output(_weighed(fusion, pooled, x[-1]))

    readers = list(map(_packed_bilstm, fusion.lstms))
    return Formula(compute, [])


def _with_one(x: Tensor) -> Tensor:
    return torch.cat([x, x.new_ones(len(x), 1)], 1)


def _weighed(fusion: Any, x: Any, side: Tensor) -> Tensor:
    d = fusion.gate(side).softmax(1)
    return torch.cat([d[:, [m]] * fusion.phi(W(x[m])) for m, W in enumerate(fusion.projections)], 1)


def _packed_bilstm(ours: Any) -> Callable[[Padded], Tensor]:
    """torch's own bidirectional LSTM, sharing the parameters of an `AttentiveBiLSTM`."""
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
