"""uniter, which also writes down the captions in the packs that this rank is given to train on."""

import json
import os
import sys
from pathlib import Path

from uniter.cli.main import main
from uniter.tasks.pretraining import PretrainingPlan


def captions(batch):
    lengths = batch.layout.text_lengths.tolist()
    texts = batch.input_ids[: sum(lengths)].split(lengths)
    return [str(text.tolist()) for text in texts if len(text)]


if __name__ == "__main__":
    seen, make_step = [], PretrainingPlan.step

    def spy(task, number):
        step = make_step(task, number)
        seen.extend(caption for pack in step.packs for caption in captions(pack.batch))
        return step

    PretrainingPlan.step = spy
    status = main(sys.argv[sys.argv.index("uniter") + 1 :])
    Path(f"{os.environ['RANK']}.json").write_text(json.dumps(seen))
    sys.exit(status)
