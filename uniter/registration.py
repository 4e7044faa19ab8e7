"""Registering the models with transformers' Auto classes, as soon as a program has transformers.

Doing it at `import uniter` would load torch, which takes seconds that `uniter --help` and an import
of annotations do not need. So it waits for somebody else to import transformers.
"""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType


class _ImportWatcher:
    """An import hook that registers the models once transformers is loaded, and then leaves.

    Registering imports most of uniter, so it waits until no module of ours is half loaded.
    """

    def __init__(self) -> None:
        self.loading = 0

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "transformers" and not name.startswith("uniter."):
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
        if not _WATCHER.loading and _WATCHER in sys.meta_path:
            register_with_transformers()


_WATCHER = _ImportWatcher()


def register_with_transformers() -> None:
    """Register the models now if transformers is loaded, and otherwise when it is."""
    cancel_registration()
    if "transformers" in sys.modules:
        import_module("uniter.inference.pipelines")  # which imports every model, and the processor
    else:
        sys.meta_path.insert(0, _WATCHER)


def cancel_registration() -> None:
    """Stop waiting for transformers. The command does this, to load only what it needs."""
    if _WATCHER in sys.meta_path:
        sys.meta_path.remove(_WATCHER)
