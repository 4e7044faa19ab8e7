"""Trying the fast paths against their references, on this GPU and on this run's own shapes.

The trials run in a child process, since a faulty kernel can crash or hang whatever launched it.
"""

from uniter.train.self_check.job import Job, Trial, Verdicts
from uniter.train.self_check.parent import self_check

__all__ = ["Job", "Trial", "Verdicts", "self_check"]
