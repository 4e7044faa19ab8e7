"""Showing which regions a model aligns with each word, as numbers, a picture or a page."""

import os
from pathlib import Path

from uniter.errors import UniterError
from uniter.files import atomic, write_json
from uniter.inference.explain.explanation import Explanation, explain
from uniter.inference.explain.picture import draw_picture
from uniter.inference.explain.view import View, write_page

__all__ = ["Explanation", "explain", "save_explanation"]


def save_explanation(explanation: Explanation, path: str | os.PathLike) -> None:
    """Write a picture, a page or the numbers, as `path` ends in .png, .html or .json."""
    path = Path(path)
    if (suffix := path.suffix.lower()) == ".json":
        write_json(path, explanation.to_dict())
    elif write := {".png": draw_picture, ".html": write_page}.get(suffix):
        with atomic(path) as scratch:
            write(View(explanation), scratch)
    else:
        raise UniterError(f"Cannot tell what to write to {path}. End it in .png, .html or .json.")
