"""The model's sizes. Fields that BERT has keep BERT's names."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from transformers import AutoConfig, PreTrainedConfig

from uniter.config import find_config
from uniter.files import read_json

FORMAT_VERSION = 1
TOWER_PREFIX = "tower:"  # of the name under which a batch has a text tower's vectors


class UniterConfig(PreTrainedConfig):
    """The sizes and settings of a UNITER model. The defaults are UNITER-base.

    Attributes:
        feature_size: the width of a region feature.
        num_region_classes: the detector's classes, with the background as class 0.
        detector: the identity of the detector whose features the model was trained on, if known.
        box_settings: how the regions were chosen, in each feature store of its training.
        task: a finetuned model's task: its `name`, and its settings.
        fusion: if set, what takes the place of the task's head. See docs/fusion.md.
    """

    model_type = "uniter"

    vocab_size: int = 28996
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    hidden_act: str = "gelu"
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    initializer_range: float = 0.02
    layer_norm_eps: float = 1e-12
    feature_size: int = 2048
    num_region_classes: int = 1601
    detector: dict[str, Any] | None = None
    box_settings: list[dict[str, Any]] | None = None
    task: dict[str, Any] | None = None
    fusion: dict[str, Any] | None = None
    tie_word_embeddings: bool = True
    format_version: int = FORMAT_VERSION

    @classmethod
    def from_preset(cls, name: str | Path, **overrides: Any) -> Self:
        """Build the config of "tiny", "base", "large" or a JSON file of config fields."""
        return cls(**cls.known_fields(read_json(find_config("model", name))) | overrides)

    @staticmethod
    def known_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
        """Return those fields of another config, such as BERT's, that this class has too."""
        return {key: fields[key] for key in UniterConfig.__annotations__ if key in fields}

    @property
    def labels(self) -> list[str]:
        names = {int(number): name for number, name in (self.id2label or {}).items()}
        return [names[number] for number in range(len(names))]

    @property
    def has_encoder(self) -> bool:
        return (self.fusion or {}).get("states", "joint") is not None

    @property
    def vector_names(self) -> tuple[str, ...]:
        return tuple(vector["name"] for vector in (self.fusion or {}).get("vectors", []))

    @property
    def text_towers(self) -> list[dict[str, Any]]:
        """Return the identities of the frozen networks whose text vectors the model reads."""
        return (self.task or {}).get("text_towers", [])

    @property
    def default_text(self) -> str | None:
        return (self.task or {}).get("default_text")

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads


AutoConfig.register(UniterConfig.model_type, UniterConfig)
