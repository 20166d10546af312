"""Forms a team from a communicator, or from part of another team."""

from __future__ import annotations

import os
import pickle
from collections.abc import Callable, Sequence
from dataclasses import replace

from mpi4py import MPI

from rmacore import api
from rmacore.toolkit._agreement import agreed
from rmacore.toolkit._cluster.topology import Location, Topology
from rmacore.toolkit._tasks import LOCK
from rmacore_mpi import _bootstrap, _library
from rmacore_mpi._link import has_native_link
from rmacore_mpi._node import OneNode
from rmacore_mpi._options import MpiOptions
from rmacore_mpi._transport import MpiTransport, Settings


def join(request: api.Request, options: MpiOptions | Exception) -> api.Transport:
    """Collective over the request's communicator. An error in place of options raises on all."""
    comm = _communicator(request)
    rank, size = comm.Get_rank(), comm.Get_size()
    choices: object = options
    if not isinstance(options, Exception):
        choices = {"variant": request.variant, **options._asdict(), "launcher": None}
    own = pickle.dumps(
        (os.urandom(12).hex(), Location.here(), choices, MPI.Query_thread(), has_native_link())
    )
    answers = _bootstrap.allgather(comm, own, request.timeout)
    names, places, all_choices, levels, native = zip(*map(pickle.loads, answers), strict=True)
    if size == MPI.COMM_WORLD.Get_size():
        _library.unlink_shared_files()
    if isinstance(options, Exception):
        raise options
    for peer, theirs in enumerate(all_choices):
        if isinstance(theirs, Exception):
            theirs.add_note(f"It arose on rank {peer}, in init().")
            raise theirs
        for name, value in theirs.items():
            if value != all_choices[0][name]:
                raise api.MismatchError(
                    f"the ranks disagree on the mpi backend's {name}: "
                    f"rank 0 has {all_choices[0][name]!r} and rank {peer} has {value!r}"
                )
    if options.progress_thread and min(levels) < MPI.THREAD_MULTIPLE:
        raise api.BackendUnavailable(
            "the option progress_thread needs MPI_THREAD_MULTIPLE, which is mpi4py's default, "
            "but MPI was started with less"
        )
    topology = Topology.of(names[0], places, rank, options.ranks_per_node)
    if request.variant is None and not any(topology.nodes):
        return OneNode(replace(request, name=names[0], rank=rank, size=size))
    has_thread = options.progress_thread is not False and min(levels) == MPI.THREAD_MULTIPLE
    return _spanning(
        _made_by(comm.Dup), topology, Settings(options, has_thread, all(native)), request
    )


def split(
    parent: api.Transport, members: Sequence[int], request: api.Request
) -> api.Transport | None:
    """Collective over ``parent``. The new team keeps its route."""
    if isinstance(parent, OneNode):
        return OneNode(request) if members else None
    assert isinstance(parent, MpiTransport)
    topology = parent.topology.part(str(request.name), members)
    spread = len(set(topology.nodes)) > (request.variant is None)
    parent.barrier()
    color, key = (members[0], request.rank or 0) if spread else (MPI.UNDEFINED, 0)
    comm = _made_by(lambda: parent.link.comm.Split(color, key))
    if not spread:
        return OneNode(request) if members else None
    return _spanning(comm, topology, parent.settings, request)


def _spanning(
    comm: MPI.Intracomm, topology: Topology, settings: Settings, request: api.Request
) -> MpiTransport:
    # One rank needs no route, and Open MPI 4 would make it no window.
    if settings.options.route == "rma" and comm.Get_size() > 1:
        from rmacore_mpi._onesided_transport import OneSidedTransport

        return OneSidedTransport(comm, topology, settings, request.timeout)
    return MpiTransport(comm, topology, settings, request.timeout)


def _communicator(request: api.Request) -> MPI.Intracomm:
    comm = request.comm
    if comm is not None:
        if isinstance(comm, MPI.Comm) and comm == MPI.COMM_NULL:
            raise ValueError("comm is MPI.COMM_NULL: this process is no member, or it was freed")
        if not isinstance(comm, MPI.Intracomm):
            raise TypeError(f"comm must be an mpi4py intracommunicator, not {type(comm).__name__}")
        return comm
    if request.name is not None:
        return MPI.COMM_SELF
    _library.check_launcher(MPI.COMM_WORLD.Get_size())
    return MPI.COMM_WORLD


def _made_by(make: Callable[[], MPI.Comm]) -> MPI.Intracomm:
    try:
        with LOCK:
            return MPI.Intracomm(make())
    except MPI.Exception as error:
        text = "MPI has run out of communicators: close some teams or windows"
        raise agreed(MemoryError(text)) from error
