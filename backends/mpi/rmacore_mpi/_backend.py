"""The backend object. What needs MPI is imported only once the library has been started."""

from __future__ import annotations

from collections.abc import Sequence

from rmacore import api
from rmacore_mpi import _launcher, _library, _options

_DESCRIPTIONS = {
    None: "mapped memory within a node; MPI messages between nodes",
    "rma": "MPI one-sided calls, passive target",
    "messages": "puts carried in two-sided MPI messages",
}


class MpiBackend(api.Backend):
    """MPI processes anywhere."""

    api_version = 1
    variants = _options.ROUTES
    options = _options.MEANINGS
    joins_mpi_jobs = True

    def probe(self, variant: str | None) -> api.Capabilities:
        _library.check()
        # The least that any team has: one within a node, or with the thread, also has progress.
        return api.Capabilities()

    def describe(self, variant: str | None) -> str:
        return _DESCRIPTIONS[variant]

    def launch(self, job: api.Job) -> None:
        _launcher.launch(job, _options.parse(job.variant, job.options).launcher)

    def join(self, request: api.Request) -> api.Transport:
        if request.name is not None and request.size != 1:
            raise api.BackendUnavailable(
                "the mpi backend cannot join processes by name: start them with mpiexec or "
                "`rmacore run --backend mpi`, or choose the backend 'shm'"
            )
        try:
            options = _options.parse(request.variant, request.options)
        except (TypeError, ValueError) as error:
            if request.name is None:
                self._join_with_error(request, error)
            raise
        return _join(request, options)

    def _join_with_error(self, request: api.Request, error: Exception) -> None:
        """Takes this rank's part in ``join``, so that all raise. The core calls it too."""
        _join(request, error)

    def split(
        self, parent: api.Transport, members: Sequence[int], request: api.Request
    ) -> api.Transport | None:
        from rmacore_mpi import _joining

        return _joining.split(parent, members, request)

    def abort(self, status: int) -> None:
        if _library.has_started():
            from rmacore_mpi import _exit

            _exit.abort(status)
        else:
            _library.abort_before_start(status)

    def __repr__(self) -> str:
        return "<rmacore backend 'mpi'>"


def _join(request: api.Request, options: _options.MpiOptions | Exception) -> api.Transport:
    finalize = _library.start()
    from rmacore_mpi import _exit, _joining

    _exit.watch(finalize)
    return _joining.join(request, options)
