"""Starting a model as a simple baseline: choosing its text towers, and fitting its linear probe."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from uniter.batch import PackedBatch
from uniter.data.example_data import ExampleData
from uniter.errors import UniterError
from uniter.extract.detectors.text_vectors import rebuild_embedder, text_tower_of
from uniter.fusion import DecisionFusion
from uniter.fusion.registry import find_fusion
from uniter.tasks.finetuning.model import UniterForTask
from uniter.tasks.finetuning.probe import ALIGNED, SENTENCE, LinearProbe, dense_features, term_keys
from uniter.tasks.finetuning.task import DownstreamTask
from uniter.tasks.task import example_batches
from uniter.train.config import FinetuneConfig
from uniter.train.engine import World

logger = logging.getLogger(__name__)

MAX_EXAMPLES = 2_000_000  # each rank holds their text vectors, at up to 4.6 KB each
# SigLIP's text tower is slow, and knows only captions: short texts that describe the image.
MAX_CAPTION_WORDPIECES = 24
MAX_NAMED_LABELS = 10_000
# The probe is fitted on a sample beyond these, and keeps the commonest terms.
MAX_ROWS, MAX_LOGITS = 100_000, 50_000_000
MAX_TERMS, MAX_TERM_WEIGHTS = 30_000, 5_000_000
# The mean length of each block of features, once it is centred. TF-IDF's is 1.
LENGTHS = {"image": 0.7, SENTENCE: 0.7, ALIGNED: 1.0, "product": 0.5, "similarities": 1.7}
STRENGTHS = (0.25, 0.7, 2.0, 6.0, 20.0, 60.0, 200.0)  # inverse L2 penalties
ITERATIONS = 25  # of L-BFGS for each, which starts from the last one's weights
BIAS_PENALTY = 0.01  # keeps the logit finite for a label that the fitted rows lack
HELD_OUT = 5  # one image in this many chooses the penalty


def probe_fields(config: FinetuneConfig, data: ExampleData, rows: np.ndarray) -> dict[str, Any]:
    """Check that the run can start from a baseline, and return what `config.task` says of it."""
    assert config.probe
    task, settings = config.task_class(), config.probe
    is_plain = task.required.images == 1 and task.has_fixed_outputs and config.has_features
    if not is_plain or (
        config.fusion and issubclass(find_fusion(config.fusion.name), DecisionFusion)
    ):
        raise UniterError(
            "A probe needs a feature store, a task of one image with fixed labels or retrieval, "
            "and a head that is no decision fusion. Set probe=null."
        )
    if len(rows) > MAX_EXAMPLES:
        raise UniterError(f"A probe takes up to {MAX_EXAMPLES:,} examples. Set probe=null.")
    aligned = _aligned_tower(config, data.store.manifest.detector)
    if task.ranks_pairs:
        if not (aligned and getattr(config.task, "contrastive", False)):
            raise UniterError(
                "Retrieval's probe is SigLIP's own similarity. It needs task.contrastive=true, and "
                "a store from `uniter extract --detector siglip`. Or set probe=null."
            )
        return {"text_towers": [aligned]}
    is_short = np.median(data.wordpieces.lengths[rows]) <= MAX_CAPTION_WORDPIECES
    are_captions = is_short and task.texts_describe_images and not config.task.default_text
    towers = [aligned] if aligned and are_captions else []
    if settings.sentence_encoder:
        towers.append(_checked({"name": SENTENCE, "weights": settings.sentence_encoder}))
    return {"text_towers": towers}


def start_from_baseline(
    config: FinetuneConfig, model: UniterForTask, task: DownstreamTask, world: World
) -> None:
    """Zero the model's head, and give it a fitted probe unless its baseline is the backbone."""
    model.zero_head()
    if task.ranks_pairs:
        return
    for vectors in task.corpus.vectors.values():
        vectors.take(np.arange(1), 1)  # all ranks share the work of embedding the texts
    # One rank fits, as rounding could make two of them choose differently.
    fields, weights, tuned = world.on_main(lambda: _fit(config, model, task, world.device))
    for name in tuned.keys() - config.task.model_fields_set:
        logger.info("Chose task.%s=%s", name, tuned[name])
        setattr(task.settings, name, tuned[name])  # which validation shares
        model.settings[name] = tuned[name]
    model.settings["probe"] = fields
    model.probe, model.starts_from_baseline = LinearProbe(model.config, model.outputs), True
    model.probe.load_state_dict(weights)


