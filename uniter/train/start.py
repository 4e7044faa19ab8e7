"""The weights and tokenizer that a run starts from, fitted to its features."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from uniter.config import find_config
from uniter.data.store import FeatureStore
from uniter.data.store.union import check_same_detector, describe
from uniter.errors import UniterError
from uniter.files import read_json
from uniter.model.checkpoint import Checkpoint
from uniter.model.config import UniterConfig
from uniter.model.loading import UniterPreTrainedModel
from uniter.train.config import ModelSettings

ORIGINAL_TOKENIZER = "google-bert/bert-base-cased"
CPU_TOKENS_PER_PACK = 4096  # in scoring: a pack's activations then stay in the cache

# The modules whose weights only mean something for one detector's features.
DETECTOR_MODULES = (
    "uniter.img_embeddings.img_linear",
    "uniter.img_embeddings.mask_embedding",
    "feat_regress",
    "region_classifier",
)


def load_tokenizer(settings: ModelSettings) -> PreTrainedTokenizerBase:
    """The one named, else the checkpoint's own, else the preset's: a `.pt` file has none."""
    own = settings.checkpoint if settings.checkpoint and not _is_file(settings.checkpoint) else None
    return open_tokenizer(settings.tokenizer or own or _preset_bert(settings))


def open_tokenizer(source: str | os.PathLike, **hub: Any) -> PreTrainedTokenizerBase:
    remedy = "Name a BERT tokenizer's folder or hub id in model.tokenizer (or --tokenizer)."
    try:
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False, **hub)
    except (OSError, ValueError, KeyError) as error:
        cause = str(error).partition("\n")[0]
        raise UniterError(f"There is no tokenizer at {source} ({cause}). {remedy}") from error
    # Given a folder without a vocabulary, transformers makes a tokenizer that knows no word.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UniterError(f"{source} holds no vocabulary. {remedy}")
    return tokenizer


def start_source(settings: ModelSettings, has_features: bool) -> str | None:
    """Return the folder, file or hub id of the weights to start from, or None from scratch."""
    if settings.checkpoint or not has_features or settings.from_scratch:
        return settings.checkpoint
    return _preset_bert(settings)


def load_start(
    settings: ModelSettings, has_features: bool = True
) -> tuple[Checkpoint, PreTrainedTokenizerBase | None]:
    """From scratch, the checkpoint holds no tensors. Without features there is no tokenizer."""
    if source := start_source(settings, has_features):
        checkpoint = Checkpoint.read(source)
        if checkpoint.config.has_encoder != has_features:
            need = "reads ready vectors alone, so give no" if has_features else "needs a"
            raise UniterError(f"{checkpoint.source} {need} feature store.")
        return checkpoint, load_tokenizer(settings) if has_features else None
    tokenizer = load_tokenizer(settings) if has_features else None
    sizes = {"vocab_size": len(tokenizer)} if tokenizer else {}
    config = UniterConfig.from_preset(settings.preset, **sizes)
    return Checkpoint(settings.preset, {}, config.to_dict()), tokenizer


def build_model[Model: UniterPreTrainedModel](
    model_class: type[Model],
    checkpoint: Checkpoint,
    tokenizer: PreTrainedTokenizerBase | None,
    settings: ModelSettings,
    stores: Sequence[FeatureStore],
) -> Model:
    """In float32. New weights come from torch's global generator."""
    if tokenizer and len(tokenizer) > checkpoint.config.vocab_size:
        raise UniterError(
            f"The tokenizer {tokenizer.name_or_path} has {len(tokenizer)} words, but "
            f"{checkpoint.source} has {checkpoint.config.vocab_size}. Name the one that it was "
            "trained with in model.tokenizer (or --tokenizer)."
        )
    dropouts = dict.fromkeys(
        ["hidden_dropout_prob", "attention_probs_dropout_prob"], settings.dropout
    )
    features = feature_fields(checkpoint, stores, settings) if stores else {}
    config = checkpoint.with_fields(**dropouts, **features, dtype="float32").config
    if checkpoint.tensors:
        afresh = DETECTOR_MODULES if settings.new_projection else ()
        model = model_class.from_checkpoint(checkpoint, config, afresh)
    else:
        model = model_class(config)
    for name, parameter in model.named_parameters():
        parameter.requires_grad = not (settings.freeze_encoder and name.startswith("uniter."))
    return model


def feature_fields(
    checkpoint: Checkpoint, stores: Sequence[FeatureStore], settings: ModelSettings
) -> dict[str, Any]:
    check_same_detector(stores)
    store = max(stores, key=lambda each: each.manifest.num_classes)
    if checkpoint.has("uniter.img_embeddings") and not settings.new_projection:
        _check_features(checkpoint, store, settings.allow_other_detector)
    return {
        "detector": store.manifest.detector,
        "box_settings": [each.manifest.settings for each in stores],
        "feature_size": store.manifest.feature_size,
        "num_region_classes": store.manifest.num_classes or checkpoint.config.num_region_classes,
    }


def room_for_wordpieces(config: UniterConfig, texts_per_sequence: int = 1) -> int:
    return (config.max_position_embeddings - 1) // texts_per_sequence - 1


def _check_features(checkpoint: Checkpoint, store: FeatureStore, allow_other: bool) -> None:
    """Features of another detector can halve a model's accuracy without any other sign."""
    config, manifest = checkpoint.config, store.manifest
    fits = config.feature_size == manifest.feature_size and (
        not checkpoint.has("region_classifier")
        or manifest.num_classes in (0, config.num_region_classes)
    )
    if fits and (allow_other or config.detector in (None, manifest.detector)):
        return
    keep = "model.allow_other_detector=true (or --allow-other-detector) keeps all weights. "
    raise UniterError(
        f"{checkpoint.source} was trained on features {config.feature_size} wide with "
        f"{config.num_region_classes} classes, from the detector {config.detector}, but "
        f"{describe(store)}. Use the model's detector. Otherwise: {keep if fits else ''}"
        "model.new_projection=true trains the region projection and region heads afresh."
    )


def _preset_bert(settings: ModelSettings) -> str:
    path = find_config("model", settings.preset)
    if bert := read_json(path).get("bert"):
        return bert
    raise UniterError(
        f'{path} names no "bert" to start from. Add one; or set model.tokenizer, and either '
        "model.checkpoint or model.from_scratch=true."
    )


def _is_file(source: str) -> bool:
    return Path(source).is_file()
