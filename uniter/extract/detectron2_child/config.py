"""detectron2 configs, read without running code and recorded without local paths."""

import json
from collections.abc import Iterator, Mapping
from importlib import resources
from itertools import chain
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode, get_cfg
from detectron2.utils.file_io import PathManager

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


def read_config(source: str | Mapping[str, Any]) -> CfgNode:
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


def changes(config: CfgNode) -> dict[str, Any]:
    """How the model differs from detectron2's defaults. `read_config` takes this back."""
    defaults = dict(_flatten(get_cfg()))
    return {
        key: value
        for key, value in _flatten(config)
        if key.startswith(RECORDED) and key not in NOT_RECORDED and value != defaults[key]
    }


def _find(source: str) -> Path:
    for path in (Path(source), MODEL_ZOO / source):
        if path.is_file():
            return path
    raise UnusableError(f"The config {source} is neither a file nor in {MODEL_ZOO}.")


def _flatten(node: CfgNode, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Values as JSON would give them back, so that a stored identity equals a fresh one."""
    for key, value in node.items():
        if isinstance(value, CfgNode):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, json.loads(json.dumps(value))
