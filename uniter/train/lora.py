"""LoRA: training low-rank adapters in a frozen encoder, and merging them into whole weights."""

import logging
from importlib.util import find_spec

from torch import nn

from uniter.errors import UniterError
from uniter.loading import ModelParts
from uniter.model.encoder import encoder_of
from uniter.train.engine.flat import Tensors

logger = logging.getLogger(__name__)

# PEFT's names, inside an adapted layer, for the layer itself and the adapter's two matrices.
BASE, DOWN, UP = ".base_layer.", ".lora_A.default.weight", ".lora_B.default.weight"


def add_lora(model: nn.Module, start: ModelParts) -> None:
    """Add the adapters of any `model.lora`, and freeze what the encoder took from `start`.

    Heads train in full. So do weights that are new or have grown, such as region embeddings.
    """
    if (lora := start.settings.lora) is None:
        return
    if not (start.checkpoint.tensors and start.tokenizer):
        raise UniterError("model.lora needs a pretrained encoder to adapt. Set model.lora=false.")
    if not find_spec("peft"):  # as in a checkout on a GPU image
        raise UniterError("model.lora needs PEFT. Run `pip install peft`.")
    from peft import LoraConfig, inject_adapter_in_model  # takes seconds to import

    for name, parameter in model.get_submodule("uniter").named_parameters("uniter"):
        stored = start.checkpoint.tensors.get(name)
        parameter.requires_grad_(stored is None or not parameter.equal(stored.float()))
    config = LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,  # type: ignore[arg-type]
        lora_dropout=lora.dropout,
        target_modules=list(lora.targets),
    )
    inject_adapter_in_model(config, encoder_of(model))
    sizes = [parameter.numel() for parameter in model.parameters()]
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    logger.info("With LoRA, %s of %s parameters train", f"{trained:,}", f"{sum(sizes):,}")


def adapter_scales(model: nn.Module) -> dict[str, float]:
    """Return, by the name of each adapted layer, the factor on its adapter's output."""
    layers = model.named_modules()
    return {name: layer.scaling["default"] for name, layer in layers if hasattr(layer, "lora_A")}


def adapter_weights(weights: Tensors) -> Tensors:
    return {name: values for name, values in weights.items() if name.endswith((DOWN, UP))}


def merged(weights: Tensors, scales: dict[str, float]) -> Tensors:
    """Return the weights of a model without adapters that computes the same.

    PEFT's own merge would change the model that is training, and round to its precision.
    """
    whole = {name.replace(BASE, "."): values for name, values in weights.items()}
    for layer, scale in scales.items():
        update = whole.pop(layer + UP) @ whole.pop(layer + DOWN)
        whole[f"{layer}.weight"] = whole[f"{layer}.weight"] + scale * update
    return whole
