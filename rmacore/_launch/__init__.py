"""Starting ranks, joining them in teams, and ending them.

A job of processes looks like this, with one keeper for all ranks or, under ``mpiexec``, one each::

    caller (job, supervisor) -> [mpiexec] -> keeper -> ranks (rank, programs, joining)

The keeper is a fresh interpreter that imports rmacore once and forks the ranks. It tells the
supervisor how each one ended, and kills them when the supervisor asks or dies.
"""

from rmacore._launch.joining import init
from rmacore._launch.running import run, run_script

__all__ = ["init", "run", "run_script"]
