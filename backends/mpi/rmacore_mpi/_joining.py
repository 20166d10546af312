"""Forms a team from a communicator, or from part of another team."""

from __future__ import annotations

import os
import pickle
from collections.abc import Callable, Sequence
from dataclasses import replace

from mpi4py import MPI

from rmacore import api
from rmacore_mpi import _group, _library, _node
from rmacore_mpi._node import OneNode, Place
from rmacore_mpi._options import MpiOptions
from rmacore_mpi._spread import Topology
from rmacore_mpi._tasks import LOCK
from rmacore_mpi._transport import SpreadTransport


def join(request: api.Request, options: MpiOptions | Exception) -> api.Transport:
    """Collective over the request's communicator. An error in place of options raises on all."""
    comm = _communicator(request)
    rank, size = comm.Get_rank(), comm.Get_size()
    choices: object = options
    if not isinstance(options, Exception):
        choices = {"variant": request.variant, **options._asdict(), "launcher": None}
    own = pickle.dumps((os.urandom(12).hex(), Place.here(), choices, MPI.Query_thread()))
    answers = _group.run(_group.allgather(comm, own), request.timeout, rank, "the others to join")
    names, places, all_choices, levels = zip(*map(pickle.loads, answers), strict=True)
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
    nodes = _node.assign_nodes(places, options.ranks_per_node)
    if request.variant is None and len(set(nodes)) == 1:
        return OneNode(replace(request, name=names[0], rank=rank, size=size))
    topology = Topology(names[0], nodes, _node.is_crowded(places, rank), options)
    return SpreadTransport(_made_by(comm.Dup), topology, request.timeout)


def split(
    parent: api.Transport, members: Sequence[int], request: api.Request
) -> api.Transport | None:
    """Collective over ``parent``. The new team keeps its route."""
    if isinstance(parent, OneNode):
        return OneNode(request) if members else None
    assert isinstance(parent, SpreadTransport)
    nodes = [parent.topology.nodes[member] for member in members]
    spread = len(set(nodes)) > (request.variant is None)
    parent.barrier()
    color, key = (members[0], request.rank or 0) if spread else (MPI.UNDEFINED, 0)
    comm = _made_by(lambda: parent.group.comm.Split(color, key))
    if not spread:
        return OneNode(request) if members else None
    options = parent.topology.options._replace(route=parent.link.name)
    topology = parent.topology._replace(name=str(request.name), nodes=nodes, options=options)
    return SpreadTransport(comm, topology, request.timeout)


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
        raise MemoryError(
            "MPI has run out of communicators: close some teams or windows"
        ) from error
