"""What the planners produce: transfers, each of which picks indices along every axis."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from rmacore._memory.forms import Form, Int64s


class Stretch(NamedTuple):
    """``length`` adjacent indices from ``start``, ``times`` times and ``step`` apart."""

    start: int
    length: int
    times: int = 1
    step: int = 0

    @property
    def size(self) -> int:
        return self.length * self.times

    def indices(self) -> Int64s:
        starts = self.start + self.step * np.arange(self.times, dtype=np.int64)
        return np.add.outer(starts, np.arange(self.length)).reshape(-1)

    def around(self, inner: Form, stride: int) -> Form:
        """``inner`` at each of these indices, along an axis with the given stride."""
        form = inner.repeated(self.length, stride).repeated(self.times, self.step * stride)
        return form.shifted(self.start * stride)


class Pattern(NamedTuple):
    """The stretches of one period, ``times`` times and ``step`` apart."""

    stretches: tuple[Stretch, ...]
    times: int
    step: int

    @property
    def size(self) -> int:
        return self.times * sum(stretch.size for stretch in self.stretches)

    def around(self, inner: Form, stride: int) -> Form:
        """``inner`` at each of these indices, along an axis with the given stride."""
        # Joining stores the lists in ``inner`` once per stretch, and placing stores every index.
        per_period = self.size // self.times
        if inner.is_regular or (len(self.stretches) - 1) * inner.code.size < per_period:
            period = Form.joined(stretch.around(inner, stride) for stretch in self.stretches)
        else:
            indices = np.concatenate([stretch.indices() for stretch in self.stretches])
            period = inner.placed(indices * stride)
        return period.repeated(self.times, self.step * stride)


class Listed(NamedTuple):
    """Any indices, in any order."""

    places: Int64s

    @property
    def size(self) -> int:
        return self.places.size

    def around(self, inner: Form, stride: int) -> Form:
        """``inner`` at each of these indices, along an axis with the given stride."""
        return inner.placed(self.places * stride)


Pick = Stretch | Pattern | Listed


class Transfer(NamedTuple):
    """The elements of this rank's array that go to ``peer`` or come from it: one pick per axis."""

    peer: int
    picks: tuple[Pick, ...]

    def form(
        self,
        element: Form,
        shape: Sequence[int],
        strides: Sequence[int],
        order: Sequence[int] | None = None,
    ) -> Form:
        """Its bytes in an array, whose further axes go whole. ``order`` nests the axes."""
        picks = [*self.picks, *(Stretch(0, length) for length in shape[len(self.picks) :])]
        form = element
        for axis in reversed(order or range(len(picks))):
            form = picks[axis].around(form, strides[axis])
        return form


def forms_by_peer(
    transfers: Iterable[Transfer], element: Form, shape: Sequence[int], strides: Sequence[int]
) -> dict[int, Form]:
    """Each peer's transfers in an array, one after another."""
    forms = defaultdict(list)
    for transfer in transfers:
        forms[transfer.peer].append(transfer.form(element, shape, strides))
    return {peer: Form.joined(each) for peer, each in forms.items()}


class Traffic(NamedTuple):
    """A rank's transfers. Its n-th send to a peer has the shape of that peer's n-th receive."""

    sends: Sequence[Transfer]
    receives: Sequence[Transfer]

    def reversed(self) -> Traffic:
        """The same elements, each the other way."""
        return Traffic(self.receives, self.sends)
