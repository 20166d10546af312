"""Passes the ranks' output on: at once, byte for byte, and without mixing their lines."""

import codecs
import errno
import math
import os
import sys
import time
from typing import Literal

from rmacore._launch.system import write_all

# How long, and with how many bytes, others wait for a rank to finish the line that it has begun.
_PATIENCE_SECONDS = 1.0
_MOST_HELD_BYTES = 16 << 20
_READ_BYTES = 64 << 10
# Enough to empty the largest pipe or terminal. A writer may have outlived the job, and go on.
_LAST_READS = 256


class Console:
    """``sys.stdout`` or ``sys.stderr``, which is what a notebook shows, and who is writing it."""

    def __init__(self, name: Literal["stdout", "stderr"]) -> None:
        self._name = name
        self._held: dict[int, bytearray] = {}
        """What each pipe has yet to write, in the order of their turns."""
        self._writer: int | None = None
        """The pipe whose line is unfinished."""
        self._turn_ends = 0.0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def read(self, pipe: int) -> bool | None:
        """Takes what has arrived. None if nothing has, and false once every writer has gone."""
        try:
            data = os.read(pipe, _READ_BYTES)
        except BlockingIOError:
            return None
        except OSError as error:
            if error.errno != errno.EIO:  # That is how a terminal ends.
                raise
            data = b""
        if data:
            self._held.setdefault(pipe, bytearray()).extend(data)
        if len(self._held.get(pipe, b"")) > _MOST_HELD_BYTES or (not data and pipe == self._writer):
            self._turn_ends = 0.0
        self.write_what_is_due()
        return bool(data)

    def drain(self, pipes: list[int]) -> None:
        """Passes on the rest, when the job is over."""
        for pipe in sorted(pipes, key=lambda pipe: pipe != self._writer):
            for _ in range(_LAST_READS):
                if not self.read(pipe):
                    break
        while self._held:
            self._turn_ends = 0.0
            self.write_what_is_due()

    def deadline(self) -> float:
        """When ``write_what_is_due`` has more to write."""
        return self._turn_ends if self._held else math.inf

    def write_what_is_due(self) -> None:
        while self._held:
            if self._writer in self._held:
                pipe = self._writer
            elif time.monotonic() >= self._turn_ends:
                pipe = next(iter(self._held))
            else:
                return
            data = self._held.pop(pipe)
            if self._held and 0 < (end := data.rfind(b"\n") + 1) < len(data):
                data, self._held[pipe] = data[:end], data[end:]  # A new line waits for its turn.
            self._write(data, interrupts=self._writer not in (None, pipe))
            if data.endswith(b"\n"):
                self._writer, self._turn_ends = None, 0.0
            elif pipe != self._writer or b"\n" in data:
                self._writer, self._turn_ends = pipe, time.monotonic() + _PATIENCE_SECONDS

    def _write(self, data: bytearray, interrupts: bool) -> None:
        stream = getattr(sys, self._name)
        if stream is None or getattr(stream, "closed", False):
            return
        takes_bytes = hasattr(stream, "buffer")
        # People get a new line for another rank's output. Files and pipes get no byte more.
        if interrupts and (not takes_bytes or stream.isatty()):
            data = bytearray(b"\n") + data
        if takes_bytes:
            stream.flush()
            write_all(stream.buffer.write, data)  # Under `python -u` it is a raw file.
        else:
            stream.write(self._decoder.decode(data))
        stream.flush()
