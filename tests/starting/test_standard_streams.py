"""The ranks' input and output."""

import os
import random
import termios

import pytest


@pytest.mark.parametrize("writers", [1, 2])
def test_binary_output_gains_no_byte(shell, job, writers):
    script = f"""
        import random
        if rma.init().rank < {writers}:
            sys.stdout.buffer.write(random.Random(0).randbytes(8000))
    """
    data, out = random.Random(0).randbytes(8000), shell.output(*job(script), text=False)
    assert out == data if writers == 1 else sorted(out) == sorted(2 * data)


@pytest.mark.parametrize(
    ("asks", "prompt", "answer"),
    [("input('steps? ')", b"steps? ", "5\n"), ("breakpoint()", b"(Pdb) ", "continue\n")],
)
def test_a_prompt_shows_before_its_answer(shell, job, asks, prompt, answer):
    script = f"""
        team = rma.init()
        if team.rank == 0:
            {asks}
        team.barrier()
    """
    process = shell.start(*job(script))
    shell.read_until(process.stdout.fileno(), prompt)
    assert shell.finish(process, answer).returncode == 0


def test_an_unfinished_line_does_not_hide_another_ranks(shell, job):
    script = """
        team = rma.init()
        if team.rank == 1:
            print("50%", end="", flush=True)
        team.barrier()
        if team.rank == 0:
            input("go on? ")
        team.barrier()
    """
    process = shell.start(*job(script))
    shown = shell.read_until(process.stdout.fileno(), b"go on? ").decode()
    assert shown + shell.finish(process, "\n").stdout in ("50%go on? ", "go on? 50%")


def test_only_rank_0_has_the_input(shell, job):
    script = """
        team = rma.init()
        for turn in 1, 0:
            if team.rank == turn:
                print(team.rank, [next(sys.stdin, None), sys.stdin.readline()])
            team.barrier()
    """
    lines = shell.output(*job(script), input="1\n2\n").splitlines()
    assert sorted(lines) == [r"0 ['1\n', '2\n']", "1 [None, '']"]


def test_rank_0_sees_a_terminal_if_the_launcher_does(shell, job):
    script = """
        if rma.init().rank == 0:
            print(sys.stdout.isatty(), sys.stderr.isatty(), os.get_terminal_size().columns)
    """
    screen, terminal = os.openpty()
    with open(screen, "rb"), open(terminal, "wb"):
        termios.tcsetwinsize(terminal, (30, 91))
        shell.output(*job(script), stdout=terminal)
        assert shell.read_until(screen, b"\n") == b"True False 91\r\n"


@pytest.mark.parametrize("closed", ["<&-", ">&-", "<&- >&- 2>&-"])
def test_a_closed_stream_is_no_error(shell, job, driver, closed):
    body = "open(f'done {team.allreduce(1)}', 'w').close(), print('text')"
    for command in job(f"team = rma.init(); {body}"), driver(f"rma.run(lambda team: ({body}), 2)"):
        done = shell.run("sh", "-c", f'exec "$@" {closed}', "sh", *command)
        assert (done.returncode, done.stderr) == (0, "")
        (shell.folder / "done 2").unlink()


def test_a_signal_takes_nothing_from_a_long_write(shell, job, processes):
    script = """
        rma.init()
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
        for _ in range(5):
            print("x" * 999_999)
            sys.stdout.buffer.write(memoryview(b"y" * 1_000_000).cast("d"))
        signal.setitimer(signal.ITIMER_REAL, 0)
    """
    assert len(shell.output(*job(script, "-n", 1))) == 10_000_000
