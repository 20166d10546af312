"""What the collectives promise beyond the conformance suite: their memory, and their other ways."""

import importlib
import resource
import weakref

import numpy as np
import pytest

import rmacore as rma
from rmacore._native import core
from rmacore._team.collectives import direct, runner
from rmacore.api import Copy, Reduction, Repeat
from rmacore.toolkit import MappedTransport


def cases():
    """For a rank. This pytest does not know their marks."""
    return importlib.import_module("rmacore._conformance.cases.test_collectives")


def run(main, size, **options):
    return rma.run(main, size, backend="shm", timeout=60, **options)


def test_reducing_100_mib_in_place_takes_under_8_mib():
    def main(team):
        array = np.full(100 << 17, team.rank + 1.0)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        team.allreduce(array, out=array)
        with rma.plan_allreduce(team, array) as plan:
            plan.run()
        grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
        return grown << 10, array.min(), array.max()

    for grown, least, greatest in run(main, 2):
        assert least == greatest == 6
        assert grown < 8 << 20


def test_the_cache_of_plans_is_bounded_and_holds_no_array():
    def main(team):
        def reduce_new_kinds(dtype):
            for length in (150_000 * 9**step // 8**step for step in range(runner._MOST_PLANS)):
                array = np.ones(length, dtype)
                assert (team.allreduce(array, out=array) == 2).all()
                array = weakref.ref(array)
                assert array() is None
            counter = team._transport.new_counter("the next")
            team._transport.free_counter(counter)
            return counter.slot

        slots = [reduce_new_kinds(dtype) for dtype in ("i1", "u1", "i1")]
        return len(team._runner._plans), max(slots) - slots[0]

    for plans, more_counters in run(main, 2):
        assert plans == runner._MOST_PLANS
        assert more_counters <= 2


def test_arrays_of_changing_length_share_a_plan():
    def main(team):
        for length in range(70_000, 130_000, 7001):
            whole = np.arange(length, dtype="f4")
            assert np.array_equal(team.broadcast(whole), whole)
        return len(team._runner._plans)

    assert run(main, 2) == [1, 1]


@pytest.mark.parametrize("refusal", [None, "the option", "the system"])
def test_long_messages_are_staged_if_processes_may_not_copy_them(refusal):
    def main(team):
        copies, copy = [], core.copy_with_process

        def counted(*arguments):
            copies.append(not (refusal == "the system" and team.rank == 1) and copy(*arguments))
            return copies[-1]

        core.copy_with_process = counted
        rng, length = np.random.default_rng(0), direct.LEAST_BYTES // 8 + 1
        cases().test_contiguous_arrays_move_whatever_way_their_size_takes(team, rng, length)
        return copies

    copies = run(main, 3, options={"read_peers": refusal != "the option"})[1]
    assert len(copies) == {"the option": 0, "the system": 1}.get(refusal, max(len(copies), 2))


def test_a_rank_without_the_native_ways_keeps_up_with_one_that_has_them(shell):
    shell.write(
        "job.py",
        """
        import sys
        import numpy as np
        import rmacore as rma, rmacore.toolkit
        from rmacore._conformance.cases import test_collectives as cases

        if sys.argv[1] == "1":
            del rma.toolkit.MappedTransport._own_mailboxes  # As tracing hides it.
        with rma.init("shm", name=sys.argv[2], rank=int(sys.argv[1]), size=2, timeout=60) as team:
            rng = np.random.default_rng(0)
            cases.test_the_bits_of_a_reduction_do_not_depend_on_the_length(team, rng)
            cases.test_contiguous_arrays_move_whatever_way_their_size_takes(team, rng, 9001)
            assert team._runner.mapped is False
        """,
    )
    python, name = " ".join(map(str, shell.python)), shell.folder.name
    done = shell.run(
        "sh", "-c", f"{python} job.py 1 {name}$$ & {python} job.py 0 {name}$$ && wait $!"
    )
    assert done.returncode == 0, done.stderr


def test_a_plugin_is_handed_only_the_reductions_of_api_version_1():
    def main(team):
        handed, plan_steps = set(), MappedTransport.plan_steps

        def recording(transport, name, steps):
            plain = (s for each in steps for s in (each.steps if type(each) is Repeat else [each]))
            handed.update((type(s.reduction), s.reduction.op) for s in plain if reduces(s))
            return plan_steps(transport, name, steps)

        def reduces(step):
            return isinstance(step, Copy) and step.reduction

        MappedTransport.plan_steps = recording
        del team._transport._takes_extended_ops
        rng = np.random.default_rng(0)
        cases().test_allreduce_takes_every_op(team, rng, 70_001)
        cases().test_plan_allreduce_reduces_a_list_of_arrays_in_place(team, rng, "windows", "mean")
        cases().test_a_reshard_with_an_op_reduces_over_the_holders(team, rng, "xor")
        return handed

    assert run(main, 2) == [{(Reduction, op) for op in ("sum", "min", "max")}] * 2


def test_windows_are_reduced_with_no_staging_though_one_is_empty():
    def main(team):
        windows = [team.window(length, "f4") for length in (9, 0)]
        return rma.plan_allreduce(team, windows).explain()

    assert all("scratch: 0 bytes" in text for text in run(main, 2))


def test_a_refused_dtype_is_blamed_on_its_byte_order_only_where_that_is_the_cause():
    with rma.init("shm") as team:
        for op, dtype in ("min", "c8"), ("min", ">c8"), ("mean", "i8"), ("xor", ">f8"):
            for call in rma.Team.allreduce, rma.plan_allreduce:
                with pytest.raises(TypeError, match=f"cannot take the {op}") as caught:
                    call(team, np.zeros(2, dtype), op)
                assert "byte order" not in str(caught.value)
        with pytest.raises(TypeError, match="byte order"):
            team.window(2, ">f8").at(0).accumulate(np.zeros(2, ">f8"))
