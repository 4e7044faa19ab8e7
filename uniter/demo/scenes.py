"""Generated scenes: a coloured shape on a plain ground, and sentences that are true of it."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image, ImageDraw

SIZE = 128
COLOURS = {
    "red": (220, 40, 40),
    "green": (40, 160, 60),
    "blue": (40, 80, 220),
    "yellow": (240, 210, 30),
    "purple": (150, 50, 190),
    "orange": (245, 130, 20),
}
CORNERS = {"circle": 64, "square": 4, "triangle": 3}
GROUNDS = {"white": 245, "grey": 140, "black": 20}


@dataclass(frozen=True)
class Scene:
    colour: str
    shape: str
    ground: str
    circle: tuple[int, int, int]  # x, y and radius of the circle around the shape

    @classmethod
    def random(cls, rng: np.random.Generator) -> Self:
        colour, shape, ground = (
            str(rng.choice(list(names))) for names in (COLOURS, CORNERS, GROUNDS)
        )
        radius = int(rng.integers(28, 48))
        x, y = rng.integers(radius, SIZE - radius, 2).tolist()
        return cls(colour, shape, ground, (x, y, radius))

    def draw(self) -> Image.Image:
        image = Image.new("RGB", (SIZE, SIZE), (GROUNDS[self.ground],) * 3)
        corners, fill = CORNERS[self.shape], COLOURS[self.colour]
        ImageDraw.Draw(image).regular_polygon(self.circle, corners, fill=fill)
        return image

    def captions(self) -> list[str]:
        return [
            f"one {self.colour} {self.shape} on a {self.ground} ground",
            f"a {self.ground} picture with one {self.colour} {self.shape}",
            f"the {self.shape} is {self.colour} and the ground is {self.ground}",
        ]

    def questions(self) -> list[tuple[str, str]]:
        """Return pairs of a question and its answer."""
        return [
            (f"what colour is the {self.shape}?", self.colour),
            ("what shape is this?", self.shape),
            ("what colour is the ground?", self.ground),
        ]
