"""A fusion in the place of a task's own head."""

from typing import Any, Literal

import torch
from pydantic import JsonValue, PositiveInt
from torch import Tensor, nn

from uniter.batch import Vectors
from uniter.config import Section
from uniter.errors import UniterError
from uniter.fusion import DecisionFusion, Input, Padded, build_fusion
from uniter.fusion.base import Link
from uniter.fusion.registry import find_fusion
from uniter.model.config import UniterConfig
from uniter.model.layers import Constant, Dropout, Float32Linear, LayerNorm

VECTORS_ONLY_WIDTH = 256  # the default width of a fusion without an encoder


class FusionSettings(Section):
    """The keys under `fusion`.

    Attributes:
        states: whether text and image attend to each other in the encoder. The default is
            "separate" for the fusions that need it, and "joint" for the others.
        vectors: the table's ready vectors to add to the inputs. Without an encoder, the default is
            all of them.
        width: of the fused vector, or of a decision fusion's hidden layers.
    """

    name: str
    states: Literal["joint", "separate"] | None = None
    vectors: list[str] | None = None
    width: PositiveInt | None = None
    options: dict[str, JsonValue] = {}

    def as_field(self, units: dict[str, dict[str, Any]], hidden_size: int | None) -> dict[str, Any]:
        """Return `config.fusion` for vectors with these `units`. No size means no encoder."""
        states = self.states or _default_states(self.name)
        return {
            "name": self.name,
            "states": states if hidden_size else None,
            "width": self.width or hidden_size or VECTORS_ONLY_WIDTH,
            "options": self.options,
            # A list, because transformers saves a dict's keys in another order.
            "vectors": [{"name": name} | moments for name, moments in units.items()],
        }


class FusionHead(nn.Module):
    """Maps the encoder's pooled states, and then any ready vectors, to logits.

    Attributes:
        names: of the inputs, in order.
        encoding: "joint" or "separate", or None without an encoder.
    """

    def __init__(self, config: UniterConfig, states: list[str], outputs: int, link: Link) -> None:
        super().__init__()
        assert config.fusion
        name, width = config.fusion["name"], config.fusion.get("width", config.hidden_size)
        vectors = config.fusion.get("vectors", [])
        self._units = {v["name"]: Constant((v["mean"], v["deviation"])) for v in vectors}
        self.names = [*states, *self._units]
        widths = [config.hidden_size] * len(states) + [len(entry["mean"]) for entry in vectors]
        options = config.fusion.get("options", {})
        self.encoding: str | None = config.fusion.get("states", _default_states(name))

        self.dropout = Dropout(config.hidden_dropout_prob)
        self.output: nn.Module = nn.Identity()
        if issubclass(find_fusion(name), DecisionFusion):
            options = {"link": link, "hidden_dim": width} | options
            self.method = build_fusion(name, widths, outputs, **options)
        else:
            self.method = build_fusion(name, widths, width, **options)
            self.output = nn.Sequential(
                nn.Linear(width, width),
                nn.GELU(),
                LayerNorm(width, config.layer_norm_eps),
                Dropout(config.hidden_dropout_prob),
                Float32Linear(width, outputs),
            )

    def standardised(self, vectors: dict[str, Vectors], dtype: torch.dtype) -> list[Input]:
        """Return the ready vectors as inputs, in units of their deviation in training."""
        inputs: list[Input] = []
        for name, units in self._units.items():
            width = len(units.values[0])
            if name not in vectors or vectors[name].values.shape[2] != width:
                raise UniterError(f"This model needs vectors named {name!r}, {width} wide.")
            values, mask = vectors[name].values, vectors[name].mask
            mean, deviation = units.on(values.device)
            inputs.append(Padded(((values - mean) / deviation * mask[..., None]).to(dtype), mask))
        return inputs

    def forward(self, inputs: list[Input]) -> Tensor:
        return self.output(self.method(self.with_dropout(inputs)))

    def with_dropout(self, inputs: list[Input]) -> list[Input]:
        return [
            Padded(self.dropout(x.values), x.mask) if isinstance(x, Padded) else self.dropout(x)
            for x in inputs
        ]


def _default_states(name: str) -> str:
    return "separate" if find_fusion(name).separate else "joint"
