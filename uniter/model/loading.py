"""The base class of all models. It loads a checkpoint and accounts for every tensor in it."""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel
from transformers.utils import logging as transformers_logging

from uniter.errors import UniterError
from uniter.model.adapters import save_config_beside
from uniter.model.checkpoint import Checkpoint
from uniter.model.config import UniterConfig

logger = logging.getLogger(__name__)

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")
ENCODER_PARTS = ("embeddings", "img_embeddings", "encoder", "pooler")


def pop_hub_options(options: dict[str, Any]) -> dict[str, Any]:
    return {key: options.pop(key) for key in HUB_OPTIONS if key in options}


class UniterPreTrainedModel(PreTrainedModel):
    """The base of every UNITER model.

    Attributes:
        new_modules: those whose weights `from_pretrained` did not find as they now are. An adapter
            must train and save them, or it could not be loaded again.
    """

    config_class = UniterConfig
    base_model_prefix = "uniter"
    config: UniterConfig
    supports_gradient_checkpointing = True
    starts_from_baseline = False  # whether it is worth validating before its first step
    accepts_loss_kwargs = False  # tells transformers' Trainer to pass the inputs alone
    new_modules: frozenset[str] = frozenset()

    @property
    def heads(self) -> list[str]:
        """The names of a task's modules that train on top of the encoder."""
        return []

    @property
    def stages(self) -> int:
        """The number of stages that training runs through. Each parameter trains in one."""
        return 1

    def stage_of(self, parameter: str) -> int:
        return 0

    def enter_stage(self, stage: int) -> None:
        pass

    @classmethod
    def from_pretrained(  # type: ignore[override]
        cls, source: str | os.PathLike, **options: Any
    ) -> Any:
        """Load a folder or hub id (ours, an adapter or a text encoder), or an original file.

        A missing encoder weight is an error, and so is half a head. Whole heads that are new or
        unused are logged. Other options, config fields among them, are those of transformers.
        """
        hub = pop_hub_options(options)
        # The Auto classes may pass an adapter's base model as the source.
        source = (options.pop("adapter_kwargs", None) or {}).get("_adapter_model_path", source)
        checkpoint = Checkpoint.read(source, **hub)
        if config := options.pop("config", None):
            is_path = isinstance(config, str | os.PathLike)
            config = UniterConfig.from_pretrained(config) if is_path else config
            checkpoint = checkpoint.with_fields(**config.to_dict())
        options = {k: v for k, v in options.items() if not (k.endswith("dtype") and v == "auto")}
        stored, checkpoint = checkpoint.tensors, cls.adapt(checkpoint)
        config, options = UniterConfig.from_dict(
            dict(checkpoint.fields), return_unused_kwargs=True, **options
        )
        loaded = cls.from_checkpoint(checkpoint, config, **options)
        changed = (
            key for key, tensor in checkpoint.tensors.items() if tensor is not stored.get(key)
        )
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        model.new_modules |= {key.split(".")[-2] for key in changed}
        return loaded

    @wraps(PreTrainedModel.save_pretrained)
    def save_pretrained(self, save_directory: str | os.PathLike, *args: Any, **options: Any) -> Any:
        super().save_pretrained(save_directory, *args, **options)
        if self._hf_peft_config_loaded and options.get("is_main_process", True):  # `add_adapter`
            save_config_beside(self, Path(save_directory))

    @classmethod
    def adapt(cls, checkpoint: Checkpoint) -> Checkpoint:
        """Return the checkpoint as this class needs it, such as with more token types."""
        return checkpoint

    @classmethod
    def from_checkpoint(
        cls,
        checkpoint: Checkpoint,
        config: UniterConfig,
        new_modules: Iterable[str] = (),
        ignore_mismatched_sizes: bool = False,
        output_loading_info: bool = False,
        **options: Any,
    ) -> Any:
        """Build the model with the checkpoint's weights, except for those in `new_modules`."""
        source, new_modules = checkpoint.source, tuple(new_modules)
        # The original stores fp16, which is no format to go on training in.
        options.setdefault("dtype", config.dtype or "float32")
        with without_load_report():
            loaded: Any = super().from_pretrained(
                None,
                config=config,
                state_dict=checkpoint.without(*new_modules).tensors,
                **options,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
            )
        model, info = loaded
        if info["mismatched_keys"] and not ignore_mismatched_sizes:
            key, stored, wanted = min(info["mismatched_keys"])
            raise UniterError(
                f"{key} has the shape {list(stored)} in {source}, but the config needs "
                f"{list(wanted)}. Pass ignore_mismatched_sizes=True to start such weights afresh."
            )
        missing = {key for key in info["missing_keys"] if not key.startswith(new_modules)}
        _check_loaded(checkpoint, model, info | {"missing_keys": missing})
        new = [*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])]
        model.new_modules = frozenset(_by_part(new))
        if probe := getattr(model, "probe", None):
            probe.requires_grad_(False)  # which loading has undone
        model.name_or_path = model.config.name_or_path = source
        return (model, info) if output_loading_info else model


def _check_loaded(checkpoint: Checkpoint, model: PreTrainedModel, info: dict[str, Any]) -> None:
    """Fail unless each part of the model was loaded whole, or is one that may be new."""
    source = checkpoint.source
    missing = _by_part(info["missing_keys"])
    unused = _by_part(info["unexpected_keys"])
    # Tied weights are left out here: they count under the part that owns them.
    parts = _by_part(name for name, _ in model.named_parameters())
    new = {part for part, names in parts.items() if names <= missing.get(part, set())}
    # A text encoder has no region embeddings, and may have no pooler.
    text_only = not checkpoint.is_ours and "img_embeddings" in new
    required = {"embeddings", "encoder"} if text_only else set(ENCODER_PARTS)
    optional = new - required
    if lacking := [name for part in missing.keys() - optional for name in missing[part]]:
        raise UniterError(
            f"{source} lacks weights that the model needs: {_first_few(lacking)}. "
            "Check that it is a whole UNITER or BERT checkpoint, and that its config fits it."
        )
    if extra := [name for part in ENCODER_PARTS for name in unused.get(part, ())]:
        raise UniterError(
            f"{source} has encoder weights that the model has no place for: {_first_few(extra)}. "
            "Check that its config fits it."
        )
    untrained = new | {key for key, *_ in info["mismatched_keys"]}
    skipped = {"New and untrained": untrained, "Unused, as not in this model": unused}
    if notes := [f"{why}: {', '.join(sorted(names))}." for why, names in skipped.items() if names]:
        kind = "the text-only model " if text_only else ""
        logger.warning("Loaded %s%s. %s", kind, source, " ".join(notes))


def _by_part(names: Iterable[str]) -> dict[str, set[str]]:
    """Group the names of weights by part of the encoder, or by head."""
    parts: dict[str, set[str]] = {}
    for name in names:
        name = name.removeprefix("uniter.")
        depth = 2 if name.startswith("cls.") else 1
        parts.setdefault(".".join(name.split(".")[:depth]), set()).add(name)
    return parts


def _first_few(names: list[str]) -> str:
    more = f" and {len(names) - 4} more" if len(names) > 4 else ""
    return ", ".join(sorted(names)[:4]) + more


@contextmanager
def without_load_report() -> Iterator[None]:
    """Silence transformers' loading report, which calls a missing weight harmless."""
    verbosity = transformers_logging.get_verbosity()
    had_bars = transformers_logging.is_progress_bar_enabled()
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        if had_bars:
            transformers_logging.enable_progress_bar()
