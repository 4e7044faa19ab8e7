"""The model and tokenizer that a run starts from, fitted to its features."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from torch import nn
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from uniter.data.store import FeatureStore
from uniter.errors import UniterError
from uniter.files import read_json
from uniter.model.config import UniterConfig
from uniter.model.loading import UniterPreTrainedModel
from uniter.presets import find_config
from uniter.train.config import ModelSettings

Model = TypeVar("Model", bound=UniterPreTrainedModel)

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


def open_tokenizer(source: str) -> PreTrainedTokenizerBase:
    remedy = "Set model.tokenizer to a BERT tokenizer's folder or hub id."
    try:
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except (OSError, ValueError, KeyError) as error:
        cause = str(error).partition("\n")[0]
        raise UniterError(f"There is no tokenizer at {source} ({cause}). {remedy}") from error
    # Given a folder without a vocabulary, transformers makes a tokenizer that knows no word.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UniterError(f"{source} holds no vocabulary. {remedy}")
    return tokenizer


def load_model(
    model_class: type[Model],
    settings: ModelSettings,
    tokenizer: PreTrainedTokenizerBase,
    stores: Sequence[FeatureStore],
) -> Model:
    """In float32. New weights come from torch's global generator."""
    fields = {
        "hidden_dropout_prob": settings.dropout,
        "attention_probs_dropout_prob": settings.dropout,
    }
    features = feature_fields(stores)
    if settings.from_scratch:
        sizes = {"vocab_size": len(tokenizer)}
        return model_class(UniterConfig.from_preset(settings.preset, **fields, **features, **sizes))

    source = settings.checkpoint or _preset_bert(settings)
    start, info = model_class.from_pretrained(
        source, dtype="float32", output_loading_info=True, **fields
    )
    if len(tokenizer) > start.config.vocab_size:
        raise UniterError(
            f"The tokenizer {tokenizer.name_or_path} has {len(tokenizer)} words, but {source} has "
            f"{start.config.vocab_size}. Set model.tokenizer to the one it was trained with."
        )
    # Modules that the checkpoint did not have can take any size.
    afresh = [m for m in DETECTOR_MODULES if any(k.startswith(m) for k in info["missing_keys"])]
    if settings.new_detector:
        afresh = list(DETECTOR_MODULES)
    elif DETECTOR_MODULES[0] not in afresh:
        classes = "region_classifier" not in afresh and hasattr(start, "region_classifier")
        check_features(start.config, stores[0], source, classes)
    return _refitted(start, features, tuple(afresh))


def feature_fields(stores: Sequence[FeatureStore]) -> dict[str, Any]:
    """The model's config fields that these stores decide. They must share a detector."""
    first = stores[0].manifest
    classes = max(store.manifest.num_classes for store in stores)
    for store in stores:
        other = store.manifest
        if (other.detector, other.feature_size) != (first.detector, first.feature_size) or (
            other.num_classes not in (0, classes)
        ):
            raise UniterError(
                f"{stores[0].folder} holds {_describe(stores[0])}, but {store.folder} holds "
                f"{_describe(store)}. Extract both with the same detector."
            )
    fields = {"detector": first.detector, "feature_size": first.feature_size}
    return fields | ({"num_region_classes": classes} if classes else {})


def check_features(config: UniterConfig, store: FeatureStore, source: str, classes: bool) -> None:
    """Features of another detector can halve a model's accuracy without any other sign."""
    manifest = store.manifest
    if (
        config.feature_size != manifest.feature_size
        or config.detector not in (None, manifest.detector)
        or (classes and manifest.num_classes not in (0, config.num_region_classes))
    ):
        raise UniterError(
            f"{source} was trained on features {config.feature_size} wide with "
            f"{config.num_region_classes} classes, from the detector {config.detector}, but "
            f"{store.folder} holds {_describe(store)}. Extract with the model's detector; or train "
            "with model.new_detector=true, which starts the region projection and heads afresh."
        )


def _describe(store: FeatureStore) -> str:
    manifest = store.manifest
    return (
        f"features {manifest.feature_size} wide with {manifest.num_classes} classes, "
        f"from the detector {manifest.detector}"
    )


def _refitted(start: Model, fields: dict[str, Any], afresh: tuple[str, ...]) -> Model:
    """`start` with these config fields, and new weights in the modules `afresh`."""
    start.config.update(fields)
    if not afresh:
        return start
    model: nn.Module = type(start)(start.config)
    kept = {name: p for name, p in start.named_parameters() if not name.startswith(afresh)}
    model.load_state_dict(kept, strict=False)
    return model  # type: ignore[return-value]


def _preset_bert(settings: ModelSettings) -> str:
    path = find_config("model", settings.preset)
    if bert := read_json(path).get("bert"):
        return bert
    raise UniterError(
        f'{path} names no "bert" to start from. Add one; or set model.tokenizer, and either '
        "model.checkpoint or model.from_scratch=true."
    )


def _is_file(source: str) -> bool:
    return Path(source).is_file() or source.endswith(".pt")
