"""Getting the regions that a model's training would have read, from photos or from stores."""

import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from uniter.data.dataset import Embedder
from uniter.data.image_keys import match_keys
from uniter.data.store import FeatureStore, Manifest, Regions
from uniter.data.store.format import DTYPES, MAX_REGIONS
from uniter.errors import UniterError
from uniter.extract import BoxRule, Detector, Runtime, build_detector
from uniter.extract.decode import Photo
from uniter.extract.detectors import rebuild_detector
from uniter.extract.loop import find_regions
from uniter.extract.supplied_boxes import normalise_boxes
from uniter.loading import check_detector
from uniter.loading.towers import text_embedders
from uniter.model.config import UniterConfig
from uniter.tasks.registry import find_task, task_name

logger = logging.getLogger(__name__)


class RegionFinder:
    """A model's detector and box rules. The detector loads when the first photo comes.

    Args:
        detector: a name or an object, if the model does not say or uniter cannot rebuild it.
        weights: the detector's, if they are a file.
        rule: which of the detector's boxes to keep, instead of what training did.
        runtime: where the detector runs.
    """

    def __init__(
        self,
        config: UniterConfig,
        detector: Detector | str | None = None,
        weights: Path | str | None = None,
        rule: BoxRule | None = None,
        allow_other_detector: bool = False,
        runtime: Runtime | None = None,
    ) -> None:
        self.config, self._runtime = config, runtime or Runtime()
        self._detector, self._weights, self._rule = detector, weights, rule
        self._allow_other = allow_other_detector

    @cached_property
    def detector(self) -> Detector:
        detector, saved = self._detector, self.config.detector
        if detector is None or (saved and detector == saved.get("name")):
            detector = rebuild_detector(saved, self._weights, self._runtime)
        elif isinstance(detector, str):
            weights = {"weights": self._weights} if self._weights else {}
            detector = build_detector(detector, runtime=self._runtime, **weights)
        features = Manifest(
            detector=detector.identity, feature_size=detector.feature_size, num_classes=0
        )
        check_detector(self.config, "this detector gives", features, self._allow_other)
        return detector

    @property
    def fields(self) -> dict[str, Any]:
        """Return what a config should say of the detector and its boxes, as the user chose them."""
        is_named, settings = self._detector or self._weights, self.config.box_settings
        return {
            "detector": self.detector.identity if is_named else self.config.detector,
            "box_settings": [vars(self._rule)] * len(settings or [{}]) if self._rule else settings,
        }

    @cached_property
    def text_embedders(self) -> dict[str, Embedder]:
        """Return the model's text towers, which run on the detector's device."""
        return text_embedders(self.config, self._runtime, cache=False)

    @property
    def identity(self) -> dict[str, Any]:
        """Return the detector's identity, loading it only if it may differ from the model's."""
        if self.config.detector is not None and not self._allow_other:
            return self.config.detector
        return self.fields["detector"] or self.detector.identity

    @cached_property
    def rule(self) -> BoxRule | None:
        """Return the rule for a photo that is read once, or None if its boxes must be supplied."""
        if self._rule or self._trained_rules:
            return self._rule or next(filter(None, self._trained_rules), None)
        logger.warning("This model does not say how its boxes were chosen. Using %s", BoxRule())
        return BoxRule()

    def rules(self, has_boxes: bool, per_store: bool) -> list[BoxRule | None]:
        """Return a rule for each time that a photo is read. None stands for the caller's boxes.

        Args:
            per_store: whether it is read once for each store of training, as in VCR, or just once.
        """
        _ = self.detector  # If it cannot be loaded, that is the first thing to say.
        if per_store and len(trained := self._trained_rules) > 1:
            rules = [None if has_boxes and not rule else self._rule or rule for rule in trained]
        else:
            rules = [None if has_boxes else self.rule]
        if None in rules and not has_boxes:
            raise UniterError(
                "This model was trained on boxes that were supplied, not detected. Give each "
                "image's boxes in pixels (--box X1 Y1 X2 Y2, --boxes FILE, or boxes=...), "
                "or let the detector find some with --num-boxes 10-100 (rule=BoxRule())."
            )
        return rules

    def find(
        self, images: Sequence[Any], boxes: Sequence[ArrayLike | None], per_store: bool = False
    ) -> list[Regions]:
        """Return each image's regions: a photo's under each of its `rules`, or the ready ones.

        A photo that comes several times goes through the detector once for each rule.
        """
        keys: list[Hashable] = []
        regions: dict[Hashable, Regions] = {}
        photos: dict[Hashable, tuple[Photo, Any]] = {}
        keys_by_rule = defaultdict(list)
        for image, corners in zip(images, boxes, strict=True):
            name = image if isinstance(image, str | bytes | Path) else id(image)
            if not isinstance(image, Regions):
                for rule in self.rules(corners is not None, per_store):
                    keys.append(key := (name, rule or id(corners)))
                    if key not in photos:
                        photos[key] = image, corners
                        keys_by_rule[rule].append(key)
            elif corners is None:
                keys.append(name)
                regions[name] = regions.get(name) or self._as_stored(image)
            else:
                raise UniterError("Ready features have their boxes. Give boxes only with a photo.")

        def supplied(key: Hashable, width: int, height: int) -> np.ndarray:
            return normalise_boxes(photos[key][1], width, height)

        for rule, pending in keys_by_rule.items():
            regions.update(self.detect(pending, lambda key: photos[key][0], rule or supplied))
        return [regions[key] for key in keys]

    def detect[Item](
        self, items: Iterable[Item], read: Callable[[Item], Photo], boxes: BoxRule | Callable
    ) -> Iterator[tuple[Item, Regions]]:
        """Yield what `find_regions` does, rounded as a store would round it."""
        for item, regions in find_regions(self.detector, items, read, boxes):
            yield item, self._as_stored(regions)

    def store_count(self, offered: int) -> int:
        """Return how many stores training read. A model that does not say takes those `offered`."""
        required = find_task(task_name(self.config)).required
        if not required.store_per_image:
            return 1
        return len(self.config.box_settings or ()) or min(offered, required.images)

    def open_stores(self, folders: Sequence[Path | str]) -> list[FeatureStore]:
        """Open the stores, which must be as many as training read, and of the model's detector."""
        if len(folders) != (count := self.store_count(len(folders))):
            raise UniterError(f"Give this model {count} feature store(s), not {len(folders)}.")
        stores = list(map(FeatureStore, folders))
        for store in stores:
            check_detector(self.config, f"{store.folder} holds", store.manifest, self._allow_other)
        return stores

    def look_up(self, folders: Sequence[Path | str], names: Sequence[str]) -> list[Regions]:
        """Return the regions of the named images, from each store in turn."""
        regions = []
        for store in self.open_stores(folders):
            rows = match_keys(pa.array(names, pa.string()), store.keys).tolist()
            if -1 in rows:
                name = names[rows.index(-1)]
                raise UniterError(f"{store.folder} has no image {name!r}. Extract it.")
            regions += [store.finite_regions(row) for row in rows]
        return regions

    @cached_property
    def _trained_rules(self) -> list[BoxRule | None]:
        return list(map(BoxRule.from_settings, self.config.box_settings or ()))

    def _as_stored(self, regions: Regions) -> Regions:
        """Check regions and round them as a store does, since the model learned from one."""
        with np.errstate(over="ignore"):
            features = np.asarray(regions.features, DTYPES["features"])
            boxes = np.asarray(regions.boxes, DTYPES["boxes"])
        count, width = len(np.atleast_1d(features)), self.config.feature_size
        fits = features.shape == (count, width) and boxes.shape == (count, 4)
        if not (fits and 0 < count <= MAX_REGIONS):
            raise UniterError(
                f"An image has features {list(features.shape)} and boxes {list(boxes.shape)}. "
                f"This model needs [n, {width}] and [n, 4], with n from 1 to {MAX_REGIONS}."
            )
        if not (np.isfinite(features).all() and np.isfinite(boxes).all()):
            raise UniterError(
                "An image has features or boxes that are NaN or too large for float16."
            )
        return replace(regions, features=features, boxes=boxes)
