import copy

import pytest
import torch

from tests.fusion.oracles import WIDTHS, assert_same, every_shape, randomised, sequences, vectors
from uniter.errors import UniterError
from uniter.fusion import FUSIONS, FeatureFusion, build_fusion


def error(logits):
    return (logits - 1).square().sum(1)


def train_stage(fusion, stage, inputs, optimizer):
    fusion.stage = stage
    for _ in range(2):
        optimizer.zero_grad()
        fusion.loss(inputs, error).sum().backward()
        optimizer.step()


@every_shape
def test_joint_training_is_one_loss_on_a_branch_for_every_subset(batch, width):
    fusion, x = randomised("joint", WIDTHS, width, hidden_dim=4), vectors(batch)
    subsets = [0], [1], [2], [0, 1], [0, 2], [1, 2], [0, 1, 2]
    branches = [branch for order in fusion.orders for branch in order.branches]
    logits = sum(f([x[m] for m in subset]) for f, subset in zip(branches, subsets, strict=True))
    assert_same(fusion(x), logits, x, fusion)
    assert_same(fusion.loss(x, error), error(logits), x, fusion)


@every_shape
def test_each_order_of_mro_learns_from_its_own_term_alone(batch, width):
    fusion, inputs = randomised("mro", WIDTHS, width, hidden_dim=4), vectors(batch)
    loss = fusion.loss(inputs, error)
    terms = [error(logits) for logits in fusion.by_order(inputs).cumsum(0)]
    for order, term in zip(fusion.orders, terms, strict=True):
        assert_same(loss, term + (sum(terms) - term).detach(), [], order)


@pytest.mark.parametrize(("name", "options"), [("mro", {"detach": False}), ("joint", {})])
def test_detach_keeps_higher_orders_from_the_inputs(name, options):
    def reaches_inputs(fusion):
        inputs = sequences(4)
        fusion.by_order(inputs)[1:].sum().backward()
        return any(x.values.grad is not None and x.values.grad.any() for x in inputs)

    assert reaches_inputs(build_fusion(name, WIDTHS, 2, **options))
    assert not reaches_inputs(build_fusion("mro", WIDTHS, 2))


@every_shape
@pytest.mark.parametrize("stage", range(3))
def test_a_stage_of_smro_fits_the_orders_so_far(stage, batch, width):
    fusion, inputs = randomised("smro", WIDTHS, width, hidden_dim=4), vectors(batch)
    fusion.stage = stage
    *frozen, current = (order(inputs) for order in fusion.orders[: stage + 1])
    expected = error(sum(logits.detach() for logits in frozen) + current)
    assert_same(fusion.loss(inputs, error), expected, inputs, fusion)


def test_smro_changes_exactly_the_parameters_of_its_stage():
    fusion, inputs = build_fusion("smro", WIDTHS, 2), vectors(4)
    optimizer = torch.optim.AdamW(fusion.parameters(), weight_decay=0.1)
    for stage in range(fusion.stages):
        before = copy.deepcopy(fusion.state_dict())
        train_stage(fusion, stage, inputs, optimizer)
        for name, parameter in fusion.named_parameters():
            assert parameter.equal(before[name]) == (fusion.stage_of(name) != stage)
            assert fusion.stage_of(f"head.method.{name}") == fusion.stage_of(name)


def test_only_the_current_stage_has_dropout():
    fusion, inputs = randomised("smro", WIDTHS, 2, dropout=0.5), vectors(4)
    fusion.stage = 1
    first, second = fusion.by_order(inputs), fusion.by_order(inputs)
    assert list(map(torch.equal, first, second)) == [True, False, True]
    assert fusion.eval()(inputs).equal(fusion(inputs))


def test_stages_to_come_add_nothing_even_after_reloading():
    fusion, reloaded = (build_fusion("smro", WIDTHS, 2, branch="lmf") for _ in range(2))
    inputs, optimizer = vectors(4), torch.optim.AdamW(fusion.parameters())
    for stage in range(2):
        train_stage(fusion, stage, inputs, optimizer)
    reloaded.load_state_dict(fusion.state_dict())
    assert [bool(order.any()) for order in reloaded.by_order(inputs)] == [True, True, False]


def test_a_stage_that_does_not_exist_is_refused():
    fusion = build_fusion("smro", WIDTHS, 2)
    fusion.stage = 3
    with pytest.raises(UniterError, match=r"no stage 3\. Use 0 to 2"):
        fusion.loss(vectors(4), error)


@pytest.mark.parametrize("branch", [k for k, v in FUSIONS.items() if issubclass(v, FeatureFusion)])
def test_any_feature_fusion_can_be_a_branch(branch):
    fusion = build_fusion("mro", WIDTHS, 2, branch=branch, hidden_dim=16)
    fusion.loss(sequences(4), error).sum().backward()
    assert isinstance(fusion.orders[2].branches[0][0], FUSIONS[branch])
    assert all(parameter.grad.any() for parameter in fusion.parameters())
