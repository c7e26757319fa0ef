"""How fast a family's solutions move, measured on the survey's members."""

import math
from dataclasses import replace

import numpy as np
from sympy import Expr

from kacflow.data.pilot import PilotStudy
from kacflow.data.times import MAX_SWITCHES, time_weights
from kacflow.inputs.events import input_events
from kacflow.inputs.length_scales import find_feature_scales
from kacflow.models.scales import Scales
from kacflow.problem.domain import Interval
from kacflow.problem.forms.properties import transport_terms
from kacflow.spaces.field import Field

_MIN_HARMONICS, _MAX_HARMONICS = 2, 256


def pilot_rms(survey: PilotStudy, expression: Expr) -> float:
    """Its root mean square over the members, space and time."""
    return _rms_over_time(
        survey, Field(survey.reference.solution.space, evaluate_on_pilot(survey, expression)).rms()
    )


def count_turnovers(survey: PilotStudy, rates: list[Expr]) -> float:
    """How often, in the span of time, these rates change a field by as much as it varies."""
    return _turnovers_from_rates(
        survey, np.stack([evaluate_on_pilot(survey, rate) for rate in rates], axis=2)
    )


def count_net_turnovers(survey: PilotStudy) -> float:
    """The same, for the whole rate of change."""
    return _turnovers_from_rates(
        survey, np.gradient(survey.reference.solution.coefficients, survey.times, axis=1)
    )


def count_time_harmonics(survey: PilotStudy) -> int:
    """How many half waves in time a solution has, from its travelling and its sources."""
    travelling = count_turnovers(
        survey, [motion.advection for motion in transport_terms(survey.problem)]
    )
    # A history reaches the network by itself, so its own waves do not count.
    wanted = (
        travelling
        + 2 * find_feature_scales(replace(survey.inputs, histories={})).effective_divisions
    )
    return int(np.clip(math.ceil(wanted), _MIN_HARMONICS, _MAX_HARMONICS))


def event_time_maps(survey: PilotStudy, scales: Scales) -> tuple[tuple[float, ...], ...]:
    """The few times of each input's own events, as affine maps of its encoded numbers, or none."""
    problem, span = survey.problem, survey.problem.domain.time
    if not survey.solver.features.max_input_events or problem.time_inputs:
        return ()
    inputs = survey.sample(16 + 2 * len(problem.scalar_inputs), np.random.default_rng(0))
    events = input_events(inputs, Interval(span.low - span.length, span.high + span.length))
    if len(set(map(len, events))) > 1 or len(events[0]) > MAX_SWITCHES:
        return ()
    numbers = np.c_[np.ones(inputs.count), scales.encode_parameters(inputs.numbers())]
    times = scales.encode_times(np.array(events))
    maps = np.linalg.lstsq(numbers, times)[0]
    is_exact = np.abs(numbers @ maps - times).max(axis=0, initial=0) < 1e-4
    return tuple(map(tuple, maps.T[is_exact].tolist()))


def _turnovers_from_rates(survey: PilotStudy, rates: np.ndarray) -> float:
    sizes = survey.reference.solution.std()
    sizes = np.maximum(sizes, sizes.mean(axis=1, keepdims=True))
    varies = sizes > 1e-9 * survey.reference.solution.rms()
    speeds = np.divide(
        Field(survey.reference.solution.space, rates).std(),
        sizes,
        out=np.zeros_like(sizes),
        where=varies,
    )
    return survey.problem.domain.time.length * _rms_over_time(survey, speeds.max(axis=-1))


def evaluate_on_pilot(survey: PilotStudy, expression: Expr) -> np.ndarray:
    """(N, times, *shape): over the survey's solutions."""
    problem, shape = survey.problem, survey.reference.resolution.shape
    column = (-1, 1, *[1] * len(shape))
    values = {name: survey.inputs.values[name].reshape(column) for name in problem.scalar_inputs}
    values |= {name: survey.inputs.channel(name, shape)[:, None] for name in problem.coefficients}
    values |= {
        name: survey.reference.solution.coefficients[:, :, i]
        for i, name in enumerate(problem.fields)
    }
    values |= {
        name: at.reshape(*at.shape, *column[2:])
        for name, at in survey.inputs.at_times(survey.times).items()
    }
    values["t"] = survey.times.reshape(column).swapaxes(0, 1)
    result = np.nan_to_num(
        survey.discretisation.evaluator(shape, values)(expression), posinf=0, neginf=0
    )
    return np.broadcast_to(result, survey.reference.solution.coefficients[:, :, 0].shape)


def _rms_over_time(survey: PilotStudy, sizes: np.ndarray) -> float:
    weights = time_weights(survey.problem.domain.time, survey.times)
    return float(np.sqrt(np.mean(sizes**2 @ weights)))
