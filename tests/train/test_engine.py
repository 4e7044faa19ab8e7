"""The plain engine trains as ordinary PyTorch does, and never waits for the device."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.runs import assert_same_run, launch_run, pretrain
from uniter.batch import map_tensors
from uniter.train.config import PretrainConfig
from uniter.train.config_file import load_config
from uniter.train.engine import World, build_engine
from uniter.train.engine.flat import row_norms
from uniter.train.pretrain import build_pretraining


def start(small_config, precision, *overrides):
    """Return an engine, its steps on the device, and a float32 copy of the model there."""
    config = load_config(PretrainConfig, small_config, ["output=unused", *overrides])
    world = World(precision)
    model, _, task = build_pretraining(config, world)
    steps = map_tensors(lambda t: t.to(world.device), [task.step(n) for n in range(12)])
    reference = copy.deepcopy(model).to(world.device)
    return build_engine(world, model, config.optimizer), steps, reference


def flat(weights):
    return torch.cat([weights[name].detach().cpu().flatten() for name in sorted(weights)])


def ordinary_training(model, steps, settings):
    """Yield each step's gradient norm, from torch's own per-parameter clipping and AdamW."""
    parameters = dict(model.named_parameters())
    plain = [p for name, p in parameters.items() if "bias" in name or p.ndim == 1]
    decayed = [p for p in parameters.values() if not any(p is other for other in plain)]
    optimizer = torch.optim.AdamW(
        [{"params": decayed, "weight_decay": 0.01}, {"params": plain, "weight_decay": 0}],
        lr=1e-3,
        betas=(0.9, 0.98),
        eps=settings.eps,
    )
    for step in steps:
        for parameter in parameters.values():
            parameter.grad = torch.zeros_like(parameter)
        for pack in step.packs:
            losses = model.pack_losses(pack)
            sum(step.weights[k] * losses[k] / step.targets[k] for k in losses).backward()
        yield torch.nn.utils.clip_grad_norm_(parameters.values(), settings.max_grad_norm)
        optimizer.step()


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 0.03), ("fp16", 0.02)]
)
def test_flat_parameters_train_like_ordinary_ones(small_config, precision, tolerance):
    engine, steps, reference = start(small_config, precision, "tokens_per_pack=100")
    if precision == "fp16":
        engine.loss_scale.value.fill_(256)
    before = flat(engine.weights())
    norms = [engine.step(step, 1e-3).gradient_norm for step in steps]
    expected = list(ordinary_training(reference, steps, engine.settings))
    torch.testing.assert_close(norms, expected, rtol=tolerance, atol=0)
    wanted = flat(dict(reference.named_parameters()))
    assert (flat(engine.weights()) - wanted).norm() < 5 * tolerance * (wanted - before).norm()


def test_fp16_skips_an_overflowing_step_and_lowers_its_scale(small_config):
    engine, steps, _ = start(small_config, "fp16")
    engine.loss_scale.value.fill_(2.0**40)
    before = engine.weights()
    assert not engine.step(steps[0], 1e-3).gradient_norm.isfinite()
    state = engine.state()
    assert (state.updates, state.loss_scale) == (0, 2.0**39)
    torch.testing.assert_close(state.weights, before, rtol=0, atol=0)


@pytest.mark.gpu
def test_the_compiled_bf16_path_matches_float32_and_never_waits(small_config):
    torch.compiler.reset()
    engine, steps, reference = start(small_config, "bf16")
    engine.model.uniter.encoder.compile_blocks()
    norms = [engine.step(step, 1e-3).gradient_norm for step in steps]
    expected = list(ordinary_training(reference, steps, engine.settings))
    torch.testing.assert_close(norms, expected, rtol=0.03, atol=0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for step in steps:
            engine.step(step, 1e-3)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_step_has_no_operation_that_would_make_a_gpu_wait(small_config, precision):
    waiting = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    seen = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            seen.add(operation)
            return operation(*args, **kwargs or {})

    engine, steps, _ = start(small_config, precision)
    with Watch():
        for step in steps:
            engine.step(step, 1e-3)
    assert torch.ops.aten._fused_adamw_.default in seen
    assert not [operation for operation in seen if waiting.intersection(operation.tags)]


@pytest.mark.gpu
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_zero_on_one_gpu_matches_the_plain_engine(small_config, tmp_path, stage):
    assert pretrain(small_config, tmp_path / "plain") == 0
    launch_run("pretrain", small_config, tmp_path / "zero", f"deepspeed=zero{stage}", ranks=1)
    assert_same_run(tmp_path / "zero", tmp_path / "plain", tolerance=1e-4)


@pytest.mark.parametrize("size", [0, 5, 256, 1000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_row_norms_keep_the_norm(size, dtype):
    values = torch.randn(size).to(dtype)
    torch.testing.assert_close(row_norms(values).norm(), values.float().norm())
