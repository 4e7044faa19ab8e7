import pytest
import torch
from transformers import get_scheduler

from uniter.config import CONFIGS
from uniter.errors import UniterError
from uniter.train.config import PretrainConfig
from uniter.train.config_file import load_config
from uniter.train.loop import schedule

MINIMAL = "output: out\nsteps: 10\ndata:\n  coco: {examples: e, features: f}\n"


@pytest.fixture
def load(tmp_path):
    def load(*overrides, text=MINIMAL):
        (tmp_path / "run.yaml").write_text(text)
        return load_config(PretrainConfig, tmp_path / "run.yaml", overrides)

    return load


def test_overrides(load):
    config = load("optimizer.learning_rate=1e-4", "data.coco.mix.mrc=3", "output=007", "seed=010")
    assert (config.optimizer.learning_rate, config.output.name, config.seed) == (1e-4, "007", 10)
    assert config.data["coco"].mix == {"itm": 2, "mlm": 2, "mrfr": 1, "mrc_kl": 1, "mrc": 3}
    assert load("optimizer.max_grad_norm=null").optimizer.max_grad_norm is None


@pytest.mark.parametrize("name", ["no", "on", "true", "010", "1.10", "1:30", "2024", "2024-01-02"])
def test_a_name_stays_as_it_was_written(load, name):
    text = f"output: {name}\nsteps: 1\ndata:\n  {name if name != 'true' else 'x'}: "
    text += f"{{examples: e, features: f, validation_split: {name}}}"
    config = load(text=text)
    [(data_set, data)] = config.data.items()
    assert config.output.name == data.validation_split == name and data_set in (name, "x")
    assert load(f"data.coco={{examples: {name}, features: f}}").data["coco"].examples.name == name


@pytest.mark.parametrize(
    ("written", "steps"),
    [("0400", 400), ("089", 89), ("1_000", 1000), ("1.0e+3", 1000)]
    + [(written, None) for written in ("1:30", "0x10", "true", "yes", "10.000", "1,000")],
)
def test_a_number_is_decimal_or_refused_by_its_key(load, written, steps):
    def in_file():
        return load(text=MINIMAL.replace("10", written))

    for read in [in_file] if "e+" in written else [in_file, lambda: load(f"steps={written}")]:
        if steps:
            assert read().steps == steps
        else:
            with pytest.raises(UniterError, match="steps: "):
                read()


def test_other_values_are_read_by_the_type_of_their_setting(load, caplog):
    text = MINIMAL + "optimizer: {eps: 1e-4, warmup: 0.10, max_grad_norm: ~}\ncompile: no\n"
    config = load("seed=1", "seed=2", text=text)
    assert (config.optimizer.eps, config.optimizer.warmup) == (1e-4, 0.1)
    assert (config.optimizer.max_grad_norm, config.compile, config.seed) == (None, False, 2)
    assert "seed=2 takes the place of the earlier seed=1" in caplog.text


def test_an_override_leaves_a_section_that_yaml_shares_alone(load):
    shared = MINIMAL.replace("coco: {", "coco: &coco {") + "  vg: *coco\n"
    config = load("data.vg.train_split=val", text=shared)
    assert [data.train_split for data in config.data.values()] == [["train"], ["val"]]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("stepz=5", "unknown key 'stepz'. Did you mean 'steps'"),
        ("model.dropuot=0", "model: unknown key 'dropuot'. Did you mean 'dropout'"),
        ("data.coco.mix.wra=1", r"data\.coco: mix has no objective 'wra'. Use .*mrc_kl"),
        ("data.coco.mix={itm: 0}", "no objective"),
        ("steps=0", "steps: .* greater than or equal to 1"),
        ("steps.x=1", "single value"),
        ("precision=int8", "'bf16', 'fp16' or 'fp32'"),
        ("steps", "key=value"),
        ("optimizer={eps: 1, eps: 2}", "repeats the key eps"),
    ],
)
def test_bad_overrides(load, override, message):
    with pytest.raises(UniterError, match=message):
        load(override)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "key: value"),
        ("steps: [1", "not valid YAML"),
        ("steps: 1", "output: is missing"),
        (MINIMAL + "steps: 20", "line 5 repeats the key steps"),
        ("steps: !!python/name:os.getcwd", "not valid YAML"),
    ],
)
def test_bad_files(load, text, message):
    with pytest.raises(UniterError, match=message):
        load(text=text)


def test_an_override_of_steps_or_epochs_replaces_the_files_length(load):
    assert load("epochs=1.1", "examples_per_step=10").with_steps(100).steps == 11
    assert load("epochs=1", "examples_per_step=10").with_steps(101).steps == 11
    assert load("steps=7", text=MINIMAL.replace("steps", "epochs")).with_steps(100).steps == 7
    assert load("epochs=null").steps == 10
    for overrides, text in (["steps=1", "epochs=1"], MINIMAL), ([], MINIMAL + "epochs: 1"):
        with pytest.raises(UniterError, match="either steps or epochs"):
            load(*overrides, text=text)
    with pytest.raises(UniterError, match="pass steps=N or epochs=N"):
        load("steps=null")
    with pytest.raises(UniterError, match="over 100,000,000 steps"):
        load("epochs=1e300").with_steps(100)


def test_an_unknown_preset_lists_the_known_ones():
    with pytest.raises(UniterError, match="flickr8k"):
        load_config(PretrainConfig, "flicker")


@pytest.mark.parametrize("preset", [path.stem for path in (CONFIGS / "pretrain").iterdir()])
def test_presets_are_valid(preset):
    assert load_config(PretrainConfig, preset).data


def test_learning_rate_warms_up_then_decays(load):
    config = load("optimizer={learning_rate: 1, warmup: 0.2}")
    rates = [schedule(config, number)[0] for number in range(1, 11)]
    assert rates == pytest.approx([1 / 2, *(k / 9 for k in range(9, 0, -1))])
    assert schedule(load("steps=1"), 1) == (5e-5, 0)
    rates, stages = zip(*(schedule(config, n, stages=3) for n in range(1, 11)), strict=True)
    assert stages == (0, 0, 0, 0, 1, 1, 1, 2, 2, 2)
    assert rates[3:7] == pytest.approx([1 / 4, 1, 2 / 3, 1 / 3])


@pytest.mark.parametrize(
    ("settings", "name", "options"),
    [
        ("", "linear", {}),
        ("schedule: cosine", "cosine", {}),
        ("schedule: constant", "warmup_stable_decay", {"num_decay_steps": 21}),
        ("schedule: constant, decay: 0", "constant_with_warmup", {}),
        ("schedule: constant, decay: 1", "linear", {}),
    ],
)
def test_schedules_are_those_of_transformers(load, settings, name, options):
    """Theirs has one step more, as its first has a rate of zero."""
    config = load("steps=100", f"optimizer={{learning_rate: 1, {settings}}}")
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    options = options and options | {"decay_type": "linear"}
    [expected] = get_scheduler(name, optimizer, 5, 101, options).lr_lambdas
    for number in range(1, 101):
        assert schedule(config, number)[0] == pytest.approx(expected(number))
