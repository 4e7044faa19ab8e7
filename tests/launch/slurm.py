"""A real Slurm of our own, on the machines of machines.py. Its daemons end with them."""

import os
import re
import subprocess
from pathlib import Path

from tests.launch.scripts import LAUNCH, wait_for

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "srun", "scontrol", "scancel")
ENDED = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")

CONFIG = """
ClusterName=test
SlurmctldHost=left
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
MessageTimeout=60
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=left,right CPUs=2
PartitionName=usual Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


class Slurm:
    def __init__(self, machines, folder):
        self._head, self._folder, self.daemons = machines[0], folder, []
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder))
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        # Without --force, munged wants its socket in a folder that every user can enter.
        munge = ["munged", "--foreground", "--force", f"--socket={folder}/munge.socket"]
        munge += [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        self._start(self._head, *munge)
        wait_for((folder / "munge.socket").exists, "munged")
        self._start(self._head, "slurmctld", "-D")
        for machine in machines:
            self._start(machine, "slurmd", "-D")
        wait_for(self._is_up, "Slurm's nodes")

    @property
    def _environment(self):
        return os.environ | {"SLURM_CONF": str(self._folder / "slurm.conf")}

    def _start(self, machine, *command):
        with (self._folder / "daemons.log").open("a") as log:
            options = {"stdout": log, "stderr": log, "env": self._environment}
            self.daemons.append(subprocess.Popen([*machine.enter, *command], **options))

    def _is_up(self):
        log = self._folder / "daemons.log"
        assert all(daemon.poll() is None for daemon in self.daemons), log.read_text()
        return self.run("scontrol", "show", "nodes").count("State=IDLE ") == 2

    def run(self, *command):
        return self._head.run(*command, env=self._environment)

    def submit(self, *arguments, nodes, ranks_per_node, options=()):
        options = [f"--nodes={nodes}", f"--ntasks-per-node={ranks_per_node}", *options]
        return self.run("sbatch", "--parsable", *options, LAUNCH / "slurm.sh", *arguments).strip()

    def describe(self, job):
        return dict(re.findall(r"(\w+)=(\S*)", self.run("scontrol", "show", "job", job)))

    def output(self, job):
        return Path(f"slurm-{job}.out").read_text()

    def end_of(self, job, restarts=0):
        """Return the job's state once it ends, or is queued again after more than `restarts`."""

        def settled():
            facts = self.describe(job)
            is_back = facts["JobState"] == "PENDING" and int(facts["Restarts"]) > restarts
            return (is_back or facts["JobState"] in ENDED) and facts["JobState"]

        return wait_for(settled, f"job {job}")
