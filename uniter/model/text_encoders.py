"""The text encoders that a model can start from. Each is a BERT, once its weights are rewritten."""

import re
from typing import Any

import torch
from torch import Tensor

from uniter.errors import UniterError

# Patterns in the names of weights, and BERT's names for them.
ROBERTA_NAMES = {
    r"^roberta\.": "",
    r"^lm_head\.dense\.": "cls.predictions.transform.dense.",
    r"^lm_head\.layer_norm\.": "cls.predictions.transform.LayerNorm.",
    r"^lm_head\.": "cls.predictions.",
}
DISTILBERT_NAMES = {
    r"^distilbert\.": "",
    r"^transformer\.": "encoder.",
    r"\.q_lin\.": ".self.query.",
    r"\.k_lin\.": ".self.key.",
    r"\.v_lin\.": ".self.value.",
    r"\.out_lin\.": ".output.dense.",
    r"\.sa_layer_norm\.": ".attention.output.LayerNorm.",
    r"\.ffn\.lin1\.": ".intermediate.dense.",
    r"\.ffn\.lin2\.": ".output.dense.",
    r"\.output_layer_norm\.": ".output.LayerNorm.",
    r"^vocab_transform\.": "cls.predictions.transform.dense.",
    r"^vocab_layer_norm\.": "cls.predictions.transform.LayerNorm.",
    r"^vocab_projector\.weight": "cls.predictions.decoder.weight",
    r"^vocab_projector\.bias": "cls.predictions.bias",
}
# By transformers' `model_type`. MiniLM and multilingual BERT are of the type "bert".
TEXT_ENCODERS = {
    "bert": {r"^bert\.": ""},
    "distilbert": DISTILBERT_NAMES,
    "roberta": ROBERTA_NAMES,
    "xlm-roberta": ROBERTA_NAMES,
}
DISTILBERT_FIELDS = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "activation": "hidden_act",
    "dropout": "hidden_dropout_prob",
    "attention_dropout": "attention_probs_dropout_prob",
}
POSITIONS = "embeddings.position_embeddings.weight"
TYPES = "embeddings.token_type_embeddings.weight"


def bert_fields(source: str, stored: dict[str, Any]) -> dict[str, Any]:
    """Return a text encoder's config in BERT's terms. Refuse any other architecture."""
    kind = str(stored["model_type"])
    if stored.get("is_decoder"):
        kind += " decoder"
    elif (positions := stored.get("position_embedding_type", "absolute")) != "absolute":
        kind += f" with {positions} positions"
    if kind not in TEXT_ENCODERS:
        raise UniterError(
            f"{source} has the architecture {kind}, which UNITER cannot start from. "
            "Use a BERT, MiniLM, DistilBERT, RoBERTa or XLM-R encoder."
        )
    if kind == "distilbert":
        return {DISTILBERT_FIELDS.get(key, key): value for key, value in stored.items()}
    positions = stored.get("max_position_embeddings", 512) - _first_position(stored)
    return stored | {"max_position_embeddings": positions}


def bert_weights(stored: dict[str, Tensor], fields: dict[str, Any]) -> dict[str, Tensor]:
    """Return the weights of a BERT that computes the same, with a token type for regions."""
    names = TEXT_ENCODERS[fields["model_type"]]
    # RoBERTa's head uses GELU whatever the config says, so it fits only a model that does too.
    if names is ROBERTA_NAMES and fields.get("hidden_act", "gelu") != "gelu":
        names = {r"^roberta\.": ""}
    # A text classifier's head must not pass for ours of the same name.
    tensors = renamed(stored, names | {r"^classifier\.": "text_classifier."})
    if (positions := tensors.get(POSITIONS)) is None:
        return tensors  # the loader says what is missing
    tensors[POSITIONS] = positions[_first_position(fields) :].clone()
    if names is DISTILBERT_NAMES:
        tensors[TYPES] = torch.zeros_like(positions[:1])
    if len(tensors.get(TYPES, ())) == 1:
        tensors[TYPES] = tensors[TYPES].repeat(2, 1)
    return tensors


def renamed(tensors: dict[str, Tensor], replacements: dict[str, str]) -> dict[str, Tensor]:
    """Apply each pattern and its replacement, in order, to the tensors' names."""
    for pattern, replacement in replacements.items():
        tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
    return tensors


def _first_position(fields: dict[str, Any]) -> int:
    """RoBERTa and XLM-R count positions from just past the padding token's id."""
    is_roberta = TEXT_ENCODERS[fields["model_type"]] is ROBERTA_NAMES
    return fields.get("pad_token_id", 1) + 1 if is_roberta else 0
