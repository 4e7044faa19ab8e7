"""The frozen text towers that a model's config names, ready to embed its texts."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from uniter.data.dataset import Embedder
from uniter.model.config import TOWER_PREFIX, UniterConfig
from uniter.tasks.finetuning.probe import ALIGNED

if TYPE_CHECKING:
    from uniter.extract import Runtime


def text_embedders(
    config: UniterConfig,
    runtime: "Runtime | None" = None,
    weights: Path | str | None = None,
    cache: bool = True,
) -> dict[str, Embedder]:
    """Return a function for each tower, by the name of its vectors. Networks load on first use.

    Args:
        weights: the detector's, if the user named them. The aligned tower is part of those.
        cache: whether vectors go to the cache on disk, which a caller's queries should not.
    """

    def embedder(identity: dict) -> Embedder:
        from uniter.extract.detectors.text_vectors import rebuild_embedder

        tower = rebuild_embedder(
            identity, weights if identity["name"] == ALIGNED else None, runtime
        )

        @lru_cache(maxsize=2)  # a search gives its query again with each batch of photos
        def embed(texts: tuple[str, ...]) -> np.ndarray:
            return tower.embed(texts, cache)

        def embed_list(texts: Sequence[str]) -> np.ndarray:
            return embed(tuple(texts))

        return embed_list

    return {TOWER_PREFIX + tower["name"]: embedder(tower) for tower in config.text_towers}
