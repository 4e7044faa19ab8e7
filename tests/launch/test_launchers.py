"""Real runs of two ranks, by each way of starting them but Slurm."""

import json
import shlex
import sys
from pathlib import Path

import pytest

from tests.launch.scripts import (
    LAUNCH,
    assert_two_ranks_reproduce,
    executable,
    finish,
    on_the_cpu,
    python_command,
)
from tests.runs import free_port, log_lines, pretrain
from uniter.data.plan import ROUND

pytestmark = [pytest.mark.slow, on_the_cpu]

TOOLS = Path(sys.executable).parent
LAUNCHERS = {
    "torchrun": "torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}",
    "accelerate": "accelerate launch --use_deepspeed --num_processes 2 "
    "--main_process_ip 127.0.0.1 --main_process_port {port}",
}


@pytest.mark.parametrize("name", LAUNCHERS)
def test_other_launchers(start, small_config, unbroken, tmp_path, monkeypatch, name):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    tool, *options = LAUNCHERS[name].format(port=free_port()).split()
    command = ["--module", "uniter", "pretrain", small_config, f"output={tmp_path}"]
    finish(start(TOOLS / tool, *options, *command), 0)
    assert_two_ranks_reproduce(tmp_path, unbroken)


def test_two_machines_by_hostfile(start, machines, small_config, unbroken, tmp_path, monkeypatch):
    logins = "".join(f'{m.name}) exec env -i {shlex.join(m.enter)} "$2" "$3";; ' for m in machines)
    monkeypatch.setenv("SSH", executable(tmp_path / "ssh", f"case $1 in {logins}esac"))
    (tmp_path / "hosts").write_text("left slots=1\nright slots=1\n")
    output = tmp_path / "it's $mine; really"
    command = ["pretrain", small_config, f"output={output}"]
    finish(start(LAUNCH / "hostfile.sh", tmp_path / "hosts", *command), 0)
    assert_two_ranks_reproduce(output, unbroken)
    model_bytes = (output / "model" / "model.safetensors").stat().st_size
    assert min(machine.bytes_received() for machine in machines) > 6 * model_bytes


def test_two_ranks_share_one_shard(start, small_data, small_config, tmp_path, monkeypatch):
    assert len(list((small_data / "features").glob("*.tar"))) == 1
    monkeypatch.setenv("PYTHON", python_command(tmp_path, "spy.py"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("MASTER_PORT", str(free_port()))
    monkeypatch.chdir(tmp_path)
    # 160 of the table's 165 training examples, which is as near to one epoch as whole rounds get.
    settings = [f"steps={ROUND}", "examples_per_step=5", "data.small.mix={itm: 1}"]
    finish(start(LAUNCH / "node.sh", 2, "pretrain", small_config, "output=run", *settings), 0)

    first, second = (json.loads(Path(f"{rank}.json").read_text()) for rank in range(2))
    assert len(first) + len(second) == len(set(first + second)) == 5 * ROUND
    assert min(len(first), len(second)) >= 2 * ROUND


@pytest.mark.parametrize("size", ["base", "large"])
@pytest.mark.parametrize("data", ["in-domain", "all-data"])
def test_the_papers_presets_run_by_name(small_data, tmp_path, monkeypatch, data, size):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    for name in ("coco", "vg", "cc", "sbu"):
        Path("data", name).symlink_to(small_data)
    model = {"preset": "tiny", "from_scratch": True, "tokenizer": str(small_data / "tokenizer")}
    small = ["steps=2", "examples_per_step=4", "precision=fp32", f"model={json.dumps(model)}"]
    assert pretrain(f"{data}-{size}", "run", *small) == 0
    assert log_lines(Path("run"), "train")[-1]["step"] == 2
