"""`uniter finetune`, for launchers that want a script: `deepspeed finetune/run.py CONFIG ...`."""

import sys

from uniter.cli.main import main

if __name__ == "__main__":
    arguments = [word for word in sys.argv[1:] if not word.startswith("--local_rank")]
    raise SystemExit(main(["finetune", *arguments]))
