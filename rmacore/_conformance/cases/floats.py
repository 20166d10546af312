"""The floating types that can be cast, and the values that tell a wrong cast from a right one."""

import ml_dtypes
import numpy as np

FLOAT_TYPES = ["float64", "float32", "float16", "bfloat16"]
FLOAT_TYPES += [name for name in dir(ml_dtypes) if name.startswith("float8_")]


def astype(values, dtype):
    """With no warning of overflow, and by way of float32 where ``ml_dtypes`` has no cast."""
    with np.errstate(all="ignore"):
        direct = np.can_cast(values.dtype, dtype, "unsafe")
        return (values if direct else values.astype("f4")).astype(dtype)


def telling_values(dtype, most=None):
    """Every value of an 8- or 16-bit type. Of a wider one, those at and beside each tie.

    With ``most``, a wider type gives a seeded choice of them, and its NaNs and infinities.
    """
    size = np.dtype(dtype).itemsize
    if size <= 2:
        return np.arange(1 << 8 * size, dtype=f"u{size}").view(dtype)
    # A float16 has ten bits of fraction, so its ties, and those of all narrower types, have eleven.
    ties = (np.arange(1 << 20, dtype="u4") << 12).view("f4")
    rng = np.random.default_rng(0)
    if most:
        ties = np.r_[rng.choice(ties, most), np.array([0, -0.0, np.inf, -np.inf, np.nan], "f4")]
    bits = astype(ties, dtype).view(f"u{size}")
    anything = np.frombuffer(rng.bytes(size << 12), bits.dtype)
    return np.concatenate([bits, bits - 1, bits + 1, anything]).view(dtype)
