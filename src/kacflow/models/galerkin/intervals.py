"""The intervals into which the projected equations divide time. No load jumps within one."""

from typing import Any

import equinox as eqx

from kacflow.models.galerkin.formulas import Formula, InputValues
from kacflow.models.galerkin.system import stacked
from kacflow.networks.layers import Weights


class TimeIntervals(eqx.Module):
    """The ends of the intervals, in encoded time.

    Attributes:
        ends: Those that every input has, rising from 0 to the last time, which is 1 in training.
        switches: The times of the switches that depend on the scalar inputs.
        delays: Each such switch adds an end at each of these times after it.
        even: Whether all the intervals are equal.
    """

    ends: Weights
    switches: tuple[Formula, ...] = eqx.field(static=True)
    delays: Weights
    even: bool = eqx.field(static=True)

    def __call__(self, inputs: InputValues) -> Any:
        """Return each input's ends in order, (ends, B or 1)."""
        xp, shared = inputs.xp, self.ends[:, None]
        if not self.switches:
            return shared
        times = [inputs.scales.encode_times(each(inputs.scalars, xp)) for each in self.switches]
        own = [xp.clip(xp.nan_to_num(t + self.delays[:, None]), 0, self.ends[-1]) for t in times]
        return xp.sort(stacked([shared, *own], xp).astype(inputs.dtype), axis=0)


def interval_of(ends: Any, times: Any, xp: Any) -> Any:
    """Return (times, B or 1): the interval that each time is in, or that it ends."""
    if ends.shape[1] == 1:
        return xp.searchsorted(ends[1:-1, 0], times)[:, None]
    return xp.sum(ends[1:-1] < times[:, None, None], axis=1)


def in_intervals(values: Any, index: Any, xp: Any) -> Any:
    """Pick from values (intervals, ..., B or 1) by `interval_of`, as (..., times, B or 1)."""
    if index.shape[1] == 1:
        return xp.moveaxis(values[index[:, 0]], 0, -2)
    spread = index.reshape(len(index), *[1] * (values.ndim - 2), -1)
    return xp.moveaxis(xp.take_along_axis(values, spread, axis=0), 0, -2)
