"""Inputs that are functions of time. A value depends on no sample beyond the next."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from kacflow import limits
from kacflow.errors import InputError
from kacflow.problem.domain import Interval
from kacflow.problem.families import EmpiricalFamily, GaussianField, SineSeries
from kacflow.problem.problem import Problem

_MAX_SPACING_RATIO = 3.0  # the ratio of two spacings, past which a cubic could run wild


@dataclass(frozen=True, eq=False)
class TimeSeries:
    times: np.ndarray
    values: np.ndarray  # (N, times)

    @classmethod
    def read(cls, times: np.ndarray, values: np.ndarray, name: str, span: Interval) -> "TimeSeries":
        order = np.argsort(times)
        times = times[order]
        if not 2 <= len(times) <= limits.HISTORY_SAMPLES or np.diff(times).min() <= 0:
            raise InputError(
                f"'{name}' needs from 2 to {limits.HISTORY_SAMPLES} times, each different."
            )
        if times[0] - (times[1] - times[0]) / 2 > span.low:
            raise InputError(
                f"'{name}' starts at t = {times[0]:g}, after the problem does, at {span.low:g}."
            )
        return cls(times, values[:, order])

    def check_covers(self, time: float, name: str) -> None:
        if time > (3 * self.times[-1] - self.times[-2]) / 2:
            raise InputError(
                f"'{name}' ends at t = {self.times[-1]:g}, and is needed up to {time:g}. Is t in "
                "the problem's units?"
            )

    def __getitem__(self, rows: slice | np.ndarray) -> "TimeSeries":
        return TimeSeries(self.times, self.values[rows])

    def at(self, times: np.ndarray, degree: int = 3) -> np.ndarray:
        """(N, times)."""
        columns, weights = lagrange_stencils(self.times, times, degree)
        return np.asarray(np.sum(self.values[:, columns] * weights, axis=-1))

    def at_other_degree(self, times: np.ndarray) -> np.ndarray:
        """By a polynomial of another degree."""
        return self.at(times, 4 if len(self.times) > 4 else 1)

    def interpolation_error(self, span: Interval) -> np.ndarray:
        """(N,): the likely root mean square error of interpolating."""
        middles = (self.times[1:] + self.times[:-1]) / 2
        middles = middles[(span.low < middles) & (middles < span.high)]
        return np.asarray(
            np.sqrt(
                np.sum((self.at(middles) - self.at_other_degree(middles)) ** 2, axis=1)
                / (2 * len(middles) or 1)
            )
        )


def lagrange_stencils(samples: Any, times: Any, degree: int = 3, xp: Any = np) -> tuple[Any, Any]:
    """(*times, degree + 1): the polynomial through the next sample, and those before it."""
    degree, samples = min(degree, len(samples) - 1), xp.asarray(samples)
    times = xp.minimum(times, (3 * samples[-1] - samples[-2]) / 2)
    following = xp.clip(xp.searchsorted(samples, times), 1, len(samples) - 1)
    columns = xp.maximum(following, degree)[..., None] + np.arange(-degree, 1)
    nodes, others = samples[columns], ~np.eye(degree + 1, dtype=bool)
    spans = xp.where(others, nodes[..., :, None] - nodes[..., None, :], 1)
    curved = xp.prod(xp.where(others, (times[..., None] - nodes)[..., None, :] / spans, 1), axis=-1)
    share = ((times - samples[following - 1]) / (samples[following] - samples[following - 1]))[
        ..., None
    ]
    straight = share * (columns == following[..., None]) + (1 - share) * (
        columns == following[..., None] - 1
    )
    steps = xp.diff(nodes, axis=-1)
    return columns, xp.where(
        (steps.max(axis=-1) <= _MAX_SPACING_RATIO * steps.min(axis=-1))[..., None], curved, straight
    )


def knot_times(problem: Problem) -> np.ndarray:
    """Even times that hold every history in the family."""
    span, counts = problem.domain.time, [32.0]
    for name in problem.time_inputs:
        match family := problem.random[name].family:
            case GaussianField():
                counts.append(
                    (8 if family.smoothness is None else 24) * span.length / family.lengths["t"]
                )
            case SineSeries():
                counts.append(24 * family.modes)
            case EmpiricalFamily():
                counts.append(len(family.coordinates["t"]) - 1)
    return np.linspace(span.low, span.high, 1 + int(min(max(counts), 2048)))
