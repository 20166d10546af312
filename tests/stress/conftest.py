"""Faults and limits, on the backend that RMACORE_BACKEND names.

RMACORE_STRESS=long runs the full counts, and RMACORE_STRESS_SEED chooses other random cases.
"""

import os
import random

import pytest

LONG = os.environ.get("RMACORE_STRESS") == "long"
SEED = os.environ.get("RMACORE_STRESS_SEED", "0")


def pytest_generate_tests(metafunc):
    if "repeat" in metafunc.fixturenames:
        metafunc.parametrize("repeat", range(3 if LONG else 1))
    if "fault" in metafunc.fixturenames:
        faults = metafunc.module.faults(LONG, random.Random(SEED))
        metafunc.parametrize("fault", faults, ids=str)


@pytest.fixture
def backend():
    return os.environ.get("RMACORE_BACKEND") or "shm"


@pytest.fixture
def count():
    """Chooses between the short run's number and the long one's."""
    return lambda short, long: long if LONG else short


@pytest.fixture
def chance(request):
    """Random numbers that depend only on the seed and the test."""
    return random.Random(f"{SEED} {request.node.name}")
