"""Scoring held-out examples, each exactly once on any number of ranks."""

from collections import defaultdict
from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from uniter.data.prefetch import prefetch
from uniter.tasks.task import Evaluation, Pack
from uniter.train.engine import World


def evaluate(
    world: World, outputs: Callable[[Pack], dict[str, Tensor]], evaluations: Iterable[Evaluation]
) -> dict[str, float]:
    """All ranks must call this together, and all get the scores."""
    scores: dict[str, float] = {}
    for evaluation in evaluations:
        parts = defaultdict(list)
        steps = prefetch(evaluation.step, range(evaluation.steps), world.device)
        bar = tqdm(steps, "Scoring", evaluation.steps, False, delay=2, disable=not world.is_main)
        # These packs vary in size, and each new size would be compiled anew.
        with torch.compiler.set_stance("force_eager"):
            for pack in (pack for step in bar for pack in step.packs):
                for name, values in outputs(pack).items():
                    parts[name].append(values.cpu().numpy())
        ranks = world.gather(dict(parts))
        joined = {name: np.concatenate([p for rank in ranks for p in rank[name]]) for name in parts}
        scores |= evaluation.metrics(joined)
    return scores
