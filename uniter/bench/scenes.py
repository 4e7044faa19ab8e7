"""Generated scenes as ready region features, with captions that a model can learn to match."""

from pathlib import Path
from typing import Any

import numpy as np

from uniter.data.examples import write_examples
from uniter.data.store import Manifest, Regions, StoreWriter

THINGS = (
    "dog man woman boy girl ball car tree bike cat horse bird boat chair table house bag hat flag "
    "bus train truck door window book box cup bottle lamp clock kite fence bench rock flower cow "
    "sheep duck tent bridge tower sign shoe coat drum guitar wheel basket"
).split()
COLOURS = "black white red blue brown green yellow grey pink orange purple golden".split()
PLACES = "street park beach field garden yard forest market river snow kitchen desert".split()
TEMPLATES = (
    "a {0} and a {1} in the {place}",
    "there is a {0} next to a {1} and a {2}",
    "the {place} with a {0} , a {1} and a {2}",
    "a {0} near a {1}",
)
OBJECTS, REGIONS, WIDTH, CAPTIONS = 4, 12, 256, 5
NOISE = 1.5  # beside three signals of deviation 1, so that no single region settles anything


def generate_scenes(folder: Path, count: int) -> None:
    """Write `examples` and `features` in `folder`, with a tenth of the scenes as `val`.

    A scene is a few coloured things in a place. A region's feature is the sum of a random vector
    for each of the three, and noise. As in photos, some things are far commoner than others.
    """
    rng = np.random.default_rng(0)
    vocabularies = THINGS, COLOURS, PLACES
    vectors = [rng.normal(size=(len(words), WIDTH)) for words in vocabularies]
    manifest = Manifest(
        detector={"name": "generated"}, feature_size=WIDTH, num_classes=len(THINGS) + 1
    )
    examples: list[dict[str, Any]] = []
    with StoreWriter(folder / "features", manifest) as store:
        for scene in range(count):
            things, colours, places = (_zipf(len(words), rng) for words in vocabularies)
            places[:] = places[0]
            shown = rng.integers(OBJECTS, size=REGIONS)
            signals = (
                v[ids[shown]] for v, ids in zip(vectors, (things, colours, places), strict=True)
            )
            features = sum(signals, rng.normal(0, NOISE, (REGIONS, WIDTH)))
            boxes = np.sort(rng.random((REGIONS, 2, 2)), axis=1).reshape(REGIONS, 4)
            labels = np.eye(manifest.num_classes)[things[shown] + 1]
            store.add(str(scene), Regions(features, boxes, np.ones(REGIONS), labels))

            names = [f"{COLOURS[c]} {THINGS[t]}" for c, t in zip(colours, things, strict=True)]
            for template in rng.choice(TEMPLATES, CAPTIONS):
                text = template.format(*rng.permutation(names), place=PLACES[places[0]])
                split = "train" if scene % 10 else "val"
                examples.append(
                    {"id": str(len(examples)), "text": text, "images": [str(scene)], "split": split}
                )
    write_examples(folder / "examples", examples, {})


def _zipf(choices: int, rng: np.random.Generator) -> np.ndarray:
    """Draw [OBJECTS] numbers, of which the smaller are the likelier."""
    weights = 1 / np.arange(1, choices + 1)
    return rng.choice(choices, OBJECTS, p=weights / weights.sum())
