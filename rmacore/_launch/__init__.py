"""Starting ranks, joining them in teams, and ending them.

A job of processes looks like this, with one keeper for all ranks or, under ``mpiexec``, one each::

    caller (job, supervisor) -> [mpiexec] -> keeper -> ranks (placement, joining, exits)

The keeper is the ranks' parent. It passes their reports and the supervisor's signals on, says how
each ended, and kills them when the supervisor asks or dies. A script's rank is a plain
``python script.py``, which learns its place from the environment. A function's is a fork of the
keeper. Only ``joining`` and the ranks of a function import NumPy.
"""
