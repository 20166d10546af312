"""SVG pictures of layouts and schedules, drawn from plain numbers.

They are built as element trees, so that a name stays text whatever it contains.
"""

from __future__ import annotations

import colorsys
import re
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import combinations, islice, pairwise

# A picture shows no more than these, and says what it left out.
_MOST_CELLS = 16
_MOST_PEERS = 24
_MOST_TITLE_LINES = 3

_MARGIN, _LINE, _CHARACTER = 12, 16, 7
_PANEL, _THINNEST_PANEL, _GUTTER = 336, 72, 44
_ROW, _BAR, _LABEL = 20, 170, 76
_INK, _FAINT, _NOBODY = "#1f2933", "#616e7c", "#f0f2f4"
# What XML 1.0 cannot hold, even escaped.
_UNWRITABLE = "[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]"


class _Canvas:
    """A picture with a title, on its own white ground so that it suits dark themes too."""

    def __init__(self, title: str, width: float) -> None:
        # Imported here to keep ``import rmacore`` quick.
        from xml.etree import ElementTree

        self._tree = ElementTree
        self._width = width
        self._root = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg", role="img")
        self._root.attrib.update({"font-family": "sans-serif", "font-size": "11", "fill": _INK})
        self._add("rect", width="100%", height="100%", fill="white")
        columns = int(width - 2 * _MARGIN) // _CHARACTER
        lines = textwrap.wrap(title, columns, max_lines=_MOST_TITLE_LINES, placeholder=" ...")
        for number, line in enumerate(lines):
            self._add("text", line, x=_MARGIN, y=_MARGIN + _LINE * (number + 0.7), font_size=13)
        self.top = 2 * _MARGIN + _LINE * len(lines)

    def text(self, x: float, y: float, text: str, anchor: str = "start", fill: str = _INK) -> None:
        """Writes a line whose middle is at height ``y``."""
        self._add("text", text, x=x, y=y + 4, text_anchor=anchor, fill=fill)

    def box(self, x: float, y: float, width: float, height: float, fill: str, tip: str) -> None:
        outline = "white" if min(width, height) > 3 else "none"
        self._add("rect", tip=tip, x=x, y=y, width=width, height=height, fill=fill, stroke=outline)

    def finish(self, bottom: float) -> str:
        width, height = f"{self._width:.0f}", f"{bottom + _MARGIN:.0f}"
        self._root.attrib.update(width=width, height=height, viewBox=f"0 0 {width} {height}")
        return re.sub(_UNWRITABLE, "\ufffd", self._tree.tostring(self._root, encoding="unicode"))

    def _add(self, tag: str, text: str | None = None, tip: str = "", **traits: float | str) -> None:
        element = self._tree.SubElement(self._root, tag)
        element.text = text
        for name, value in traits.items():
            element.set(name.replace("_", "-"), value if isinstance(value, str) else f"{value:.5g}")
        if tip:
            self._tree.SubElement(element, "title").text = tip


def layout_svg(
    title: str,
    shape: Sequence[int],
    cuts: Sequence[Iterable[int]],
    holders: Callable[[Sequence[int]], Sequence[int]],
) -> str:
    """Who owns what. Beyond two axes, it shows the faces of the three most divided ones.

    ``cuts`` gives, per axis, the ends of the stretches within which no owner changes, and
    ``holders`` the ranks that have an element.
    """
    edges = [[0, *islice(ends, _MOST_CELLS)] for ends in cuts]
    drawn = sorted(sorted(range(len(shape)), key=lambda axis: -len(edges[axis]))[:3])
    faces: list[tuple[int | None, int]] = [*combinations(drawn, 2)] or [(None, 0)]
    side = _PANEL * 2 // 3 if len(faces) > 1 else _PANEL
    gutter = max([_GUTTER, *(_CHARACTER * len(str(edges[axis][-1])) + 8 for axis in drawn)])
    canvas = _Canvas(title, 2 * _MARGIN + len(faces) * (gutter + side) + gutter / 2)
    if not all(shape) or not shape:
        note = f"one element, on {_ranks(holders(()))}" if not shape else "no elements"
        canvas.text(_MARGIN, canvas.top, note)
        return canvas.finish(canvas.top + _LINE / 2)

    longest = max(edges[axis][-1] for axis in drawn)
    # To scale, except that no axis is too thin to read.
    pixels = {axis: max(side * edges[axis][-1] / longest, _THINNEST_PANEL) for axis in drawn}
    bottom = 0.0
    for number, (down, across) in enumerate(faces):
        left, top = _MARGIN + gutter + number * (gutter + side), canvas.top + _LINE / 2
        if len(faces) > 1:
            where = [":" if axis in (down, across) else "0" for axis in range(len(shape))]
            canvas.text(left, canvas.top, f"[{', '.join(where)}]")
            top += 1.5 * _LINE
        xs = [left + pixels[across] * edge / edges[across][-1] for edge in edges[across]]
        for x, edge in _spaced(xs, edges[across], _CHARACTER * len(str(edges[across][-1])) + 6):
            canvas.text(x, top - _LINE / 2, str(edge), "middle", _FAINT)
        ys: list[float] = [top, top + 2 * _ROW]
        if down is not None:
            ys = [top + pixels[down] * edge / edges[down][-1] for edge in edges[down]]
            for y, edge in _spaced(ys, edges[down], _LINE):
                canvas.text(left - 4, y, str(edge), "end", _FAINT)
        for row, heights in enumerate(pairwise(ys)):
            for column, widths in enumerate(pairwise(xs)):
                index = [0] * len(shape)
                index[across] = edges[across][column]
                if down is not None:
                    index[down] = edges[down][row]
                _draw_cell(canvas, widths, heights, holders(index))
        bottom = max(bottom, ys[-1])
    for axis in drawn:
        if edges[axis][-1] < shape[axis]:
            bottom += _LINE + 2
            note = f"axis {axis}: the first {edges[axis][-1]:,} of {shape[axis]:,} are shown"
            canvas.text(_MARGIN, bottom, note, fill=_FAINT)
    return canvas.finish(bottom + _LINE / 2)


