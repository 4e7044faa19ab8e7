"""Reads a model's weights, tokenizer and task, and builds it for the features at hand."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Self, get_args

import torch
from pydantic import Field, PositiveFloat, field_validator, model_validator
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from uniter.config import Probability, Section, find_config
from uniter.data.store import FeatureStore, Manifest
from uniter.data.store.union import check_same_detector, describe_features, is_same_detector
from uniter.errors import UniterError
from uniter.files import read_json
from uniter.model.adapters import LoraTarget
from uniter.model.checkpoint import Checkpoint, find_file, with_bases
from uniter.model.config import UniterConfig
from uniter.tasks.pretraining import Pretraining
from uniter.tasks.registry import PRETRAINING, as_trained, find_task, task_name
from uniter.tasks.task import Task

# The modules whose weights only mean something for one detector's features.
DETECTOR_MODULES = (
    "uniter.img_embeddings.img_linear",
    "uniter.img_embeddings.mask_embedding",
    "feat_regress",
    "region_classifier",
)


class LoraSettings(Section):
    """The keys under `model.lora`. `targets` are linear layers of each transformer block."""

    rank: Annotated[int, Field(ge=1, le=1024)] = 8
    alpha: PositiveFloat = 16
    dropout: Probability = 0
    targets: Annotated[list[LoraTarget], Field(min_length=1)] = list(get_args(LoraTarget))


class ModelSettings(Section):
    """The keys under `model` in a run's config."""

    preset: str = "base"
    checkpoint: str | None = None
    from_scratch: bool = False
    tokenizer: str | None = None
    dropout: Probability = 0.1
    allow_other_detector: bool = False
    new_projection: bool = False
    new_head: bool = False
    freeze_encoder: bool = False
    lora: LoraSettings | None = None

    @field_validator("lora", mode="before")
    @classmethod
    def _on_or_off(cls, value: Any) -> Any:
        return {"true": {}, "false": None}.get(str(value).lower(), value)

    @model_validator(mode="after")
    def _one_start(self) -> Self:
        if self.checkpoint and self.from_scratch:
            raise ValueError("give either checkpoint or from_scratch, not both.")
        if self.lora and self.freeze_encoder:
            raise ValueError("give either lora or freeze_encoder, not both.")
        return self


@dataclass(frozen=True)
class ModelParts:
    """A model before it is built. Its head may depend on data, which needs the tokenizer first.

    Attributes:
        checkpoint: without tensors, for a model that starts from scratch.
        tokenizer: None for a model of ready vectors alone.
    """

    settings: ModelSettings
    checkpoint: Checkpoint
    tokenizer: PreTrainedTokenizerBase | None
    task: type[Task] = Pretraining

    def with_task(self, task: type[Task], checkpoint: Checkpoint | None = None) -> Self:
        """Return the parts for `task`, whose tokens are added to the tokenizer in place."""
        if self.tokenizer:
            task.extend_tokenizer(self.tokenizer)
        return replace(self, task=task, checkpoint=checkpoint or self.checkpoint)

    def trained(self, name: str | None = None) -> Self:
        """Return the parts for a task that the weights can do already: by default, their own."""
        checkpoint = as_trained(self.checkpoint)
        trained = task_name(checkpoint.config)
        task = find_task(name := name or trained)
        if trained == PRETRAINING:
            heads = task.pretrained_heads
            is_able = bool(heads) and all(map(checkpoint.has, heads))
        else:
            is_able = name == trained
        if not is_able:
            raise UniterError(
                f"{checkpoint.source} has no trained head for {name}. Train one first."
            )
        return self.with_task(task, task.adapt(checkpoint))

    def build(self, stores: Sequence[FeatureStore] = (), dtype: torch.dtype = torch.float32) -> Any:
        """Build the task's model for these features. New weights come from torch's generator."""
        self.check_vocabulary()
        config = self.checkpoint.with_fields(**self.feature_fields(stores)).config
        model_class = self.task.model_class
        if self.checkpoint.tensors:
            new_modules = DETECTOR_MODULES if self.settings.new_projection else ()
            model = model_class.from_checkpoint(self.checkpoint, config, new_modules, dtype=dtype)
        else:
            model = model_class(config)
        if self.settings.freeze_encoder and config.has_encoder:
            model.uniter.requires_grad_(False)
        return model

    def check_vocabulary(self) -> None:
        """Refuse a tokenizer with more words than the model has embeddings for."""
        size = self.checkpoint.config.vocab_size
        if self.tokenizer and len(self.tokenizer) > size:
            raise UniterError(
                f"The tokenizer {self.tokenizer.name_or_path} has {len(self.tokenizer)} words, but "
                f"{self.checkpoint.source} has {size}. Name the one that it was trained with in "
                "model.tokenizer (or --tokenizer)."
            )

    def feature_fields(self, stores: Sequence[FeatureStore]) -> dict[str, Any]:
        """Check that these stores fit the model, and return what its config must say of them."""
        if not stores:
            return {}
        store, config = check_same_detector(stores), self.checkpoint.config
        if self.checkpoint.has("uniter.img_embeddings") and not self.settings.new_projection:
            check_detector(
                config,
                f"{store.folder} holds",
                store.manifest,
                self.settings.allow_other_detector,
                num_classes=config.num_region_classes * self.checkpoint.has("region_classifier"),
                remedy=" model.new_projection=true trains the region projection and region heads "
                "afresh.",
            )
        return {
            "detector": store.manifest.detector,
            "box_settings": [store.manifest.settings for store in stores],
            "feature_size": store.manifest.feature_size,
            "num_region_classes": store.manifest.num_classes or config.num_region_classes,
        }


