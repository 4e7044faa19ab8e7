"""A saved model, opened on one split of a table."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from uniter.batch import Capacity
from uniter.data.corpus import Corpus, open_corpus
from uniter.data.example_data import ExampleData, RequiredColumns
from uniter.data.example_table import ExampleTable
from uniter.errors import UniterError
from uniter.model.loading import UniterPreTrainedModel
from uniter.ops.precision import Precision
from uniter.tasks import vcr
from uniter.tasks.finetuning.task import DownstreamTask
from uniter.tasks.pretraining.model import UniterForPreTraining
from uniter.tasks.registry import PRETRAINING, TASKS, stored_settings, trained_task
from uniter.tasks.task import SWEEP_SEQUENCES, Sharding
from uniter.train.checks.findings import Findings
from uniter.train.checks.texts import check_tokenizer, check_words
from uniter.train.config import TOKENS_PER_PACK, ModelSettings
from uniter.train.engine import World
from uniter.train.fast_paths import score_with_kernels
from uniter.train.start import CPU_TOKENS_PER_PACK, build_model, load_start, room_for_wordpieces


class SavedModel:
    """
    Args:
        model: a folder, a hub id, or a file of the original code.
        features: none for a model of ready vectors, and for VCR up to two.
        task: by default the model's own. A pretrained model can also do "retrieval", zero-shot.
        shortlist: for a contrastive retrieval model, in place of its own. 0 scores all pairs.
        kernels: whether to use the Triton kernels, once they have passed the self-check.

    Attributes:
        task: on this split. None for pretraining.
    """

    def __init__(
        self,
        model: str | Path,
        examples: str | Path,
        features: str | Path | Sequence[str | Path] | None = None,
        split: str = "test",
        task: str | None = None,
        tokenizer: str | None = None,
        precision: Precision | None = None,
        allow_other_detector: bool = False,
        shortlist: int | None = None,
        kernels: bool = False,
    ) -> None:
        stores = [features] if isinstance(features, str | Path) else features or []
        settings = ModelSettings(
            checkpoint=str(model), tokenizer=tokenizer, allow_other_detector=allow_other_detector
        )
        self.world, self.split = World(precision), split
        checkpoint, vocabulary = load_start(settings, has_features=bool(stores))
        if vocabulary:
            Findings(check_tokenizer(settings, checkpoint, vocabulary)).enforce()
        trained = trained_task(checkpoint) or PRETRAINING
        name = task or trained
        if name not in (*TASKS, PRETRAINING):
            raise UniterError(f"There is no task {name!r}. Choose from {', '.join(TASKS)}.")
        able = [trained]
        if trained == PRETRAINING:
            able = [PRETRAINING, "retrieval"] if checkpoint.has("itm_output") else []
        if name not in able:
            raise UniterError(f"{model} has no trained head for {name}. Train one first.")

        stored = (checkpoint.config.task or {}) | {"name": name}
        if shortlist is not None:
            if shortlist < 0 or (shortlist and not stored.get("contrastive")):
                raise UniterError(
                    "A shortlist is a number from 0 up, and needs a retrieval model that was "
                    "finetuned with task.contrastive=true."
                )
            stored["shortlist"] = shortlist

        model_class: type[UniterPreTrainedModel] = UniterForPreTraining
        required = RequiredColumns()
        if task_class := TASKS.get(name):
            model_class = task_class.model_class
            checkpoint = model_class.adapt(checkpoint).without("region_classifier")
            required = replace(task_class.required, vectors=checkpoint.config.vector_names)
            if vocabulary:
                task_class.extend_tokenizer(vocabulary)
        elif vocabulary and "answer_choices" in ExampleTable(Path(examples)).columns:
            required = vcr.Vcr.required
            vcr.Vcr.extend_tokenizer(vocabulary)
        data = ExampleData(Path(examples), list(map(Path, stores)), vocabulary, required)
        room = room_for_wordpieces(checkpoint.config, required.texts_per_sequence)
        self.checkpoint, self.corpus = checkpoint, open_corpus(data, data.rows(split), room)
        Findings(check_words(self.corpus, split)).enforce()
        if name == PRETRAINING and required is vcr.Vcr.required:
            self.corpus = vcr.with_true_choices(self.corpus)

        self.model = build_model(model_class, checkpoint, vocabulary, settings, data.store.stores)
        self.sharding = scoring_sharding(self.world)
        if kernels:
            score_with_kernels(self.world, self.model, scoring_capacity(self.corpus, self.sharding))
        self.runner = self.world.runner(self.model.to(self.world.device, self.world.dtype))
        self.task: DownstreamTask | None = None
        if task_class:
            known = stored_settings(task_class, stored)
            self.task = task_class(known, self.model.config, self.corpus, self.sharding)


def scoring_sharding(world: World, most: int = TOKENS_PER_PACK) -> Sharding:
    tokens = min(most, CPU_TOKENS_PER_PACK) if world.device.type == "cpu" else most
    return Sharding(world.rank, world.size, tokens)


def scoring_capacity(corpus: Corpus, sharding: Sharding) -> Capacity:
    """The largest pack that scoring this corpus can make."""
    tokens = sharding.tokens_per_pack
    longest = int(corpus.text_lengths.max()), int(corpus.region_counts.max())
    return Capacity(tokens, tokens, tokens, SWEEP_SEQUENCES, *longest)
