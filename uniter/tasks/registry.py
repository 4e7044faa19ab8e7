"""The downstream tasks by name. A program adds its own to `TASKS`."""

from typing import Any

from uniter.errors import UniterError
from uniter.model.checkpoint import Checkpoint
from uniter.model.config import UniterConfig
from uniter.tasks import classification, entailment, referring, vcr, vqa
from uniter.tasks.finetuning.model import UniterForTask
from uniter.tasks.finetuning.task import DownstreamTask
from uniter.tasks.pretraining import Pretraining
from uniter.tasks.retrieval import Retrieval
from uniter.tasks.task import Task, TaskSettings

PRETRAINING = "pretraining"

TASKS: dict[str, type[DownstreamTask]] = {
    "vqa": vqa.Vqa,
    "retrieval": Retrieval,
    "nlvr2": entailment.Nlvr2,
    "snli-ve": entailment.SnliVe,
    "vcr": vcr.Vcr,
    "referring": referring.Referring,
    "classification": classification.Classification,
    "multilabel": classification.MultiLabel,
    "regression": classification.Regression,
}


def task_name(config: UniterConfig) -> str:
    return (config.task or {}).get("name") or PRETRAINING


def find_task(name: str) -> type[Task]:
    if name not in (*TASKS, PRETRAINING):
        raise UniterError(
            f"The task {name!r} is not one of uniter's: {', '.join(TASKS)}. For one of your own, "
            "load its model from Python, after the code that adds it to TASKS."
        )
    return TASKS.get(name, Pretraining)


def task_settings(values: Any) -> TaskSettings:
    """Read a config's `task`: a name, or a section with a name and that task's settings."""
    if isinstance(values, TaskSettings):
        return values
    values = values if isinstance(values, dict) else {"name": values}
    if str(values.get("name")) not in TASKS:
        raise ValueError(f"name must be one of {', '.join(TASKS)}.")
    return TASKS[values["name"]].Settings.model_validate(values)


def trained_task(checkpoint: Checkpoint) -> str | None:
    """Return the task that a checkpoint was finetuned for. The original's show it by their head."""
    # A model that was given another head in Python keeps the task's name of the one it came from.
    classes = checkpoint.fields.get("architectures") or ()
    fitting = {
        n: task for n, task in TASKS.items() if task.model_class.__name__ in classes
    } or TASKS
    name = (checkpoint.fields.get("task") or {}).get("name")
    if name and (name in fitting or name not in TASKS):
        return name
    # SNLI-VE has VQA's head, with three outputs and no file of answers.
    has_answers = checkpoint.file and checkpoint.file.with_name("ans2label.json").is_file()
    labels = tuple((checkpoint.fields.get("id2label") or {}).values())
    may_be_snli_ve = labels == entailment.SNLI_VE_LABELS or not (labels or has_answers)
    if may_be_snli_ve and len(checkpoint.tensors.get("vqa_output.3.bias", ())) == 3:
        return "snli-ve"
    by_problem = {"regression": "regression", "multi_label_classification": "multilabel"}
    heads = (n for n, task in fitting.items() if checkpoint.has(task.model_class.head_modules[0]))
    name = by_problem.get(checkpoint.fields.get("problem_type", ""))
    return name if name in fitting else next(heads, None)


def name_task(model: Any) -> None:
    """Make the config of a model in memory name the task of its head, as loading it would."""
    model = model.get_base_model() if hasattr(model, "get_base_model") else model  # under PEFT
    if isinstance(model, UniterForTask):
        fields = model.config.to_dict() | {"architectures": [type(model).__name__]}
        if name := trained_task(Checkpoint("", model.state_dict(), fields)):
            model.config.task = (model.config.task or {}) | {"name": name}


def as_trained(checkpoint: Checkpoint) -> Checkpoint:
    """Make the config name its task and describe its head, which the original's do not."""
    if (name := trained_task(checkpoint)) not in TASKS:
        return checkpoint
    checkpoint = TASKS[name].model_class.adapt(checkpoint)
    return checkpoint.with_fields(task=(checkpoint.fields.get("task") or {}) | {"name": name})
