"""What every region is: a selection of the bytes of a window or an array."""

from __future__ import annotations

from typing import Any

from rmacore._datatypes.elements import element_form
from rmacore._memory import overlap
from rmacore._native import core
from rmacore._team.regions.selection import AnySelection, Selection, TypedSelection
from rmacore._team.regions.storage import Storage


class View(core.RegionBase):
    """Its base has all that the native operations and the native index need."""

    __slots__ = ()
    _storage: Storage

    @classmethod
    def _make(cls, storage: Storage, selection: AnySelection, distinct: bool = False) -> Any:
        element: Any = selection.dtype
        if isinstance(selection, TypedSelection) and selection.signature.only is None:
            element = selection.signature
        form = element_form(selection.dtype)
        region = cls(
            storage, element, selection, form.is_run and form.nbytes == selection.dtype.itemsize
        )
        region._distinct = distinct
        if isinstance(selection, Selection) and not selection.tables:
            region._set_strides(selection.shape, selection.strides, selection.offset)
        return region

    def _selection(self) -> AnySelection:
        if self._known_selection is None:
            self._known_selection = Selection(*self._describe())
        return self._known_selection  # type: ignore[no-any-return]

    def _resolved(self) -> AnySelection:
        """The selection of an open region. Its form goes to the native code, for next time."""
        self._storage.check_open()
        selection = self._selection()
        if self._lacks_code and (self._storage.mapped_address or self._storage.messenger_address):
            form = selection.form
            shape = selection.shape if isinstance(selection, Selection) else None
            grain = overlap.grain_of(form) | form.offset
            self._set_code(shape, form.code, form.low, form.high, grain)
        return selection

    def _cache(self) -> dict[Any, Any]:
        """What the checks of each operation came to, so that they are made once."""
        if self._checked is None:
            self._checked = {}
        return self._checked

    def _check_writable(self, what: str, repeats_allowed: bool = False) -> None:
        if not self._storage.writable:
            raise ValueError(f"{what} is read-only")
        if not self._distinct and not repeats_allowed:
            if overlap.repeats(self._selection().form):
                raise ValueError(
                    f"{what} names an element twice, by a repeated index or overlapping entries, "
                    "so the result would be undefined; accumulate() counts each"
                )
            self._distinct = True
