"""Writes a saved model's README.md, which the Hugging Face Hub shows as its card."""

import json
from pathlib import Path
from typing import Any

from uniter.extract.box_rule import BoxRule
from uniter.model.config import UniterConfig
from uniter.tasks.registry import PRETRAINING, TASKS, find_task, task_name
from uniter.tasks.task import Task

CARD = "README.md"
GENERATED = "<!-- Written by uniter. Delete this line, and push_to_hub leaves this card alone. -->"
MAX_LABELS_SHOWN = 100


def write_card(folder: Path, config: UniterConfig, source: str = "MODEL") -> None:
    """Write the card into `folder`, with an example that loads the model from `source`."""
    name = task_name(config)
    task = find_task(name) if name in (*TASKS, PRETRAINING) else Task
    tag = f"pipeline_tag: {task.pipeline_tag}\n" if task.pipeline_tag else ""
    call = f"predictor = Predictor.from_pretrained({json.dumps(source)})\n"
    call += f"print(predictor({_arguments(config, task.example_call)}))"
    parts = [
        f"---\nlibrary_name: uniter\n{tag}tags:\n- uniter\n---",
        GENERATED,
        f"# UNITER for {task.title}",
        "## Use",
        "With the Python package `uniter-vl`. `uniter predict` does the same from a shell.",
        f"```python\nfrom uniter import Predictor\n\n{call}\n```",
        "## Model",
        _json_block(_facts(config, name)),
    ]
    if config.has_encoder:
        parts.append("It needs region features from this detector. Others give wrong answers.")
    if "probe" in (config.task or {}):
        parts.append("Its config lists the words and word pairs that recur in its training texts.")
    if name != PRETRAINING and (labels := config.labels)[0] != "LABEL_0":
        shown = f"The first {MAX_LABELS_SHOWN} of " if len(labels) > MAX_LABELS_SHOWN else ""
        parts += ["## Labels", f"{shown}{len(labels):,}:", _json_block(labels[:MAX_LABELS_SHOWN])]
    (folder / CARD).write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def _arguments(config: UniterConfig, example_call: str) -> str:
    arguments = [example_call] if config.has_encoder else []
    if None in map(BoxRule.from_settings, config.box_settings or ()) and config.has_encoder:
        arguments.append("boxes=[[10, 20, 200, 300], [150, 40, 320, 240]]")
    if config.has_encoder and config.default_text:
        arguments = ['"photo.jpg"', *arguments[1:]]
    if config.vector_names:
        named = ", ".join(f"{json.dumps(name)}: [...]" for name in config.vector_names)
        arguments.append(f"vectors={{{named}}}")
    return ", ".join(arguments)


def _facts(config: UniterConfig, task: str) -> dict[str, Any]:
    facts: dict[str, Any] = {"task": task}
    if config.fusion:
        widths = {v["name"]: len(v["mean"]) for v in config.fusion.get("vectors", [])}
        facts |= {"fusion": config.fusion["name"], "vector_widths": widths}
    if config.has_encoder:
        fields = ("num_hidden_layers", "hidden_size", "detector", "box_settings")
        facts |= {name: getattr(config, name) for name in fields}
    return facts | ({"text_towers": config.text_towers} if config.text_towers else {})


def _json_block(value: Any) -> str:
    """Return a code block that no name can end, as JSON quotes each string on one line."""
    return f"```json\n{json.dumps(value, indent=2, ensure_ascii=False)}\n```"
