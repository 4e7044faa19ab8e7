"""Scenes to features to a pretrained model, by the same calls that real data goes through."""

import csv
from pathlib import Path

import numpy as np
import yaml

from uniter.demo.scenes import SIZE, Scene
from uniter.extract import build_detector, extract
from uniter.files import atomic
from uniter.importers import import_examples
from uniter.train.config import PretrainConfig
from uniter.train.config_file import load_config
from uniter.train.evaluate import evaluate
from uniter.train.log import score_table
from uniter.train.pretrain import pretrain

SCENES = 1000
STEPS = 2000


def run_demo(folder: Path, scenes: int = SCENES, steps: int = STEPS) -> dict[str, float]:
    """Run again, it keeps what is finished. Returns the scores on held-out scenes."""
    folder = folder.resolve()
    images, features, examples = (folder / name for name in ("images", "features", "examples"))

    _announce(f"Drawing {scenes:,} captioned scenes in {images}")
    _draw_scenes(images, folder / "captions.csv", scenes)
    import_examples("captions", [folder / "captions.csv"], examples)

    _announce("Extracting region features with an ImageNet ResNet-50")
    print(extract(images, features, build_detector("grid", image_size=SIZE), batch_size=16))

    _announce("Pretraining a tiny UNITER with all six objectives")
    config = {
        "output": str(folder / "pretrain"),
        "steps": steps,
        "examples_per_step": 64,
        "model": {"preset": "tiny"},
        "optimizer": {"learning_rate": 1e-3},
        "data": {
            "scenes": {
                "examples": str(examples),
                "features": str(features),
                "mix": {"itm": 5, "mlm": 4, "mrfr": 1, "mrc": 1, "mrc_kl": 1},
            }
        },
    }
    with atomic(folder / "pretrain.yaml") as scratch:
        scratch.write_text(yaml.safe_dump(config, sort_keys=False))
    model = pretrain(load_config(PretrainConfig, folder / "pretrain.yaml"))

    _announce(f"Reloading {model} with from_pretrained, and scoring the held-out scenes")
    scores = evaluate(model, examples, features, "test")
    print(score_table(scores))
    print(
        "ITM is 0.5 by chance. MLM drops with a wrong image, because the model reads the picture."
    )
    return scores


def _draw_scenes(images: Path, table: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    with atomic(table) as scratch, scratch.open("w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["image", "caption", "split"])
        for number in range(count):
            scene, name = Scene.random(rng), f"{number:04d}.png"
            split = {0: "test", 1: "val"}.get(number % 10, "train")
            rows.writerows([name, caption, split] for caption in scene.captions())
            if not (images / name).exists():
                with atomic(images / name) as picture:
                    scene.draw().save(picture, "PNG")


def _announce(stage: str) -> None:
    print(f"\n== {stage}", flush=True)
