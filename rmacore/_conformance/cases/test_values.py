"""Synchronisation on a word of ordinary memory."""

import ctypes

import numpy as np
import pytest

import rmacore as rma
from rmacore._conformance.helpers import assert_holds, filled, neighbours

ONES = 2**64 - 1
# For each comparison: the value waited for, contents that do not end the wait, and ones that do.
COMPARISONS = {
    "geq": (5, [0, 4, ONES, 2**63 + 5], [5, 6, 2**63 + 4]),
    "eq": (2**40 + 1, [0, 1, 2**40 + 2], [2**40 + 1]),
    "and": (2**63 + 2, [0, 5], [2, 2**63]),
    "nor": (ONES - 6, [6, ONES], [2, 4, 0]),
}
comparisons = pytest.mark.parametrize("cmp", COMPARISONS)


def test_a_write_to_this_rank_is_visible_on_return(team):
    window = team.window(3, "u8")
    word = window.at(team.rank)[1]
    for value in (1, ONES, 0, 2**63):
        word.write_value(value)
        assert_holds(window, [0, value, 0])
        assert word.read_value() == value


def test_any_ranks_word_can_be_read(team):
    window = filled(team, np.array([ONES - team.rank], "u8"))
    for rank in range(team.size):
        assert window.at(rank)[0].read_value() == ONES - rank


@comparisons
def test_comparisons_mean_what_cudas_do(team, cmp):
    value, blocking, releasing = COMPARISONS[cmp]
    word = team.window(1, "u8").at(team.rank)[0]
    for content in blocking:
        word.write_value(content)
        with pytest.raises(rma.WaitTimeout, match=str(content)):
            word.wait_value(value, cmp, timeout=0)
    for content in releasing:
        word.write_value(content)
        word.wait_value(value, cmp, timeout=0)


def test_geq_is_cyclic(team):
    word = team.window(1, "u8").at(team.rank)[0]
    word.write_value(1)
    word.wait_value(ONES, timeout=0)


@comparisons
@pytest.mark.parametrize("queued", [False, True], ids=["host", "stream"])
def test_a_peers_write_ends_a_wait_and_brings_its_data(team, cmp, queued):
    left, right = neighbours(team)
    value, blocking, releasing = COMPARISONS[cmp]
    words, data = filled(team, np.array(blocking[-1:], "u8")), team.window(300, "i8")
    stream = team.stream() if queued else None
    data.at(right).put(team.rank + 1, stream=stream)
    words.at(right)[0].write_value(releasing[0], stream=stream)
    words.at(team.rank)[0].wait_value(value, cmp, stream=stream)
    if stream:
        stream.synchronize()
    assert_holds(data, np.full(300, left + 1))


@pytest.mark.needs("host_memory")
def test_address_is_where_the_word_lies(team):
    window = team.window((2, 3), "u8")
    word = window.at(team.rank)[1, 1]
    assert word.address == window.local.ctypes.data + 32
    ctypes.c_uint64.from_address(word.address).value = 7
    word.wait_value(7, "eq")


def test_wrong_words_and_values_are_refused(team):
    window = team.window(2, "u8")
    word = window.at(team.rank)[0]
    for error, call in [
        (TypeError, lambda: word.write_value(1.5)),
        ((ValueError, OverflowError), lambda: word.write_value(-1)),
        ((ValueError, OverflowError), lambda: word.write_value(2**64)),
        (ValueError, lambda: word.wait_value(1, "less", timeout=0)),
        (ValueError, lambda: word.wait_value(0, "and", timeout=0)),
        (ValueError, lambda: word.wait_value(ONES, "nor", timeout=0)),
        (ValueError, lambda: window.at(team.rank).write_value(1)),
        (TypeError, lambda: team.window(1, "f8").at(team.rank)[0].write_value(1)),
        (TypeError, lambda: team.window(2, "u4").at(team.rank)[0].write_value(1)),
    ]:
        with pytest.raises(error):
            call()
    assert_holds(window, [0, 0])


@pytest.mark.ranks(least=2)
def test_waits_and_addresses_are_for_this_ranks_words(team):
    theirs = team.window(1, "u8").at(neighbours(team)[1])[0]
    with pytest.raises(ValueError, match="rank"):
        theirs.wait_value(0)
    with pytest.raises(ValueError, match="rank"):
        _ = theirs.address
