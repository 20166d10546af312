"""Passes a child's output on in whole lines."""

import codecs
import fcntl
import os
import sys
from typing import Literal


class Relay:
    """Copies a pipe to ``sys.stdout`` or ``sys.stderr``, which is what a notebook shows."""

    def __init__(self, pipe: int, stream: Literal["stdout", "stderr"], *, alone: bool) -> None:
        """A rank that is ``alone`` has nobody to get mixed up with, so nothing is held back."""
        os.set_blocking(pipe, False)
        self._pipe = pipe
        self._capacity = fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ)
        self._stream = stream
        self._alone = alone
        self._held = bytearray()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def fileno(self) -> int:
        return self._pipe

    def pump(self) -> bool:
        """Passes on the lines that have arrived. False once every writer has gone."""
        try:
            data = os.read(self._pipe, self._capacity)
        except BlockingIOError:
            return True
        # A carriage return ends what a progress bar has to say.
        whole = len(data) if self._alone else (data.rfind(b"\n") + 1 or data.rfind(b"\r") + 1)
        if whole:
            lines, self._held = self._held + data[:whole], bytearray()
            self._write(lines)
        self._held += data[whole:]
        return bool(data)

    def close(self) -> None:
        """Passes on the rest, without waiting for writers that have outlived the job."""
        try:
            self.pump()
            if self._held:
                self._write(self._held + b"\n")
        finally:
            os.close(self._pipe)

    def _write(self, data: bytearray) -> None:
        stream = getattr(sys, self._stream)
        if stream is None:
            return
        if hasattr(stream, "buffer"):
            stream.flush()
            rest = memoryview(data)
            while rest:  # With `python -u` the buffer is a raw file, which may take only a part.
                rest = rest[stream.buffer.write(rest) :]
        else:
            stream.write(self._decoder.decode(data))
        stream.flush()
