"""The frozen text towers that a model's config names, ready to embed its texts."""

from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

from uniter.data.dataset import Embedder
from uniter.model.config import TOWER_PREFIX, UniterConfig

if TYPE_CHECKING:
    from uniter.extract import Runtime


def text_embedders(
    config: UniterConfig, runtime: "Runtime | None" = None, cache: bool = True
) -> dict[str, Embedder]:
    """Return a function for each tower, by the name of its vectors. Networks load on first use.

    Args:
        cache: whether vectors go to the cache on disk, which a caller's queries should not.
    """

    def embedder(identity: dict[str, Any]) -> Embedder:
        from uniter.extract.detectors.text_vectors import rebuild_embedder

        embed = partial(rebuild_embedder(identity, runtime=runtime).embed, cache=cache)
        # A search gives its query again with each batch of photos.
        return lru_cache(maxsize=2)(embed)

    return {TOWER_PREFIX + tower["name"]: embedder(tower) for tower in config.text_towers}
