"""Detectors are built by name here, from a user's options or from a saved model's config."""

import inspect
import pkgutil
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationError

from uniter.data.store.format import MANIFEST, Manifest
from uniter.errors import UniterError
from uniter.extract.detectors.base import MAX_IMAGE_SIZE, Detector, Runtime, check_image_size
from uniter.extract.detectors.weights import name_weights, read_config

# Imported on demand, because transformers is slow to import.
DETECTORS = {
    "detr": "detr:Detr",
    "grid": "resnet:Grid",
    "dino": "dino:Dino",
    "detectron2": "rcnn:FasterRcnn",
    "detectron2-imagenet": "resnet:Detectron2ImageNet",
    "visual-genome": "rcnn:VisualGenome",
    "siglip": "siglip:Siglip",
    "backbone": "backbone:Backbone",
}
DEFAULT_DETECTOR = "siglip"


def build_detector(name: str, **options: Any) -> Detector:
    """Build a detector by name. `build_detector(**manifest.detector)` gives a store's."""
    if name not in DETECTORS:
        raise UniterError(f"There is no detector {name!r}. Choose from {', '.join(DETECTORS)}.")
    if options.get("image_size") is not None:
        check_image_size(options["image_size"])  # before anything takes its seconds to load
    detector_class = pkgutil.resolve_name(f"{__name__}.{DETECTORS[name]}")
    try:
        inspect.signature(detector_class).bind(**options)
    except TypeError as error:
        raise UniterError(f"Wrong options for the detector {name}: {error}.") from error
    return detector_class(**options)


class Identity(BaseModel):
    """A detector's entry in a saved model's config. Only `weights` could be a path."""

    model_config = ConfigDict(extra="forbid", strict=True)

    name: str
    weights: str
    image_size: Annotated[int, Field(le=MAX_IMAGE_SIZE)]
    config: dict[str, JsonValue] | None = None
    vocabulary: list[str] | None = None
    proposer: "ProposerIdentity | None" = None


class ProposerIdentity(Identity):
    proposer: None = None


def rebuild_detector(
    identity: dict[str, Any] | None,
    weights: Path | str | None,
    runtime: Runtime | None,
    **options: Any,
) -> Detector:
    """Build the detector that a saved model names, with `weights` if the user has named some.

    `identity` comes from outside, so it may open no file. The user's `options` override it.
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
    fields = saved.model_dump(exclude_none=True)
    name_weights([fields, fields["proposer"]] if saved.proposer else [fields], weights)
    return build_detector(**fields | options, runtime=runtime)


def choose_detector(
    store: Path | str,
    name: str | None = None,
    proposer: str | None = None,
    describer: Path | str | None = None,
    runtime: Runtime | None = None,
    **options: Any,
) -> Detector:
    """Build the detector that `uniter extract` is asked for, or else the store's or the default.

    With a proposer or a describer, the options `weights` and `config` are the proposer's.
    """
    if proposer or describer:
        if name:
            raise UniterError("Give either --detector, or --proposer and --describer.")
        theirs = {key: options.pop(key) for key in ("weights", "config") if key in options}
        options["proposer"] = {"name": proposer or "grid", **theirs}
        if describer:
            options["weights"] = describer
            name = "siglip" if read_config(describer).get("model_type") == "siglip" else "backbone"
    elif not name and Path(store, MANIFEST).exists():
        identity = Manifest.read(Path(store)).detector
        if str(identity.get("name")) not in DETECTORS:
            raise UniterError(
                f"{store} holds features from {identity.get('name')!r}, which uniter does not "
                "run. Give another output folder."
            )
        return rebuild_detector(identity, options.pop("weights", None), runtime, **options)
    return build_detector(name or DEFAULT_DETECTOR, runtime=runtime, **options)