def _fit(
    config: FinetuneConfig, model: UniterForTask, task: DownstreamTask, device: torch.device
) -> tuple[dict[str, Any], dict[str, Tensor], dict[str, Any]]:
    """Return a probe's config and weights, and the task's settings that suit it."""
    size = min(len(task.corpus), MAX_ROWS, MAX_LOGITS // model.outputs)
    examples = np.sort(np.random.default_rng(0).choice(len(task.corpus), size, replace=False))
    logger.info("Fitting a linear probe on %d of the %d examples", size, len(task.corpus))
    probe, terms, blocks = _features(model, task, examples)
    labels = torch.from_numpy(task.labels(examples))

    def logits_of(outputs: Tensor) -> Tensor:
        return model.arrange(outputs, None)  # type: ignore[arg-type]

    problem = ProbeProblem(
        terms,
        blocks,
        _label_vectors(config, task),
        model.outputs,
        lambda outputs, rows: model.losses(logits_of(outputs), labels[rows].to(device)).sum(),
        device,
    )
    images = np.unique(task.corpus.image_ids[examples], return_inverse=True)[1]
    is_held_out = np.random.default_rng(0).permutation(images.max() + 1)[images] % HELD_OUT == 1
    strength, tuned = STRENGTHS[2], {}
    if is_held_out.any():
        strength, outputs = problem.tune(np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out))
        tuned = task.tune(examples[is_held_out], model.summarise(logits_of(outputs)).cpu().numpy())
    problem.fit(np.arange(size), strength)
    problem.write_to(probe)
    return model.settings["probe"], probe.state_dict(), tuned


class ProbeProblem:
    """The convex problem of a probe's weights, under an L2 penalty.

    Args:
        label_vectors: by block of features, the labels' names in the same space [outputs, width].
            A multiple of these is added to that block's weights, so a label is known a little
            from its name alone, however few examples it has.
        loss: maps outputs [rows, outputs] and their rows to their summed loss.
    """

    def __init__(
        self,
        terms: sparse.csr_array,
        blocks: dict[str, Tensor],
        label_vectors: dict[str, Tensor],
        outputs: int,
        loss: Callable[[Tensor, np.ndarray], Tensor],
        device: torch.device,
    ) -> None:
        self._terms, self._loss = terms, loss
        features = torch.cat(list(blocks.values()), dim=1)
        self._mean = features.mean(0)
        scales, priors = [], []
        for name, block in blocks.items():
            length = block.var(0, correction=0).sum().sqrt().item()
            scales.append(
                torch.full(block.shape[1:], LENGTHS[name] / length if length > 1e-6 else 0.0)
            )
            if name in label_vectors:
                prior, start = torch.zeros(len(self._mean), outputs), sum(map(len, scales[:-1]))
                prior[start : start + block.shape[1]] = _standardised(label_vectors[name].T, block)
                priors.append(prior)
        self._scale = torch.cat(scales)
        self._features = (features - self._mean).to(device)
        self._priors = torch.stack(priors or [torch.zeros(len(self._mean), outputs)], 2).to(device)
        shapes = [
            (terms.shape[1], outputs),
            (len(self._mean), outputs),
            self._priors.shape[2:],
            (outputs,),
        ]
        self._weights = [torch.zeros(shape, device=device, requires_grad=True) for shape in shapes]

    def tune(self, train: np.ndarray, held_out: np.ndarray) -> tuple[float, Tensor]:
        """Return the strength of least loss on `held_out`, with its outputs there."""
        best: tuple[float, float, Tensor] | None = None
        for strength in STRENGTHS:
            self.fit(train, strength)
            with torch.no_grad():
                outputs = self._outputs(self._terms[held_out], self._features[held_out])
                loss = self._loss(outputs, held_out).item()
            if best and not loss < best[0]:
                break
            best = loss, strength, outputs
        assert best
        return best[1:]

    def fit(self, rows: np.ndarray, strength: float) -> None:
        terms, features = self._terms[rows], self._features[rows]
        optimizer = torch.optim.LBFGS(
            self._weights, max_iter=ITERATIONS, history_size=5, line_search_fn="strong_wolfe"
        )

        def objective() -> Tensor:
            optimizer.zero_grad()
            penalty = sum(weights.square().sum() for weights in self._weights[:-1]) / (2 * strength)
            penalty += BIAS_PENALTY / 2 * self._weights[-1].square().sum()
            value = self._loss(self._outputs(terms, features), rows) + penalty
            value.backward()
            return value

        optimizer.step(objective)

    @torch.no_grad()
    def write_to(self, probe: LinearProbe) -> None:
        """Set the probe's weights, with the centring and the scales folded into them."""
        dense = self._dense().cpu()
        probe.sparse.copy_(self._weights[0])
        probe.dense.copy_(dense)
        probe.bias.copy_(self._weights[3].cpu() - self._mean @ dense)

    def _dense(self) -> Tensor:
        _, weights, multiples, _ = self._weights
        return weights * self._scale.to(weights.device)[:, None] + self._priors @ multiples

    def _outputs(self, terms: sparse.csr_array, features: Tensor) -> Tensor:
        words = _SparseProduct.apply(terms, self._weights[0])
        return words + features @ self._dense() + self._weights[3]


