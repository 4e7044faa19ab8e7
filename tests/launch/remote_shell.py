"""Stands in for ssh: it runs a command elsewhere in a bare environment, and passes on no signal."""

import signal
import subprocess
import sys


def hear_signals():
    """A shell cannot trap a signal that was ignored when it started."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


if __name__ == "__main__":
    host, *words = sys.argv[1:]
    if host == "down":
        print("ssh: no route to down", file=sys.stderr)
        sys.exit(255)
    elsewhere = {"cwd": "/", "env": {"REMOTE_HOST": host}, "start_new_session": True}
    sys.exit(subprocess.call(" ".join(words), shell=True, preexec_fn=hear_signals, **elsewhere))
