"""An explanation, to a file."""

import os
from pathlib import Path

from uniter.errors import UniterError
from uniter.files import atomic, write_json
from uniter.inference.explain.explanation import Explanation
from uniter.inference.explain.page import render_page
from uniter.inference.explain.picture import draw_picture
from uniter.inference.explain.view import View


def save_explanation(explanation: Explanation, path: str | os.PathLike) -> None:
    """Writes a picture, a page or the numbers, as `path` ends in .png, .html or .json."""
    path = Path(path)
    match path.suffix.lower():
        case ".png":
            with atomic(path) as scratch:
                draw_picture(View(explanation), scratch)
        case ".html":
            with atomic(path) as scratch:
                scratch.write_text(render_page(View(explanation)), encoding="utf-8")
        case ".json":
            write_json(path, explanation.to_dict())
        case _:
            raise UniterError(
                f"Cannot tell what to write to {path}. End it in .png, .html or .json."
            )
