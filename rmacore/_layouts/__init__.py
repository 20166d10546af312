"""Layouts: plain values that say which rank owns which elements of a global array."""

from rmacore._layouts.balance import balanced_grid
from rmacore._layouts.base import Layout
from rmacore._layouts.boxes import Boxes
from rmacore._layouts.grids import Block, BlockCyclic

__all__ = ["Block", "BlockCyclic", "Boxes", "Layout", "balanced_grid"]
