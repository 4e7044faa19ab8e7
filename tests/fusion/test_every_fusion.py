import pytest
import torch
from torch.overrides import TorchFunctionMode

from tests.fusion.oracles import (
    WIDTHS,
    assert_same,
    by_formula,
    every_shape,
    fit,
    randomised,
    sequences,
    vectors,
)
from uniter.errors import UniterError
from uniter.fusion import FUSIONS, DecisionFusion, FeatureFusion, Padded, build_fusion

every_fusion = pytest.mark.parametrize("name", list(FUSIONS))


def losses(fusion, inputs):
    def distance(outputs):
        return (outputs - 1).square().sum(1)

    if isinstance(fusion, DecisionFusion):
        return fusion.loss(inputs, distance)
    return distance(fusion(inputs))


@every_fusion
@pytest.mark.parametrize("widths", [[4, 1], WIDTHS])
def test_every_parameter_trains_and_reloads(name, widths):
    fusion, inputs = build_fusion(name, widths, 2), sequences(4, widths)
    before = {key: value.clone() for key, value in fusion.state_dict().items()}
    for stage in range(fusion.stages):
        fusion.stage = stage
        fit(fusion, lambda: losses(fusion, inputs), steps=2, rate=0.01)
    assert [key for key, value in fusion.state_dict().items() if value.equal(before[key])] == []
    reloaded = build_fusion(name, widths, 2)
    reloaded.load_state_dict(fusion.state_dict())
    assert reloaded(inputs).equal(fusion(inputs))


@every_fusion
@pytest.mark.parametrize("width", [1, 3])
def test_an_example_alone_gives_its_row_of_the_batch(name, width):
    fusion, inputs = randomised(name, WIDTHS, width), vectors(3)
    alone = fusion([x[1:2] for x in inputs])
    assert alone.shape == (1, width)
    torch.testing.assert_close(alone, fusion(inputs)[1:2])


@every_fusion
def test_padding_changes_nothing_wherever_it_is_and_whatever_it_holds(name):
    fusion, inputs = build_fusion(name, WIDTHS, 2), sequences(4)
    real = torch.tensor([1, 2, 4, 5, 7])
    spread = [
        Padded(
            torch.full((4, 9 + m, values.shape[2]), torch.nan).index_copy(1, real, values),
            torch.zeros(4, 9 + m, dtype=torch.bool).index_copy(1, real, mask),
        )
        for m, (values, mask) in enumerate(inputs)
    ]
    assert_same(losses(fusion, spread), losses(fusion, inputs), inputs, fusion)
    torch.testing.assert_close(fusion.readings(spread), fusion.readings(inputs))


@every_fusion
def test_a_row_without_steps_is_finite_in_bf16(name):
    fusion = build_fusion(name, WIDTHS, 2).bfloat16()
    real = torch.tensor([[True], [False]])
    inputs = [Padded((x * real[..., None]).bfloat16(), mask & real) for x, mask in sequences(2)]
    loss = losses(fusion, inputs)
    gradients = torch.autograd.grad(loss.sum(), list(fusion.parameters()), materialize_grads=True)
    assert all(x.isfinite().all() for x in [loss, *gradients, *fusion.readings(inputs).values()])


@every_fusion
def test_reset_parameters_is_the_whole_initialisation(name):
    built = build_fusion(name, WIDTHS, 2)
    with torch.device("meta"):
        deferred = build_fusion(name, WIDTHS, 2)
    deferred.to_empty(device="cpu")
    for parameter in deferred.parameters():
        torch.nn.init.constant_(parameter, torch.nan)
    torch.manual_seed(0)
    deferred.apply(lambda module: getattr(module, "reset_parameters", lambda: None)())
    for ours, expected in zip(deferred.parameters(), built.parameters(), strict=True):
        assert ours.isfinite().all()
        assert ours.any() == expected.any()


@every_fusion
def test_wide_inputs_need_neither_many_weights_nor_values_on_the_host(name):
    with torch.device("meta"):
        fusion, inputs = build_fusion(name, [768, 768], 768), sequences(2, [768, 768], steps=2)
        assert losses(fusion, inputs).shape == (2,)
    assert sum(parameter.numel() for parameter in fusion.parameters()) < 5e6


