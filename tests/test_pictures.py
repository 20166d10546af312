"""The SVG pictures of layouts and schedules."""

from xml.etree import ElementTree

import numpy as np
import pytest

from rmacore import Block, BlockCyclic, Boxes
from rmacore._layouts.pictures import traffic_svg


def texts(svg, tag):
    return [node.text for node in ElementTree.fromstring(svg).iterfind(f".//{{*}}{tag}")]


def test_a_layout_shows_who_owns_each_cell():
    layout = BlockCyclic((4, 6), (2, 2), 2, ranks=[7, 5, 3, 1])
    assert texts(layout.svg(), "title") == [f"rank {rank}" for rank in (7, 5, 7, 3, 1, 3)]
    assert layout._repr_svg_() == layout.svg()


def test_replicas_and_gaps_are_shown():
    tips = texts(Boxes(8, [np.s_[:4], np.s_[2:6]]).svg(), "title")
    assert list(dict.fromkeys(tips)) == ["rank 0", "ranks 0, 1", "rank 1", "no rank"]


def test_the_divided_axes_are_the_ones_drawn():
    tips = texts(Block((4, 4, 4, 4, 4), (1, 1, 1, 2, 3)).svg(), "title")
    assert set(tips) == {f"rank {rank}" for rank in range(6)}


@pytest.mark.parametrize(
    "layout",
    [
        Block((10**9, 10**9, 10**9), (1000, 1000, 1000)),
        BlockCyclic((10**12, 10**12), (64, 64), 1),
        Boxes(4096, [np.s_[rank:] for rank in range(4096)]),
    ],
    ids=["block", "cyclic", "boxes"],
)
def test_a_huge_layout_gives_a_small_picture_that_says_what_is_missing(layout):
    svg = layout.svg()
    assert len(svg) < 300_000
    assert any(text.startswith("axis 0: the first") for text in texts(svg, "text"))


def test_layouts_with_nothing_to_draw():
    assert "no elements" in texts(Block((0, 3), (2, 1)).svg(), "text")
    assert "one element, on rank 1" in texts(Boxes((), [None, ()]).svg(), "text")


def test_traffic_shows_each_peer_and_direction():
    svg = traffic_svg("halo", 1, 4, {0: 2048, 1: 8}, {1: 8, 3: 100})
    assert texts(svg, "title") == [
        "2,048 bytes to rank 0",
        "8 bytes from rank 1",
        "8 bytes to rank 1",
        "100 bytes from rank 3",
    ]
    assert texts(traffic_svg("idle", 0, 1, {}, {}), "title") == []


def test_many_peers_leave_the_busiest():
    svg = traffic_svg("transpose", 0, 4096, {peer: peer + 1 for peer in range(4096)}, {})
    assert len(svg) < 20_000
    assert "4,096 bytes to rank 4095" in texts(svg, "title")


def test_a_name_stays_text():
    svg = traffic_svg('</text><script>"&\x00', 0, 1, {}, {})
    assert texts(svg, "script") == []
    assert '</text><script>"&\ufffd: rank 0 of 1' in texts(svg, "text")