class _SparseProduct(torch.autograd.Function):
    """SciPy's product of a sparse matrix with weights, whose gradient is deterministic."""

    @staticmethod
    def forward(context: Any, matrix: sparse.csr_array, weights: Tensor) -> Tensor:
        context.matrix = matrix
        return torch.from_numpy(matrix @ weights.detach().cpu().numpy()).to(weights.device)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, torch.from_numpy(context.matrix.T @ gradient.cpu().numpy()).to(gradient.device)


@torch.no_grad()
def _features(
    model: UniterForTask, task: DownstreamTask, examples: np.ndarray
) -> tuple[LinearProbe, sparse.csr_array, dict[str, Tensor]]:
    """Return a probe that knows its terms, and the examples' TF-IDF and dense features."""
    config, texts, parts = model.config, [], []
    for batch in example_batches(task, examples, torch.device("cpu")):
        parts.append(dense_features(config, batch))
        texts.append(replace(batch, region_features=torch.empty(0), vectors={}))
    blocks = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    keys = torch.cat([term_keys(batch, config.vocab_size).flatten() for batch in texts])
    keys, counts = keys[keys >= 0].unique(return_counts=True)
    limit = min(MAX_TERMS, MAX_TERM_WEIGHTS // model.outputs, max(int((counts > 1).sum()), 1))
    kept = counts.argsort(descending=True, stable=True)[:limit].sort().values
    width = sum(block.shape[1] for block in blocks.values())
    model.settings["probe"] = {"terms": keys[kept].tolist(), "width": width}
    probe = LinearProbe(config, model.outputs)
    probe.idf.copy_(1 + ((1 + len(examples)) / (1 + counts[kept])).log().clamp(min=0))

    def matrix(batch: PackedBatch) -> sparse.csr_array:
        numbers, offsets, weights = (array.numpy() for array in probe.terms(batch))
        return sparse.csr_array(
            (weights, numbers, np.append(offsets, len(numbers))), (len(offsets), len(kept))
        )

    return probe, sparse.vstack(list(map(matrix, texts)), "csr"), blocks


def _label_vectors(config: FinetuneConfig, task: DownstreamTask) -> dict[str, Tensor]:
    """Embed the labels' names in the space of the image, and in that of the sentence encoder."""
    if not 1 < len(task.label_names) <= MAX_NAMED_LABELS:
        return {}
    names = [name.replace("_", " ") for name in task.label_names]
    towers = {"image": _aligned_tower(config, task.config.detector)}
    towers |= {
        tower["name"]: tower for tower in task.config.text_towers if tower["name"] != ALIGNED
    }
    return {
        block: torch.from_numpy(rebuild_embedder(tower).embed(names))
        for block, tower in towers.items()
        if tower
    }


def _standardised(weights: Tensor, block: Tensor) -> Tensor:
    """Scale `weights` [width, outputs] so that the outputs of `block` vary by a fifth."""
    return 0.2 * weights / (block @ weights).std(0, correction=0).mean().clamp(min=1e-4)


def _aligned_tower(config: FinetuneConfig, detector: Any) -> dict[str, Any] | None:
    tower = text_tower_of(detector) if config.probe and config.probe.aligned else None
    return tower and _checked(tower)


def _checked(tower: dict[str, Any]) -> dict[str, Any]:
    """Refuse a tower that a saved model could not load by itself."""
    try:
        rebuild_embedder(tower)
    except UniterError as error:
        raise UniterError(
            f"A probe's {tower['name']} tower must be the hub id of a well-known publisher, which "
            f"{tower['weights']} is not. Change probe.sentence_encoder, or set probe.aligned=false."
        ) from error
    return tower
