"""Small real runs, for the tests of the loop and the engines."""

import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager

import psutil
import torch
from safetensors.torch import load_file

from uniter.cli.main import main


def pretrain(config, output, *overrides):
    """In this process. Returns the exit status."""
    return main(["pretrain", str(config), f"output={output}", *overrides])


def finetune(config, output, *overrides):
    return main(["finetune", str(config), f"output={output}", *overrides])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def start_launcher(launcher, *arguments, ranks=2, program=("--module", "uniter")):
    """`uniter ARGUMENTS` under the real `deepspeed` or `torchrun`. Leaves nothing running."""
    count = {"deepspeed": "--num_gpus", "torchrun": "--nproc_per_node"}[launcher]
    module = {"deepspeed": "deepspeed.launcher.runner", "torchrun": "torch.distributed.run"}
    command = [sys.executable, "-m", module[launcher], f"{count}={ranks}"]
    command += ["--master_addr=127.0.0.1", f"--master_port={free_port()}", *program]
    with subprocess.Popen(
        list(map(str, [*command, *arguments])),
        env=os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.kill()
                process.kill()


def launch(*arguments, ranks=2, launcher="deepspeed", **options):
    with start_launcher(launcher, *arguments, ranks=ranks, **options) as process:
        out, err = process.communicate(timeout=300)
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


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
