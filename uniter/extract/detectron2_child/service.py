"""The child reads a detectron2 config, builds its model and pools regions with it."""

import json
from collections.abc import Iterator, Mapping
from importlib import resources
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, get_cfg
from detectron2.modeling import GeneralizedRCNN, build_model
from detectron2.modeling.backbone.resnet import BasicStem
from detectron2.modeling.roi_heads import Res5ROIHeads
from detectron2.structures import Boxes, ImageList
from detectron2.utils.file_io import PathManager
from torch import Tensor

from .messages import Message
from .tuning import Tuner

# Or iopath's broken telemetry prints a traceback when the first config is opened.
PathManager.set_logging(False)

MODEL_ZOO = Path(str(resources.files("detectron2"))) / "model_zoo" / "configs"

SUPPORTED = {
    "MODEL.META_ARCHITECTURE": ("GeneralizedRCNN",),
    "MODEL.PROPOSAL_GENERATOR.NAME": ("RPN",),
    "MODEL.ROI_HEADS.NAME": ("Res5ROIHeads", "StandardROIHeads"),
    "INPUT.FORMAT": ("BGR", "RGB"),
}
RECORDED = ("MODEL.", "INPUT.FORMAT", "INPUT.MIN_SIZE_TEST", "INPUT.MAX_SIZE_TEST")
NOT_RECORDED = ("MODEL.WEIGHTS", "MODEL.DEVICE")


class UnusableError(Exception):
    """The message is meant for users, and names the remedy."""


class Service:
    """A request names a method, and its fields and tensors are the arguments.

    Only the backbone and the box head run in reduced precision; boxes stay in float32.
    """

    def configure(self, source: str | dict[str, Any]) -> Message:
        """Read a config, and reply with its sizes and its changes to detectron2's defaults."""
        config, defaults = _read_config(source), dict(_flatten(get_cfg()))
        changes = {
            key: value
            for key, value in _flatten(config)
            if key.startswith(RECORDED) and key not in NOT_RECORDED and value != defaults[key]
        }
        fields = {
            "changes": changes,
            "short_side": config.INPUT.MIN_SIZE_TEST,
            "long_side": config.INPUT.MAX_SIZE_TEST,
            "num_proposals": config.MODEL.RPN.POST_NMS_TOPK_TEST,
        }
        return Message(fields, {})

    def build(self, changes: dict[str, Any], variant: str, device: str, dtype: str) -> Message:
        """Make the model, and reply with its tensors' shapes and which of them need weights."""
        self.tuner = Tuner(torch.device(device), getattr(torch, dtype))
        try:
            torch.ones(1, device=device)
        except (RuntimeError, AssertionError) as error:
            raise UnusableError(
                f"detectron2's torch {torch.__version__} cannot use the device {device} ({error}). "
                "Install its cuda environment (see docs/install.md), or pass --device cpu."
            ) from error
        config = _read_config(changes)
        self.wants_bgr = config.INPUT.FORMAT == "BGR"
        self.model = build_model(config)
        if variant == "bottom-up":
            _make_bottom_up(self.model, config.MODEL.RESNETS.NORM)
        elif variant == "features-only":
            del self.model.proposal_generator, self.model.roi_heads.box_predictor
        shapes = {name: values.shape for name, values in self._tensors().items()}
        return Message({"shapes": shapes, "required": list(self.model.state_dict())}, {})

    def load(self, **weights: Tensor) -> Message:
        """Fill the model with weights that the parent has checked."""
        tensors = self._tensors()
        for name, values in weights.items():
            tensors[name].copy_(values)
        heads = self.model.eval().to(self.tuner.device).roi_heads
        self.is_c4 = isinstance(heads, Res5ROIHeads)
        self.levels, self.pooler, self.head = (
            (heads.in_features, heads.pooler, heads.res5)
            if self.is_c4
            else (heads.box_in_features, heads.box_pooler, heads.box_head)
        )
        self.tuner.tune(self.model.backbone)
        self.tuner.tune(self.head)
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
        device, (height, width) = self.tuner.device, pixels.shape[1:3]
        scale = torch.tensor([width, height] * 2, dtype=torch.float32, device=device)
        supplied = None if boxes is None else boxes.to(device).split(counts)
        pixels = pixels.to(device).permute(0, 3, 1, 2).float()
        if self.wants_bgr:
            pixels = pixels[:, [2, 1, 0]]
        images = self.model.preprocess_image([{"image": image} for image in pixels])
        with self.tuner.autocast():
            batch_maps = self.model.backbone(images.tensor)
        rows = []
        for image in range(len(pixels)):
            maps = {level: values[image, None].float() for level, values in batch_maps.items()}
            corners = supplied[image] if supplied else self._propose(maps, height, width) / scale
            rows.append(torch.cat([corners, self._describe(maps, corners * scale)], 1))
        return Message({"counts": list(map(len, rows))}, {"regions": torch.cat(rows).cpu()})

    def _propose(self, maps: dict[str, Tensor], height: int, width: int) -> Tensor:
        """Return the RPN's boxes [n, 4] for one image, in pixels."""
        sizes_only = ImageList(torch.empty(0), [(height, width)])
        (proposals,), _ = self.model.proposal_generator(sizes_only, maps)
        return proposals.proposal_boxes.tensor

    def _describe(self, maps: dict[str, Tensor], boxes: Tensor) -> Tensor:
        """Return the box head's features [n, width] of one image's `boxes` [n, 4] in pixels."""
        crops = self.pooler([maps[level] for level in self.levels], [Boxes(boxes)])
        with self.tuner.autocast():
            features = self.head(crops)
        if self.is_c4:
            return features.mean((2, 3), dtype=torch.float32)
        return features.float().flatten(1)

    def _tensors(self) -> dict[str, Tensor]:
        return dict(self.model.named_buffers()) | self.model.state_dict()


