"""Searching photos with a text, and captions with a photo."""

from uniter.inference.search.captions import CaptionSearch
from uniter.inference.search.photos import PhotoSearch
from uniter.inference.search.search import Ranking

__all__ = ["CaptionSearch", "PhotoSearch", "Ranking"]
