"""Pairs of programs. Each is racy with ``fixed=False``, and must be quiet with ``fixed=True``."""

import inspect
import re

import numpy as np
import pytest

import rmacore as rma

SEEDS = range(4)
PAIRS = []


def pair(*words):
    """The report must have these words, and each line of the program that is marked ``# !``."""

    def register(program):
        PAIRS.append(pytest.param(program, words, id=program.__name__))
        return program

    return register


def simulate(program, *args, ranks=3, **options):
    return rma.run(program, ranks, backend="sim", args=args, options=options)


def report_of(program, *args, **options):
    with pytest.raises(rma.RankError) as failed:
        simulate(program, *args, **options)
    assert isinstance(failed.value.__cause__, rma.RaceError), failed.value
    return str(failed.value.__cause__)


@pair("bytes 16:32", "element [2]", "rank 2's part", "a put by rank 0", "a put by rank 1")
def two_puts(team, fixed):
    window, written = team.window(6, "f8"), team.flag()
    if team.rank == 0:
        window.at(2)[:4].put(1.0)  # !
        if fixed:
            team.flush()
        written.add(rank=1)
    elif team.rank == 1:
        written.wait(1)
        window.at(2)[2:].put(2.0)  # !


@pair("bytes 8:16", "a get's out", "a get by rank 0", "a local store")
def store_to_a_pending_out(team, fixed):
    window, filled, out = team.window(3, "i8"), team.flag(), np.zeros(3, "i8")
    if team.rank == 0:
        window.at(1).get(out, local_flag=filled)  # !
        if fixed:
            filled.wait(1)
        out[1] = -1
        filled.wait(1)


@pair("bytes 8:16", "a get's out", "a get by stream 1 of rank 0", "a local store")
def store_to_a_queued_out(team, fixed):
    window, stream, out = team.window(3, "i8"), team.stream(), np.zeros(3, "i8")
    if team.rank == 0:
        window.at(1).get(out, stream=stream)  # !
        if fixed:
            stream.synchronize()
        out[1] = -1
        stream.synchronize()  # !


@pair("a put by rank 0", "a get by rank 0")
def get_after_own_put(team, fixed):
    window = team.window(1, "i8")
    if team.rank == 0:
        window.at(1).put(7)  # !
        if fixed:
            team.flush()
        assert window.at(1).get()[0] == 7  # !


@pair("a put by rank 0")
def reuse_with_no_acknowledgement(team, fixed):
    window, arrived, read = team.window(4, "i8"), team.flag(), team.flag()
    for step in range(3):
        if team.rank == 0:
            read.wait(step * fixed)
            window.at(1).put(step, flag=arrived)  # !
        elif team.rank == 1:
            arrived.wait(step + 1)
            read.add(rank=0)


@pair("a put by rank 0", "a put by rank 1")
def local_flag_taken_for_arrival(team, fixed):
    window, done, go = team.window(1, "i8"), team.flag(), team.flag()
    if team.rank == 0:
        window.at(1).put(1, local_flag=done)  # !
        done.wait(1)
        go.add(rank=1 if fixed else 2)
    elif team.rank == 1:
        go.wait(1)
        window.at(1).put(2)  # !
    elif not fixed:
        go.wait(1)
        go.add(rank=1)


@pair("a put by rank", "a get by rank 2")
def one_flag_for_two_senders(team, fixed):
    window, arrived = team.window(2, "i8"), team.flag()
    if team.rank < 2:
        window.at(2)[team.rank].put(1, flag=arrived)  # !
    else:
        arrived.wait(2 if fixed else 1)
        window.at(2).get()  # !


@pair("bytes 5:6, 11:12, 17:18", "uint8 window")
def interleaved_strides(team, fixed):
    window = team.window(18, "u1")
    if team.rank == 0:
        window.at(2)[1::2].put(1)  # !
    elif team.rank == 1:
        window.at(2)[np.s_[::2] if fixed else np.s_[2::3]].put(2)  # !


@pair("bytes 28:32", "element [7]")
def index_arrays(team, fixed):
    window = team.window(10, "i4")
    if team.rank < 2:
        window.at(2)[[[9, 0, 7, 3], [1, 8, 7 - fixed, 2]][team.rank]].put(1)  # !


@pair("accumulate('sum')", "accumulate('max')")
def different_reductions(team, fixed):
    window = team.window(3, "f8")
    window.at(0).accumulate(1.0, "sum" if fixed or team.rank else "max")  # !


@pair("accumulate('sum')")
def reductions_too_narrow_to_be_atomic(team, fixed):
    team.window(3, "i4" if fixed else "i2").at(0).accumulate(1)  # !


