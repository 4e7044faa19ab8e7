"""Checkpoints in the layout of the original UNITER code, which extends BERT's."""

import pickle
import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from uniter.errors import UniterError
from uniter.files import read_json
from uniter.model.config import UniterConfig

RENAMES = {
    r"^module\.": "",
    r"^bert\.": "uniter.",
    r"^(?=(embeddings|img_embeddings|encoder|pooler)\.)": "uniter.",
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
    r"\.attention\.output\.": ".attention_output.",
    r"\.intermediate\.dense\.": ".intermediate.",
    r"\.in_proj_(weight|bias)$": r".in_proj.\1",
}
# Second names of tied weights.
COPIES = {
    "cls.predictions.decoder.weight": "uniter.embeddings.word_embeddings.weight",
    "cls.predictions.decoder.bias": "cls.predictions.bias",
    "feat_regress.weight": "uniter.img_embeddings.img_linear.weight",
}

# Config field -> the tensor and the axis that show it. The original's config files are not
# updated when a task grows a table, so the tensors are what to believe.
SIZES = {
    "vocab_size": ("uniter.embeddings.word_embeddings.weight", 0),
    "hidden_size": ("uniter.embeddings.word_embeddings.weight", 1),
    "max_position_embeddings": ("uniter.embeddings.position_embeddings.weight", 0),
    "type_vocab_size": ("uniter.embeddings.token_type_embeddings.weight", 0),
    "intermediate_size": ("uniter.encoder.layer.0.intermediate.weight", 0),
    "feature_size": ("uniter.img_embeddings.img_linear.weight", 1),
    "num_region_classes": ("region_classifier.net.3.weight", 0),
}
HEAD_SIZE = 64  # of every released BERT and UNITER
DETECTOR = {"name": "bottom-up-attention"}  # the Caffe model behind all the original's features


def read_tensors(paths: list[Path]) -> dict[str, Tensor]:
    """The tensors of `.pt`, `.bin` or `.safetensors` files under our names. Runs no code."""
    tensors = convert({name: t for path in paths for name, t in _read_file(path).items()})
    for copy, name in COPIES.items():
        # With `name` missing, it is for the caller to say which weights are lacking.
        if copy in tensors and not (values := tensors.pop(copy)).equal(tensors.get(name, values)):
            raise UniterError(
                f"{paths[0]} has different values for {copy} and {name}, which UNITER ties. "
                "Use a checkpoint in which they are tied."
            )
    return tensors


def _read_file(path: Path) -> dict[str, Tensor]:
    with path.open("rb") as file:
        try:
            if path.suffix == ".safetensors":
                return load_file(path)
            tensors = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise UniterError(
                f"{path} is damaged, or holds Python objects that could run code when loaded. "
                "Copy it again, or save only the model's state_dict."
            ) from error
        except Exception as error:  # torch.load raises a different type for each kind of damage
            cause = str(error).split(". ")[0] or type(error).__name__
            raise UniterError(f"{path} is cut off or damaged ({cause}). Copy it again.") from error
    for wrapper in ("model_state", "state_dict"):
        if isinstance(tensors, dict) and wrapper in tensors:
            tensors = tensors[wrapper]
    if not isinstance(tensors, dict) or not all(isinstance(t, Tensor) for t in tensors.values()):
        raise UniterError(f"{path} is not a model checkpoint: it must map names to tensors.")
    return tensors


def convert(original: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename the tensors, and stack each layer's query, key and value projections."""
    tensors = {}
    for name, tensor in original.items():
        for pattern, replacement in RENAMES.items():
            name = re.sub(pattern, replacement, name)
        tensors[name] = tensor
    tensors.pop("uniter.embeddings.position_ids", None)  # a range, which older BERTs saved
    for query in [name for name in tensors if ".attention.self.query." in name]:
        parts = [query.replace("query", part) for part in ("query", "key", "value")]
        if all(part in tensors and tensors[part].shape == tensors[query].shape for part in parts):
            stacked = torch.cat([tensors.pop(part) for part in parts])
            tensors[query.replace("attention.self.query", "qkv")] = stacked
    return tensors


def stated_config(checkpoint: Path) -> dict[str, Any]:
    """The `model.json` beside a checkpoint, or where a run of the original code puts it."""
    places = (checkpoint.with_name("model.json"), checkpoint.parent.parent / "log" / "model.json")
    return next((read_json(place) for place in places if place.is_file()), {})


def config_fields(tensors: dict[str, Tensor], stated: dict[str, Any]) -> dict[str, Any]:
    """The config that fits these tensors, with what they cannot show taken from `stated`."""
    shown = {
        key: tensors[name].shape[axis] for key, (name, axis) in SIZES.items() if name in tensors
    }
    layers = [
        int(m[1]) for name in tensors if (m := re.match(r"uniter\.encoder\.layer\.(\d+)", name))
    ]
    guessed: dict[str, Any] = {"num_hidden_layers": max(layers, default=0) + 1}
    if "hidden_size" in shown:
        if stated.get("hidden_size", shown["hidden_size"]) != shown["hidden_size"]:
            raise UniterError(
                f"The config beside the checkpoint says hidden_size {stated['hidden_size']}, but "
                f"the weights have {shown['hidden_size']}. Put the right model.json there, or none."
            )
        guessed["num_attention_heads"] = max(shown["hidden_size"] // HEAD_SIZE, 1)
    if shown.get("feature_size") == UniterConfig.feature_size:
        guessed["detector"] = DETECTOR
    return guessed | UniterConfig.own_fields(stated) | shown
