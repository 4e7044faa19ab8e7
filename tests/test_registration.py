"""`import uniter` registers the Auto classes in any order of imports, and does nothing more."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from uniter import UniterConfig, UniterForPreTraining

REGISTERED = """
from transformers import MODEL_FOR_PRETRAINING_MAPPING, PROCESSOR_MAPPING, AutoConfig
from transformers.pipelines import PIPELINE_REGISTRY
config = type(AutoConfig.for_model("uniter"))
assert MODEL_FOR_PRETRAINING_MAPPING[config].__name__ == "UniterForPreTraining"
assert PROCESSOR_MAPPING[config].__name__ == "UniterProcessor"
assert "uniter" in PIPELINE_REGISTRY.get_supported_tasks()
assert not {"deepspeed", "matplotlib", "ot", "peft"} & set(sys.modules)
assert not {"uniter.train", "uniter.extract", "uniter.importers"} & set(sys.modules)
assert gc.get_threshold() == threshold
"""


def run_as_uniter(program, folder):
    script = folder / "uniter"  # the name of the command
    script.write_text(f"import gc, sys\nthreshold = gc.get_threshold()\n{program}")
    paths = filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    result = subprocess.run(
        [sys.executable, script], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


def test_a_bare_import_loads_no_torch_and_registers_later(tmp_path):
    config = UniterConfig.from_preset("tiny", vocab_size=9, feature_size=4)
    UniterForPreTraining(config).save_pretrained(tmp_path / "model")
    program = f"""
import uniter
assert "torch" not in sys.modules
import transformers
model = transformers.AutoModel.from_pretrained({str(tmp_path / "model")!r})
assert type(model).__name__ == "UniterModel"
"""
    run_as_uniter(f"{program}{REGISTERED}from uniter import Predictor", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("first", ["import transformers, uniter", "import uniter.data.tokens"])
def test_other_orders_of_import(first, tmp_path):
    run_as_uniter(first + REGISTERED, tmp_path)
