"""Generated photos of the scenes in tests/tasks/problems.py, and a detector that reads them."""

import numpy as np
import torch
from PIL import Image

from tests.tasks.problems import COLOURS, KINDS
from uniter.extract import Runtime
from uniter.extract.detectors.base import Detections, Detector


def draw(path, caption):
    """The first pixel holds the colour, and each of the next a kind. All files have one size."""
    colour, *kinds = caption.split()
    pixels = np.full((32, 32), 255, np.uint8)
    pixels[0, : 1 + len(kinds)] = [COLOURS.index(colour), *map(KINDS.index, kinds)]
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


class Reader(Detector):
    feature_size, num_classes, num_proposals = 9, 1, 100

    def __init__(self):
        super().__init__(32, Runtime("cpu"))
        self.identity, self.seen = {"name": "generated"}, 0

    def detect(self, pixels, rule):
        self.seen += len(pixels)
        return [self._regions(row[row < 255].long(), rule) for row in pixels[:, 0, 0]]

    def describe(self, pixels, boxes):
        raise NotImplementedError

    def _regions(self, codes, rule):
        features = (torch.eye(9)[codes[0]] + torch.eye(9)[4 + codes[1:]])[: rule.max_boxes]
        boxes = torch.tensor([[k / 5, 0, (k + 1) / 5, 0.5] for k in range(len(features))])
        return Detections.at(boxes, features, features[:, :1])


def names(ranking):
    return [hit["image"] for hit in ranking.hits]
