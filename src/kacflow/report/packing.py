"""Arrays as text for a page, in few bytes. packing.js reads them, flat."""

import base64
from typing import Any

import numpy as np

from kacflow.defaults import sliders as defaults

Packed = list[Any]  # NumPy's code for the type, and the bytes in base64. Blocks have two more.


def pack_whole(numbers: np.ndarray) -> Packed:
    """Pack whole numbers that are not negative."""
    return _packed(numbers, np.min_scalar_type(int(numbers.max(initial=0))).str[1:])


def pack(values: np.ndarray) -> Packed:
    """Pack real numbers. Many are rounded to float32, unless they are whole or past its range."""
    if _are_indices(values):
        return pack_whole(values)
    with np.errstate(over="ignore"):
        single = values.astype(np.float32)
    if values.size > defaults.MAX_EXACT_ENTRIES:
        is_close = np.array_equal(np.isinf(single), np.isinf(values))
    else:
        is_close = np.array_equal(single, values, equal_nan=True)
    return _packed(values, "f4" if is_close else "f8")


def can_be_coarse(values: np.ndarray) -> bool:
    """Return whether `pack_coarsely` takes these values, and would save much."""
    is_large = values.size >= defaults.MIN_COARSE_ENTRIES
    return is_large and bool(np.abs(values).max() < 1e30) and not _are_indices(values)


def pack_coarsely(values: np.ndarray, bits: int) -> tuple[Packed, np.ndarray]:
    """Pack a vector in 8 or 16 bits, scaled for each block. Also return what the page reads."""
    size, top = defaults.BLOCK_ENTRIES, 2**bits - 1
    blocks = np.pad(values, (0, -len(values) % size), "edge").reshape(-1, size)
    lows = blocks.min(axis=1, keepdims=True).astype(np.float32)
    steps = ((blocks.max(axis=1, keepdims=True) - lows) / top).astype(np.float32)
    levels = np.rint((blocks - lows) / np.where(steps, steps, 1)).clip(0, top)
    packed = _packed(levels.ravel()[: len(values)], f"u{bits // 8}")
    packed += [size, _packed(np.hstack([lows, steps]), "f4")]
    return packed, (lows + steps * levels).ravel()[: len(values)]


def _are_indices(values: np.ndarray) -> bool:
    return all(((v >= 0) & (v < 2**32) & (v == np.floor(v))).all() for v in (values[:64], values))


def _packed(values: np.ndarray, code: str) -> Packed:
    return [code, base64.b64encode(values.astype(f"<{code}").tobytes()).decode()]
