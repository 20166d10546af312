"""Routers: ``send``, ``reply`` and ``migrate``, against NumPy."""

import collections
import contextlib
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import rmacore as rma
from rmacore._conformance.cases.traffic import GRAPHS, Traffic
from rmacore._conformance.helpers import assert_holds, filled, neighbours, own, read

PADDED = np.dtype([("id", "u1"), ("x", "f8", 2)], align=True)
graphs = pytest.mark.parametrize("graph", GRAPHS)


def router_of(team, graph):
    return team.router(GRAPHS[graph](team.rank, team.size))


@graphs
def test_send_and_reply(team, graph):
    with router_of(team, graph) as router:
        for seed in range(4):
            traffic = Traffic(team, graph, seed=seed)
            delivery = router.send(own(team, traffic.rows), own(team, traffic.ranks))
            assert isinstance(delivery, rma.Delivery)
            assert isinstance(delivery.arrays, team.xp.ndarray)
            assert isinstance(delivery.source_ranks, team.xp.ndarray)
            assert_holds(delivery.arrays, traffic.received)
            assert_holds(delivery.source_ranks, traffic.senders)
            answers = delivery.reply(own(team, traffic.received[:, 1].astype("f4")))
            assert isinstance(answers, team.xp.ndarray)
            assert_holds(answers, traffic.answered(traffic.rows[:, 1].astype("f4")))


def test_replies_come_again_and_after_later_sends(team):
    first, second = Traffic(team, seed=1), Traffic(team, seed=2)
    with team.router() as router:
        early = router.send(own(team, first.rows), first.ranks)
        late = router.send(own(team, second.rows), second.ranks)
        results = [each.reply(each.arrays) for each in (early, late, early)]
    # No later call, nor closing, has touched a result.
    for result, traffic in zip(results, (first, second, first), strict=True):
        assert_holds(result, traffic.answered(traffic.rows))
    assert_holds(early.arrays, first.received)
    assert_holds(early.source_ranks, first.senders)


def test_results_have_the_form_of_the_arguments(team):
    traffic, pair = Traffic(team, seed=1), collections.namedtuple("pair", "rows firsts")
    rows, firsts = own(team, traffic.rows), own(team, traffic.rows[:, 0].astype("u1"))
    with team.router() as router:
        for given in [rows, firsts], (rows, firsts), pair(rows, firsts), [rows]:
            delivery = router.send(given, traffic.ranks.tolist())
            assert type(delivery.arrays) is type(delivery.reply(delivery.arrays)) is type(given)
            wanted = traffic.received, traffic.received[:, 0].astype("u1")
            for array, expected in zip(delivery.arrays, wanted[: len(given)], strict=True):
                assert_holds(array, expected)


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        ("?", ()),
        (ml_dtypes.bfloat16, (2, 3)),
        (">i4", (1,)),
        ("S5", ()),
        (PADDED, ()),
        ("f4", (0,)),
    ],
    ids=str,
)
def test_rows_of_any_kind(team, dtype, shape):
    traffic = Traffic(team, shape=shape, dtype=dtype, seed=1)
    with team.router() as router:
        delivery = router.send(traffic.rows, traffic.ranks.astype("i2"))
        assert_holds(delivery.arrays, traffic.received)
        assert_holds(delivery.reply(delivery.arrays), traffic.answered(traffic.rows))


def test_sources_of_any_kind(team):
    traffic = Traffic(team, seed=1)
    rows, count = traffic.rows, len(traffic.rows)
    window = filled(team, rows)
    sources = [
        own(team, np.concatenate([rows, rows])),
        own(team, rows.T.copy()).T,
        own(team, rows[::-1])[::-1],
        own(team, np.repeat(rows, 2, axis=1))[:, ::2],
        memoryview(rows),
        window,
        window.local,
        window.at(team.rank)[np.arange(count)],
    ]
    with team.router() as router:
        # Each rank has another kind at a time.
        for turn in range(len(sources)):
            source = sources[(turn + team.rank) % len(sources)]
            assert_holds(router.send(source, traffic.ranks.astype("i4")).arrays, traffic.received)


def test_dest_ranks_of_any_kind(team):
    traffic = Traffic(team, seed=1)
    ranks, window = traffic.ranks, filled(team, traffic.ranks)
    by_dlpack = SimpleNamespace(
        __dlpack__=ranks.__dlpack__, __dlpack_device__=ranks.__dlpack_device__
    )
    by_interface = SimpleNamespace(__array_interface__=ranks.__array_interface__)
    with team.router() as router:
        for given in by_dlpack, by_interface, window, rma.local(ranks[::-1])[::-1]:
            assert_holds(router.send(traffic.rows, given).arrays, traffic.received)
            traffic.check_migration(*router.migrate(traffic.rows.copy(), given))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(5,), (1237,), (200_001,)], ids=str)
