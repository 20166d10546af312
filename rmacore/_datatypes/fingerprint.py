"""Compares sequences too long to list, as the values of polynomials at one arbitrary point.

Two different sequences of n numbers agree by chance about n times in 2**127.
"""

from __future__ import annotations

import functools

from rmacore._memory.forms import Form, Runs, Stride

PRIME = 2**127 - 1
_POINT = 0x5BD1_E995_9E37_79B9_C2B2_AE3D_27D4_EB4F


def power(place: int) -> int:
    """The weight of the number at ``place``."""
    return pow(_POINT, place, PRIME)


@functools.lru_cache(maxsize=1024)
def series(period: int, times: int) -> tuple[int, int]:
    """The sums of ``power(period * i)`` and of ``i * power(period * i)``, for ``i < times``."""
    ratio, weight = power(period), 1
    ones = ramp = done = 0
    for bit in f"{times:b}":
        ramp = (ramp + weight * (ramp + done * ones)) % PRIME
        ones, weight, done = ones * (1 + weight) % PRIME, weight * weight % PRIME, 2 * done
        if bit == "1":
            ones, ramp = (ones + weight) % PRIME, (ramp + done * weight) % PRIME
            weight, done = weight * ratio % PRIME, done + 1
    return ones, ramp


def of_form(form: Form) -> int:
    """The fingerprint of the offsets of a form's bytes, however the form was put together."""
    body, value = form.body, 0
    if isinstance(body, int):
        value, nbytes = series(1, body)[1], body
    elif isinstance(body, Runs):
        nbytes = int(body.lengths.sum())
        for offset, length in zip(*(column[::-1].tolist() for column in body), strict=True):
            ones, ramp = series(1, length)
            # The weight of what follows a run comes from its own sum, with no exponentiation.
            value = (value * (ones * (_POINT - 1) + 1) + offset * ones + ramp) % PRIME
    else:
        nbytes = 0
        for part in body:
            value, nbytes = (value + power(nbytes) * of_form(part)) % PRIME, nbytes + part.nbytes
    for loop in reversed(form.loops):
        if isinstance(loop, Stride):
            times, places = loop.times, loop.step * series(nbytes, loop.times)[1]
        else:
            times, places, ratio = loop.size, 0, power(nbytes)
            for place in loop[::-1].tolist():
                places = (places * ratio + place) % PRIME
        value = (value * series(nbytes, times)[0] + places * series(1, nbytes)[0]) % PRIME
        nbytes *= times
    return (value + form.offset * series(1, nbytes)[0]) % PRIME
