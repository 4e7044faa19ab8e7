"""A worked example: a task and a fusion of your own, trained, asked and scored by uniter.

    python finetune/custom.py EXAMPLES FEATURES OUTPUT [key=value ...]

EXAMPLES comes from `uniter import regression`, and its values are counts, such as the number of
people in a photo. Under a launcher, run the same file: `deepspeed --no_local_rank ...`.
"""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uniter import Predictor, UniterConfig
from uniter.data.example_data import ExampleData
from uniter.data.store import FeatureStore
from uniter.fusion import FUSIONS, FeatureFusion
from uniter.tasks.classification import Regression
from uniter.tasks.finetuning.model import UniterForTask
from uniter.tasks.registry import TASKS
from uniter.tasks.task import Prediction
from uniter.train.config import FinetuneConfig
from uniter.train.config_file import load_config
from uniter.train.evaluate import evaluate
from uniter.train.finetune import finetune


class Maximum(FeatureFusion):
    """Projects each modality to one width, and keeps the largest value in each place."""

    def __init__(self, input_dims: Sequence[int], output_dim: int) -> None:
        super().__init__(input_dims, output_dim)
        self.projections = nn.ModuleList(nn.Linear(width, output_dim) for width in input_dims)

    def fuse(self, inputs: list[Tensor]) -> Tensor:
        pairs = zip(self.projections, inputs, strict=True)
        return torch.stack([project(modality) for project, modality in pairs]).amax(0)


class UniterForCounting(UniterForTask):
    """The encoder with a head whose logit [B, 1] is the logarithm of a Poisson rate."""

    head_modules = ("log_rate",)
    outputs, link = 1, "identity"

    def build_head(self, config: UniterConfig) -> None:
        self.log_rate = nn.Linear(config.hidden_size, 1)

    def head(self, pooled: Tensor) -> Tensor:
        return self.log_rate(pooled)

    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.poisson_nll_loss(logits[:, 0], labels, reduction="none")

    def summarise(self, logits: Tensor) -> Tensor:
        return logits.exp()


class Counting(Regression):
    """Reads, scores and writes as regression does, but with another model."""

    model_class = UniterForCounting

    @classmethod
    def new_head_fields(cls, settings: Any, data: ExampleData, rows: np.ndarray) -> dict[str, Any]:
        """Return no config fields, because this head needs nothing from the data."""
        return {}

    def answers(self, examples: np.ndarray, outputs: Tensor, top: int) -> list[Prediction]:
        """Give a `Predictor` the likeliest count, which is the Poisson rate rounded down."""
        return [[{"count": int(rate), "rate": rate}] for [rate] in outputs.tolist()]


FUSIONS["maximum"] = Maximum
TASKS["counting"] = Counting


def main(examples: str, features: str, output: str, *overrides: str) -> None:
    settings = ["task=counting", "fusion.name=maximum", f"output={output}"]
    settings += [f"data.examples={examples}", f"data.features={features}", *overrides]
    model = finetune(load_config(FinetuneConfig, "regression-base", settings))
    print(Predictor.from_pretrained(model)(FeatureStore(features)[0], "How many people?"))
    print(evaluate(model, examples, features, split="test"))


if __name__ == "__main__":
    main(*sys.argv[1:])
