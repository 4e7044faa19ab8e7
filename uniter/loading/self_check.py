"""The self-check of a model that only scores, and the parts that training's shares with it.

A check runs in a child process, since a faulty kernel can crash or hang whatever launched it. This
module is that child too. Its verdict is cached.
"""

import copy
import importlib.metadata
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor

from uniter.batch import Capacity, Layout, to_device
from uniter.data.cache import cached_file
from uniter.files import read_json, sha256, write_json
from uniter.model.config import UniterConfig
from uniter.model.encoder import Encoder
from uniter.ops.kernels import kernels_fit, norm_fits

logger = logging.getLogger(__name__)

VERDICTS = "verdicts.json"
TRIAL_SECONDS = 300  # after which a trial counts as hung. It includes compiling.
# A crash or a hang may be another program's doing, so it is remembered only for the other ranks.
CRASH_SECONDS = 600
PACKAGE = Path(__file__).parents[1]
ROUNDINGS = 4  # of half precision, by which an encoder's result may be off
# No kernel is compiled for a pack's shape, so this one stands for all that scoring makes.
SCORING_CAPACITY = Capacity(32_768, 32_768, 32_768, 1024, longest_text=512, longest_regions=200)
BLOCK_FIELDS = ("hidden_size", "num_attention_heads", "intermediate_size", "layer_norm_eps")
KERNELS_NEED = "they need an Ampere or later GPU, bf16 or fp16, heads 64 wide, and GELU"
NOT_TAKEN = "This runs without the %s: %s"

# For each trial's name, either {"seconds": of one step} or {"failure": what went wrong}.
type Verdicts = dict[str, dict[str, Any]]


class MismatchError(Exception):
    """A fast path does not compute what its reference does."""


def fits_kernels(sizes: UniterConfig, device: torch.device, dtype: torch.dtype) -> bool:
    layers = norm_fits(sizes.hidden_size) and sizes.hidden_act == "gelu"
    return sizes.has_encoder and layers and kernels_fit(device, dtype, sizes.head_size)


