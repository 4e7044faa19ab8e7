"""The file by which transformers' `AutoProcessor` knows a saved folder for one of ours."""

import os
from pathlib import Path
from typing import Any

from transformers import MODEL_FOR_AUDIO_TOKENIZATION_MAPPING

from uniter.files import check_format_version, read_json, write_json
from uniter.model.checkpoint import find_file
from uniter.model.config import UniterConfig

FILE, FORMAT_VERSION = "processor_config.json", 1
SAVED_FIELDS = ("feature_size", "max_position_embeddings", "task", "fusion")
# Given a processor class that it does not know, AutoProcessor quietly returns the tokenizer. An
# audio tokenizer's class is the one name in this file that it must find, and else quotes in its
# error. So we register a class of this name, for our config alone, which does nothing.
REMINDER = "UniterProcessor (run `import uniter` first)"
_nothing: Any = type(REMINDER, (), {"from_pretrained": lambda *_, **__: None})
MODEL_FOR_AUDIO_TOKENIZATION_MAPPING.register(UniterConfig, _nothing)


def write_processor_file(folder: str | os.PathLike, **fields: Any) -> None:
    """Write the file. Any `fields` take precedence over those of the model's config."""
    header = {"format_version": FORMAT_VERSION, "processor_class": "UniterProcessor"}
    reminder = {"audio_tokenizer_class": REMINDER, "audio_tokenizer_name_or_path": ""}
    write_json(Path(folder) / FILE, header | fields | {"audio_tokenizer": reminder})


def saved_fields(source: str | os.PathLike, hub: dict[str, Any]) -> dict[str, Any]:
    """Read the fields that a processor saved. Training leaves them in the model's config."""
    if Path(source).is_file() or not (path := find_file(source, FILE, **hub)):
        return {}
    fields = read_json(path)
    version = fields.get("format_version") if isinstance(fields, dict) else None
    check_format_version(path, version, FORMAT_VERSION)
    return {
        key: fields[key] for key in (*SAVED_FIELDS, "detector", "box_settings") if key in fields
    }
