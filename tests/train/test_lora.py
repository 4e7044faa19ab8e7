"""`model.lora`, against PEFT and torch's AdamW used directly."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import BertConfig, BertModel

from tests.forks import finish, on_cpu
from tests.runs import assert_same_run, finetune, interrupted_copy, pretrain, weights
from uniter import UniterForVisualQuestionAnswering
from uniter.files import read_json
from uniter.train import fast_paths
from uniter.train.config import FinetuneConfig
from uniter.train.config_file import load_config
from uniter.train.engine import World
from uniter.train.finetune import build_finetuning
from uniter.train.loop import schedule

peft = pytest.importorskip("peft")
pytestmark = on_cpu

TARGETS = r"uniter\.encoder\..*(qkv|intermediate|dense)"


@pytest.fixture(scope="module")
def settings(problems, tmp_path_factory):
    """Four steps from a random BERT, which has no region embeddings."""
    bert = tmp_path_factory.mktemp("bert")
    torch.manual_seed(0)
    BertModel(BertConfig(**read_json(problems.folder / "model.json"))).save_pretrained(bert)
    start = ["model.from_scratch=false", f"model.checkpoint={bert}"]
    steps = ["steps=4", "save_every=2", "log_every=1", "optimizer.eps=1e-4"]
    return [*start, *steps, "model.lora=true", "model.lora.rank=4"]


@pytest.fixture(scope="module")
def run(problems, settings, tmp_path_factory):
    output = tmp_path_factory.mktemp("lora")
    assert finetune(problems.config("vqa"), output, *settings) == 0
    return output


def test_a_run_is_that_of_peft_used_directly(problems, settings, run, tmp_path):
    overrides = [*settings, "model.lora=false", f"output={tmp_path}"]
    config = load_config(FinetuneConfig, problems.config("vqa"), overrides)
    model, _, plan = build_finetuning(config, World("fp32"))
    model.new_modules = frozenset()  # or PEFT would train copies of them, under other names
    new = ["uniter.img_embeddings", "vqa_output"]
    adapted = peft.get_peft_model(
        model, peft.LoraConfig(r=4, lora_alpha=16, target_modules=TARGETS)
    )
    for name in new:
        model.get_submodule(name).requires_grad_()
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    groups = [
        {"params": [p for p in trained.values() if (p.ndim > 1) == decays], "weight_decay": decay}
        for decays, decay in ((True, 0.01), (False, 0))
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.98), eps=1e-4)
    for number in range(4):
        step = plan.step(number)
        for group in optimizer.param_groups:
            group["lr"] = schedule(config, number + 1)[0]
        optimizer.zero_grad()
        loss = sum(model.pack_losses(pack)["vqa"] for pack in step.packs)
        (loss * step.weights["vqa"] / step.targets["vqa"]).backward()
        torch.nn.utils.clip_grad_norm_(trained.values(), 1)
        optimizer.step()

    moments = load_file(run / "checkpoints" / "4" / "optimizer.safetensors")
    assert {name.partition("/")[2] for name in moments} == trained.keys()
    assert all(p.abs().max() > 1e-3 for name, p in trained.items() if "lora_B" in name)
    expected = adapted.merge_and_unload().state_dict()
    for folder in "model", "checkpoints/4":
        loaded = UniterForVisualQuestionAnswering.from_pretrained(run / folder)
        torch.testing.assert_close(loaded.state_dict(), expected, rtol=0, atol=1e-5)


def test_pretraining_resumes_exactly_and_spares_tied_weights(small_config, tmp_path):
    start, run = tmp_path / "start", tmp_path / "run"
    assert pretrain(small_config, start, "steps=1") == 0
    settings = ["model.from_scratch=false", f"model.checkpoint={start}/model", "steps=4"]
    settings += ["model.lora={dropout: 0.1, targets: [output.dense]}", "save_every=2"]
    settings += ["precision=bf16", "activation_checkpointing=true"]
    assert pretrain(small_config, run, *settings) == 0
    resumed = interrupted_copy(run, tmp_path / "resumed", step=2)
    assert pretrain(small_config, resumed, *settings) == 0
    assert_same_run(resumed, run, tolerance=0)
    before, after = weights(start), weights(run)
    moved = {name for name in before if "uniter." in name and not after[name].equal(before[name])}
    assert moved == {f"uniter.encoder.layer.{number}.output.dense.weight" for number in (0, 1)}


@pytest.mark.parametrize("stage", [1, pytest.param(2, marks=pytest.mark.slow), 3])
def test_two_ranks_resume_and_end_as_one_process(problems, settings, run, tmp_path, stage):
    resumed = interrupted_copy(run, tmp_path / "resumed", step=2)
    zero = f"deepspeed=zero{stage}"
    assert_same_run(
        finish("finetune", problems.config("vqa"), resumed, *settings, zero, ranks=2), run
    )


def test_the_kernels_are_not_taken(problems, settings, tmp_path, monkeypatch):
    monkeypatch.setattr(fast_paths, "fits_kernels", lambda *_: True)
    assert finetune(problems.config("vqa"), tmp_path, *settings, "steps=1", "kernels=true") == 0
    assert "LoRA" in read_json(tmp_path / "run.json")["not_taken"]["kernels"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("seed=0", "needs a pretrained encoder"),
        ("model.freeze_encoder=true", "either lora or freeze_encoder"),
        ("model.lora.targets=[query]", "should be 'qkv'"),
    ],
)
def test_what_cannot_work_is_refused(problems, tmp_path, capsys, override, message):
    assert finetune(problems.config("vqa"), tmp_path, "model.lora=true", override) == 1
    assert message in capsys.readouterr().err
