"""ucx between two network namespaces, and under torchrun.

It needs root, iproute2 and PyTorch, so pytest takes this file only when it is named.
"""

import os
import shlex
import socket
import sys
from pathlib import Path

import pytest

TWO_HOSTS = Path(__file__).parents[1] / "two-hosts"
TORCHRUN = Path(sys.executable).with_name("torchrun")
full = pytest.mark.skipif(not os.environ.get("RMACORE_FULL"), reason="the long form")

BY_ADDRESS = """
    import os, subprocess, sys, time
    import numpy as np
    import rmacore as rma

    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
"""


def run_on_two_hosts(shell, script, per_host, launcher="-"):
    program = shell.write("job.py", script)
    return shell.output(TWO_HOSTS, launcher, per_host, *shell.python, program, limit=300)


def test_neighbours_are_mapped_and_the_rest_get_messages(shell):
    script = """
    address = ("0.0.0.0:1234", "localhost:1234", "node1:1234", "node1:1234")[rank]
    team = rma.init(address=address, rank=rank, size=size, timeout=60)
    window = team.window(2, "f8")
    near, far = (
        rma.plan_exchange(team, [(window.local[:1], window.at(rank ^ bit)[1:])]).explain()
        for bit in (1, 2)
    )
    assert "mapped memory" in near and "UCX" not in near
    assert "UCX messages" in far and "mapped memory" not in far
    across = team.split(rank % 2, -rank)
    assert across.allgather(rank) == [rank % 2 + 2, rank % 2]
    assert (team.allreduce(np.arange(1e6)) == 4 * np.arange(1e6)).all()
    assert "mpi4py" not in sys.modules and "libmpi" not in open("/proc/self/maps").read()
    """
    assert run_on_two_hosts(shell, BY_ADDRESS + script, 2) == ""


def test_a_cut_link_ends_a_wait_and_a_transfer(shell):
    script = """
    team = rma.init(address="node1:1234", rank=rank, size=size, timeout=60)
    window, flag, began = team.window(1 << 22, "f8"), team.flag(), time.monotonic()
    try:
        if rank:
            subprocess.run(["ip", "link", "set", "eth0", "down"], check=True)
            window.at(0).put(np.ones(1 << 22), flag=flag)
        flag.wait(1)
    except rma.PeerError as error:
        team.close()
        print(error.rank, time.monotonic() - began < 15)
    """
    lines = run_on_two_hosts(shell, BY_ADDRESS + script, 1).splitlines()
    assert sorted(lines) == ["0 True", "1 True"]


def test_torchruns_variables_and_groups_on_two_hosts(shell):
    script = """
    from torch import distributed

    del os.environ["RMACORE_SECRET"]
    first, second = rma.init(timeout=60), rma.init(timeout=60)
    assert (first.backend, first.rank) == ("ucx", rank)
    assert (first.allreduce(1), second.allreduce(2)) == (2, 4)
    distributed.init_process_group("gloo")
    alone = distributed.new_group([1])
    with rma.init(group=distributed.group.WORLD, timeout=60) as team:
        assert (team.backend, team.allgather(rank)) == ("ucx", [0, 1])
    try:
        team = rma.init(group=alone)
        print(team.backend, team.rank, team.size)
    except ValueError as error:
        print(error)
    distributed.destroy_process_group()
    """
    lines = run_on_two_hosts(shell, BY_ADDRESS + script, 1).splitlines()
    assert sorted(lines) == ["shm 0 1", "this process is not a member of the group"]


@pytest.mark.parametrize("is_spread", [False, pytest.param(True, marks=full)])
def test_restarted_workers_join_afresh(shell, is_spread):
    """A worker that is spread has a host name of its own, so it counts as another host."""
    script = f"""
    if {is_spread}:
        os.environ["LOCAL_WORLD_SIZE"] = "1"
        command = f"hostname h{{rank}}; exec {{sys.executable}} rest.py"
        os.execvp("unshare", ["unshare", "--uts", "sh", "-c", command])
    import rest
    """
    rest = """
    with rma.init(timeout=120) as team:
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and rank:
            os._exit(1)
        sys.stdout.write(f"{team.backend} {team.allreduce(1)}\\n")
    """
    shell.write("rest.py", BY_ADDRESS + rest)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = "--nproc-per-node=2", "--max-restarts=1", "--master-addr=127.0.0.1"
    program = shell.write("job.py", BY_ADDRESS + script)
    said = shell.output(TORCHRUN, *options, f"--master-port={port}", program, limit=300)
    assert said.splitlines() == [f"{'ucx' if is_spread else 'shm'} 2"] * 2


@full
def test_everything_on_two_hosts(shell):
    launcher = shlex.join([str(TWO_HOSTS), "-", "2"])
    shell.output(*shell.rmacore, "conformance", "ucx", "-n4", "--launcher", launcher, limit=3000)