def kernels_can_score(config: UniterConfig, device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether the kernels fit and have passed their check. If they have failed, say why."""
    if not fits_kernels(config, device, dtype):
        return False
    sizes = {name: getattr(config, name) for name in BLOCK_FIELDS}
    job = {"sizes": sizes, "dtype": str(dtype).removeprefix("torch."), "capacity": SCORING_CAPACITY}

    def check() -> Verdicts:
        logger.info("Checking the kernels on this GPU, once for a model of this size")
        with TemporaryDirectory(prefix="uniter-self-check-") as scratch:
            write_json(Path(scratch, "job.json"), job | {"device": str(device)})
            ending, result = run_child(__name__, Path(scratch)), Path(scratch, VERDICTS)
            crash = {"kernels": {"failure": ending, "is_final": False}}
            return read_json(result) if result.exists() else crash

    verdict = cached_verdicts([*machine_facts(device, ["triton"]), job], check)["kernels"]
    if "failure" in verdict:
        logger.warning(NOT_TAKEN, "kernels", f"in the self-check, {verdict['failure']}")
    return "failure" not in verdict


def cached_verdicts(key: object, check: Callable[[], Verdicts]) -> Verdicts:
    """Return what `check` finds. Processes with the same `key` share one call."""
    attempt = 0
    while True:
        path = cached_file(
            "self-checks", (key, attempt), VERDICTS, lambda file: write_json(file, check())
        )
        verdicts = read_json(path)
        is_final = all(verdict.get("is_final", True) for verdict in verdicts.values())
        if is_final or time.time() - path.stat().st_mtime < CRASH_SECONDS:
            return verdicts
        attempt += 1


def machine_facts(
    device: torch.device, libraries: Iterable[str], sources: Iterable[Path] = ()
) -> list[object]:
    """Return the GPU, driver and code that a verdict depends on, with these beside our own."""
    driver = Path("/proc/driver/nvidia/version")
    versions = map(importlib.metadata.version, ["torch", "transformers", *libraries])
    return [
        torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        driver.read_text() if driver.exists() else None,
        [torch.version.cuda, *versions],
        sorted(sha256(file) for file in {*PACKAGE.rglob("*.py"), *sources} if file.is_file()),
    ]


def run_child(module: str, folder: Path) -> str:
    """Run a module on the job in a folder, and return how it ended."""
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    child = subprocess.run(
        [sys.executable, "-P", "-m", module, folder, str(TRIAL_SECONDS)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if child.returncode == -signal.SIGALRM:
        return f"the trial hung for {TRIAL_SECONDS} s"
    if child.returncode < 0:
        return f"the trial crashed ({signal.strsignal(-child.returncode)})"
    *_, last_line = ["no message", *child.stderr.strip().splitlines()]
    return f"the trial crashed ({last_line})"


def relative_error(values: Tensor, expected: Tensor) -> float:
    """Return the norm of the difference over that of `expected`, or NaN if either holds one."""
    values, expected = values.float(), expected.float()
    return ((values - expected).norm() / expected.norm().clamp(min=1e-30)).item()


def require(what: str, values: Tensor, expected: Tensor, tolerance: float) -> None:
    error = relative_error(values, expected)
    # A few wrong rows among thousands would hardly move the norm.
    worst = ((values - expected).abs().max() / expected.abs().max().clamp(min=1e-30)).item()
    if not (error <= tolerance and worst <= 2 * tolerance):
        raise MismatchError(f"{what} was off by {max(error, worst):.2%}")


def hardest_layout(capacity: Capacity) -> Layout:
    """Lay out the longest sequence, an empty one, the shortest, and random ones while they fit."""
    longest = np.array([capacity.longest_text, capacity.longest_regions])
    drawn = np.random.default_rng(0).integers(1, longest + 1, (capacity.sequences, 2))
    lengths = np.vstack([longest, np.array([[0, 0], [1, 0], [1, 1]]), drawn])
    lengths = lengths[lengths.sum(1).cumsum() <= max(capacity.tokens, longest.sum())]
    text, regions = lengths.T
    room = Capacity.holding(text, regions)
    room = room._replace(tokens=max(room.tokens, capacity.tokens), sequences=len(lengths) + 1)
    return Layout.of(text, regions, room)


def check_blocks(config: UniterConfig, layout: Layout, states: Tensor) -> None:
    """Compare a fused block with the library's in float32: whole, and pruned to some rows.

    Gradients are compared if they are enabled. Without them, LayerNorm's kernel is another one.
    """
    fused = Encoder(UniterConfig.from_dict(config.to_dict() | {"num_hidden_layers": 1}))
    for parameter in fused.parameters():
        # Of these sizes, attention is far from uniform and every bias matters.
        deviation = parameter.shape[1] ** -0.5 if parameter.ndim == 2 else 0.2
        parameter.data += deviation * torch.randn_like(parameter)
    fused.to(states).eval()
    reference = copy.deepcopy(fused).float()
    fused.use_kernels()

    def results(encoder: Encoder, inputs: Tensor, rows: Tensor | None) -> dict[str, Tensor]:
        leaves = {"input": inputs.detach().requires_grad_(), **dict(encoder.named_parameters())}
        output = encoder(leaves["input"], layout, rows)
        if not torch.is_grad_enabled():
            return {"output": output}
        direction = states[: len(output)].flip(0, 1).to(output.dtype)
        gradients = torch.autograd.grad(output, list(leaves.values()), direction)
        named = zip(leaves, gradients, strict=True)
        return {"output": output.detach()} | {f"gradient of {k}": v for k, v in named}

    tolerance = ROUNDINGS * torch.finfo(states.dtype).eps
    for rows in None, layout.starts:
        expected = results(reference, states.float(), rows)
        for name, values in results(fused, states, rows).items():
            require(f"a fused block's {name}", values, expected[name], tolerance)


@torch.no_grad()
def main(folder: Path, seconds: int) -> None:
    signal.alarm(seconds)  # which, unhandled, ends a process wherever it is stuck
    job, verdict = read_json(folder / "job.json"), {}
    config, capacity = UniterConfig(**job["sizes"]), Capacity(*job["capacity"])
    if (device := torch.device(job["device"])).type == "cuda":
        torch.cuda.set_device(device.index or 0)
    torch.manual_seed(0)
    states = torch.randn(capacity.tokens, config.hidden_size, device=device)
    layout = to_device(hardest_layout(capacity), device)
    try:
        check_blocks(config, layout, states.to(getattr(torch, job["dtype"])))
    except MismatchError as error:
        verdict = {"failure": str(error)}
    write_json(folder / VERDICTS, {"kernels": verdict})


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
