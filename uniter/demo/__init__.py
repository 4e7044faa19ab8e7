"""The demo: from drawn scenes to a model that answers questions, by the calls for real data."""

import shlex
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from uniter.demo.scenes import SIZE, Scene
from uniter.extract import build_detector, extract
from uniter.files import atomic
from uniter.importers import import_examples
from uniter.inference.predictor import Predictor
from uniter.tasks.finetuning.predictions import write_csv
from uniter.train.config import FinetuneConfig, PretrainConfig, TrainConfig
from uniter.train.config_file import load_config
from uniter.train.evaluate import evaluate
from uniter.train.finetune import finetune
from uniter.train.log import score_table
from uniter.train.pretrain import pretrain

SHOWN = ("test/mlm", "test/itm")  # the objectives that the default recipe trains and can score


def run_demo(folder: Path, scene_count: int = 1000, steps: int = 400) -> dict[str, float]:
    """Run the demo, or what is left of it in `folder`, and return the scores on held-out scenes."""
    folder = folder.resolve()
    images, features = folder / "images", folder / "features"
    rng = np.random.default_rng(0)
    scenes = {f"{number:04d}.png": Scene.random(rng) for number in range(scene_count)}

    _announce(f"Drawing {scene_count:,} scenes, with captions and questions, in {folder}")
    _write_data(folder, scenes)

    _announce("Extracting region features with an ImageNet ResNet-50")
    detector = build_detector("grid", image_size=SIZE)
    print(extract(images, features, detector, batch_size=16))

    _announce("Pretraining a tiny UNITER with several objectives in one pass")
    data = {"examples": str(folder / "captions"), "features": str(features)}
    settings = {"steps": steps, "model": {"preset": "tiny", "dropout": 0}, "data": {"scenes": data}}
    pretrained = pretrain(_write_config(PretrainConfig, folder / "pretrain", settings))

    _announce(f"Reloading {pretrained} with from_pretrained, and scoring held-out scenes")
    scores = evaluate(pretrained, folder / "captions", features)
    scores = {name: score for name, score in scores.items() if name.startswith(SHOWN)}
    print(score_table(scores))
    print(
        "ITM is 0.5 by chance. MLM drops with a wrong image, because the model reads the picture."
    )

    _announce("Finetuning it to answer questions")
    data = {"examples": str(folder / "questions"), "features": str(features)}
    start = {"checkpoint": str(pretrained)}
    settings = {"task": "vqa", "steps": steps, "model": start, "data": data}
    vqa = finetune(_write_config(FinetuneConfig, folder / "vqa", settings))
    scores["vqa/accuracy"] = evaluate(vqa, folder / "questions", features)["accuracy"]
    print(f"Accuracy on held-out scenes: {scores['vqa/accuracy']:.3f}")

    name, scene = next(iter(scenes.items()))
    _announce(f"Asking about {images / name}, which shows {scene.captions()[0]}")
    question, _ = scene.questions()[0]
    [best] = Predictor.from_pretrained(vqa, detector=detector)(images / name, question, top=1)
    print(f"{question} -> {best['answer']} ({best['score']:.2f})")
    command = ["uniter", "predict", str(vqa), "--image", str(images / name), "--text", question]
    print(f"Ask another with: {shlex.join(command)}")
    return scores


def _write_data(folder: Path, scenes: dict[str, Scene]) -> None:
    captions: list[Any] = [("image", "caption", "split")]
    questions: list[Any] = [("image", "question", "answer", "split")]
    for number, (name, scene) in enumerate(scenes.items()):
        split = {0: "test", 1: "val"}.get(number % 10, "train")
        captions += [(name, caption, split) for caption in scene.captions()]
        questions += [(name, *pair, split) for pair in scene.questions()]
        if not (folder / "images" / name).exists():
            with atomic(folder / "images" / name) as scratch:
                scene.draw().save(scratch, "PNG")
    import_examples("captions", write_csv(folder / "captions.csv", captions), folder / "captions")
    import_examples("vqa", write_csv(folder / "questions.csv", questions), folder / "questions")


def _write_config[Config: TrainConfig](
    schema: type[Config], output: Path, settings: dict[str, Any]
) -> Config:
    """Write a config beside the output, for the command line to run too, and load it."""
    common = {"output": str(output), "examples_per_step": 64, "optimizer": {"learning_rate": 5e-4}}
    with atomic(output.with_suffix(".yaml")) as scratch:
        scratch.write_text(yaml.safe_dump(common | settings, sort_keys=False))
    return load_config(schema, output.with_suffix(".yaml"))


def _announce(stage: str) -> None:
    print(f"\n== {stage}", flush=True)
