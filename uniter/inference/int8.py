"""Linear layers in 8 bits, for an export. They can be traced, and only onnxruntime runs them.

BERT's activations have outliers in a few tokens and a few channels. So each token gets a scale of
its own at run time, and the channels' sizes are shared with the weights (Xiao et al., 2023).
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.onnx.ops import symbolic

from uniter.model.uniter import UniterModel

SMALLEST_PEAK = 0.1  # A channel that the sample left quiet may not be so on real data.
CENTRED = 128
GELU_ZERO = 16  # of the 256 levels, since GELU gives nothing below -0.17


class Int8Linear(nn.Module):
    """Maps [rows, in] to [rows, out]. No row's result depends on the others.

    Args:
        peaks: [in], the largest magnitude of each channel in a sample of inputs.
        zero: the level that stands for an input of 0.
    """

    def __init__(self, linear: nn.Linear, peaks: Tensor, zero: int) -> None:
        super().__init__()
        weight, self.bias, self.zero = linear.weight.detach(), linear.bias, zero
        balance = (peaks.clamp(min=SMALLEST_PEAK) / weight.abs().amax(0).clamp(min=1e-3)).sqrt()
        levels, scales = quantise(weight * balance)
        self.smoothing, self.scales = nn.Buffer(1 / balance), nn.Buffer(scales)
        self.levels = nn.Buffer(levels.T.contiguous())
        self.one, self.zero_point = (
            nn.Buffer(torch.tensor(1.0)),
            nn.Buffer(torch.tensor(zero).byte()),
        )

    def forward(self, values: Tensor) -> Tensor:
        values = values * self.smoothing
        above, below = values.amax(1, True) / (255 - self.zero), values.amin(1, True) / -self.zero
        step = above.maximum(below).clamp(min=1e-12)
        units = self.one, self.zero_point
        levels = symbolic(
            "::QuantizeLinear", [values / step, *units], dtype=torch.uint8, shape=values.shape
        )
        product = symbolic(
            "com.microsoft::MatMulIntegerToFloat",
            [levels, self.levels, self.one, self.scales, self.zero_point],
            dtype=torch.float32,
            shape=(values.shape[0], len(self.scales)),
            version=1,
        )
        return product * step + self.bias


def quantise(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return int8 levels [out, in] and scales [out] for a weight [out, in].

    A CPU without VNNI adds the products of two neighbouring inputs in 16 bits, and would saturate.
    Keeping each such pair of levels within 128 prevents that, and costs less than a whole bit.
    """
    pairs = nn.functional.pad(weight, (0, weight.shape[1] % 2)).unflatten(1, (-1, 2)).sum(2)
    scales = torch.cat([weight, pairs], 1).abs().amax(1).clamp(min=1e-12) / 127
    return (weight / scales[:, None]).round().to(torch.int8), scales


def quantise_encoder(uniter: UniterModel, run_sample: Callable[[], object]) -> None:
    """Replace the linear layers of the transformer's blocks. `run_sample` must call the model."""
    encoder, peaks = uniter.encoder, {}
    layers = {name: m for name, m in encoder.named_modules() if isinstance(m, nn.Linear)}

    def observe(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        peaks[layer] = inputs[0].abs().amax(0).clamp(min=peaks.get(layer, 0))

    for layer in layers.values():
        layer.register_forward_pre_hook(observe)
    run_sample()
    for name, layer in layers.items():
        is_gelu = name.endswith(".output.dense") and "gelu" in uniter.config.hidden_act
        zero = GELU_ZERO if is_gelu else CENTRED
        encoder.set_submodule(name, Int8Linear(layer, peaks[layer], zero))
