"""PEFT's adapters: telling PEFT what these models need, and merging a saved LoRA without it."""

import re
from functools import wraps
from pathlib import Path
from typing import Any, Literal, get_args

from torch import Tensor

from uniter.errors import UniterError
from uniter.model.config import UniterConfig

SETTINGS, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
RENAMES = {r"^base_model\.model\.": "", r"\.(base_layer|modules_to_save)\.": "."}
LoraTarget = Literal["qkv", "attention_output.dense", "intermediate", "output.dense"]
# Settings under which an adapter is more than an update that can be added to a layer's weight.
VARIANTS = r"use_(?!rslora|dora).*|.*_config|alora_.*|alpha_pattern|layer_replication|.*_parameters"
# PEFT finds modules by the ends of their names, and must not save one inside another. Its own
# "score" is also a layer in MLDL, and NLVR2's "fc" also finds the one layer in its "attn_pool".
NESTING = {"score", "attn_pool"}
REMEDY = "Load it with PEFT, call merge_and_unload(), and save that model."


def merge_lora(
    source: str, settings: dict[str, Any], adapter: dict[str, Tensor], base: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Return the `base` weights with a LoRA or DoRA added, and with the modules that it saved.

    PEFT would take seconds to import, and imports whatever module an adapter's settings name.
    """
    variants = [key for key, value in settings.items() if value and re.fullmatch(VARIANTS, key)]
    # The other ways to start, such as PiSSA, change the base weights too.
    if settings.get("init_lora_weights", True) not in (True, False, "gaussian"):
        variants.append("init_lora_weights")
    if settings.get("peft_type") != "LORA":
        variants = ["peft_type"]
    if variants:
        setting = f"{variants[0]}={settings.get(variants[0])}"
        raise UniterError(f"{source} has {setting}, and uniter merges plain LoRA only. {REMEDY}")
    tensors = base | adapter
    for layer in [key.removesuffix(".lora_A.weight") for key in adapter if ".lora_A." in key]:
        try:
            down, up = (tensors.pop(f"{layer}.lora_{side}.weight").float() for side in "AB")
            scale = settings["lora_alpha"] / len(down) ** (0.5 if settings.get("use_rslora") else 1)
            weight = tensors[f"{layer}.weight"].float().addmm(up, down, alpha=scale)
            if settings.get("use_dora"):
                lengths = tensors.pop(f"{layer}.lora_magnitude_vector")
                weight *= (lengths / weight.norm(dim=1))[:, None]
        except (KeyError, RuntimeError, TypeError) as error:
            raise UniterError(
                f"{source} does not fit {layer} of its base model. Check {SETTINGS}."
            ) from error
        tensors[f"{layer}.weight"] = weight
    if left := [key for key in tensors if re.search(r"\.(lora_|token_adapter)", key)]:
        raise UniterError(f"{source} has {left[0]}, which uniter cannot merge. {REMEDY}")
    return tensors


def register_with_peft() -> None:
    """Extend two of PEFT's methods for our models alone. It has no hook that a model could set."""
    from peft import PeftModel
    from peft.tuners.tuners_utils import BaseTuner

    inject_adapter, save_pretrained = BaseTuner.inject_adapter, PeftModel.save_pretrained

    @wraps(inject_adapter)
    def inject(tuner: Any, model: Any, adapter_name: str, *args: Any, **kwargs: Any) -> None:
        if _is_ours(model):
            _complete(tuner.peft_config[adapter_name], model)
        inject_adapter(tuner, model, adapter_name, *args, **kwargs)

    @wraps(save_pretrained)
    def save(wrapper: Any, save_directory: str, *args: Any, **kwargs: Any) -> None:
        save_pretrained(wrapper, save_directory, *args, **kwargs)
        if _is_ours(model := wrapper.get_base_model()) and kwargs.get("is_main_process", True):
            for name in "", *wrapper.peft_config:
                save_config_beside(model, Path(save_directory, name))

    BaseTuner.inject_adapter, PeftModel.save_pretrained = inject, save  # type: ignore[assignment]


def save_config_beside(model: Any, folder: Path) -> None:
    """Give a saved adapter the model's config, since its base's lacks the labels of a new head."""
    if (folder / SETTINGS).exists() and not any(folder.glob("model*.safetensors")):
        model.config.architectures = [type(model).__name__]
        model.config.save_pretrained(folder)


def _is_ours(model: Any) -> bool:
    """Tell our models from all others, such as a user's module that borrows one's config."""
    return getattr(model, "config_class", None) is UniterConfig and hasattr(model, "new_modules")


def _complete(settings: Any, model: Any) -> None:
    """Give a new adapter its default targets, and have it train and save what the base lacks."""
    names = set(settings.modules_to_save or ())
    if not settings.inference_mode:  # as a saved one is, which must stay as it was
        names |= {*model.new_modules, *(model.heads if settings.task_type else ())}
        if not (settings.target_modules or getattr(settings, "target_parameters", None)):
            settings.target_modules = set(get_args(LoraTarget))
    settings.modules_to_save = sorted(names - NESTING) or None
