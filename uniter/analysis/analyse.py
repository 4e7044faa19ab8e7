"""Measures whether a finetuned model uses interactions, and how it weighs its modalities."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from uniter.errors import UniterError
from uniter.files import write_json
from uniter.fusion import Input, Padded
from uniter.fusion.base import take_rows
from uniter.fusion.interactions import decompose, largest_count
from uniter.fusion.plots import plot_interactions, plot_readings
from uniter.ops.devices import Precision
from uniter.tasks.finetuning.model import UniterForTask
from uniter.tasks.finetuning.task import DownstreamTask
from uniter.tasks.task import EXAMPLES_PER_PASS, example_batches, packed_batches
from uniter.train.evaluate import Features, open_evaluation

MAX_EXAMPLES = 2000
# How many recombinations to make at most, and how many at a time.
ENCODER_BUDGET, FUSION_BUDGET = (40_000, EXAMPLES_PER_PASS), (1_000_000, 4096)

# [K, modalities], the example that each modality comes from -> [K, logits of one example].
Recombiner = Callable[[Tensor], Tensor]


@torch.no_grad()
def analyse(
    model: str | Path,
    examples: str | Path,
    features: Features = None,
    split: str = "test",
    task: str | None = None,
    tokenizer: str | None = None,
    precision: Precision | None = None,
    allow_other_detector: bool = False,
    *,
    out: str | Path | None = None,
    count: int | None = None,
) -> dict[str, Any]:
    """Analyse a saved model on one split, in one process. Most arguments are `evaluate`'s.

    Args:
        out: a folder for `analysis.json` and the plots.
        count: how many labelled examples to recombine. The default keeps it to a minute or so.
    """
    options = split, task, tokenizer, precision, allow_other_detector
    network, opened, _, _, world = open_evaluation(model, examples, features, *options)
    if not isinstance(opened, DownstreamTask):
        raise UniterError(
            "This needs a finetuned model. For a pretrained one, add --task retrieval."
        )
    if world.size > 1:
        raise UniterError("An analysis runs in one process. Start it without a launcher.")
    labelled = np.flatnonzero(opened.labelled(opened.corpus.data, opened.corpus.rows))
    if len(labelled) < 2:
        raise UniterError("The split has no labelled examples. Name another --split.")

    network.to(world.device, world.dtype).eval()
    analysis = {"readings": _readings(network, opened, labelled)}
    # Swapping the image of a referring expression would swap the regions that are scored.
    if opened.has_fixed_outputs:
        analysis["interactions"] = _interactions(network, opened, labelled, count)
    elif not analysis["readings"]:
        raise UniterError("For this task only gates can be analysed, and this model has none.")
    if out:
        _write(Path(out), analysis)
    return analysis


def _interactions(
    model: UniterForTask, task: DownstreamTask, examples: np.ndarray, count: int | None
) -> dict[str, Any]:
    """Split the logits into the parts that one modality, two and more explain, and score each."""
    if model.fusion is not None and model.fusion.encoding != "joint" and not model.probe:
        names, recombine, (grid, chunk) = model.fusion.names, recombine_in_fusion, FUSION_BUDGET
    else:
        names = ["text", "image", *model.config.vector_names]
        recombine, (grid, chunk) = recombine_in_encoder, ENCODER_BUDGET
    count = count or min(largest_count(len(names), grid), MAX_EXAMPLES)
    if count < 2:
        raise UniterError("Recombining takes two or more examples. Raise --count.")
    sample = np.sort(np.random.default_rng(0).permutation(examples)[:count])
    logits_of = recombine(model, task, sample)

    def predict(indices: Tensor) -> Tensor:
        logits = logits_of(indices).view(len(indices), -1, model.outputs)
        # A softmax ignores what is added to all of its logits, so that is no interaction.
        return (logits - logits.mean(2, keepdim=True) * (model.link == "softmax")).flatten(1)

    parts = decompose(predict, len(sample), len(names), chunk)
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


def recombine_in_encoder(
    model: UniterForTask, task: DownstreamTask, sample: np.ndarray
) -> Recombiner:
    """Encode each recombination anew, as is needed where text and image attend to each other."""

    def logits_of(indices: Tensor) -> Tensor:
        sources = sample[indices.numpy()]
        texts, images = task.sequences(sources[:, 0]), task.sequences(sources[:, 1])
        # A tower's vectors go with the text.
        owners = sources[:, [*range(2, sources.shape[1]), *[0] * len(task.config.text_towers)]]
        mixed = replace(
            texts,
            images=images.images,
            masked_regions=images.masked_regions,
            vector_owners=owners.repeat(len(texts.lengths) // len(sources), axis=0),
        )
        batches = packed_batches(task, mixed, len(sources), model.device)
        return torch.cat([model.logits(model.embed(b)) for b in batches]).view(len(sources), -1)

    return logits_of


def recombine_in_fusion(
    model: UniterForTask, task: DownstreamTask, sample: np.ndarray
) -> Recombiner:
    """Encode each modality once, which is enough where they meet only in the fusion."""
    parts = []
    for batch in example_batches(task, sample, model.device):
        parts.append(model.fusion_inputs(model.embed(batch)))
    inputs = [_concatenate(modality) for modality in zip(*parts, strict=True)]
    first = inputs[0].values if isinstance(inputs[0], Padded) else inputs[0]
    rows = torch.arange(len(first)).view(len(sample), -1)  # of each example

    def logits_of(indices: Tensor) -> Tensor:
        assert model.fusion
        pairs = zip(inputs, indices.T, strict=True)
        outputs = model.fusion([take_rows(x, rows[sources].flatten()) for x, sources in pairs])
        return model.arrange(outputs.float(), batch.layout).view(len(indices), -1)

    return logits_of


def _concatenate(parts: tuple[Input, ...]) -> Input:
    if isinstance(parts[0], Padded):
        return Padded(*(torch.cat(field) for field in zip(*parts, strict=True)))
    return torch.cat(parts)  # type: ignore[arg-type]


def _readings(model: UniterForTask, task: DownstreamTask, examples: np.ndarray) -> dict[str, Any]:
    """Average each kind of reading, such as gates, over each label's examples, commonest first."""
    if model.fusion is None:
        return {}
    readings = defaultdict(list)
    for batch in example_batches(task, examples, model.device):
        for kind, values in model.fusion_readings(batch).items():
            readings[kind].append(values.cpu())

    members = defaultdict(list)
    for place, labels in enumerate(task.label_sets(examples)):
        for label in labels:
            members[label].append(place)
    labels = sorted(members, key=lambda label: -len(members[label]))
    tables = {}
    for kind, parts in readings.items():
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
    if interactions := analysis.get("interactions"):
        metric = interactions["metric"]
        scores = {name: values[metric] for name, values in interactions["scores"].items()}
        plot_interactions(folder / "interactions.png", interactions["variance"], scores, metric)
    for kind, table in analysis["readings"].items():
        rows = [list(row.values()) for row in table.values()]
        modalities = list(next(iter(table.values())))
        plot_readings(folder / f"{kind}.png", rows, list(table), modalities, f"Mean {kind}")
