"""Registering the models with transformers' Auto classes and PEFT, once a program has them.

Doing it at `import uniter` would load torch, which takes seconds that `uniter --help` and an import
of annotations do not need. So it waits for somebody else to import them.
"""

import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType

# What is still to do, by the library that it waits for.
_PENDING: dict[str, Callable[[], object]] = {
    # This imports every model, and the processor.
    "transformers": lambda: import_module("uniter.inference.pipelines"),
    "peft": lambda: import_module("uniter.model.adapters").register_with_peft(),
}


class _ImportWatcher:
    """An import hook that registers the models with each library once it is loaded.

    Registering imports most of uniter, so it waits until no module of ours is half loaded.
    """

    def __init__(self) -> None:
        self.loading = 0

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _PENDING and not name.startswith("uniter."):
            return None
        later = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and type(spec.loader) is SourceFileLoader:
            spec.loader = _WatchedLoader(name, spec.loader.path)
        return spec


class _WatchedLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        _WATCHER.loading += 1
        try:
            super().exec_module(module)
        finally:
            _WATCHER.loading -= 1
        if not _WATCHER.loading:
            _register_with_loaded()


_WATCHER = _ImportWatcher()


def register_with_transformers() -> None:
    """Register the models now with the libraries that are loaded, and later with the others."""
    sys.meta_path.insert(0, _WATCHER)
    _register_with_loaded()


def cancel_registration() -> None:
    """Stop waiting for transformers. The command does this, to load only what it needs."""
    _PENDING.pop("transformers", None)


def _register_with_loaded() -> None:
    for register in [_PENDING.pop(name) for name in list(_PENDING) if sys.modules.get(name)]:
        register()
