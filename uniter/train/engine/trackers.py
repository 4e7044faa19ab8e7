"""Experiment trackers, such as Weights & Biases, reached through Accelerate."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from accelerate.tracking import LOGGER_TYPE_TO_CLASS, GeneralTracker, filter_trackers

from uniter.config import Url
from uniter.errors import UniterError
from uniter.train.config import TrainConfig


def check_trackers(config: TrainConfig) -> None:
    """Refuse a tracker that is unknown, or not installed, which Accelerate would leave out."""
    for name in config.report_to:
        if name not in LOGGER_TYPE_TO_CLASS:
            known = ", ".join(LOGGER_TYPE_TO_CLASS)
            raise UniterError(f"report_to: there is no tracker {name!r}. Use {known}.")
        if not filter_trackers([name], config.output):
            raise UniterError(f"report_to: {name} is not installed. Run `pip install {name}`.")


@contextmanager
def open_trackers(config: TrainConfig, run_id: str, step: int) -> Iterator[list[GeneralTracker]]:
    """Start the config's trackers for a run that has taken `step` steps. For one rank only."""
    label = f"{config.output.name}-{run_id}"
    to_continue: dict[str, dict[str, object]] = {
        "tensorboard": {"purge_step": step + 1},
        "trackio": {"name": label, "resume": "allow"},
        "wandb": {"name": label, "id": run_id, "resume": "allow"},
    }
    with ExitStack() as stack:
        trackers = []
        for name in dict.fromkeys(config.report_to):
            kind = LOGGER_TYPE_TO_CLASS[name]
            project = os.environ.get(f"{name.upper()}_PROJECT", "uniter")
            folder = [config.output / "trackers"] if kind.requires_logging_directory else []
            with _starting(name):
                tracker = kind(project, *folder, **to_continue.get(name, {}))
                tracker.start()
                stack.callback(tracker.finish)
                tracker.store_init_configuration(config.hyperparameters())
            trackers.append(tracker)
        yield trackers


@contextmanager
def _starting(name: str) -> Iterator[None]:
    """Explain a failure, and hide URLs' credentials, as some trackers record the command line."""
    arguments, sys.argv = sys.argv, [str(Url(argument)) for argument in sys.argv]
    try:
        yield
    except Exception as error:  # each library has its own, such as for a missing login
        raise UniterError(
            f"The tracker {name} did not start: {error}\nMend that, or set report_to=none."
        ) from error
    finally:
        sys.argv = arguments
