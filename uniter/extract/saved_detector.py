"""The detector that a saved model names. The name comes from outside, so it may open no file."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationError

from uniter.errors import UniterError
from uniter.extract.detectors import DETECTORS, Detector, build_detector
from uniter.extract.detectors.base import MAX_IMAGE_SIZE
from uniter.extract.runtime import Runtime
from uniter.extract.weights import HUB_ID, READERS


class Identity(BaseModel):
    """`config` holds values, and is never the path of a YAML file."""

    model_config = ConfigDict(extra="forbid", strict=True)

    name: str
    weights: str
    image_size: Annotated[int, Field(le=MAX_IMAGE_SIZE)]
    config: dict[str, JsonValue] | None = None


def rebuild_detector(
    identity: dict[str, Any] | None, weights: Path | str | None, runtime: Runtime
) -> Detector:
    """`weights` are the user's own word on where the detector's weights are."""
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
    """Of a hub id, only safetensors are read; but transformers' configs can name code to load."""
    path = Path(saved.weights)
    is_hub_id = HUB_ID.fullmatch(saved.weights) and path.suffix not in READERS and not path.exists()
    has_config = saved.name in ("detr", "dino")
    return bool(is_hub_id) and (not has_config or saved.weights.startswith("facebook/"))
