"""How fast a family's solutions move, measured on the survey's members."""

import math
from dataclasses import replace

import numpy as np
from sympy import Expr

from kacflow.model.scales import Scales
from kacflow.problem.domain import Interval
from kacflow.problem.traits import motions
from kacflow.solvers.frames import MOST_SWITCHES, time_weights
from kacflow.solvers.survey import Survey
from kacflow.space.events import input_events
from kacflow.space.features import find_features

_FEWEST_HARMONICS, _MOST_HARMONICS = 2, 256


def typical_size(survey: Survey, expression: Expr) -> float:
    """Its root mean square over the members, space and time."""
    return _over_time(survey, survey.space.rms(values_of(survey, expression)))


def turnovers(survey: Survey, rates: list[Expr]) -> float:
    """How often, in the span of time, these rates change a field by as much as it varies."""
    return _turnovers(survey, np.stack([values_of(survey, rate) for rate in rates], axis=2))


def net_turnovers(survey: Survey) -> float:
    """The same, for the whole rate of change."""
    return _turnovers(survey, np.gradient(survey.best.values, survey.times, axis=1))


def harmonics(survey: Survey) -> int:
    """How many half waves in time a solution has, from its travelling and its sources."""
    travelling = turnovers(survey, [motion.travel for motion in motions(survey.problem)])
    # A history reaches the network by itself, so its own waves do not count.
    wanted = travelling + 2 * find_features(replace(survey.inputs, histories={})).detail
    return int(np.clip(math.ceil(wanted), _FEWEST_HARMONICS, _MOST_HARMONICS))


def moving_switches(survey: Survey, scales: Scales) -> tuple[tuple[float, ...], ...]:
    """The few times of each input's own events, as affine maps of its encoded numbers, or none."""
    problem, span = survey.problem, survey.problem.domain.time
    if not survey.solver.features.input_events or problem.histories:
        return ()
    inputs = survey.draw(16 + 2 * len(problem.numbers), np.random.default_rng(0))
    events = input_events(inputs, Interval(span.low - span.length, span.high + span.length))
    if len(set(map(len, events))) > 1 or len(events[0]) > MOST_SWITCHES:
        return ()
    numbers = np.c_[np.ones(inputs.count), scales.encode_numbers(inputs.numbers())]
    times = scales.encode_times(np.array(events))
    maps = np.linalg.lstsq(numbers, times)[0]
    is_exact = np.abs(numbers @ maps - times).max(axis=0, initial=0) < 1e-4
    return tuple(map(tuple, maps.T[is_exact].tolist()))


def _turnovers(survey: Survey, rates: np.ndarray) -> float:
    sizes = survey.space.spread(survey.best.values)
    sizes = np.maximum(sizes, sizes.mean(axis=1, keepdims=True))
    varies = sizes > 1e-9 * survey.space.rms(survey.best.values)
    speeds = np.divide(survey.space.spread(rates), sizes, out=np.zeros_like(sizes), where=varies)
    return survey.problem.domain.time.length * _over_time(survey, speeds.max(axis=-1))


def values_of(survey: Survey, expression: Expr) -> np.ndarray:
    """(N, times, *shape): over the survey's solutions."""
    problem, shape = survey.problem, survey.best.resolution.shape
    column = (-1, 1, *[1] * len(shape))
    values = {name: survey.inputs.values[name].reshape(column) for name in problem.numbers}
    values |= {name: survey.inputs.channel(name, shape)[:, None] for name in problem.coefficients}
    values |= {name: survey.best.values[:, :, i] for i, name in enumerate(problem.fields)}
    values |= {
        name: at.reshape(*at.shape, *column[2:])
        for name, at in survey.inputs.at_times(survey.times).items()
    }
    values["t"] = survey.times.reshape(column).swapaxes(0, 1)
    result = np.nan_to_num(survey.space.evaluator(shape, values)(expression), posinf=0, neginf=0)
    return np.broadcast_to(result, survey.best.values[:, :, 0].shape)


def _over_time(survey: Survey, sizes: np.ndarray) -> float:
    weights = time_weights(survey.problem.domain.time, survey.times)
    return float(np.sqrt(np.mean(sizes**2 @ weights)))
