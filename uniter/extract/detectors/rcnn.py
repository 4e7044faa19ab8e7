"""A detectron2 R-CNN, as the detectors see it. The network itself is in the child process."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from uniter.extract.detectors.child_process import ChildProcess
from uniter.extract.runtime import Runtime
from uniter.extract.weights import matching_weights

Config = Path | str | Mapping[str, Any]
Variant = Literal["stock", "bottom-up", "features-only"]


class Pooled(NamedTuple):
    """One image's normalised `boxes` [n, 4], and what the classifier sees of them [n, width]."""

    boxes: Tensor
    features: Tensor


class Rcnn:
    """Reads a config, which is a YAML file, a name in the model zoo, or changes by dotted key.

    Attributes:
        changes: how the config differs from detectron2's defaults.
    """

    def __init__(self, config: Config) -> None:
        self._child = ChildProcess()
        source = dict(config) if isinstance(config, Mapping) else str(config)
        fields = self._child.call("configure", {}, source=source).fields
        self.changes, self.num_proposals = fields["changes"], fields["num_proposals"]
        self.short_side, self.long_side = fields["short_side"], fields["long_side"]

    def load(
        self,
        variant: Variant,
        runtime: Runtime,
        weights: Mapping[str, Tensor],
        source: object,
        unused: tuple[str, ...],
    ) -> None:
        """Build the network. The last three arguments are those of `matching_weights`."""
        device, dtype = str(runtime.device), str(runtime.dtype).removeprefix("torch.")
        model = self._child.set_up(
            "build", {}, changes=self.changes, variant=variant, device=device, dtype=dtype
        ).fields
        matched = matching_weights(model["shapes"], model["required"], weights, source, unused)
        # safetensors refuses tensors that share memory.
        self._child.set_up(
            "load", {name: values.detach().clone() for name, values in matched.items()}
        )

    def __call__(self, pixels: Tensor, boxes: Sequence[Tensor] | None = None) -> list[Pooled]:
        """Pool `pixels` [batch, 3, h, w] at each image's `boxes`, or else at the RPN's."""
        tensors = {"pixels": pixels.permute(0, 2, 3, 1).round().byte().cpu()}
        counts = None
        if boxes is not None:
            tensors["boxes"], counts = torch.cat(list(boxes)).cpu(), list(map(len, boxes))
        reply = self._child.call("regions", tensors, counts=counts)
        images = reply.tensors["regions"].to(pixels.device).split(reply.fields["counts"])
        return [Pooled(rows[:, :4], rows[:, 4:].contiguous()) for rows in images]
