"""A function under ``rma.run`` finds its script as it would in the caller."""

import pickle
import random
import sys
import types
from random import random as python_random

import numpy as np
import pytest
from numpy.random import rand as numpy_random

import rmacore as rma


def test_the_global_generators_differ_between_ranks(backend):
    draws = python_random, numpy_random, random.gauss
    results = rma.run(lambda team: [draw() for draw in draws], 3, backend=backend, timeout=30)
    assert len({number for result in results for number in result}) == 9


def test_a_captured_generator_arrives_by_value_with_a_warning(backend, processes):
    rng, dice = np.random.default_rng(1), random.Random(1).random
    model = types.SimpleNamespace(noise=np.random.RandomState(1))

    def main(team, old=np.random.PCG64(1)):  # noqa: B008
        return rng.random(), dice(), model.noise.rand()

    names = "'dice', 'model.noise', 'old', 'rng'"
    with pytest.warns(RuntimeWarning, match=rf"{names}.*default_rng\(\[seed, team.rank") as caught:
        results = rma.run(main, 2, backend=backend, timeout=30)
    assert results == [main(None)] * 2
    assert caught[0].filename == __file__


def test_the_generators_of_a_class_and_of_a_methods_object_are_named(backend, processes):
    class Model:
        shared = random.Random(1)

        def __init__(self):
            self.rng = np.random.default_rng(1)

        def main(self, team):
            return self.rng.random(), self.shared.random()

    with pytest.warns(RuntimeWarning, match="generator 'Model.shared', 'self.rng',"):
        rma.run(Model().main, 2, backend=backend, timeout=30)


def test_generators_in_the_arguments_are_meant(backend):
    generators = np.random.default_rng(1).spawn(2)
    draw = lambda team, each: each[team.rank].random()  # noqa: E731
    one, other = rma.run(draw, 2, args=(generators,), backend=backend, timeout=30)
    assert one != other


def test_the_scripts_definitions_can_be_pickled(shell, driver):
    script = """
        import dataclasses, multiprocessing, pickle, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        SCALE = 1
        @dataclasses.dataclass
        class State:
            step: int
            def scaled(self):
                return SCALE * self.step
        class Unmentioned:
            pass
        def square(n):
            return n * n
        def main(team, function, checkpoint):
            assert type(pickle.loads(checkpoint)).__name__ == "Unmentioned"
            assert pickle.loads(pickle.dumps(function)) is function
            for method in ("fork", "spawn") if team.capabilities.processes else ():
                with multiprocessing.get_context(method).Pool(1) as pool:
                    assert pool.map(square, [2, 3]) == [4, 9]
            return State(1), pickle.dumps(State(2)), sys.argv
        if __name__ == "__main__":
            ((state, saved, argv),) = rma.run(main, 1, args=(square, pickle.dumps(Unmentioned())))
            SCALE = 10
            print(state.scaled(), pickle.loads(saved).scaled(), argv[1:])
    """
    assert shell.output(*driver(script), "--steps", 5) == "10 20 ['--steps', '5']\n"


def test_a_name_that_the_script_lacks_is_an_ordinary_error(backend):
    def main(team):
        try:
            pickle.loads(b"c__main__\nNoSuchClass\n.")
        except AttributeError as error:
            return "NoSuchClass" in str(error)

    assert rma.run(main, 1, backend=backend, timeout=30) == [True]


def test_a_spawned_worker_does_not_start_an_unguarded_job_again(shell, driver, processes):
    script = """
        import multiprocessing
        def main(team):
            worker = multiprocessing.get_context("spawn").Process(target=print)
            worker.start()
            worker.join()
            return worker.exitcode
        print(rma.run(main, 1))
    """
    done = shell.run(*driver(script))
    assert done.stdout == "[1]\n"
    assert 'if __name__ == "__main__"' in done.stderr


def test_a_file_left_open_is_written_to_the_end(shell, driver):
    script = """
        def main(team):
            global log
            log = open("log", "w")
            log.write("all of it")
        rma.run(main, 1)
    """
    shell.output(*driver(script))
    assert (shell.folder / "log").read_text() == "all of it"


def test_rank_0_has_the_input_and_leaves_what_it_does_not_read(shell, driver, processes):
    script = """
        print(rma.run(lambda team: os.read(0, 3), 2), os.read(0, 9))
    """
    assert shell.output(*driver(script), input="onetwo") == "[b'one', b''] b'two'\n"


def test_a_long_command_line_reaches_the_ranks(backend, monkeypatch):
    monkeypatch.setattr(sys, "argv", [f"data/file number {n}.npy" for n in range(10_000)])
    assert rma.run(lambda team: sys.argv, 1, backend=backend, timeout=30) == [sys.argv]
