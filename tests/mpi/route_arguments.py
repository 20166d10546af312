"""The arguments with which the conformance runner takes ``route_cases.py``."""

from pathlib import Path

CASES = Path(__file__).with_name("route_cases.py")
# By route. These cases are slow on the one-sided route, and aim at nothing of its own.
BRIEF = {"messages": [], "rma": ["-k", "not (layouts or many_schedules or long_runs or 35000)"]}
