import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("start", [["-m", "uniter"], [Path(sys.executable).with_name("uniter")]])
def test_help_loads_no_heavy_library(start):
    command = [sys.executable, "-X", "importtime", *start, "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "pretrain" in result.stdout and "uniter.cli.main" in result.stderr
    assert "torch" not in result.stderr and "pyarrow" not in result.stderr


def test_an_error_is_a_message_without_a_traceback(tmp_path):
    command = [
        sys.executable,
        ROOT / "pretrain" / "run.py",
        "--local_rank=0",
        "flickr8k",
        "stepz=1",
    ]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 1
    assert "Did you mean 'steps'" in result.stderr and "Traceback" not in result.stderr
    assert not list(tmp_path.iterdir())


def test_the_worked_example_trains_its_own_task_and_fusion(problems, tmp_path):
    problems.config("counting")
    folder = problems.folder
    model = (
        f"model={{preset: {folder}/model.json, from_scratch: true, tokenizer: {folder}/tokenizer}}"
    )
    arguments = [folder / "counting", folder / "features", tmp_path, model, "steps=150"]
    arguments += ["examples_per_step=32", "optimizer.learning_rate=1e-3", "precision=fp32"]
    command = [sys.executable, ROOT / "finetune" / "custom.py", *arguments]
    # No git on the path, and no repository around: neither may matter.
    environment = os.environ | {"PATH": str(tmp_path)}
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=environment)
    assert result.returncode == 0, result.stderr
    assert ast.literal_eval(result.stdout.splitlines()[-1])["correlation"] > 0.9


def test_a_good_command_leaves_nothing_on_stderr_at_exit(small_config):
    """Frozen or leaked objects make Triton's bindings print there, after the command has ended."""
    script = "import sys, triton.compiler; from uniter.cli.main import main; status = main()"
    script += "; print('ended', file=sys.stderr); sys.exit(status)"
    command = [sys.executable, "-c", script, "check", small_config, "output=unused"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0 and result.stderr.endswith("ended\n"), result.stderr
