"""Datatypes: where bytes lie, and which basic types they hold. Pure: no team, no I/O."""

from rmacore._datatypes.datatype import Datatype

__all__ = ["Datatype"]
