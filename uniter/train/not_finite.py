"""The error for a step whose loss or gradient is not finite."""

import json
from pathlib import Path
from typing import Any

from uniter.errors import UniterError
from uniter.files import atomic
from uniter.train.engine import World

LIST = "not-finite.jsonl"
SHOWN = 8


def not_finite(
    world: World, folder: Path, number: int, source: str, names: list[dict[str, Any]]
) -> UniterError:
    """Also lists the step's sequences in `folder`. All ranks must call this together."""
    if world.is_main:
        with atomic(folder / LIST) as scratch:
            lines = (json.dumps({"step": number} | name) + "\n" for name in names)
            scratch.write_text("".join(lines))
    world.barrier()
    ids = list(dict.fromkeys(repr(name["id"]) for name in names))
    more = f" and {len(ids) - SHOWN} more" if len(ids) > SHOWN else ""
    precision = ", or use precision=bf16 or fp32" if world.precision == "fp16" else ""
    return UniterError(
        f"Step {number}, on {source}, gave a loss or gradient that is not finite. It changed no "
        f"weight, and nothing has been saved since. Its examples are {', '.join(ids[:SHOWN])}"
        f"{more}: {folder / LIST} lists them with their images. Look for bad data with "
        f"`uniter check`, or lower optimizer.learning_rate{precision}."
    )
