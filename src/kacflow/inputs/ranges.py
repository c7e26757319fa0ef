"""The range of values in each input of a batch, for proving bounds on its solution."""

from typing import Any

import jax
import numpy as np

from kacflow.defaults import physical_limits as defaults
from kacflow.inputs.batch import Inputs
from kacflow.problem.families import EmpiricalFamily
from kacflow.problem.forms.ranges import Range


def input_ranges(inputs: Inputs, times: Any, xp: Any = np) -> dict[str, Range]:
    """Return the range of each input and of `t`, with ends that broadcast to (N, times)."""
    problem, ranges = inputs.problem, {}
    for name, values in inputs.values.items():
        flat = values.reshape(len(values), -1)
        if values.ndim == 1:
            ranges[name] = Range(flat, flat)
            continue
        found = Range(flat.min(axis=1, keepdims=True), flat.max(axis=1, keepdims=True))
        # A Gaussian field may change sign between its nodes. A user's own is taken to keep it.
        declared = problem.random.get(name)
        is_own = declared is None or isinstance(declared.family, EmpiricalFamily)
        ranges[name] = _with_sign(found, xp) if is_own else _widened(found)
    for name, history in inputs.histories.items():
        ranges[name] = _so_far(history.times, history.values, times, xp)
    if xp is np or inputs.histories:  # only then can an answer lie past the span
        ranges["t"] = Range(
            problem.domain.time.low, xp.maximum(times.max(), problem.domain.time.high)
        )
    return ranges


def _widened(nodal: Range) -> Range:
    margin = defaults.OVERSHOOT * (nodal.high - nodal.low)
    return Range(nodal.low - margin, nodal.high + margin)


def _with_sign(nodal: Range, xp: Any) -> Range:
    low, high = _widened(nodal)
    is_positive = nodal.low >= -defaults.SIGN_RTOL * (nodal.high - nodal.low)
    return Range(xp.where(is_positive & (low < 0), 0.0, low), high)


def _so_far(knots: Any, values: Any, times: Any, xp: Any) -> Range:
    """Return the range of a history up to each time, from the knots that an answer depends on."""
    following = xp.searchsorted(xp.asarray(knots), times)
    last = xp.minimum(xp.maximum(following, 3), len(knots) - 1)
    lows: Any
    highs: Any
    if xp is np:
        lows, highs = (extreme.accumulate(values, axis=1) for extreme in (np.minimum, np.maximum))
    else:
        lows, highs = (extreme(values, axis=1) for extreme in (jax.lax.cummin, jax.lax.cummax))
    return _widened(Range(lows[:, last], highs[:, last]))
