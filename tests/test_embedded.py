"""The examples that run inside something else: an mpi4py program and a notebook."""

import json
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"

needs_mpi4py = pytest.mark.skipif(not find_spec("mpi4py"), reason="mpi4py is not installed")


@needs_mpi4py
def test_inside_an_mpi4py_program(shell):
    out = shell.output(*shell.mpiexec(3), *shell.python, EXAMPLES / "embed_mpi4py.py")
    assert out == "3 processes match serial NumPy\n"


@needs_mpi4py
def test_sys_exit_of_main_ends_an_mpi_job(shell):
    script = """
        import subprocess, sys, rmacore as rma
        def main():
            team = rma.init()
            never = team.flag()
            if team.rank == 1:
                code = "import rmacore; team = rmacore.init(); print(team.backend, team.size)"
                subprocess.run([sys.executable, "-c", code])
                return 3
            never.wait(1)
        sys.exit(main())
        """
    done = shell.run(*shell.mpiexec(2), *shell.python, shell.write("job.py", script))
    assert done.returncode != 0
    assert done.stdout.startswith("shm 1\n")
    assert not shell.leftovers()


class Notebook:
    def __init__(self, manager, client):
        self.manager = manager
        self.client = client

    def run(self, code, interrupt_after=None):
        """What the cell showed. It is interrupted once it has printed that many lines."""
        shown = []

        def collect(message):
            content = message["content"]
            match message["msg_type"]:
                case "stream":
                    shown.extend(content["text"].splitlines())
                    if len(shown) == interrupt_after:
                        self.manager.interrupt_kernel()
                case "execute_result":
                    shown.append(content["data"]["text/plain"])
                case "error":
                    shown.append(f"{content['ename']}: {content['evalue']}")

        self.client.execute_interactive(code, output_hook=collect, timeout=60, stop_on_error=False)
        return shown


@pytest.fixture
def notebook(shell, monkeypatch):
    monkeypatch.setenv("JUPYTER_PLATFORM_DIRS", "1")
    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(name, str(shell.folder))
    monkeypatch.delenv("RMACORE_BACKEND", raising=False)
    pytest.importorskip("ipykernel")
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel(cwd=shell.folder, stderr=subprocess.DEVNULL)
    yield Notebook(manager, client)
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_in_a_notebook_where_an_interrupt_ends_the_ranks(shell, notebook):
    cells = json.loads((EXAMPLES / "notebook.ipynb").read_text())["cells"]
    greet, stuck = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    kernel = shell.processes()

    shown = notebook.run(stuck.replace("def stuck", "import rmacore as rma\ndef stuck"), 3)
    assert sorted(shown[:3]) == [f"rank {rank} is waiting" for rank in range(3)]
    assert shown[-1].startswith("KeyboardInterrupt")
    assert shell.processes() == kernel

    *greetings, result = notebook.run(greet)
    assert sorted(greetings) == [f"hello from rank {rank}" for rank in range(3)]
    assert result == "[3, 3, 3]"

    notebook.run("def wrong(team):\n    return 1 / team.rank")
    (error,) = notebook.run("rma.run(wrong, 1)")
    assert error.startswith("RankError")
    assert "return 1 / team.rank" in error
