"""Which rules a run reads its data by, so that it ends with the rows and labels it began with."""

from uniter.train.checkpoints import list_checkpoints
from uniter.train.config import TrainConfig
from uniter.train.output import Output

# By the first rules, a split called "Training" is not `train`, labels are compared as written and
# answers by VQA's official rule, rare answers are left out, and a head never gains a label.
FIRST, CURRENT = 1, 2


def data_rules(config: TrainConfig) -> int:
    """Return those of the run that `config.output` holds, if it holds one."""
    output = Output(config)
    saved = output.model.exists() or any(map(list_checkpoints, (output.checkpoints, output.best)))
    record = output.read_record() if saved else {}
    return record.get("data_rules", FIRST) if record else CURRENT
