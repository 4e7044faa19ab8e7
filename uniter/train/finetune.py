"""Finetuning from a config."""

from pathlib import Path

import torch
from transformers import PreTrainedTokenizerBase

from uniter.data.corpus import Corpus, ExampleData
from uniter.errors import UniterError
from uniter.model.checkpoint import Checkpoint
from uniter.tasks.finetuning.model import UniterForTask
from uniter.tasks.finetuning.run import Finetuning
from uniter.tasks.finetuning.task import TaskSettings
from uniter.tasks.registry import TASKS, trained_task
from uniter.tasks.task import Share
from uniter.train.config import FinetuneConfig
from uniter.train.engine import World
from uniter.train.loop import train
from uniter.train.output import Output
from uniter.train.splits import validation_corpus
from uniter.train.start import build_model, load_start, room_for_wordpieces


def finetune(config: FinetuneConfig) -> Path:
    """Start, resume or recognise as finished the run in `config.output`. Returns its model."""
    output = Output(config)
    if not output.is_finished():
        world = World(config.precision, config.deepspeed)
        train(config, world, *build_finetuning(config, world))
    return output.model


def build_finetuning(
    config: FinetuneConfig, world: World
) -> tuple[UniterForTask, PreTrainedTokenizerBase, Finetuning]:
    """A checkpoint that was finetuned for the same task keeps its head and its labels."""
    torch.manual_seed(config.seed)
    settings, task_class = config.task, TASKS[config.task.name]
    model_class = task_class.model_class
    checkpoint, tokenizer = load_start(config.model)
    task_class.extend_tokenizer(tokenizer)
    data = ExampleData(config.data.examples, config.data.features, tokenizer, task_class.needs)
    rows = task_class.training_rows(data, config.data.train_split)

    if trained_task(checkpoint) == settings.name and not config.model.new_head:
        checkpoint = model_class.adapt(checkpoint)
        settings = _with_structure_of(checkpoint, settings)
    else:
        checkpoint = model_class.adapt(checkpoint.without(*model_class.head_modules))
        fields = task_class.new_head_fields(settings, data, rows)
        checkpoint = checkpoint.with_fields(**{"task": None, "problem_type": None} | fields)
    # A path would mean nothing wherever the model goes next.
    own = {key: value for key, value in settings if not isinstance(value, Path)}
    checkpoint = checkpoint.with_fields(task=(checkpoint.fields.get("task") or {}) | own)
    stores = data.store.stores
    model = build_model(
        model_class, checkpoint.without("region_classifier"), tokenizer, config.model, stores
    )

    room = room_for_wordpieces(model.config, task_class.needs.texts_per_sequence)
    share = Share(world.rank, world.size, config.tokens_per_pack)
    corpus = Corpus(data, rows, min(config.max_wordpieces, room))
    held_out = validation_corpus(data, config.data, room)
    validation = task_class(settings, model.config, held_out, share) if held_out else None
    training = task_class(settings, model.config, corpus, share)
    return model, tokenizer, Finetuning(training, validation, config.examples_per_step, config.seed)


def _with_structure_of(checkpoint: Checkpoint, settings: TaskSettings) -> TaskSettings:
    stored = checkpoint.fields.get("task") or {}
    shape = {key: stored[key] for key in TASKS[settings.name].structure if key in stored}
    for key in shape.keys() & settings.model_fields_set:
        if shape[key] != getattr(settings, key):
            raise UniterError(
                f"The head in {checkpoint.source} has task.{key}={shape[key]}. "
                "Use that, or set model.new_head=true."
            )
    return settings.model_copy(update=shape)
