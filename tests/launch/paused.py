"""uniter, but its first attempt waits in mid-run for a signal, so that it cannot finish first."""

import os
import sys
import time
from pathlib import Path

from uniter.cli.main import main
from uniter.tasks.pretraining import PretrainingPlan
from uniter.train.signals import PROCESS

if __name__ == "__main__":
    mark, make_step = Path(f"{os.environ['RANK']}.paused"), PretrainingPlan.step

    def pause(task, number):
        if number == 6 and not mark.exists():
            mark.touch()
            while not PROCESS.signal:
                time.sleep(0.05)
        return make_step(task, number)

    PretrainingPlan.step = pause
    sys.exit(main(sys.argv[sys.argv.index("uniter") + 1 :]))
