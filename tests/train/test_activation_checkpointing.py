"""Running blocks again in the backward pass saves memory and changes nothing else."""

import pytest
import torch

from tests.runs import assert_same_run, pretrain
from uniter import UniterConfig, UniterForClassification
from uniter.model.encoder import Block


def gradients_and_kept_values(model):
    """Return the gradients, and how many numbers the forward pass keeps to compute them."""
    kept = []

    def keep(tensor):
        kept.append(tensor.numel())
        return tensor

    torch.manual_seed(1)
    model.zero_grad()
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        loss = model(
            input_ids=torch.randint(9, (4, 30)),
            region_features=torch.randn(4, 20, 4),
            region_boxes=torch.rand(4, 20, 4),
            labels=torch.tensor([0, 1, 1, 0]),
        ).loss
    loss.backward()
    return {name: p.grad for name, p in model.named_parameters()}, sum(kept)


@pytest.mark.filterwarnings("ignore::FutureWarning")  # newer transformers has another name for it
def test_transformers_switch_gives_the_same_gradients_with_dropout_on():
    model = UniterForClassification(UniterConfig.from_preset("tiny", vocab_size=9, feature_size=4))
    assert model.training and model.config.hidden_dropout_prob > 0
    expected, kept_before = gradients_and_kept_values(model)
    model.gradient_checkpointing_enable()
    gradients, kept = gradients_and_kept_values(model)
    torch.testing.assert_close(gradients, expected, rtol=0, atol=0)
    assert kept < kept_before / 2


def test_the_config_key(small_config, tmp_path, monkeypatch):
    calls, forward = [], Block.forward

    def counted(block, *arguments):
        calls.append(block.training)
        return forward(block, *arguments)

    monkeypatch.setattr(Block, "forward", counted)
    assert pretrain(small_config, tmp_path / "off", "model.dropout=0.1") == 0
    once = sum(calls)
    on = "activation_checkpointing=true"
    assert pretrain(small_config, tmp_path / "on", "model.dropout=0.1", on) == 0
    assert sum(calls) - once == 2 * once
    tolerance = 1e-5 if torch.cuda.is_available() else 0
    assert_same_run(tmp_path / "on", tmp_path / "off", tolerance)
