"""Pretrain and finetune UNITER vision-language models.

The public names load on first use, because torch and transformers take seconds to import.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from uniter.registration import register_with_transformers

if TYPE_CHECKING:
    from uniter.api import *  # noqa: F403
    from uniter.auto import fit as fit

register_with_transformers()


def __getattr__(name: str) -> Any:
    if name == "fit":  # apart from the others, since prediction has no need of training's imports
        return import_module("uniter.auto").fit
    # `from uniter import data` asks here too, and must not load the models.
    if name == "__all__" or name[0].isupper():
        api = import_module("uniter.api")
        if name == "__all__" or name in api.__all__:
            return getattr(api, name)
    raise AttributeError(f"module 'uniter' has no attribute {name!r}")
