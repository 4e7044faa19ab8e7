"""The kernels in their places: a model and an engine that use them train as the plain ones do."""

import copy
import json

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.ops.kernels.support import DEVICE, ON_GPU
from uniter.batch import to_device
from uniter.train.config import PretrainConfig
from uniter.train.config_file import load_config
from uniter.train.engine import World, build_engine
from uniter.train.pretrain import build_pretraining
from uniter.train.self_check import Trial

pytestmark = pytest.mark.usefixtures("runnable")


class Operators(TorchDispatchMode):
    def __enter__(self):
        self.ran = set()
        return super().__enter__()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.ran.add(operator.name().removeprefix("uniter::"))
        return operator(*args, **kwargs or {})


def test_every_objective_gives_the_plain_losses_gradients_and_weights(small_config, tmp_path):
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 1}
    sizes |= {"intermediate_size": 48, "max_position_embeddings": 64}
    (tmp_path / "model.json").write_text(json.dumps(sizes))
    overrides = ["output=unused", f"model.preset={tmp_path}/model.json", "examples_per_step=2"]
    config = load_config(PretrainConfig, small_config, overrides)
    # The interpreter takes float32 too, which allows a tight comparison.
    world, tolerance = (World("bf16"), 0.05) if ON_GPU else (World("fp32"), 1e-4)
    model, _, task = build_pretraining(config, world)
    plain, fused = (build_engine(world, copy.deepcopy(model), config.optimizer) for _ in "ab")
    Trial(kernels=True).apply(fused)

    with Operators() as operators:
        for source in task.sources[::2]:
            step = to_device(source.packer.load(source.step(0, 2)), DEVICE)
            reports = [tuple(engine.step(step, 1e-3)) for engine in (fused, plain)]
            torch.testing.assert_close(*reports, rtol=tolerance, atol=tolerance)
    assert operators.ran >= {
        "short_attention",
        "dropout_add_norm",
        "bias_gelu",
        "cosines",
        "ipot",
        "adamw_step",
    }

    ours, theirs = fused.state(), plain.state()
    assert ours.updates == theirs.updates == 3
    torch.testing.assert_close(ours.weights, theirs.weights, rtol=0, atol=tolerance / 10)
    for name, expected in theirs.moments.items():
        size = tolerance * expected.abs().max().item() + 1e-9
        torch.testing.assert_close(ours.moments[name], expected, rtol=0, atol=2 * size)
