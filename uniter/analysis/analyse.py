"""What a finetuned model learned: whether it uses interactions, and how it weighs modalities."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from uniter.analysis.recombination import ThroughTheEncoder, ThroughTheFusion
from uniter.errors import UniterError
from uniter.files import write_json
from uniter.fusion.interactions import decompose, largest_count
from uniter.fusion.plots import plot_interactions, plot_readings
from uniter.tasks.finetuning.model import UniterForTask
from uniter.tasks.finetuning.task import DownstreamTask
from uniter.tasks.task import example_batches
from uniter.train.evaluate import open_evaluation

MOST_EXAMPLES = 2000


@torch.no_grad()
def analyse(
    *arguments: Any, out: str | Path | None = None, count: int | None = None, **options: Any
) -> dict[str, Any]:
    """Takes the arguments of `evaluate`. Runs in one process.

    Args:
        out: a folder for `analysis.json` and the plots.
        count: how many labelled examples to recombine. The default keeps it to a minute or so.
    """
    model, task, _, _, world = open_evaluation(*arguments, **options)
    if not isinstance(task, DownstreamTask):
        raise UniterError(
            "This needs a finetuned model. For a pretrained one, add --task retrieval."
        )
    model.to(world.device, world.dtype).eval()
    if world.size > 1:
        raise UniterError("An analysis runs in one process. Start it without a launcher.")
    examples = np.flatnonzero(task.labelled(task.corpus.data, task.corpus.rows))
    if len(examples) < 2:
        raise UniterError("The split has no labelled examples. Name another --split.")

    analysis = {"readings": _readings(model, task, examples)}
    # Swapping the image of a referring expression would swap the regions that are scored.
    if task.has_fixed_outputs:
        analysis["interactions"] = _interactions(model, task, examples, count)
    elif not analysis["readings"]:
        raise UniterError("For this task only gates can be analysed, and this model has none.")
    if out:
        _write(Path(out), analysis)
    return analysis


def _interactions(
    model: UniterForTask, task: DownstreamTask, examples: np.ndarray, count: int | None
) -> dict[str, Any]:
    is_late = model.fusion is not None and model.fusion.encoding != "joint"
    method = ThroughTheFusion if is_late else ThroughTheEncoder
    names = method.names(model)
    count = count or min(largest_count(len(names), method.GRID), MOST_EXAMPLES)
    if count < 2:
        raise UniterError("Recombining takes two or more examples. Raise --count.")
    sample = np.sort(np.random.default_rng(0).permutation(examples)[:count])
    logits_of = method(model, task, sample)

    def predict(indices: Tensor) -> Tensor:
        logits = logits_of(indices).view(len(indices), -1, model.outputs)
        # A softmax ignores what is added to all of its logits, so that is no interaction.
        return (logits - logits.mean(2, keepdim=True) * (model.link == "softmax")).flatten(1)

    parts = decompose(predict, len(sample), len(names), method.CHUNK)

    orders = {"unimodal (EMAP)": parts.unimodal}
    if len(names) > 2:
        orders["unimodal + bimodal"] = parts.unimodal + parts.bimodal
    scores = {}
    if task.label_column:  # retrieval is scored on all pairs, not on the true ones
        for name, logits in (orders | {"full model": parts.full}).items():
            outputs = model.summarise(logits.float().view(-1, model.outputs))
            scores[name] = task.scores(sample, outputs.reshape(len(sample), -1).numpy())
    return {
        "modalities": names,
        "examples": len(sample),
        "variance": dict(list(parts.shares().items())[: max(len(names), 2)]),
        "metric": task.settings.metric or next(iter(task.metrics)),
        "scores": scores,
    }


def _readings(model: UniterForTask, task: DownstreamTask, examples: np.ndarray) -> dict[str, Any]:
    """For each kind of reading, its mean over the examples of each label, commonest first."""
    if model.fusion is None:
        return {}
    found = defaultdict(list)
    for batch in example_batches(task, examples, model.device):
        for kind, values in model.fusion_readings(batch).items():
            found[kind].append(values.cpu())

    members = defaultdict(list)
    for place, labels in enumerate(task.label_sets(examples)):
        for label in labels:
            members[label].append(place)
    labels = sorted(members, key=lambda label: -len(members[label]))
    tables = {}
    for kind, parts in found.items():
        values = torch.cat(parts)
        values = values.view(len(examples), -1, values.shape[1]).mean(1)
        names = model.fusion.names[: values.shape[1]]  # MLDL's side information has no weight
        tables[kind] = {
            label: dict(zip(names, values[members[label]].mean(0).tolist(), strict=True))
            for label in labels
        }
    return tables


def _write(folder: Path, analysis: dict[str, Any]) -> None:
    write_json(folder / "analysis.json", analysis)
    if found := analysis.get("interactions"):
        scores = {name: own[found["metric"]] for name, own in found["scores"].items()}
        plot_interactions(folder / "interactions.png", found["variance"], scores, found["metric"])
    for kind, table in analysis["readings"].items():
        rows = [list(row.values()) for row in table.values()]
        modalities = list(next(iter(table.values())))
        plot_readings(folder / f"{kind}.png", rows, list(table), modalities, f"Mean {kind}")