class CaffeStem(BasicStem):
    def forward(self, pixels: Tensor) -> Tensor:
        return F.max_pool2d(self.conv1(pixels).relu_(), 3, stride=2, ceil_mode=True)


def _make_bottom_up(model: GeneralizedRCNN, norm: str) -> None:
    """Turn a stock C4 model into that of bottom-up attention, in place.

    No weight changes shape, so a stock model would load that one's and be silently wrong.
    """
    model.backbone.stem = CaffeStem(norm=norm)
    res5 = model.roi_heads.res5
    res5[0].conv1.stride = res5[0].shortcut.stride = (1, 1)
    for block in res5:
        block.conv2.dilation = block.conv2.padding = (2, 2)


def _read_config(source: str | Mapping[str, Any]) -> CfgNode:
    """Read a YAML file, a name in the model zoo, or changes to the defaults by dotted key."""
    config = get_cfg()
    try:
        if isinstance(source, Mapping):
            config.merge_from_list(list(chain.from_iterable(source.items())))
        else:
            config.merge_from_file(str(_find(source)), allow_unsafe=False)
    except UnusableError:
        raise
    except Exception as error:  # yacs asserts, and YAML has errors of its own.
        raise UnusableError(
            f"Cannot use the detectron2 config {source}: {error}. "
            "Give plain YAML with the keys of stock detectron2."
        ) from error
    values = dict(_flatten(config))
    for key, choices in SUPPORTED.items():
        if values[key] not in choices:
            raise UnusableError(
                f"{source} sets {key} to {values[key]}. Use {' or '.join(choices)}."
            )
    config.MODEL.DEVICE = "cpu"
    return config


def _find(source: str) -> Path:
    for path in (Path(source), MODEL_ZOO / source):
        if path.is_file():
            return path
    raise UnusableError(f"The config {source} is neither a file nor in {MODEL_ZOO}.")


def _flatten(node: CfgNode, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield dotted keys, and values as JSON gives them, to compare with a stored identity."""
    for key, value in node.items():
        if isinstance(value, CfgNode):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, json.loads(json.dumps(value))
