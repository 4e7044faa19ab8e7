"""The child process. It takes the job's folder, and the seconds that each trial may last."""

import gc
import os
import pickle
import shutil
import signal
import sys
from pathlib import Path

import torch

from uniter.files import read_json, write_json
from uniter.train.self_check.job import Job, MismatchError
from uniter.train.self_check.parent import JOB, VERDICTS
from uniter.train.self_check.trials import run_trial


def main(folder: Path, seconds: int) -> None:
    # Unhandled, the alarm ends a process wherever it is stuck, even one whose parent has gone.
    signal.alarm(seconds)
    parent = os.getppid()
    with (folder / JOB).open("rb") as file:
        job: Job = pickle.load(file)  # the parent has just written it, in a private folder
    if job.world.device.type == "cuda":
        torch.cuda.set_device(job.world.device)
    verdicts = read_json(folder / VERDICTS)
    while (trial := job.next_trial(verdicts)) and os.getppid() == parent:
        signal.alarm(seconds)
        try:
            verdicts[trial.name] = {"seconds": run_trial(job, trial)}
        except MismatchError as error:
            verdicts[trial.name] = {"failure": str(error)}
        except Exception as error:
            # The GPU may be unusable to this process now. The parent reads the last line.
            sys.exit(f"{type(error).__name__}: {error}".splitlines()[0])
        write_json(folder / VERDICTS, verdicts)
        gc.collect()  # the last trial's engine and graphs
    if os.getppid() != parent:  # which a signal has ended before it could clear up
        shutil.rmtree(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
