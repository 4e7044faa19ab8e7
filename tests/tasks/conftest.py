import pytest

from tests.tasks.problems import COLUMNS
from uniter.data.examples import write_examples
from uniter.train.config import FinetuneConfig
from uniter.train.config_file import load_config
from uniter.train.engine import World
from uniter.train.finetune import build_finetuning


@pytest.fixture
def build(problems, tmp_path):
    def build(task, *overrides, rows=None):
        """The model, the tokenizer, the run, and its task on the training split."""
        if rows:
            defaults = {"text": "what", "images": ["0.jpg"], "split": "train"}
            rows = [{"id": str(i), **defaults, **row} for i, row in enumerate(rows)]
            write_examples(tmp_path, rows, {k: v for k, v in COLUMNS.items() if k in rows[0]})
            overrides += (f"data.examples={tmp_path}",)
        config = load_config(FinetuneConfig, problems.config(task), ["output=unused", *overrides])
        model, tokenizer, run = build_finetuning(config, World("fp32"))
        return model.to(World().device), tokenizer, run, run.train

    return build
