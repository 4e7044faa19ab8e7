"""Generated scenes: two coloured shapes on a plain ground, and sentences that are true of them."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from PIL import Image, ImageDraw

SIZE = 128
COLOURS = {
    "red": (220, 40, 40),
    "green": (40, 160, 60),
    "blue": (40, 80, 220),
    "yellow": (240, 210, 30),
    "purple": (150, 50, 190),
    "black": (25, 25, 25),
}
CORNERS = {"circle": 64, "square": 4, "triangle": 3}


class Thing(NamedTuple):
    colour: str
    shape: str
    x: int
    y: int
    radius: int

    def __str__(self) -> str:
        return f"{self.colour} {self.shape}"


@dataclass(frozen=True)
class Scene:
    left: Thing
    right: Thing
    ground: int

    @classmethod
    def random(cls, rng: np.random.Generator) -> Self:
        """The two things differ in both colour and shape, so either names one of them."""
        colours, shapes = (rng.permutation(list(names)).tolist() for names in (COLOURS, CORNERS))
        left, right = (
            Thing(colour, shape, *rng.integers([x - 4, 36, 22], [x + 4, SIZE - 36, 30]).tolist())
            for colour, shape, x in zip(colours, shapes, (SIZE // 4, 3 * SIZE // 4), strict=False)
        )
        return cls(left, right, ground=int(rng.integers(215, 256)))

    def draw(self) -> Image.Image:
        image = Image.new("RGB", (SIZE, SIZE), (self.ground,) * 3)
        for thing in (self.left, self.right):
            circle, corners = (thing.x, thing.y, thing.radius), CORNERS[thing.shape]
            ImageDraw.Draw(image).regular_polygon(circle, corners, fill=COLOURS[thing.colour])
        return image

    def captions(self) -> list[str]:
        return [
            f"a {self.left} left of a {self.right}",
            f"a {self.right} right of a {self.left}",
            f"a {self.left} on the left",
            f"a {self.right} on the right",
        ]

    def questions(self) -> list[tuple[str, str]]:
        """With their answers."""
        return [
            (f"what {what} is the thing on the {side}?", getattr(thing, what))
            for side, thing in (("left", self.left), ("right", self.right))
            for what in ("colour", "shape")
        ]
