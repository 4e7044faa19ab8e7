"""The default CUDA paths without a GPU: forward on fake CUDA tensors, backward on `meta`.

Neither kind of tensor has values, so a step that reads one fails here, as does one that mixes
devices or gives an operator shapes that it does not take.
"""

import json
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from tests.tasks.test_one_pass import EVERYTHING, ONE_PASS, SAMPLED
from uniter.batch import map_tensors
from uniter.model.encoder import encoder_of
from uniter.ops import attention
from uniter.train.config import FinetuneConfig, PretrainConfig
from uniter.train.config_file import load_config
from uniter.train.engine import World
from uniter.train.finetune import build_finetuning
from uniter.train.pretrain import build_pretraining

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the real paths run here")

TASKS = [
    "vqa",
    "nlvr2",
    "nlvr2 task.variant=triplet",
    "snli-ve",
    "vcr",
    "referring",
    "retrieval",
    "retrieval task.contrastive=true task.group=4",
    "classification",
    "classification fusion.name=gmu",
    "multilabel",
    "regression",
]


@pytest.fixture
def overrides(tmp_path):
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 1}
    (tmp_path / "model.json").write_text(json.dumps(sizes | {"intermediate_size": 128}))
    return ["output=unused", f"model.preset={tmp_path}/model.json", "model.dropout=0.1"]


def moved(model, packs, device):
    """Return empty tensors on `device` like the weights, in bf16, and like those of the packs."""

    def like(tensor, dtype=None):
        return torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device=device)

    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    half = {
        n: like(t, torch.bfloat16 if t.is_floating_point() else None) for n, t in tensors.items()
    }
    return half, map_tensors(like, packs)


class Losses(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, pack):
        return sum(self.model.pack_losses(pack).values())


def rehearse(model, packs, monkeypatch):
    ampere = SimpleNamespace(major=8, minor=0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: ampere)
    assert attention.attention_path(torch.device("cuda"), torch.bfloat16, 64) == "flash"
    monkeypatch.setattr(attention, "attention_path", lambda *_: "flash")
    losses = Losses(model).train()
    for kernels in False, True:
        if kernels:
            encoder_of(model).use_kernels()
        with FakeTensorMode(allow_non_fake_inputs=False), torch.no_grad():
            weights, inputs = moved(losses, packs, "cuda")
            for pack in inputs:
                loss = torch.func.functional_call(losses, weights, (pack,))
                assert (loss.device.type, loss.dtype, loss.shape) == ("cuda", torch.float32, ())

        weights, inputs = moved(losses, packs, "meta")
        trained = {n: weights[n].requires_grad_() for n, _ in losses.named_parameters()}
        for pack in inputs:
            torch.func.functional_call(losses, weights, (pack,)).backward()
        unreached = [n for n, weight in trained.items() if ".encoder." in n and weight.grad is None]
        assert not unreached


def test_every_objective(small_config, overrides, monkeypatch):
    config = load_config(PretrainConfig, small_config, overrides)
    model, _, task = build_pretraining(config, World("fp32"))
    packs = [source.packer.load(source.step(0, 4)).packs[0] for source in task.sources]
    assert len({name for pack in packs for name in pack.targets}) == 6
    rehearse(model, packs, monkeypatch)


def test_one_pass(small_config, overrides, monkeypatch):
    config = load_config(PretrainConfig, small_config, [*overrides, *ONE_PASS, EVERYTHING, SAMPLED])
    model, _, task = build_pretraining(config, World("fp32"))
    rehearse(model, task.step(0).packs, monkeypatch)


@pytest.mark.parametrize("case", TASKS)
def test_every_task(problems, overrides, monkeypatch, case):
    name, *more = case.split()
    overrides += [*more, "examples_per_step=8"]
    world = World("fp32")
    model, _, task = build_finetuning(
        load_config(FinetuneConfig, problems.config(name), overrides), world
    )
    step = task.step(0)
    step = step.then(world.runner(model)) if step.then else step
    rehearse(model, step.packs, monkeypatch)