def test_more_than_the_staging_holds(team, shape):
    most = max((12 << 20) // (8 * shape[0]), 4) // (1 if team.size < 5 else 3)
    traffic = Traffic(team, most=most, shape=shape, seed=1)
    rows = own(team, traffic.rows)
    with team.router() as router:
        delivery = router.send([rows[:, 0], rows], traffic.ranks)
        assert_holds(delivery.arrays[0], traffic.received[:, 0])
        assert_holds(delivery.arrays[1], traffic.received)
        assert_holds(delivery.reply(delivery.arrays[1]), traffic.answered(traffic.rows))
        rows, count = router.migrate(rows, traffic.ranks)
    live, expected = read(rows)[:count], traffic.received
    assert_holds(live[np.argsort(live[:, 0])], expected[np.argsort(expected[:, 0])])


@graphs
def test_migrate(team, graph):
    with router_of(team, graph) as router:
        for seed in range(4):
            traffic = Traffic(team, graph, seed=seed)
            spare = np.zeros((seed % 2 * 20 * team.size, 3), "i8")
            store = np.concatenate([traffic.rows, spare])
            given = [own(team, store), own(team, store[:, 0].astype("u2"))]
            (rows, firsts), count = router.migrate(given, own(team, traffic.ranks))
            assert type(count) is int
            assert (rows is given[0]) == (firsts is given[1]) == (count <= len(store))
            assert isinstance(rows, team.xp.ndarray)
            traffic.check_migration(rows, count)
            assert_holds(read(firsts)[:count], read(rows)[:count, 0].astype("u2"))


def test_migrate_gives_one_order_whatever_the_arrays(team):
    traffic = Traffic(team, seed=1)
    store = np.concatenate([traffic.rows, np.zeros((20 * team.size, 3), "i8")])
    wide, records = own(team, np.repeat(store, 2, axis=1)), np.zeros(len(store), "3i8,i8,3i8")
    records["f0"], records["f1"] = store, 7
    with team.router() as router:
        expected, count = router.migrate(store.copy(), traffic.ranks)
        for array in own(team, store), own(team, store.T.copy()).T, wide[:, ::2]:
            assert router.migrate(array, traffic.ranks)[0] is array
            assert_holds(read(array)[:count], expected[:count])
        router.migrate(records[["f0", "f2"]], traffic.ranks)
    traffic.check_migration(expected, count)
    assert_holds(records["f0"][:count], expected[:count])
    # What lies between the rows' elements is not theirs.
    assert_holds(wide[:, 1::2], store)
    assert (records["f1"] == 7).all()


def test_a_wrong_argument_raises_alone_and_moves_nothing(team):
    traffic, window = Traffic(team, "ring", seed=1), team.window((30, 3), "i8")
    rows, ranks, frozen = own(team, traffic.rows), traffic.ranks, traffic.rows.copy()
    frozen.flags.writeable = False
    with router_of(team, "ring") as router:
        wrong = [
            (IndexError, "outside a team", rows, [team.size]),
            (ValueError, r"dest_ranks\[1\] is -2", rows, [-1, -2]),
            (ValueError, "outside a team", rows, np.array([2**64 - 1], "u8")),
            (TypeError, "must hold integers", rows, [0.0]),
            (TypeError, "must hold integers", rows, None),
            (ValueError, "one entry a row", rows, 0),
            (ValueError, "dest_ranks has", [rows, own(team, traffic.rows[:1])], ranks),
            (ValueError, "no axis", np.zeros(()), []),
            (ValueError, "is empty", [], []),
            (TypeError, "int", [1, 2], [-1, -1]),
            (TypeError, "objects", np.array([None]), [-1]),
            (TypeError, "length 0", np.ndarray(1, "S0"), [-1]),
            (TypeError, "mask", np.ma.array([1]), [-1]),
        ]
        if team.size > 3:
            wrong.append((ValueError, "not among the neighbours", rows, [2]))
        wrong_in_place = [
            (ValueError, "read-only", frozen, ranks),
            (ValueError, "window", window.local, ranks),
            (TypeError, "Window", window, ranks),
            (ValueError, "overlap", [rows, rows], ranks),
        ]
        if team.rank == 0:
            for call, cases in (router.send, wrong), (router.migrate, wrong + wrong_in_place):
                for error, words, *arguments in cases:
                    with pytest.raises(error, match=words):
                        call(*arguments)
        delivery = router.send(rows, ranks)
        if team.rank == 0:
            with pytest.raises(ValueError, match="one for each"):
                delivery.reply(np.zeros(len(traffic.received) + 1))
        assert_holds(delivery.reply(delivery.arrays), traffic.answered(traffic.rows))


@pytest.mark.parametrize("neighbors", [[99], [-1], [0.5], 3], ids=str)
def test_wrong_neighbours_raise_on_all(team, neighbors):
    with pytest.raises((IndexError, TypeError), match="neighbo"):
        team.router(neighbors if team.rank == 0 else None)
    team.router().close()


DIFFERENCES = {
    "dtype": (
        "int64.*float64",
        lambda router, _, odd: router.send(np.zeros(1, "if"[odd] + "8"), [-1]),
    ),
    "shape": ("shapes", lambda router, _, odd: router.send(np.zeros((1, 1 + odd, 2 - odd)), [-1])),
    "call": (
        "send.*migrate",
        lambda router, _, odd: (router.migrate if odd else router.send)(np.zeros(1), [-1]),
    ),
    "delivery": ("deliveries", lambda _, deliveries, odd: deliveries[odd].reply(np.zeros(0))),
}


@pytest.mark.ranks(least=2)
@pytest.mark.parametrize("difference", DIFFERENCES)
def test_a_mismatch_breaks_the_router_but_not_the_team(team, difference):
    words, call = DIFFERENCES[difference]
    with team.router() as router:
        deliveries = [router.send(np.zeros(1), [-1]) for _ in range(2)]
        with pytest.raises(rma.MismatchError, match=None if team.rank == 1 else words):
            call(router, deliveries, team.rank == 1)
        with pytest.raises(rma.ClosedError, match="broken"):
            router.send(np.zeros(1), [-1])
    with team.router() as router:
        assert_holds(router.send(np.ones(1), [team.rank]).arrays, [1])


@pytest.mark.ranks(least=2)
def test_a_break_reaches_every_rank_that_waits(team):
    with router_of(team, "chain") as router:
        rows = np.zeros(1, "f4" if team.rank == 0 else "f8")
        with pytest.raises(rma.MismatchError if team.rank == 1 else rma.PeerError) as raised:
            for _ in range(team.size):
                router.send(rows, [-1])
        if team.rank != 1:
            assert raised.value.rank == (team.rank - 1 if team.rank else 1)
            with pytest.raises(rma.PeerError):
                router.send(rows, [-1])


@pytest.mark.ranks(least=2)
@pytest.mark.parametrize("by_exception", [False, True])
def test_a_rank_that_leaves_the_router_ends_its_neighbours_waits(team, by_exception):
    with team.split(0) as inner:
        with contextlib.suppress(KeyError), router_of(inner, "star") as router:
            if team.rank:
                with pytest.raises(rma.PeerError) as lost:
                    router.send(np.zeros(1), [0])
                assert lost.value.rank == 0
            if by_exception:
                raise KeyError
        with pytest.raises(rma.ClosedError):
            router.send(np.zeros(1), [0])


@pytest.mark.ranks(least=3)
@pytest.mark.parametrize("call", ["send", "migrate"])
@pytest.mark.parametrize("count", [1, pytest.param(700_000, marks=pytest.mark.slow)])
def test_a_rank_waits_only_for_its_neighbours(team, call, count):
    """Rank 2 begins only when rank 0 has finished, though rank 1 needs both."""
    finished, rows = team.flag(), own(team, np.arange(count) + team.rank)
    target = {0: 1, 1: 0, 2: 1}.get(team.rank, -1)
    with team.router([target] if target >= 0 else []) as router:
        if team.rank == 2:
            finished.wait(1)
        result = getattr(router, call)(rows, np.full(count, target))
        if team.rank == 0:
            finished.add(rank=2)
    received = read(result.arrays) if call == "send" else read(result[0])[: result[1]]
    senders = np.array({0: [1], 1: [0, 2]}.get(team.rank, []), "i8")
    assert_holds(received, np.add.outer(senders, np.arange(count)).ravel())


def test_many_calls_need_no_barrier(team):
    _, right = neighbours(team)
    with team.router([right]) as router:
        values = own(team, [team.rank])
        for _ in range(3 * team.size):
            values = router.send(values, [right]).arrays
    assert_holds(values, [team.rank])


def test_closing(team):
    router = team.router()
    delivery = router.send(np.zeros(2), [0, 0])
    assert isinstance(router, rma.Router)
    router.close()
    router.close()
    for call in (lambda: router.migrate(np.zeros(1), [0])), (lambda: delivery.reply(np.zeros(0))):
        with pytest.raises(rma.ClosedError, match=r"router .* is closed"):
            call()
    with team.split(0) as inner:
        router = inner.router()
    with pytest.raises(rma.ClosedError, match="team"):
        router.send(np.zeros(1), [0])
