"""The heat kernel's integral over time, which is the field around a steady or a starting source."""

from typing import Any

import numpy as np

# Gauss points in log s. They give 1e-12 down to a thousandth of the kernel's width.
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(80)
_NEGLIGIBLE = 36.0  # e-foldings


def kernel_integral(power: Any, spread: Any, decay: Any, duration: Any, xp: Any = np) -> Any:
    """Return ∫ s^-power·exp(-spread/s - decay·s) ds from 0 to `duration`, for positive arguments.

    With a power of 1 it is Hantush's well function. That includes Theis's, where the decay is 0,
    and 2·K₀, where the duration has no end.
    """
    reach = _NEGLIGIBLE + 2 * xp.sqrt(spread * decay)
    low = xp.log(spread / (reach + spread / duration))
    high = -xp.log(xp.maximum(1 / duration, decay / reach))
    half = xp.asarray((high - low) / 2)
    logs = xp.asarray(low)[..., None] + half[..., None] * (1 + _NODES)
    times, (spread, decay) = xp.exp(logs), (xp.asarray(a)[..., None] for a in (spread, decay))
    return half * (xp.exp((1 - power) * logs - spread / times - decay * times) @ _WEIGHTS)