def load(
    source: ModelSettings | str | os.PathLike,
    has_features: bool | None = None,
    *,
    tokenizer: str | os.PathLike | None = None,
    allow_other_detector: bool = False,
    **hub: Any,
) -> ModelParts:
    """Read a model's parts, for training, evaluation, prediction or analysis.

    Args:
        source: a run's settings; or a saved model's folder, hub id or original `.pt` file.
        has_features: whether the model will be given regions. By default, as it was trained.
        tokenizer, allow_other_detector: for a saved model, as in `ModelSettings`.
        hub: options such as `revision`.
    """
    if isinstance(source, ModelSettings):
        settings, dropouts = source, ("hidden_dropout_prob", "attention_probs_dropout_prob")
        overrides = dict.fromkeys(dropouts, source.dropout) | {"dtype": "float32"}
    else:
        settings, overrides = saved_settings(source, tokenizer, allow_other_detector), {}

    if start := start_source(settings, has_features is not False):
        checkpoint = _read_checkpoint(start, hub)
        has_encoder = checkpoint.config.has_encoder
        if has_features not in (None, has_encoder):
            need = "needs a" if has_encoder else "reads ready vectors alone, so give no"
            raise UniterError(f"{checkpoint.source} {need} feature store.")
        words = load_tokenizer(settings, **hub) if has_encoder else None
    else:
        words = load_tokenizer(settings) if has_features is not False else None
        sizes = {"vocab_size": len(words)} if words else {}
        config = UniterConfig.from_preset(settings.preset, **sizes)
        checkpoint = Checkpoint(settings.preset, {}, config.to_dict())
    return ModelParts(settings, checkpoint.with_fields(**overrides), words)


def _read_checkpoint(source: str, hub: dict[str, Any]) -> Checkpoint:
    """Read a checkpoint. A name that is not on disk is a hub id, or else a mistyped folder."""
    try:
        return Checkpoint.read(source, **hub)
    except OSError as error:
        if Path(source).exists():
            raise
        cause = str(error).partition("\n")[0]
        raise UniterError(
            f"There is no folder or file {source} in {Path.cwd()}. Check the path. If it is a hub "
            f"id, the hub did not give it: {cause}"
        ) from error


def saved_settings(
    source: str | os.PathLike,
    tokenizer: str | os.PathLike | None = None,
    allow_other_detector: bool = False,
) -> ModelSettings:
    """Return the settings that open a saved model as it is."""
    return ModelSettings(
        checkpoint=os.fspath(source),
        tokenizer=os.fspath(tokenizer) if tokenizer else None,
        allow_other_detector=allow_other_detector,
    )


def load_tokenizer(settings: ModelSettings, **hub: Any) -> PreTrainedTokenizerBase:
    """Load the named tokenizer, else the checkpoint's, else (as for a `.pt` file) the preset's."""
    source = settings.checkpoint
    if source and not settings.tokenizer:
        *adapters, base = with_bases(source, hub)
        saved = (a for a in adapters if find_file(a[0], "tokenizer_config.json", **a[1]))
        source, hub = next(saved, base)
    if settings.tokenizer or not source or Path(source).is_file():
        source, hub = settings.tokenizer or _preset_bert(settings), {}
    remedy = "Name a tokenizer's folder or hub id in model.tokenizer (or --tokenizer)."
    try:
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False, **hub)
    except (OSError, ValueError, KeyError) as error:
        cause = str(error).partition("\n")[0]
        raise UniterError(f"There is no tokenizer at {source} ({cause}). {remedy}") from error
    # Given a folder without a vocabulary, transformers makes a tokenizer that knows no word.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UniterError(f"{source} holds no vocabulary. {remedy}")
    return tokenizer


def check_detector(
    config: UniterConfig,
    source: str,
    features: Manifest,
    allow_other: bool = False,
    num_classes: int = 0,
    remedy: str = "",
) -> None:
    """Refuse features of another detector, which can halve a model's accuracy with no other sign.

    Args:
        source: what has the features, with a verb: "this detector gives".
        num_classes: of the model's soft labels, if it has a head for them.
    """
    trained = Manifest(
        detector=config.detector or {}, feature_size=config.feature_size, num_classes=num_classes
    )
    if is_same_detector(trained, features, by_shape_only=allow_other or config.detector is None):
        return
    override = ", or pass --allow-other-detector (model.allow_other_detector=true)"
    fits = is_same_detector(trained, features, by_shape_only=True)
    raise UniterError(
        f"This model was trained on {describe_features(trained)}, but {source} "
        f"{describe_features(features)}. Use the model's detector{override * fits}.{remedy}"
    )


def start_source(settings: ModelSettings, has_features: bool) -> str | None:
    """Return the folder, file or hub id of the weights to start from, or None from scratch."""
    if settings.checkpoint or not has_features or settings.from_scratch:
        return settings.checkpoint
    return _preset_bert(settings)


def _preset_bert(settings: ModelSettings) -> str:
    path = find_config("model", settings.preset)
    if bert := read_json(path).get("bert"):
        return bert
    raise UniterError(
        f'{path} names no "bert" to start from. Add one; or set model.tokenizer, and either '
        "model.checkpoint or model.from_scratch=true."
    )
