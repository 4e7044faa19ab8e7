"""Small real runs, for the tests of the loop and the engines."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

from uniter.cli.main import main


def pretrain(config, output, *overrides):
    """In this process. Returns the exit status."""
    return main(["pretrain", str(config), f"output={output}", *overrides])


def finetune(config, output, *overrides):
    return main(["finetune", str(config), f"output={output}", *overrides])


def launch(*arguments, ranks=2):
    """`uniter ARGUMENTS` under the real deepspeed launcher."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [str(Path(sys.executable).with_name("deepspeed")), f"--num_gpus={ranks}"]
    launcher += ["--master_addr=127.0.0.1", f"--master_port={port}", "--module", "uniter"]
    environment = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run(
        [*launcher, *map(str, arguments)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )


def launch_run(command, config, output, *overrides, ranks=2):
    result = launch(command, config, f"output={output}", *overrides, ranks=ranks)
    assert result.returncode == 0, result.stdout + result.stderr


def interrupted_copy(run, output, step):
    shutil.copytree(run, output, ignore=shutil.ignore_patterns("model"))
    for checkpoint in (output / "checkpoints").iterdir():
        if int(checkpoint.name) > step:
            shutil.rmtree(checkpoint)
    assert (output / "checkpoints" / str(step)).is_dir()
    return output


def log_lines(output, kind):
    lines = map(json.loads, (output / "log.jsonl").read_text().splitlines())
    return [line for line in lines if line["kind"] == kind]


def weights(output):
    return load_file(output / "model" / "model.safetensors")


def assert_same_run(output, expected, tolerance=1e-5):
    """Each step's losses and gradient norm, the validation scores and the final weights."""
    for kind in ("train", "validation"):
        lines, wanted = log_lines(output, kind), log_lines(expected, kind)
        for line in lines + wanted:
            for key in ("kind", "tokens_per_second", "examples_per_second"):
                line.pop(key, None)
        assert wanted
        torch.testing.assert_close(lines, wanted, rtol=10 * tolerance, atol=tolerance)
    torch.testing.assert_close(weights(output), weights(expected), rtol=0, atol=tolerance)
