"""Two machines made of namespaces, joined by a cable and connected to nothing else."""

import shlex
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

ADDRESSES = {"left": "10.0.0.1", "right": "10.0.0.2"}


class Machine:
    """A machine has its own network, host name and processes, which all end when `first` does."""

    def __init__(self, name, hosts):
        self.name = name
        boot = f"hostname {name} && mount --bind {shlex.quote(str(hosts))} /etc/hosts"
        boot += " && ip link set lo up && echo up && read -r _"
        namespaces = ["--net", "--uts", "--pid", "--mount-proc", "--fork", "--kill-child"]
        # It waits on a pipe, so it also ends if the tests are killed.
        self.first = subprocess.Popen(
            ["unshare", *namespaces, "bash", "-c", boot],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self.first.stdout.readline() == b"up\n"
        links = f"/proc/{self.first.pid}/ns"
        self.enter = ["nsenter", f"--target={self.first.pid}", "--net", "--uts", "--mount"]
        self.enter.append(f"--pid={links}/pid_for_children")

    def run(self, *command, **options):
        command = [*self.enter, f"--wd={Path.cwd()}", *map(str, command)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=60, **options)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def bytes_received(self):
        lines = self.run("cat", "/proc/net/dev").splitlines()
        return next(int(line.split()[1]) for line in lines if "cable:" in line)


@contextmanager
def connected_machines(folder):
    hosts = folder / "hosts"
    names = ADDRESSES | {"localhost": "127.0.0.1"}
    hosts.write_text("".join(f"{address} {name}\n" for name, address in names.items()))
    with ExitStack() as stack:
        pair = []
        for name in ADDRESSES:
            pair.append(Machine(name, hosts))
            stack.enter_context(pair[-1].first)
        ends = [f"cable netns {machine.first.pid}" for machine in pair]
        subprocess.run(f"ip link add {ends[0]} type veth peer {ends[1]}".split(), check=True)
        for machine in pair:
            machine.run("ip", "address", "add", f"{ADDRESSES[machine.name]}/24", "dev", "cable")
            machine.run("ip", "link", "set", "cable", "up")
        yield pair
