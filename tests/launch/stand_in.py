"""A rank that starts at once, for tests of the scripts alone. It reports in the current folder.

Its command is `finish`, `train` (until a signal), `hang` (deaf to signals, as inside a collective)
or `fail` (the last rank does, and the others hang).
"""

import json
import os
import signal
import socket
import sys
import time
from pathlib import Path

STOPS = {signal.SIGTERM, signal.SIGUSR1}

if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_BLOCK, STOPS)
    arguments = sys.argv[sys.argv.index("uniter") + 1 :]
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    report = {"arguments": arguments, "environment": dict(os.environ), "host": socket.gethostname()}
    Path(f"{rank}.part").write_text(json.dumps(report))
    Path(f"{rank}.part").rename(f"{rank}.json")

    match arguments[0]:
        case "train" if signal.sigtimedwait(STOPS, 600):
            time.sleep(0.15 * (size - rank))
            Path(f"{rank}.saved").touch()
            sys.exit(75)
        case "fail" if rank == size - 1:
            sys.exit("uniter: it went wrong")
        case "fail" | "hang":
            time.sleep(600)
