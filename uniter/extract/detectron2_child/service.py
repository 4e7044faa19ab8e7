"""What the parent may ask of the child."""

from typing import Any

import torch
from detectron2.modeling import build_model
from torch import Tensor

from .config import UnusableError, changes, read_config
from .messages import Message
from .network import Network, make_bottom_up


class Service:
    """A request names a method, and its fields and tensors are the arguments."""

    def configure(self, source: str | dict[str, Any]) -> Message:
        """Read a config, and reply with its changes to the defaults and its sizes."""
        config = read_config(source)
        fields = {
            "changes": changes(config),
            "short_side": config.INPUT.MIN_SIZE_TEST,
            "long_side": config.INPUT.MAX_SIZE_TEST,
            "num_proposals": config.MODEL.RPN.POST_NMS_TOPK_TEST,
        }
        return Message(fields, {})

    def build(self, changes: dict[str, Any], variant: str, device: str, dtype: str) -> Message:
        """Make the model, and reply with its tensors' shapes and which of them need weights."""
        self.device, self.dtype = torch.device(device), getattr(torch, dtype)
        try:
            torch.ones(1, device=self.device)
        except (RuntimeError, AssertionError) as error:
            raise UnusableError(
                f"detectron2's torch {torch.__version__} cannot use the device {device} ({error}). "
                "Install its cuda environment (see docs/install.md), or pass --device cpu."
            ) from error
        config = read_config(changes)
        self.wants_bgr = config.INPUT.FORMAT == "BGR"
        self.model = build_model(config)
        if variant == "bottom-up":
            make_bottom_up(self.model, config.MODEL.RESNETS.NORM)
        elif variant == "features-only":
            del self.model.proposal_generator, self.model.roi_heads.box_predictor
        shapes = {name: values.shape for name, values in self._tensors().items()}
        return Message({"shapes": shapes, "required": list(self.model.state_dict())}, {})

    def load(self, **weights: Tensor) -> Message:
        """Fill the model with weights that the parent has checked."""
        tensors = self._tensors()
        for name, values in weights.items():
            tensors[name].copy_(values)
        self.network = Network(self.model, self.device, self.dtype)
        return Message({}, {})

    @torch.inference_mode()
    def regions(
        self, pixels: Tensor, boxes: Tensor | None = None, counts: list[int] | None = None
    ) -> Message:
        """Reply with the boxes and features of all images, end to end, and each image's count.

        Args:
            pixels: [batch, h, w, 3], RGB in uint8.
            boxes: [sum(counts), 4], normalised. Without them, the RPN proposes some.
        """
        height, width = pixels.shape[1:3]
        scale = torch.tensor([width, height] * 2, dtype=torch.float32, device=self.device)
        supplied = None if boxes is None else boxes.to(self.device).split(counts)
        pixels = pixels.to(self.device).permute(0, 3, 1, 2).float()
        if self.wants_bgr:
            pixels = pixels[:, [2, 1, 0]]
        rows = []
        for image, maps in enumerate(self.network.feature_maps(pixels)):
            corners = (
                supplied[image] if supplied else self.network.propose(maps, height, width) / scale
            )
            rows.append(torch.cat([corners, self.network.pool(maps, corners * scale)], 1))
        return Message({"counts": list(map(len, rows))}, {"regions": torch.cat(rows).cpu()})

    def _tensors(self) -> dict[str, Tensor]:
        return dict(self.model.named_buffers()) | self.model.state_dict()
