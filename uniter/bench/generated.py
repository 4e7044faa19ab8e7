"""Writing real stores, tables and photos with random contents, at the sizes of the paper's data."""

from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

import numpy as np
import pyarrow as pa
from PIL import Image
from transformers import BertTokenizer

from uniter.data.examples import write_examples
from uniter.data.store import Manifest, Regions, StoreWriter

SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
VOCAB_SIZE = 28_996  # as in BERT
ANSWERS = 3129  # as in VQA v2
CAPTIONS_PER_IMAGE = 5


@dataclass(frozen=True)
class Lengths:
    """A gamma distribution of lengths, shifted to start at `minimum` and cut off at `maximum`."""

    minimum: int
    mean: float
    deviation: float
    maximum: int

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        excess = self.mean - self.minimum
        values = rng.gamma((excess / self.deviation) ** 2, self.deviation**2 / excess, count)
        return (self.minimum + values.round()).clip(max=self.maximum).astype(int)


TEXT_TOKENS = Lengths(minimum=6, mean=14, deviation=5, maximum=62)  # with CLS and SEP
REGIONS = Lengths(minimum=10, mean=36, deviation=17, maximum=100)
LENGTHS = {
    "paper": (TEXT_TOKENS, REGIONS),
    "short": (TEXT_TOKENS, Lengths(10, 12, 2, 20)),
    "long": (Lengths(20, 45, 10, 62), Lengths(36, 75, 15, 100)),
}


def generate(
    folder: Path,
    images: int,
    vocab_size: int = VOCAB_SIZE,
    feature_size: int = 2048,
    num_classes: int = 1601,
    regions: Lengths = REGIONS,
    validation_images: int = 0,
    text: Lengths = TEXT_TOKENS,
    captions_per_image: int = CAPTIONS_PER_IMAGE,
) -> None:
    """Write `examples`, `features` and `tokenizer` in `folder`."""
    rng = np.random.default_rng(0)
    words = [f"w{i}" for i in range(vocab_size - len(SPECIAL_TOKENS))]
    vocabulary = {word: i for i, word in enumerate(SPECIAL_TOKENS + words)}
    BertTokenizer(vocab=vocabulary).save_pretrained(folder / "tokenizer")

    manifest = Manifest(
        detector={"name": "generated"}, feature_size=feature_size, num_classes=num_classes
    )
    # Images take their regions from one pool, which is quicker than drawing them all.
    pool = 10 * regions.maximum
    features = rng.exponential(0.5, (pool, feature_size)).astype(np.float16)
    soft_labels = rng.dirichlet(np.full(num_classes, 0.05), pool).astype(np.float16)
    with StoreWriter(folder / "features", manifest) as store:
        for image, count in enumerate(regions.draw(images, rng)):
            rows = rng.choice(pool, count, replace=False)
            boxes = np.sort(rng.random((count, 2, 2)), axis=1).reshape(count, 4)
            labels = soft_labels[rows] if num_classes else None
            store.add(f"{image}.jpg", Regions(features[rows], boxes, rng.random(count), labels))

    examples = (
        {
            "id": str(number),
            "text": " ".join(words[i] for i in rng.integers(len(words), size=length - 2)),
            "images": [f"{number % images}.jpg"],
            "answers": [f"a{number % ANSWERS}"],
            "split": "val" if number % images < validation_images else "train",
        }
        for number, length in enumerate(text.draw(images * captions_per_image, rng))
    )
    write_examples(folder / "examples", examples, {"answers": pa.list_(pa.string())})


def generate_photos(folder: Path, count: int, sizes: list[tuple[int, int]], quality: int) -> None:
    """Write JPEGs of coloured blotches, which take each of `sizes` (width, height) in turn."""
    folder.mkdir()
    rng = np.random.default_rng(0)
    for number, size in zip(range(count), cycle(sizes)):
        blotches = Image.fromarray(rng.integers(256, size=(60, 80, 3), dtype=np.uint8))
        blotches.resize(size).save(folder / f"{number}.jpg", quality=quality)
