"""The time scales of a family's solutions, measured on the pilot study's samples."""

import math
from dataclasses import replace

import numpy as np
from sympy import Expr

from kacflow.data.pilot import PilotStudy
from kacflow.data.times import time_weights
from kacflow.defaults import networks as defaults
from kacflow.defaults import pilot as pilot_defaults
from kacflow.inputs.events import input_events
from kacflow.inputs.length_scales import find_feature_scales
from kacflow.models.scales import Scales
from kacflow.problem.domain import Interval
from kacflow.problem.forms.properties import transport_terms
from kacflow.spaces.field import Field


def pilot_rms(pilot: PilotStudy, expression: Expr) -> float:
    """Return an expression's root mean square over the pilot's samples, space and time."""
    field = Field(pilot.reference.solution.space, evaluate_on_pilot(pilot, expression))
    return _rms_over_time(pilot, field.rms())


def count_turnovers(pilot: PilotStudy, rates: list[Expr]) -> float:
    """Return the span of time in turnover times, given one rate of change for each field.

    In a turnover time, the rate changes a field by the field's standard deviation in space.
    """
    values = np.stack([evaluate_on_pilot(pilot, rate) for rate in rates], axis=2)
    return _turnovers_from_rates(pilot, values)


def count_net_turnovers(pilot: PilotStudy) -> float:
    """Return the span of time in turnover times of the solutions' whole rate of change."""
    rates = np.gradient(pilot.reference.solution.coefficients, pilot.times, axis=1)
    return _turnovers_from_rates(pilot, rates)


def count_time_harmonics(pilot: PilotStudy) -> int:
    """Return how many half waves in time a solution has, from its advection and its sources."""
    advection = [motion.advection for motion in transport_terms(pilot.problem)]
    # A history reaches the network by itself, so its own waves do not count.
    divisions = find_feature_scales(replace(pilot.inputs, histories={})).effective_divisions
    harmonics = math.ceil(count_turnovers(pilot, advection) + 2 * divisions)
    return int(np.clip(harmonics, defaults.MIN_TIME_HARMONICS, defaults.MAX_TIME_HARMONICS))


def event_time_maps(pilot: PilotStudy, scales: Scales) -> tuple[tuple[float, ...], ...]:
    """Return the encoded times of the events that are affine in the encoded parameters.

    Each is an intercept and then a gradient, as in `Embedding.moving_switches`. There are none if
    the samples have many events, or differ in their number.
    """
    problem, span = pilot.problem, pilot.problem.domain.time
    if not pilot.solver.features.max_input_events or problem.time_inputs:
        return ()
    inputs = pilot.sample(16 + 2 * len(problem.scalar_inputs), np.random.default_rng(0))
    events = input_events(inputs, Interval(span.low - span.length, span.high + span.length))
    if len(set(map(len, events))) > 1 or len(events[0]) > pilot_defaults.MAX_SWITCHES:
        return ()
    numbers = np.c_[np.ones(inputs.count), scales.encode_parameters(inputs.scalar_parameters())]
    times = scales.encode_times(np.array(events))
    maps = np.linalg.lstsq(numbers, times)[0]
    is_exact = np.abs(numbers @ maps - times).max(axis=0, initial=0) < 1e-4
    return tuple(map(tuple, maps.T[is_exact].tolist()))


def _turnovers_from_rates(pilot: PilotStudy, rates: np.ndarray) -> float:
    """Count turnovers from rates (N, times, fields, *shape). The fastest field decides."""
    solution = pilot.reference.solution
    sizes = solution.std()
    sizes = np.maximum(sizes, sizes.mean(axis=1, keepdims=True))
    varies = sizes > 1e-9 * solution.rms()
    changes = Field(solution.space, rates).std()
    speeds = np.divide(changes, sizes, out=np.zeros_like(sizes), where=varies)
    return pilot.problem.domain.time.length * _rms_over_time(pilot, speeds.max(axis=-1))


def evaluate_on_pilot(pilot: PilotStudy, expression: Expr) -> np.ndarray:
    """Evaluate an expression on the pilot's solutions, as (N, times, *shape).

    Values that are not finite become 0.
    """
    problem, shape = pilot.problem, pilot.reference.resolution.shape
    column = (-1, 1, *[1] * len(shape))
    values = {name: pilot.inputs.values[name].reshape(column) for name in problem.scalar_inputs}
    values |= {name: pilot.inputs.channel(name, shape)[:, None] for name in problem.coefficients}
    values |= {
        name: pilot.reference.solution.coefficients[:, :, i]
        for i, name in enumerate(problem.fields)
    }
    values |= {
        name: at.reshape(*at.shape, *column[2:])
        for name, at in pilot.inputs.at_times(pilot.times).items()
    }
    values["t"] = pilot.times.reshape(column).swapaxes(0, 1)
    result = np.nan_to_num(
        pilot.discretisation.evaluator(shape, values)(expression), posinf=0, neginf=0
    )
    return np.broadcast_to(result, pilot.reference.solution.coefficients[:, :, 0].shape)


def _rms_over_time(pilot: PilotStudy, sizes: np.ndarray) -> float:
    weights = time_weights(pilot.problem.domain.time, pilot.times)
    return float(np.sqrt(np.mean(sizes**2 @ weights)))