def traffic_svg(
    name: str, rank: int, size: int, sent: Mapping[int, int], received: Mapping[int, int]
) -> str:
    """The bytes that one run of a schedule moves between ``rank`` and each of its peers."""
    middle = _MARGIN + _LABEL + _BAR + _LABEL / 2
    canvas = _Canvas(f"{name}: rank {rank} of {size}", 2 * middle)
    y: float = canvas.top
    canvas.text(middle - _LABEL / 2, y, f"receives {_bytes(sum(received.values()))}", "end")
    canvas.text(middle + _LABEL / 2, y, f"sends {_bytes(sum(sent.values()))}")
    peers = sorted({*sent, *received}, key=lambda p: (-sent.get(p, 0) - received.get(p, 0), p))
    most = max([1, *sent.values(), *received.values()])
    for peer in sorted(peers[:_MOST_PEERS]):
        y += _ROW
        canvas.text(middle, y, "itself" if peer == rank else f"rank {peer}", "middle")
        for side, word, nbytes in ((-1, "from", received.get(peer)), (1, "to", sent.get(peer))):
            if nbytes:
                length, foot = max(_BAR * nbytes / most, 3), middle + side * _LABEL / 2
                tip = f"{nbytes:,} bytes {word} rank {peer}"
                left = min(foot, foot + side * length)
                canvas.box(left, y - _LINE / 2, length, _LINE, _colour(peer), tip)
                anchor = "start" if side > 0 else "end"
                canvas.text(foot + side * (length + 4), y, _bytes(nbytes), anchor, _FAINT)
    if len(peers) > _MOST_PEERS:
        y += _ROW
        note = f"and {len(peers) - _MOST_PEERS:,} more, none with more traffic than these"
        canvas.text(middle, y, note, "middle", _FAINT)
    return canvas.finish(y + _LINE / 2)


def _draw_cell(
    canvas: _Canvas, xs: tuple[float, float], ys: tuple[float, float], ranks: Sequence[int]
) -> None:
    """A cell in its owner's colour, or striped in those of the first few that replicate it."""
    width, height = xs[1] - xs[0], ys[1] - ys[0]
    colours = [_colour(rank) for rank in ranks[:3]] or [_NOBODY]
    if width < 4 * _LINE:
        colours = colours[:1]
    stripe = width / len(colours)
    for number, colour in enumerate(colours):
        canvas.box(xs[0] + number * stripe, ys[0], stripe, height, colour, _ranks(ranks))
    label = _listed(ranks) or "none"
    if height >= 11 and width >= _CHARACTER * len(label):
        canvas.text(sum(xs) / 2, sum(ys) / 2, label, "middle", _INK if ranks else _FAINT)


def _spaced(places: Sequence[float], edges: Sequence[int], gap: float) -> list[tuple[float, int]]:
    """The ticks that have room for their labels. The first and the last always do."""
    ticks = [(places[0], edges[0])]
    for place, edge in zip(places[1:-1], edges[1:-1], strict=True):
        if ticks[-1][0] + gap <= place <= places[-1] - gap:
            ticks.append((place, edge))
    return [*ticks, (places[-1], edges[-1])]


def _colour(rank: int) -> str:
    # Steps of the golden ratio keep the hues of nearby ranks far apart.
    channels = colorsys.hls_to_rgb((0.58 + rank * 0.618034) % 1, 0.78, 0.62)
    return "#" + "".join(f"{round(255 * channel):02x}" for channel in channels)


def _listed(ranks: Sequence[int]) -> str:
    return ", ".join(map(str, ranks[:3])) + (f" +{len(ranks) - 3}" if len(ranks) > 3 else "")


def _ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {_listed(ranks)}" if ranks else "no rank"


def _bytes(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{nbytes:.4g} {unit}"
        nbytes /= 1024
    return f"{nbytes:.4g} TiB"
