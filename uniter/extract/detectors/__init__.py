"""Detectors are built by name here, from a user's options or from a saved model's config."""

import inspect
import pkgutil
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationError

from uniter.errors import UniterError
from uniter.extract.detectors.base import MAX_IMAGE_SIZE, Detector, Runtime
from uniter.extract.detectors.weights import HUB_ID, READERS

# Imported on demand, because transformers is slow to import.
DETECTORS = {
    "detr": "detr:Detr",
    "grid": "resnet:Grid",
    "dino": "dino:Dino",
    "detectron2": "rcnn:FasterRcnn",
    "detectron2-imagenet": "resnet:Detectron2ImageNet",
    "visual-genome": "rcnn:VisualGenome",
}


def build_detector(name: str, **options: Any) -> Detector:
    """Build a detector by name. `build_detector(**manifest.detector)` gives a store's."""
    if name not in DETECTORS:
        raise UniterError(f"There is no detector {name!r}. Choose from {', '.join(DETECTORS)}.")
    detector_class = pkgutil.resolve_name(f"{__name__}.{DETECTORS[name]}")
    try:
        inspect.signature(detector_class).bind(**options)
    except TypeError as error:
        raise UniterError(f"Wrong options for the detector {name}: {error}.") from error
    return detector_class(**options)


class Identity(BaseModel):
    """A detector's entry in a saved model's config. `config` holds values, never a path."""

    model_config = ConfigDict(extra="forbid", strict=True)

    name: str
    weights: str
    image_size: Annotated[int, Field(le=MAX_IMAGE_SIZE)]
    config: dict[str, JsonValue] | None = None


def rebuild_detector(
    identity: dict[str, Any] | None, weights: Path | str | None, runtime: Runtime
) -> Detector:
    """Build the detector that a saved model names, with `weights` if the user has named some.

    `identity` comes from outside, so it may open no file.
    """
    ready = "give ready features (--features STORE, or Regions)"
    original = "--detector visual-genome --weights FILE"
    if not identity:
        raise UniterError(
            f"This model does not say which detector it was trained with. Name it, or {ready}. "
            f"The original's checkpoints need {original}."
        )
    if str(identity.get("name")) not in DETECTORS:
        raise UniterError(
            f"This model was trained on features from {identity.get('name')!r}, which uniter does "
            f"not run, so {ready}. For bottom-up attention features, the closest detector is "
            f"{original} --allow-other-detector."
        )
    try:
        saved = Identity.model_validate(identity)
    except ValidationError as error:
        problem = error.errors()[0]
        raise UniterError(
            f"This model's detector has a bad {problem['loc'][0]!r} "
            f"({problem['msg']}, and is {problem['input']!r}). Restore its config, or {ready}."
        ) from error
    if weights is None and not _is_safe(saved):
        raise UniterError(
            f"This model's detector has the weights {saved.weights!r}, which uniter loads only if "
            "you name them. Give their file or hub id with --weights (in Python, weights=...)."
        )
    options = saved.model_dump(exclude_none=True)
    options["weights"] = weights or saved.weights
    return build_detector(**options, runtime=runtime)


def _is_safe(saved: Identity) -> bool:
    """Tell whether the weights are a hub id that can be loaded without asking the user."""
    path = Path(saved.weights)
    is_hub_id = HUB_ID.fullmatch(saved.weights) and path.suffix not in READERS and not path.exists()
    # Of a hub id, only safetensors are read, but transformers' configs can name code to load.
    has_config = saved.name in ("detr", "dino")
    return bool(is_hub_id) and (not has_config or saved.weights.startswith("facebook/"))
