"""Trains several fusions on one task, each with several seeds, and scores them on one split."""

import logging
from collections.abc import Sequence
from pathlib import Path

from uniter.data.examples import ExampleTable
from uniter.data.vectors import vector_names
from uniter.errors import UniterError
from uniter.files import read_json, write_json
from uniter.fusion import FUSIONS
from uniter.tasks.finetuning.fusion_head import FusionSettings
from uniter.train.config import FinetuneConfig
from uniter.train.evaluate import evaluate
from uniter.train.finetune import finetune

logger = logging.getLogger(__name__)

PLAIN = "plain"

# Variant -> score -> its value for each seed.
Comparison = dict[str, dict[str, list[float]]]


def compare(
    config: FinetuneConfig, fusions: Sequence[str] = (), seeds: int = 3, split: str = "test"
) -> Comparison:
    """Train and score each run in `OUTPUT/<variant>/<seed>`, and keep those that are finished.

    Args:
        fusions: names, or "plain" for the task's own head. "single" stands for each modality alone.
            The default is all.
    """
    if seeds < 1:
        raise UniterError("Give at least one seed.")
    if config.probe:
        raise UniterError("A probe reads all modalities, so it hides the fusions. Set probe=null.")
    results: Comparison = {}
    for variant, fusion in _variants(config, fusions).items():
        for seed in range(config.seed, config.seed + seeds):
            output = config.output / variant.replace("/", "-") / str(seed)
            logger.info("Training %s with seed %d", variant, seed)
            run = config.model_copy(update={"output": output, "seed": seed, "fusion": fusion})
            for name, value in _scores(run, finetune(run), split).items():
                results.setdefault(variant, {}).setdefault(name, []).append(value)
    write_json(config.output / f"comparison-{split}.json", results)
    return results


def _variants(config: FinetuneConfig, names: Sequence[str]) -> dict[str, FusionSettings | None]:
    """Return each variant's fusion, with the inputs and the width of `config.fusion`."""
    base = config.fusion or FusionSettings(name=PLAIN)
    if config.has_features:
        inputs = [*config.task_class().model_class.modalities, *(base.vectors or [])]
    else:
        inputs = base.vectors or vector_names(ExampleTable(config.data.examples))
    choices = [*[PLAIN] * config.has_features, *FUSIONS]
    variants: dict[str, FusionSettings | None] = {}
    for name in names or choices:
        if name not in choices:
            raise UniterError(f"There is no fusion {name!r} here. Use {', '.join(choices)}.")
        if name == "single":
            for number, modality in enumerate(inputs):
                alone = {"name": name, "states": "separate", "options": {"modality": number}}
                variants[f"{modality} alone"] = base.model_copy(update=alone)
        else:
            method = {"name": name, "options": base.options if name == base.name else {}}
            variants[name] = None if name == PLAIN else base.model_copy(update=method)
    return variants


def _scores(run: FinetuneConfig, model: Path, split: str) -> dict[str, float]:
    out = run.output / f"scores-{split}"
    if (out / "scores.json").is_file():
        return read_json(out / "scores.json")
    data = run.data.examples, run.data.features
    return evaluate(model, *data, split, precision=run.precision, out=out)
