"""The socket backend, broken on purpose in four ways that the conformance suite must catch."""

import dataclasses

from rmacore_socket import SocketBackend, SocketTransport

from rmacore import api, toolkit


class Deferring(SocketTransport):
    """Holds puts back until the whole team is flushed."""

    def __init__(self, request):
        super().__init__(request)
        self.deferred = []

    def flush(self, rank=None):
        while rank is None and self.deferred:
            super().put(*self.deferred.pop(0), None, None)
        super().flush(rank)


class FlagBeforeData(Deferring):
    """Wrong only where no barrier stands between a flag and the reading of its data."""

    def put(self, source, target, signal, done):
        if signal is None:
            super().put(source, target, None, done)
            return
        snapshot = toolkit.local_bytes(bytearray(source.nbytes))
        toolkit.copy(source, snapshot)
        self.deferred.append((snapshot, target))
        for counter in filter(None, (signal, done)):
            self.signal(counter, 1)


class EarlyCompletion(Deferring):
    """Raises ``local_flag`` while it still needs the source."""

    def put(self, source, target, signal, done):
        if done is None or signal is not None:
            super().put(source, target, signal, done)
            return
        self.deferred.append((source, target))
        self.signal(done, 1)


class WrongStride(SocketTransport):
    """Drops the sign of the target's strides."""

    def put(self, source, target, signal, done):
        form = target.form
        if form.is_regular:
            wrong = api.Form.run(form.body, form.low)
            for times, step in reversed(form.loops):
                wrong = wrong.repeated(times, abs(step))
            target = dataclasses.replace(target, form=wrong)
        super().put(source, target, signal, done)


class LostSignal(SocketTransport):
    """Takes an empty put for nothing at all."""

    def put(self, source, target, signal, done):
        super().put(source, target, signal if source.nbytes else None, done)


TRANSPORTS = {
    "flag-before-data": FlagBeforeData,
    "early-completion": EarlyCompletion,
    "wrong-stride": WrongStride,
    "lost-signal": LostSignal,
    "sound": SocketTransport,
}


class BrokenBackend(SocketBackend):
    variants = tuple(TRANSPORTS)

    def join(self, request):
        return TRANSPORTS[request.variant](request)


@api.hookimpl
def rmacore_backend():
    return BrokenBackend()