@pair("accumulate('sum')")
def reductions_that_promise_to_be_alone(team, fixed):
    team.window(3, "f8").at(0)[team.rank if fixed else 0].accumulate(1, atomic=False)  # !


@pair("a swap by rank", "a fetch_add by rank 0")
def swaps_beside_sums(team, fixed):
    words = team.window(3, "i8").at(0)[[2, 0]]
    if team.rank:
        words.swap(1)  # !
    elif fixed:
        words.compare_swap(1, 2)
    else:
        words.fetch_add(1)  # !


@pair("a fetch_add by rank", "a put by rank 0")
def counter_reset_under_atomics(team, fixed):
    word = team.window(1, "i8").at(0)[0]
    if team.rank == 0:
        word.put(5)  # !
    if fixed:
        team.barrier()
    if team.rank:
        word.fetch_add(1)  # !


@pair("a put by rank", "a get by rank")
def unlock_before_the_put_is_complete(team, fixed):
    lock, total = team.window(1, "i8").at(0)[0], team.window(1, "i8").at(0)[0]
    while lock.compare_swap(0, 1):
        pass
    value = total.get()  # !
    total.put(value + 1)  # !
    if fixed:
        team.flush()
    lock.compare_swap(1, 0)
    team.barrier()
    assert total.get() == team.size


@pair("bytes 8:9", "before its local flag", "a local store by rank 0")
def source_changed_early(team, fixed):
    window, done, source = team.window(3, "i8"), team.flag(), np.zeros(3, "i8")
    if team.rank == 0:
        window.at(1).put(source, local_flag=done)  # !
        done.wait(int(fixed))  # !
        source[1] = 9
        if not fixed:
            done.wait(1)  # !


@pair("source of a put by rank 0", "a local store by rank 0")
def source_in_a_window_changed_early(team, fixed):
    window, done = team.window(2, "i8"), team.flag()
    if team.rank == 0:
        window.at(1).put(window.local, local_flag=done)  # !
        if fixed:
            done.wait(1)
        window.local[0] = 9
        team.flush()  # !


@pair("bytes 0:1 ", "a local store by rank 1", "a put by rank 0")
def initialised_with_no_barrier(team, fixed):
    window = team.window(2, "i8")
    if team.rank == 1:
        window.local[:] = 3
        team.progress()  # !
    if fixed:
        team.barrier()
    if team.rank == 0:
        window.at(1)[0].put(4)  # !


@pair("a local store by rank 1", "a get by rank 0")
def overwritten_while_a_peer_reads(team, fixed):
    window, read = team.window(2, "i8"), team.flag()
    if team.rank == 0:
        window.at(1).get(flag=read)  # !
    elif team.rank == 1:
        read.wait(int(fixed))  # !
        window.local[1] = 1
        read.wait(1)  # !


@pair("a get by rank 0", "a put by rank 1")
def a_signal_does_not_complete_a_get(team, fixed):
    window, done, read = team.window(2, "i8"), team.flag(), team.flag()
    if team.rank == 0:
        window.at(1).get(local_flag=done)  # !
        done.wait(int(fixed))
        read.add(rank=1)
    elif team.rank == 1:
        read.wait(1)
        window.at(1).put(1)  # !


@pair("a put by stream 1 of rank 0", "a put by rank 0")
def flush_does_not_drain_streams(team, fixed):
    window, stream = team.window(1, "i8"), team.stream()
    if team.rank == 0:
        window.at(1).put(1, stream=stream)  # !
        if fixed:
            stream.synchronize()
        team.flush()
        window.at(1).put(2)  # !


@pair("before its stream read it", "a put by stream 1 of rank 0")
def queued_source_changed(team, fixed):
    window, stream, source = team.window(1, "i8"), team.stream(), np.zeros(1, "i8")
    if team.rank == 0:
        window.at(1).put(source, stream=stream)  # !
        if fixed:
            stream.synchronize()
        source[0] = 1
        stream.synchronize()  # !


@pair("a local store by stream 1 of rank 1", "the end of its kernel")
def kernel_stores_before_its_wait(team, fixed):
    window, arrived, stream = team.window(1, "i8"), team.flag(), team.stream()
    if team.rank == 0:
        window.at(1).put(1, flag=arrived)  # !
    elif team.rank == 1:
        arrived.wait(int(fixed), stream=stream)
        stream.launch(window.local.fill, 2)  # !


def halo(team, in_window):
    array = team.window(6, "i8").local if in_window else np.zeros(6, "i8")
    return array, rma.plan_halo(team, array, rma.Block((12,), (3,)), periodic=True)


