"""Any image backbone of timm or transformers describes a region by the mean of its patches."""

import inspect
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import CONFIG_MAPPING, MODEL_MAPPING, AutoImageProcessor
from transformers.models.auto import modeling_auto

from uniter.errors import UniterError
from uniter.extract.detectors.base import (
    WHOLE_IMAGE,
    Detections,
    Runtime,
    mean_pool,
    on_device_of,
    standardize,
)
from uniter.extract.detectors.describer import Describer
from uniter.extract.detectors.weights import (
    load_tower,
    load_weights,
    read_config,
    read_weights,
    using,
)

logger = logging.getLogger(__name__)

# Others take no image, or give states that are not patches in reading order, as DETR and MAE do.
MODEL_TYPES = {
    *modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    *modeling_auto.MODEL_FOR_BACKBONE_MAPPING_NAMES,
    "clip_vision_model",
    "siglip_vision_model",
} - {"imagegpt", "perceiver", "siglip2", "timm_backbone", "timm_wrapper"}
PROCESSOR_FILES = "*processor_config.json"


class Backbone(Describer):
    """A region is the mean of its part of the last map. A ViT's whole image is its CLS state.

    Its weights are a hub id or a saved folder. It has no classes.
    """

    name, num_classes = "backbone", 0

    def __init__(
        self,
        weights: Path | str,
        image_size: int | None = None,
        runtime: Runtime | None = None,
        proposer: str | dict[str, Any] = "grid",
    ) -> None:
        config = read_config(weights)
        library = _Timm if "architecture" in config else _Transformers
        with using(weights, "an image backbone"):
            network = library(weights, config, image_size)
        super().__init__(weights, network.image_size, runtime, proposer)
        # Not `runtime.tune`, which would drop the activations that timm keeps inside its norms.
        self.network = network.to(self.runtime.device).eval()
        size = self.image_size
        with using(weights, f"an image backbone at {size} pixels"), torch.inference_mode():
            maps, _ = self._forward(torch.zeros(1, 3, size, size, device=self.runtime.device))
            if maps.shape[-1] < 2:
                raise ValueError("it gives one state for the whole image")
        self.feature_size = maps.shape[1]

    def describe(self, pixels: Tensor, boxes: Sequence[Tensor]) -> list[Detections]:
        maps, cls_states = self._forward(pixels)
        detections, whole_image = [], on_device_of(pixels, WHOLE_IMAGE)
        for corners, cls, means in zip(boxes, cls_states, mean_pool(maps, boxes), strict=True):
            is_whole = (corners == whole_image).all(1, keepdim=True)
            features = torch.where(is_whole, cls, means)
            detections.append(Detections.at(corners, features, soft_labels=corners[:, :0]))
        return detections

    def _forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the last maps [batch, width, side, side] and whole images' [batch, width]."""
        with self.runtime.autocast():
            states = self.network(pixels).float()
        if states.ndim == 4:
            is_channels_last = states.shape[2] != states.shape[3]
            maps = states.permute(0, 3, 1, 2) if is_channels_last else states
            return maps, maps.mean((2, 3))
        # The few tokens beyond a square are CLS and registers, which come first.
        side = math.isqrt(states.shape[1])
        maps = states[:, -side * side :].mT.unflatten(2, (side, side))
        has_cls = states.shape[1] > side * side and self.network.pools_by_cls
        return maps, states[:, 0] if has_cls else maps.mean((2, 3))


class _Timm(nn.Module):
    """A model of timm turns pixels from 0 to 255 into its last states."""

    def __init__(self, source: Path | str, config: dict[str, Any], image_size: int | None) -> None:
        import timm  # slow to import

        super().__init__()
        if not timm.is_model(name := config["architecture"]):
            raise ValueError(f"timm {timm.__version__} has no architecture {name!r}")
        settings = config["pretrained_cfg"]
        options = {"num_classes": config["num_classes"]} | config.get("model_args", {})
        # Not `create_model`, whose options let a config name other files to open.
        build = timm.models.model_entrypoint(name)
        self.model = build(pretrained=False, pretrained_cfg=settings, **options)
        load_weights(self.model, read_weights(source), source)
        usual_size = settings["input_size"][-1]
        self.image_size = image_size or usual_size
        if self.image_size != usual_size and hasattr(self.model, "set_input_size"):
            self.model.set_input_size(img_size=(self.image_size, self.image_size))
        self.pools_by_cls = getattr(self.model, "global_pool", None) == "token"
        statistics = torch.tensor([settings["mean"], settings["std"]])[..., None, None]
        self.statistics = nn.Buffer(255 * statistics)

    def forward(self, pixels: Tensor) -> Tensor:
        mean, std = self.statistics
        return self.model.forward_features((pixels - mean) / std)


class _Transformers(nn.Module):
    """A model of transformers, or its image tower, turns pixels into its last states."""

    def __init__(self, source: Path | str, fields: dict[str, Any], image_size: int | None) -> None:
        super().__init__()
        if (model_type := fields.get("model_type")) not in MODEL_TYPES:
            raise UniterError(
                f"{source} is a model of type {model_type!r}, which is no image backbone that "
                "uniter runs. Give a convolutional network or a ViT, such as timm/resnet50.a1_in1k."
            )
        config = CONFIG_MAPPING[model_type].from_dict(fields)
        config = getattr(config, "vision_config", config)
        self.model = load_tower(MODEL_MAPPING[type(config)], config, source)
        self.pools_by_cls = not getattr(config, "use_mean_pooling", False)
        accepted = inspect.signature(self.model.forward).parameters
        self.options = dict.fromkeys(accepted.keys() & {"interpolate_pos_encoding"}, True)
        self.processor, usual_size = None, getattr(config, "image_size", 224)
        if Path(source).is_dir() and not any(Path(source).glob(PROCESSOR_FILES)):
            logger.warning("%s has no image processor, so pixels are scaled as ImageNet's", source)
        else:
            self.processor = AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
            is_cropped = getattr(self.processor, "do_center_crop", False)
            size = self.processor.crop_size if is_cropped else self.processor.size
            usual_size = size.get("height") or size.get("shortest_edge")
        self.image_size = image_size or usual_size

    def forward(self, pixels: Tensor) -> Tensor:
        if self.processor:
            whole = {"do_resize": False, "do_center_crop": False}
            pixels = self.processor(pixels, return_tensors="pt", **whole).pixel_values
        else:
            pixels = standardize(pixels)
        return self.model(pixels, **self.options).last_hidden_state
