"""Every ZeRO stage starts from real weights as a plain run does, with the settings users get."""

import json
from functools import partial

import pytest
import torch
import torch.distributed as dist
import yaml
from accelerate.state import AcceleratorState
from safetensors.torch import load_file
from transformers import AutoTokenizer, BertConfig, BertForMaskedLM

from tests.forks import finish, on_cpu
from tests.runs import finetune, log_lines, pretrain, weights
from uniter.bench.generated import Lengths, generate
from uniter.cli.main import main
from uniter.train.engine.world import COLLECTIVE_TIMEOUT

pytestmark = on_cpu

ORIGINAL = "tests/model/parity/pretraining.pt"
STARTS = ["bert", "ours", "original"]
COMMANDS = {"pretrain": pretrain, "finetune": finetune}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, request):
    """Data of the original checkpoint's sizes, a config for each command, and each start."""
    folder = tmp_path_factory.mktemp("starts")
    original = request.config.rootpath / ORIGINAL
    classes = len(torch.load(original)["region_classifier.net.3.bias"])
    generate(folder, 12, 160, 40, classes, regions=Lengths(2, 5, 2, 9))
    sizes = json.loads(original.with_name("model.json").read_text())
    BertForMaskedLM(BertConfig(**sizes)).save_pretrained(folder / "bert")
    AutoTokenizer.from_pretrained(folder / "tokenizer").save_pretrained(folder / "bert")
    (folder / "original").symlink_to(original)

    data = {name: str(folder / name) for name in ("examples", "features")}
    data["validation_split"] = None
    shared = {"steps": 3, "examples_per_step": 6, "log_every": 1}
    # Ranks draw other dropout masks than one process does.
    shared["model"] = {"tokenizer": str(folder / "tokenizer"), "dropout": 0}
    vqa = {"task": {"name": "vqa", "min_answer_count": 1}, "data": data}
    (folder / "pretrain").write_text(yaml.safe_dump(shared | {"data": {"small": data}}))
    (folder / "finetune").write_text(yaml.safe_dump(shared | vqa))
    assert pretrain(folder / "pretrain", folder / "first", f"model.checkpoint={folder}/bert") == 0
    (folder / "ours").symlink_to(folder / "first" / "model")
    return folder


def starting_from(folder, start):
    return f"model.checkpoint={(folder / start).resolve()}"


def also_run(runs, rank):
    """In the same two processes, which saves starting them for each run."""
    for arguments in runs:
        assert main(arguments) == 0
        AcceleratorState._reset_state()  # which otherwise allows one run in a process
    backend = dist.group.WORLD._get_backend(torch.device("cpu"))
    assert backend.options._timeout == COLLECTIVE_TIMEOUT


@pytest.mark.parametrize("zero", ["zero1", "zero2", "zero2-offload", "zero3", "zero3-offload"])
@pytest.mark.slow
def test_each_start_trains_as_without_deepspeed(folder, tmp_path, zero):
    cases = [(command, start) for command in COMMANDS for start in STARTS]
    runs = [
        [
            command,
            str(folder / command),
            f"output={tmp_path}/{command}-{start}",
            starting_from(folder, start),
            f"deepspeed={zero}",
        ]
        for command, start in cases
    ]
    command, config, output, *overrides = runs.pop()
    output = output.removeprefix("output=")
    finish(command, config, output, *overrides, ranks=2, prepare=partial(also_run, runs))

    for command, start in cases:
        plain, run = folder / f"{command}-{start}", tmp_path / f"{command}-{start}"
        assert COMMANDS[command](folder / command, plain, starting_from(folder, start)) == 0
        assert json.loads((run / "run.json").read_text())["zero_stage"] == int(zero[4])
        for line, wanted in zip(log_lines(run, "train"), log_lines(plain, "train"), strict=True):
            wanted = {k: v for k, v in wanted.items() if k.endswith(("loss", "norm"))}
            assert {k: line[k] for k in wanted} == pytest.approx(wanted, rel=0.03, abs=2e-3)
        # Three steps move a weight by 1e-4 at most, and new random weights would be 0.02 away.
        torch.testing.assert_close(weights(run), weights(plain), rtol=0, atol=3e-4)


def first_gradients(run):
    """After one step, Adam's first moment is a tenth of the gradient."""
    tensors = {}
    for file in (run / "checkpoints" / "1").glob("*.safetensors"):
        tensors |= load_file(file)
    return {name: values for name, values in tensors.items() if name.startswith("exp_avg/")}


@pytest.mark.parametrize("case", ["mlm", "mrfr", "contrastive"])
def test_zero2_has_the_plain_bf16_gradients_where_a_weight_is_used_twice(
    small_config, problems, tmp_path, case
):
    """MLM and MRFR tie a weight. Contrastive retrieval runs the encoder in two packs of a step."""
    settings = ["precision=bf16", "steps=1", "save_every=1", "deepspeed=zero2"]
    if case == "contrastive":
        command, config = "finetune", problems.config("retrieval")
        settings += ["task.contrastive=true", "task.group=4", "task.negatives=3"]
        settings += ["examples_per_step=8", "data.validation_split=null"]
    else:
        command, config = "pretrain", small_config
        mix = dict.fromkeys(["itm", "mlm", "mrfr", "mrc", "mrc_kl"], 0) | {case: 1}
        settings += [f"data.small.mix={json.dumps(mix)}", "data.small.validation_split=null"]
    assert COMMANDS[command](config, tmp_path / "plain", *settings) == 0
    finish(command, config, tmp_path / "zero", *settings, ranks=2)

    plain, zero = first_gradients(tmp_path / "plain"), first_gradients(tmp_path / "zero")
    largest = max(values.norm() for values in plain.values())
    assert largest > 0 and plain.keys() == zero.keys()
    for name, expected in plain.items():
        assert (zero[name] - expected).norm() <= 0.03 * expected.norm() + 1e-3 * largest, name
