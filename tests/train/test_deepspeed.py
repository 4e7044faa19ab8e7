"""Two ranks under each ZeRO stage, and accumulation, against one process with one pack."""

import json
import os

import pytest
import torch

from tests.forks import finish, fork_run
from tests.runs import (
    assert_same_run,
    interrupted_copy,
    launch,
    log_lines,
    pretrain,
    weights,
)
from uniter import UniterForPreTraining

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="starts two ranks on the CPU")

SEVERAL_PACKS = "tokens_per_pack=60"
EVERY_STAGE = """
import sys
from pathlib import Path

from uniter.cli.main import main

for zero in "zero1", "zero2", "zero3":
    output = Path(__file__).with_name(zero)
    assert main([*sys.argv[1:], f"deepspeed={zero}", f"output={output}"]) == 0
"""


@pytest.fixture(scope="module")
def one_process(small_config, tmp_path_factory):
    output = tmp_path_factory.mktemp("one_process")
    assert pretrain(small_config, output, "save_every=5") == 0
    return output


def assert_plain_export(run, one_process):
    """Assert that a run has the files of one without DeepSpeed, with whole float32 tensors."""
    for folder in ("model", "checkpoints/10"):
        files, wanted = ({p.name for p in (root / folder).iterdir()} for root in (run, one_process))
        assert files == wanted
        assert {name.split(".")[-1] for name in files} <= {"json", "md", "safetensors"}
    model = UniterForPreTraining.from_pretrained(run / "model")
    torch.testing.assert_close(dict(model.named_parameters()), weights(run), rtol=0, atol=0)


def test_the_reference_run_covers_every_objective_and_clips(one_process):
    lines = log_lines(one_process, "train")
    losses = {key.split("/")[1] for line in lines for key in line if key.endswith("/loss")}
    assert losses == {"mlm", "mrfr", "mrc", "mrc_kl", "itm", "wra"}
    norms = [line["gradient_norm"] for line in lines]
    assert min(norms) < 1 < max(norms)


def test_accumulation(small_config, one_process, tmp_path):
    assert pretrain(small_config, tmp_path, SEVERAL_PACKS) == 0
    assert_same_run(tmp_path, one_process)


def test_two_ranks_with_accumulation_under_the_launcher(small_config, one_process, tmp_path):
    """One launch serves every stage, as starting takes far longer than training."""
    (script := tmp_path / "stages.py").write_text(EVERY_STAGE)
    result = launch("pretrain", small_config, SEVERAL_PACKS, "save_every=5", program=[script])
    assert result.returncode == 0, result.stdout + result.stderr

    for stage in 1, 2, 3:
        run = tmp_path / f"zero{stage}"
        record = json.loads((run / "run.json").read_text())
        assert (record["engine"], record["world_size"]) == ("deepspeed", 2)
        assert record["zero_stage"] == stage
        assert_same_run(run, one_process)
        assert_plain_export(run, one_process)

        resumed = interrupted_copy(run, tmp_path / f"resumed{stage}", step=5)
        assert pretrain(small_config, resumed) == 0
        assert_same_run(resumed, one_process)


@pytest.mark.parametrize("stage", [1, 3])
def test_two_ranks_resume_from_one_process(small_config, one_process, tmp_path, stage):
    resumed = interrupted_copy(one_process, tmp_path / "resumed", step=5)
    finish("pretrain", small_config, resumed, f"deepspeed=zero{stage}", ranks=2)
    assert_same_run(resumed, one_process)


@pytest.mark.parametrize("stage", [2, 3])
def test_offload_saves_and_resumes(small_config, one_process, tmp_path, stage):
    """With activation checkpointing, and from the checkpoint before a damaged one."""
    settings = [f"deepspeed=zero{stage}-offload", "activation_checkpointing=true"]
    settings += [SEVERAL_PACKS, "save_every=5"]
    run = finish("pretrain", small_config, tmp_path / "run", *settings, ranks=2)
    assert_same_run(run, one_process)
    assert_plain_export(run, one_process)

    resumed = interrupted_copy(run, tmp_path / "resumed", step=10)
    os.truncate(resumed / "checkpoints" / "10" / "model.safetensors", 100)
    statuses, messages = fork_run("pretrain", small_config, resumed, *settings, ranks=2)
    assert statuses == [0, 0] and f"Resuming from {resumed}/checkpoints/5" in messages[0]
    assert_same_run(resumed, run, tolerance=0)


@pytest.mark.parametrize("stage", [2, 3])
def test_bf16_with_a_rank_left_without_examples(small_config, tmp_path, stage):
    settings = ["precision=bf16", "examples_per_step=1", "optimizer.learning_rate=1e-5"]
    assert pretrain(small_config, tmp_path / "plain", *settings) == 0
    settings.append(f"deepspeed=zero{stage}")
    finish("pretrain", small_config, tmp_path / "zero", *settings, ranks=2)
    plain, zero = (
        [line["gradient_norm"] for line in log_lines(tmp_path / name, "train")]
        for name in ("plain", "zero")
    )
    assert zero == pytest.approx(plain, rel=0.03)
    # Far below bf16's resolution: this holds only if the masters kept all their bits.
    torch.testing.assert_close(
        weights(tmp_path / "zero"), weights(tmp_path / "plain"), rtol=0, atol=2e-5
    )