class ReadsOnlyInOwner(TorchFunctionMode):
    """ZeRO-3 has a parameter's values only while the module that owns it is being called."""

    def __init__(self, fusion):
        super().__init__()
        self.absent = set(map(id, fusion.parameters()))
        for module in fusion.modules():
            ids = set(map(id, module.parameters(recurse=False)))
            module.register_forward_pre_hook(lambda *_, ids=ids: self.absent.difference_update(ids))
            module.register_forward_hook(lambda *_, ids=ids: self.absent.update(ids))

    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert not self.absent & set(map(id, args)), function
        return function(*args, **kwargs or {})


@every_fusion
def test_parameters_are_read_only_while_their_module_is_called(name):
    fusion, inputs = build_fusion(name, WIDTHS, 2), sequences(2)
    with ReadsOnlyInOwner(fusion):
        fusion(inputs), losses(fusion, inputs), fusion.readings(inputs)


@every_shape
@pytest.mark.parametrize("name", ["linear_sum", "gmu", "tfn", "lmf"])
@pytest.mark.parametrize("widths", [[3], [1, 1], [3, 5], WIDTHS, [2, 1, 3, 2]])
def test_matches_the_direct_formula(name, widths, batch, width):
    fusion, inputs = randomised(name, widths, width), vectors(batch, widths)
    assert_same(fusion(inputs), by_formula(name, fusion, inputs), inputs, fusion)


def test_a_sequence_counts_as_the_mean_of_its_real_steps():
    steps = Padded(torch.tensor([[[1.0], [9.0], [5.0]]]), torch.tensor([[True, False, True]]))
    assert build_fusion("concat", [1], 1)([steps]).item() == 3


def test_options_are_converted_from_text():
    fusion = build_fusion(
        "mro", WIDTHS, 2, detach="false", branch="lmf", branch_options={"rank": "7"}
    )
    assert not fusion.orders[1].detach
    assert fusion.orders[1].branches[0][0].rank == 7


def test_a_users_fusion_is_built_by_name_and_inside_branches(monkeypatch):
    class Product(FeatureFusion):
        def __init__(self, input_dims, output_dim, *, scale: float = 1, note=None):
            super().__init__(input_dims, output_dim)
            self.scale = scale

        def fuse(self, inputs):
            return self.scale * torch.stack(inputs).prod(0)

    monkeypatch.setitem(FUSIONS, "product", Product)
    x = vectors(2, [3, 3])
    assert build_fusion("product", [3, 3], 3, scale="2", note="any")(x).equal(2 * x[0] * x[1])
    assert build_fusion("mro", [3, 3], 1, branch="product", hidden_dim=3)(x).shape == (2, 1)


@pytest.mark.parametrize(
    ("name", "widths", "options", "message"),
    [
        ("gnu", WIDTHS, {}, "'gnu' does not exist. Use single, concat, .*gmu"),
        ("lmf", WIDTHS, {"rnak": 2}, "no option 'rnak'. Use rank"),
        ("concat", WIDTHS, {"rank": 2}, "It has none"),
        ("lmf", WIDTHS, {"rank": "0"}, "rank='0'.*greater than 0"),
        ("moe_tied", WIDTHS, {"link": "probit"}, "'softmax', 'sigmoid' or 'identity'"),
        ("lmf", [], {}, "at least one input"),
        ("lmf", [3, 0], {}, "widths of at least 1"),
        ("gmu", WIDTHS, {"bimodal": True}, "takes 2 modalities, not 3"),
        ("single", WIDTHS, {"modality": 3}, "from 0 to 2"),
        ("mldl", [3, 3], {"fuse_side": False}, "at least two modalities"),
        ("mro", [1] * 9, {}, "511 branches. The limit is 8"),
        ("mro", WIDTHS, {"branch": "moe_tied"}, "cannot be used here. Use single"),
    ],
)
def test_bad_requests_are_refused_with_the_remedy(name, widths, options, message):
    with pytest.raises(UniterError, match=message):
        build_fusion(name, widths, 2, **options)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (torch.zeros(2, 4), r"widths \[3, 5\], but was given \[3, 4\]"),
        (torch.zeros(2, 7, 5), "Padded"),
        (Padded(torch.zeros(2, 7, 5), torch.ones(2, 7)), "boolean mask"),
        (Padded(torch.zeros(2, 7, 5), torch.ones(2, 1, dtype=torch.bool)), "boolean mask"),
    ],
)
def test_inputs_of_the_wrong_shape_are_refused(second, message):
    with pytest.raises(UniterError, match=message):
        build_fusion("lmf", [3, 5], 2)([torch.zeros(2, 3), second])
