"""The curves in a run's `log.jsonl`. Nothing here imports torch."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from uniter.errors import UniterError

LOG = "log.jsonl"
KNOWN = pa.schema({"step": pa.int64(), "kind": pa.string()})


class Curve(NamedTuple):
    """`kind` is "train" or "validation". `steps` and `values` are [points], and finite."""

    kind: str
    name: str
    steps: np.ndarray
    values: np.ndarray


def find_log(run: Path) -> Path:
    """`run` is a run's folder, or its log."""
    path = run / LOG if run.is_dir() else run
    if not path.is_file():
        inside = sorted(each.parent for each in run.glob(f"*/{LOG}"))
        remedy = f"Did you mean {inside[0]}?" if inside else "Name a run's `output` folder."
        raise UniterError(f"{path} does not exist. {remedy}")
    return path


def read_curves(path: Path) -> list[Curve]:
    """A last line without its end is still being written, and is left for next time."""
    data = path.read_bytes()
    for constant in (b"NaN", b"Infinity", b"-Infinity"):  # Python writes them, but JSON has none
        data = data.replace(b'": ' + constant, b'": null')
    whole = pa.py_buffer(data).slice(0, data.rfind(b"\n") + 1)
    if not whole.size:
        return []
    try:
        options = pyarrow.json.ParseOptions(explicit_schema=KNOWN)
        table = pyarrow.json.read_json(pa.BufferReader(whole), parse_options=options)
        if table["step"].null_count or table["kind"].null_count:
            raise ValueError("a line has no step or no kind")
        curves = []
        for kind in pc.unique(table["kind"]).to_pylist():
            rows = np.asarray(pc.equal(table["kind"], kind))
            steps = table["step"].to_numpy()[rows]
            for name in table.column_names[len(KNOWN) :]:
                values = table[name].cast(pa.float64(), safe=False).to_numpy()[rows]
                if (is_finite := np.isfinite(values)).any():
                    curves.append(Curve(kind, name, steps[is_finite], values[is_finite]))
    except (ValueError, pa.ArrowException) as error:
        lines = enumerate(whole.to_pybytes().splitlines(), 1)
        number = next((n for n, line in lines if line.strip() and not _is_entry(line)), None)
        place = f"Line {number} of {path}" if number else f"{path} ({error})"
        raise UniterError(
            f"{place} does not hold a step, a kind and numbers. Remove or repair it."
        ) from error
    return curves


def _is_entry(line: bytes) -> bool:
    try:
        fields = json.loads(line)
    except ValueError:
        return False
    return (
        isinstance(fields, dict)
        and isinstance(fields.pop("kind", None), str)
        and isinstance(fields.get("step"), int)
        and all(isinstance(value, int | float | None) for value in fields.values())
    )


def thin(curve: Curve, most: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """For at most `most` groups of neighbours: the mean step, and the mean, low and high value."""
    count = len(curve.steps)
    starts = np.linspace(0, count, min(most, count), endpoint=False).astype(np.int64)
    sizes = np.diff(starts, append=count)
    steps, means = (np.add.reduceat(each, starts) / sizes for each in (curve.steps, curve.values))
    lows, highs = (how.reduceat(curve.values, starts) for how in (np.minimum, np.maximum))
    return steps, means, lows, highs
