"""Photos to the regions that a model's training would have read from its store."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from uniter.data.store import Manifest, Regions
from uniter.data.store.format import DTYPES, MAX_REGIONS
from uniter.errors import UniterError
from uniter.extract import BoxRule, Detector, Runtime, build_detector
from uniter.extract.decode import Photo
from uniter.extract.detectors import rebuild_detector
from uniter.extract.loop import find_regions
from uniter.extract.supplied_boxes import normalise_boxes
from uniter.loading import check_detector
from uniter.model.config import UniterConfig

logger = logging.getLogger(__name__)


class RegionFinder:
    """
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
        self.config, self.runtime = config, runtime or Runtime()
        self._detector, self._weights, self._rule = detector, weights, rule
        self._allow_other = allow_other_detector

    @cached_property
    def detector(self) -> Detector:
        detector, saved = self._detector, self.config.detector
        if detector is None or (saved and detector == saved.get("name")):
            detector = rebuild_detector(saved, self._weights, self.runtime)
        elif isinstance(detector, str):
            weights = {"weights": self._weights} if self._weights else {}
            detector = build_detector(detector, runtime=self.runtime, **weights)
        features = Manifest(
            detector=detector.identity, feature_size=detector.feature_size, num_classes=0
        )
        self.check("this detector gives", features)
        return detector

    @property
    def fields(self) -> dict[str, Any]:
        """What a config should say of the detector and its boxes, with the user's choices."""
        is_named, settings = self._detector or self._weights, self.config.box_settings
        return {
            "detector": self.detector.identity if is_named else self.config.detector,
            "box_settings": [vars(self._rule)] * len(settings or [{}]) if self._rule else settings,
        }

    def check(self, source: str, features: Manifest) -> None:
        check_detector(self.config, source, features, self._allow_other)

    @property
    def identity(self) -> dict[str, Any]:
        """The detector's. It is loaded only if it may be another than the model's."""
        if self.config.detector is not None and not self._allow_other:
            return self.config.detector
        return self.fields["detector"] or self.detector.identity

    def stores(self, each_in_turn: bool) -> list[int | None]:
        """How often a photo is read: once for each store of training, as in VCR, or just once."""
        count = len(self.config.box_settings or ())
        return list(range(count)) if each_in_turn and count > 1 else [None]

    def takes_boxes(self, store: int | None) -> bool:
        """Whether a caller's boxes are meant for this one of `stores`."""
        return store is None or not self._trained_rules[store]

    def rule(self, store: int | None = None) -> BoxRule | None:
        """How boxes are found for this one of `stores`. None if they must be supplied."""
        rules = self._trained_rules if store is None else [self._trained_rules[store]]
        return self._rule or (next(filter(None, rules), None) if rules else self._default_rule)

    def check_can_find(self, store: int | None, has_boxes: bool) -> None:
        """Loads the detector, whose absence is the first thing to say."""
        if self.detector and not (has_boxes or self.rule(store)):
            raise UniterError(
                "This model was trained on boxes that were supplied, not detected. Give each "
                "image's boxes in pixels (--box X1 Y1 X2 Y2, --boxes FILE, or boxes=...), "
                "or let the detector find some with --num-boxes 10-100 (rule=BoxRule())."
            )

    def find(
        self,
        images: Sequence[Photo | Regions],
        boxes: Sequence[ArrayLike | None],
        store: int | None = None,
    ) -> list[Regions]:
        """A photo that comes several times without boxes goes through the detector once."""
        firsts: dict[Any, int] = {}
        owners, found = [], {}
        for number, (image, own) in enumerate(zip(images, boxes, strict=True)):
            key = image if isinstance(image, str | bytes | Path) else id(image)
            owners.append(firsts.setdefault(key, number) if own is None else number)
            if isinstance(image, Regions) and own is not None:
                raise UniterError("Ready features have their boxes. Give boxes only with a photo.")
            if isinstance(image, Regions) and owners[-1] == number:
                found[number] = self._as_stored(image)
        for supplied in (False, True):
            numbers = [
                n for n in sorted(set(owners) - set(found)) if (boxes[n] is None) != supplied
            ]
            if numbers:
                own_boxes = [boxes[n] for n in numbers] if supplied else None
                for place, regions in self.stream([images[n] for n in numbers], own_boxes, store):
                    found[numbers[place]] = regions
        return [found[owner] for owner in owners]

    def stream(
        self, photos: Iterable[Any], boxes: Sequence[Any] | None = None, store: int | None = None
    ) -> Iterator[tuple[int, Regions]]:
        """Each photo's number and regions, in no fixed order, with few photos in memory."""
        self.check_can_find(store, bool(boxes))

        def supplied(item: tuple[int, Photo], width: int, height: int) -> np.ndarray:
            return normalise_boxes((boxes or ())[item[0]], width, height)

        where = (not boxes and self.rule(store)) or supplied
        for (number, _), regions in find_regions(
            self.detector, enumerate(photos), itemgetter(1), where
        ):
            yield number, self._as_stored(regions)

    @cached_property
    def _trained_rules(self) -> list[BoxRule | None]:
        return list(map(BoxRule.from_settings, self.config.box_settings or ()))

    @cached_property
    def _default_rule(self) -> BoxRule:
        logger.warning("This model does not say how its boxes were chosen. Using %s", BoxRule())
        return BoxRule()

    def _as_stored(self, regions: Regions) -> Regions:
        """A store rounds features to float16, so that is what the model learned from."""
        with np.errstate(over="ignore"):
            features, boxes = (
                np.asarray(getattr(regions, n), DTYPES[n]) for n in ("features", "boxes")
            )
        count, width = len(np.atleast_1d(features)), self.config.feature_size
        if (features.shape, boxes.shape) != (
            (count, width),
            (count, 4),
        ) or not 0 < count <= MAX_REGIONS:
            raise UniterError(
                f"An image has features {list(features.shape)} and boxes {list(boxes.shape)}. "
                f"This model needs [n, {width}] and [n, 4], with n from 1 to {MAX_REGIONS}."
            )
        if not (np.isfinite(features).all() and np.isfinite(boxes).all()):
            raise UniterError(
                "An image has features or boxes that are NaN or too large for float16."
            )
        return replace(regions, features=features, boxes=boxes)
