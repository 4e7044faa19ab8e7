"""The generated files on which commands and Python calls are timed."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from PIL import Image
from safetensors.torch import save_file
from torchvision.models import resnet50

from uniter.bench.generated import CAPTIONS_PER_IMAGE, generate
from uniter.files import write_json
from uniter.tasks.finetuning.predictions import write_csv

# So small that what surrounds the model shows.
MODEL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


@dataclass(frozen=True)
class Size:
    """`model` is a preset, for the calls whose time depends on the model's size."""

    images: int
    photos: int
    steps: int
    batch: int
    model: str

    def derived(self) -> dict[str, Any]:
        words = min(self.images, 60)
        return {
            "examples": self.images * CAPTIONS_PER_IMAGE,
            "held_out": self.held_out_images * CAPTIONS_PER_IMAGE,
            "rows": 100 * self.images,
            "recombined": words,
            "words": words,
            "text": " ".join(f"w{number}" for number in range(words)),
        }

    @property
    def held_out_images(self) -> int:
        return max(self.images // 5, 2)


def write_inputs(folder: Path, size: Size) -> None:
    """The detector's random weights go beside `folder`, for all sizes to share."""
    generate(folder, size.images, validation_images=size.held_out_images)
    if not (weights := folder.with_name("resnet.safetensors")).exists():
        save_file(resnet50(zero_init_residual=True).state_dict(), weights)

    (folder / "photos").mkdir()
    rng = np.random.default_rng(0)
    for number in range(size.photos):
        blotches = Image.fromarray(rng.integers(256, size=(60, 80, 3), dtype=np.uint8))
        blotches.resize((640, 480)).save(folder / "photos" / f"{number}.jpg")

    for name, count in {"rows.csv": "rows", "questions.csv": "examples"}.items():
        numbers = range(size.derived()[count])
        rows = [(f"{n % size.images}.jpg", f"w{n % 97} w{n % 89}", f"a{n % 7}") for n in numbers]
        write_csv(folder / name, [("image", "question", "answer"), *rows])

    write_json(folder / "model.json", MODEL | {"intermediate_size": 64})
    model = {"preset": "model.json", "from_scratch": True, "tokenizer": "tokenizer"}
    run = {"model": model, "examples_per_step": 8, "precision": "fp32", "compile": False}
    (folder / "run.yaml").write_text(yaml.safe_dump(run | {"log_every": 1}))
