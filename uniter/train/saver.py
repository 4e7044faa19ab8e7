"""Writing a model's folder, which `from_pretrained` reads."""

import copy
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from uniter.files import atomic, write_json
from uniter.train.card import write_card

ORIGIN, WEIGHTS = "training.json", "model.safetensors"


class Saver:
    """Writes a model's config and tokenizer with weights that come from the engine."""

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None) -> None:
        self._config: Any = copy.deepcopy(model.config)
        self._tokenizer = tokenizer
        self._config.architectures, self._config.dtype = [type(model).__name__], torch.float32

    def model(self, folder: Path, weights: dict[str, torch.Tensor], origin: dict[str, Any]) -> None:
        with atomic(folder) as scratch:
            self.write(scratch, weights)
            write_json(scratch / ORIGIN, origin)
            write_card(scratch, self._config)

    def write(self, folder: Path, weights: dict[str, torch.Tensor]) -> None:
        self._config.save_pretrained(folder)
        if self._tokenizer:
            self._tokenizer.save_pretrained(folder)
        save_tensors(weights, folder / WEIGHTS)


def save_tensors(tensors: dict[str, torch.Tensor], path: Path) -> None:
    """safetensors makes a file that only its owner can read, whatever the folder allows."""
    save_file(tensors, path, metadata={"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)
