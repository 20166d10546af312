"""A lost peer or an interruption releases a stream, however it waits."""

import pytest
import standin

PROGRAM = """
    import os
    import signal
    import sys
    import threading

    import cupy
    import pytest

    import rmacore as rma


    def block_streams(team):
        window, never = team.window(2, "u8"), team.flag()
        plan = rma.plan_exchange(team, [(window.local[:1], window.at(1 - team.rank)[1:])])
        streams = [team.stream() for _ in range(3)]
        if team.rank == 0:
            never.wait(1, stream=streams[0])
            window.at(0)[0].wait_value(1, stream=streams[1])
            plan.run(stream=streams[2])
        team.barrier()
        return streams


    def main(rank):
        name, options = os.environ["JOB"], {"waits": os.environ["WAITS"]}
        team = rma.init("device", name=name, rank=rank, size=2, options=options)
        streams = block_streams(team)
        for stream in streams * (rank == 0):
            threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
            with pytest.raises(KeyboardInterrupt):
                stream.synchronize()
            cupy.cuda.Stream.from_external(stream).synchronize()
        streams = block_streams(team)
        if rank:
            os.kill(os.getpid(), signal.SIGKILL)
        for stream in streams:
            # In the driver, where rmacore has no say.
            cupy.cuda.Stream.from_external(stream).synchronize()
            with pytest.raises(rma.PeerError, match="rank 1 died"):
                stream.synchronize()
        team.close()
        print("released")


    main(int(sys.argv[1]))
"""


@pytest.mark.parametrize(
    ("waits", "one_queue"), [("auto", True), ("memop", False)], ids=["one queue", "memop"]
)
def test_streams_are_released(shell, waits, one_queue):
    env = standin.environment(one_queue=one_queue) | {"JOB": str(shell.folder), "WAITS": waits}
    program = shell.write("job.py", PROGRAM)
    shell.start(*shell.python, program, 1, env=env)
    assert shell.output(*shell.python, program, 0, env=env) == "released\n"
