"""The stand-in must catch the mistakes that a GPU would forgive on a good day."""

import pytest
import standin

PROGRAM = """
    import sys
    from unittest import mock

    import rmacore as rma
    from rmacore_device import _gpu, _runs, _segments


    def wrong_ipc_offset():
        export = _segments._export
        return mock.patch.object(_segments, "_export", lambda *a: export(*a)._replace(offset=0))


    def allocation_behind_a_wait():
        return mock.patch.object(_gpu.Gpu, "blocked", lambda self: False)


    def wait_before_its_signal():
        begin = _runs.DeviceRun.begin

        def wait_first(run, stream, status):
            run._submit_waits([count._replace(period=0) for count in run._phases[0].waits])
            begin(run, stream, status)

        return mock.patch.object(_runs.DeviceRun, "begin", wait_first)


    def work(team):
        window, go, stream = team.window(600_000, "i8"), team.flag(), team.stream()
        window.local[0] = team.rank + 1
        plan = rma.plan_exchange(team, [(window.local[:1], window.at(1 - team.rank)[1:2])])
        plan.run(stream=stream)
        stream.synchronize(timeout=float(sys.argv[1]))
        assert window.local[1] == 2 - team.rank, "the data is wrong"
        go.wait(1, stream=stream)
        window.at(team.rank).get(stream=stream)
        go.add(rank=team.rank)
        stream.synchronize()


    for name in sys.argv[2:]:
        bug = globals().get(name, mock.MagicMock)
        try:
            with bug(), rma.init("device") as team:
                work(team)
        except Exception as error:
            print(f"{name}: {error!r}")
        else:
            print(f"{name}: passed")
"""


def outcomes(shell, patience, *bugs, one_queue):
    command = *shell.rmacore, "run", "-n", 2, "--backend", "device", shell.write("job.py", PROGRAM)
    done = shell.run(*command, patience, *bugs, env=standin.environment(one_queue=one_queue))
    return done.stdout + done.stderr


def test_streams_of_their_own_forgive_only_an_early_wait(shell):
    bugs = "no_bug", "wait_before_its_signal", "allocation_behind_a_wait", "wrong_ipc_offset"
    output = outcomes(shell, 30, *bugs, one_queue=False)
    assert output.count("no_bug: passed") == output.count("wait_before_its_signal: passed") == 2
    assert "stand-in driver: cuMemAlloc_v2 behind a pending wait" in output
    assert "wrong_ipc_offset: AssertionError('the data is wrong')" in output
    assert output.count(": passed") == 4


@pytest.mark.parametrize(("bug", "patience"), [("no_bug", 30), ("wait_before_its_signal", 0.3)])
def test_one_queue_catches_a_wait_submitted_before_its_signal(shell, bug, patience):
    output = outcomes(shell, patience, bug, one_queue=True)
    assert ("passed" in output, "WaitTimeout" in output) == (bug == "no_bug", bug != "no_bug")
