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
CENTRE = 128  # the level that stands for 0, of 256
GELU_ZERO, GELU_DEPTH = 16, 0.17  # GELU goes no further below 0, so it needs few levels there


class Int8Linear(nn.Module):
    """Maps [rows, in] to [rows, out]. No row's result depends on the others.

    Args:
        peaks: [in], each channel's largest magnitude in a sample, if they are to be evened out.
        after_gelu: whether the inputs come from a GELU.
    """

    def __init__(self, linear: nn.Linear, peaks: Tensor | None, after_gelu: bool) -> None:
        super().__init__()
        weight, self.bias, self.after_gelu = linear.weight.detach(), linear.bias, after_gelu
        self.register_buffer("smoothing", None)
        if peaks is not None:
            ratios = weight.abs().amax(0).clamp(min=1e-3) / peaks.clamp(min=SMALLEST_PEAK)
            self.smoothing = ratios.sqrt()
            weight = weight / self.smoothing
        levels, scales = quantise(weight)
        self.levels, self.scales = nn.Buffer(levels.T.contiguous()), nn.Buffer(scales)
        self.zero = nn.Buffer(torch.tensor(GELU_ZERO if after_gelu else CENTRE, dtype=torch.uint8))
        self.one = nn.Buffer(torch.tensor(1.0))

    def forward(self, values: Tensor) -> Tensor:
        values = values if self.smoothing is None else values * self.smoothing
        if self.after_gelu:
            steps = (values.amax(1) / (255 - GELU_ZERO)).clamp(min=GELU_DEPTH / GELU_ZERO)
        else:
            steps = values.amax(1).maximum(-values.amin(1)).clamp(min=1e-12) / (255 - CENTRE)
        levels = symbolic(
            "::QuantizeLinear",
            [values, steps, self.zero.expand(steps.shape)],
            {"axis": 0},
            dtype=torch.uint8,
            shape=values.shape,
        )
        product = symbolic(
            "com.microsoft::MatMulIntegerToFloat",
            [levels, self.levels, self.one, self.scales, self.zero],
            dtype=torch.float32,
            shape=(values.shape[0], len(self.scales)),
            version=1,
        )
        return product * steps[:, None] + self.bias


def quantise(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return int8 levels [out, in] and scales [out] for a weight [out, in].

    A CPU without VNNI adds the products of two neighbouring inputs in 16 bits, and would saturate.
    Keeping each such pair of levels within 128 prevents that, and costs less than a whole bit.
    """
    pairs = nn.functional.pad(weight, (0, weight.shape[1] % 2)).unflatten(1, (-1, 2)).sum(2)
    scales = torch.cat([weight, pairs], 1).abs().amax(1).clamp(min=1e-12) / 127
    return (weight / scales[:, None]).round().to(torch.int8), scales


def quantise_encoder(uniter: UniterModel, run_sample: Callable[[], object]) -> None:
    """Replace the layers that multiply for every token. `run_sample` must call the model."""
    peaks: dict[nn.Module, Tensor] = {}

    def observe(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        peaks[layer] = inputs[0].abs().amax(0)

    # Only LayerNorm's outputs have channels that are always large. Elsewhere, smoothing hurts.
    for name, layer in uniter.encoder.named_modules():
        if name.endswith((".qkv", ".intermediate")):
            layer.register_forward_pre_hook(observe)
    run_sample()
    for name, layer in list(uniter.named_modules()):
        if isinstance(layer, nn.Linear) and (name.startswith("encoder.") or "img_linear" in name):
            after_gelu = name.endswith(".output.dense") and uniter.config.hidden_act == "gelu"
            uniter.set_submodule(name, Int8Linear(layer, peaks.get(layer), after_gelu))
