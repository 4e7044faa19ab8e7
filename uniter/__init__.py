"""Pretrain and finetune UNITER vision-language models."""

import importlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from uniter.model.config import UniterConfig
    from uniter.model.uniter import UniterModel
    from uniter.tasks.pretraining.model import UniterForPreTraining

__all__ = ["UniterConfig", "UniterForPreTraining", "UniterModel"]

_HOMES = {
    "UniterConfig": "uniter.model.config",
    "UniterModel": "uniter.model.uniter",
    "UniterForPreTraining": "uniter.tasks.pretraining.model",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'uniter' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def _is_the_command() -> bool:
    """True under `uniter ...` and `python -m uniter ...`."""
    program = sys.orig_argv[-len(sys.argv)] if sys.argv[0] == "-m" else sys.argv[0]
    return Path(program).name == "uniter"


# `import uniter` registers the models with transformers' Auto classes. That takes seconds, which
# `uniter --help` and `uniter import` must not pay.
if not _is_the_command():
    for _home in _HOMES.values():
        importlib.import_module(_home)