@pair("the schedule", "a local store by rank")
def edge_updated_during_a_halo(team, fixed):
    array, plan = halo(team, in_window=True)
    plan.start()  # !
    array[2 if fixed else 1] = 5
    plan.wait()  # !


@pair("before the schedule's wait")
def own_edge_updated_during_a_halo(team, fixed):
    array, plan = halo(team, in_window=False)
    plan.start()  # !
    array[2 if fixed else 1] = 5
    plan.wait()  # !


@pair("the schedule", "a local store by rank")
def ghost_written_during_a_halo(team, fixed):
    array, plan = halo(team, in_window=True)
    plan.start()  # !
    if fixed:
        plan.wait()
    array[0] = 5
    if not fixed:
        plan.wait()  # !


@pytest.mark.parametrize(("program", "words"), PAIRS)
def test_the_racy_program_is_reported_with_every_seed(program, words):
    lines, first = inspect.getsourcelines(program)
    marked = {first + n for n, line in enumerate(lines) if line.endswith("# !\n")}
    for seed in SEEDS:
        report = report_of(program, False, seed=seed)
        for word in (*words, f"seed {seed}"):
            assert word in report
        for operation in report.splitlines()[1:]:
            named = re.findall(rf"{re.escape(__file__)}:(\d+)", operation)
            assert marked & set(map(int, named)), report


@pytest.mark.parametrize(("program", "words"), PAIRS)
def test_the_fixed_program_is_not(program, words):
    for seed in SEEDS:
        assert simulate(program, True, seed=seed) == [None] * 3


def test_the_bytes_are_exactly_those_that_numpy_says_are_shared():
    rng = np.random.default_rng(0)
    offsets = np.arange(7 * 9).reshape(7, 9)

    def put(team, indices):
        window = team.window(offsets.shape, "u1")
        # Gets do not race with each other, so all of them are suspects when the put comes.
        for index in indices[1:] if team.rank else ():
            window.at(0)[index].get(local_flag=team.private_flag())
        team.allgather(None)
        if team.rank == 0:
            window.at(0)[indices[0]].put(1)

    def axis(length):
        start, kind = int(rng.integers(length)), rng.integers(4)
        step = int(rng.choice([-3, -2, 2, 3, 4]))
        return slice(start, start + 2) if kind == 0 else slice(start, None, step)

    races = 0
    for _ in range(80):
        indices = [(axis(7), axis(9)) for _ in range(3)] + [(rng.permutation(7)[:3], axis(9))]
        overlaps = (np.intersect1d(offsets[indices[0]], offsets[each]) for each in indices[1:])
        shared = next((overlap for overlap in overlaps if overlap.size), None)
        if shared is None:
            simulate(put, indices, ranks=2)
            continue
        races += 1
        report = report_of(put, indices, ranks=2)
        runs = re.findall(r"(\d+):(\d+)", report.partition(" (from")[0])
        listed = [byte for start, end in runs for byte in range(int(start), int(end))]
        assert listed == shared[: len(listed)].tolist()
        assert len(listed) == shared.size or f"({shared.size} bytes in all)" in report
    assert 15 < races < 65


def test_signals_and_value_words_need_no_order():
    def main(team):
        word, flag = team.window(1, "u8").at(0)[0], team.flag()
        word.write_value(team.rank + 1)
        flag.add(rank=0)
        return word.read_value()

    for seed in SEEDS:
        assert set(simulate(main, seed=seed)) <= {0, 1, 2, 3}


def test_an_old_access_outlives_many_that_are_forgotten():
    def main(team):
        window, told = team.window(400, "i8"), team.flag()
        if team.rank == 0:
            window.at(2)[0].put(1)
            told.add(rank=1)
        elif team.rank == 1:
            told.wait(1)
            for place in reversed(range(400)):
                window.at(2)[place].put(2)
                team.flush()

    assert "bytes 0:8 " in report_of(main)


def test_races_are_found_across_teams():
    def main(team):
        inner = team.split(0, -team.rank)
        window, go = inner.window(1, "i8"), team.flag()
        if team.rank == 0:
            window.at(0).put(1)
            go.add(rank=2)
        elif team.rank == 2:
            go.wait(1)
            window.at(0).get()

    assert "a get by rank 2" in report_of(main)


def test_the_options_turn_checks_off():
    simulate(two_puts, False, races=False)
    simulate(source_changed_early, False, races=False)
    simulate(initialised_with_no_barrier, False, watch_bytes=15)
    report_of(initialised_with_no_barrier, False, watch_bytes=16)
