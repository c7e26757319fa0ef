"""Events: the times at which a term of the equations jumps, has a kink or changes suddenly.

A solver ends a step at each, so that it neither misses one nor loses its order across it.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import sympy
from sympy import Expr

from kacflow.defaults import inputs as defaults
from kacflow.inputs.batch import Inputs
from kacflow.inputs.history import TimeSeries
from kacflow.numerics.namespace import as_array, is_traced, namespace_of, searchsorted, take
from kacflow.problem.domain import Interval
from kacflow.problem.evaluate import Evaluator
from kacflow.problem.families import Normal, Uniform
from kacflow.problem.language.functions import SATURATING_FUNCTIONS
from kacflow.problem.language.symbolic import (
    TIME,
    ZERO,
    Exp,
    Larger,
    Step,
    is_reciprocal,
    max_branches,
    names_in,
    uses_time,
)
from kacflow.problem.problem import Problem
from kacflow.problem.tabulated import Tabulated
from kacflow.spaces.level_sets import crossings, crossings_around


def depends_only_on_time(level: Expr, problem: Problem) -> bool:
    """Return whether it depends on time, and otherwise only on inputs that are uniform in space."""
    uniform = {"t", *problem.scalar_inputs, *problem.time_inputs}
    return uses_time(level) and names_in(level) <= uniform


@lru_cache(maxsize=256)
def pulse_argument(part: Expr, problem: Problem) -> Expr | None:
    """Return the argument of a smooth pulse or step that can be brief, or else None.

    The part may be an exponential, a saturating function such as tanh, or a Lorentzian. Its
    argument is a function of time alone, and is about 1 in size while the part changes.
    """
    argument = None
    if isinstance(part, Exp):  # its other terms only scale it
        terms = sympy.Add.make_args(part.args[0])
        argument = sympy.Add(*(term for term in terms if depends_only_on_time(term, problem)))
        argument = None if uses_time(part.args[0] - argument) else argument
    elif isinstance(part, SATURATING_FUNCTIONS):
        argument = part.args[0]
    elif is_reciprocal(part) and depends_only_on_time(part.base, problem):
        derivative, curvature = _quadratic_derivatives(part.base) or (ZERO, ZERO)
        if curvature == 0:  # not a Lorentzian, whose width follows from its divisor's minimum
            return None
        vertex = TIME - derivative / curvature
        minimum = part.base.xreplace({TIME: vertex.xreplace({TIME: ZERO})})
        argument = derivative / sympy.sqrt(2 * minimum * curvature)
    if argument is None or not depends_only_on_time(argument, problem):
        return None
    if names_in(argument) & set(problem.time_inputs):
        return None
    span, rng = problem.domain.time, np.random.default_rng(0)
    corners = {
        name: rng.choice(declared.family.bounds, (16, 1))
        for name, declared in problem.random.items()
        if isinstance(declared.family, Uniform | Normal)
    }
    values = Evaluator(corners | {"t": np.linspace(span.low, span.high, 4096)})(argument)
    active_fractions = np.mean(np.abs(values) < defaults.SATURATION_ARGUMENTS[-1], axis=-1)
    if not (np.isfinite(values).all() and np.min(active_fractions) < defaults.PULSE_FRACTION):
        return None
    if _is_plain_exponential(part, argument):  # it has no peak, and its constants say when it acts
        return sympy.Add(
            *(term for term in terms if names_in(term) <= {"t", *problem.scalar_inputs})
        )
    return argument


def _is_plain_exponential(part: Expr, argument: Expr) -> bool:
    """Return whether the part is exp(a·t + b), which only grows or decays."""
    return isinstance(part, Exp) and not uses_time(argument.diff(TIME))


@lru_cache(maxsize=32)
def _event_functions(problem: Problem, kinks: bool) -> list[tuple[Expr, np.ndarray]]:
    """Return each function of time, and its values at which a term jumps or has a kink."""
    found: dict[Expr, list[float]] = {}
    for term in problem.terms:
        for argument, values in _thresholds(term, problem, kinks):
            for branch in max_branches(argument) if depends_only_on_time(argument, problem) else ():
                found.setdefault(branch, []).extend(values)
    return [(part, np.unique(values)) for part, values in found.items() if uses_time(part)]


def _thresholds(term: Expr, problem: Problem, kinks: bool) -> Iterator[tuple[Expr, np.ndarray]]:
    """Yield each argument within a term, and the values of it that are events."""
    for part in term.atoms(Step):
        yield part.args[0], np.zeros(1)
    for part in term.atoms(Larger) if kinks else ():
        yield part.args[0] - part.args[1], np.zeros(1)
    for part in term.atoms(sympy.Pow, *SATURATING_FUNCTIONS) if kinks else ():
        if (argument := pulse_argument(part, problem)) is not None:
            tail = defaults.TAIL_ARGUMENTS if is_reciprocal(part) else ()
            sizes = np.array([*defaults.SATURATION_ARGUMENTS, *tail])
            yield argument, np.append(-sizes, sizes)
            if _is_plain_exponential(part, argument):  # it may also decay from the start
                start = argument.xreplace({TIME: sympy.Float(problem.domain.time.low)})
                yield argument - start, -sizes
                yield argument, np.array([-defaults.DECAY_E_FOLDINGS])
    for table in term.atoms(Tabulated):
        lookup = table.lookup
        for axis, line in enumerate(lookup.coordinates.values()):
            rows = np.moveaxis(lookup.values, axis, 0).reshape(len(line), -1)
            if lookup.is_stepwise:
                yield table.args[axis], lookup.knots[axis][1:][np.diff(rows, axis=0).any(axis=1)]
            elif kinks:
                yield table.args[axis], _kinks(line, rows, lookup.kind == "linear")


def _kinks(line: np.ndarray, rows: np.ndarray, linear: bool) -> np.ndarray:
    """Return the coordinates of a table's rows that stand out, and of their neighbours.

    If the table is interpolated smoothly, only rows that are closely spaced count.
    """
    gaps = np.diff(line)
    before, after = gaps[:-1, None], gaps[1:, None]
    chord = (after * rows[:-2] + before * rows[2:]) / (before + after)
    sharp = np.abs(rows[1:-1] - chord).max(axis=1) > defaults.KINK_RTOL * np.ptp(rows)
    sharp &= linear | (np.minimum(before, after)[:, 0] < gaps.mean() / 2)
    return line[np.convolve(np.pad(sharp, 1), np.ones(3))[1:-1] > 0]


def fixed_events(problem: Problem, span: Interval, kinks: bool = True) -> np.ndarray:
    """Return the increasing times within the span of the events that every sample has.

    Without `kinks`, only jumps count.
    """
    times = [
        _crossings(argument, values, span, {}, {})
        for argument, values in _event_functions(problem, kinks)
        if names_in(argument) == {"t"}
    ]
    return np.unique(np.concatenate([np.zeros(0), *times]))


def input_events(inputs: Inputs, span: Interval) -> list[np.ndarray]:
    """Return, for each sample, the increasing times of the events that depend on its inputs."""
    problem, moving = inputs.problem, _moving_events(inputs.problem)
    sampled = [_kinks(h.times, h.values.T, linear=False) for h in inputs.histories.values()]
    shared = np.concatenate([np.zeros(0), *sampled])
    shared = np.unique(shared[(span.low < shared) & (shared < span.high)])
    if not moving:
        return [shared] * inputs.count

    def sample_events(row: int) -> np.ndarray:
        scalars = {name: inputs.values[name][row] for name in problem.scalar_inputs}
        histories = {name: history[row : row + 1] for name, history in inputs.histories.items()}
        times = [_crossings(*pair, span, scalars, histories) for pair in moving]
        return np.unique(np.concatenate([shared, *times]))

    return list(map(sample_events, range(inputs.count)))


def _moving_events(problem: Problem) -> list[tuple[Expr, np.ndarray]]:
    return [pair for pair in _event_functions(problem, kinks=True) if names_in(pair[0]) != {"t"}]


def event_distances(inputs: Inputs, times: np.ndarray) -> np.ndarray:
    """Return the fractions of the span since the last event and until the next, (2, N, times).

    N is 1 if all the inputs have the same events. One input and one time may be traced, if its
    histories are on even knots, where no sample is a kink.
    """
    span, xp = inputs.problem.domain.time, namespace_of(times)

    def distances(events: np.ndarray) -> np.ndarray:
        events = namespace_of(events).concatenate([np.array([-np.inf]), events, np.array([np.inf])])
        following = searchsorted(events, times)
        gaps = times - take(events, following - 1), take(events, following) - times
        return as_array(xp.stack(gaps) / span.length)

    own = [_events_around(inputs, times)] if is_traced(times) else input_events(inputs, span)
    each = xp.stack(list(map(distances, own[:1] if own[0] is own[-1] else own)), axis=1)
    return as_array(xp.minimum(each, distances(fixed_events(inputs.problem, span))[:, None]))


def _events_around(inputs: Inputs, time: np.ndarray) -> np.ndarray:
    """Return a traced input's own events just before and just after a time, (1,).

    An infinite time stands for none. No traced array can list them all, as their number varies.
    """
    problem, span, xp = inputs.problem, inputs.problem.domain.time, namespace_of(time)
    scalars = {name: inputs.values[name][0] for name in problem.scalar_inputs}
    if not (moving := _moving_events(problem)):
        return np.zeros(0)
    found = xp.concatenate(
        [_candidates(*pair, span, scalars, inputs.histories, time[0]) for pair in moving]
    )
    found = xp.where((span.low < found) & (found < span.high), found, np.nan)
    before, after = xp.where(found < time, found, -np.inf), xp.where(found >= time, found, np.inf)
    return as_array(xp.stack([before.max(), after.min()]))


def _crossings(
    argument: Expr,
    values: np.ndarray,
    span: Interval,
    scalars: dict[str, float],
    histories: dict[str, TimeSeries],
) -> np.ndarray:
    """Return the times within the span at which the argument passes any of the values."""
    times = _candidates(argument, values, span, scalars, histories)
    return np.asarray(times[(span.low < times) & (times < span.high)])


def _candidates(
    argument: Expr,
    values: np.ndarray,
    span: Interval,
    scalars: dict[str, Any],
    histories: dict[str, TimeSeries],
    near: Any = None,
) -> np.ndarray:
    """Return the `_crossings`, among other times that are NaN or outside the span.

    Given a traced time, it may leave out those that are not the `near`est on either side.
    """
    used = {name: histories[name] for name in names_in(argument) & set(histories)}
    xp = namespace_of(near)

    def at(times: Any) -> np.ndarray:
        series = {name: history.at(times)[0] for name, history in used.items()}
        return as_array(Evaluator(scalars | series | {"t": times}, xp)(argument))

    def at_fractions(fractions: np.ndarray) -> np.ndarray:
        return at(span.low + span.length * fractions)

    with np.errstate(all="ignore"):
        if derivatives := _quadratic_derivatives(argument):
            derivative, curvature = map(Evaluator(scalars | {"t": span.low}, xp), derivatives)
            straight = span.low + (values - at(np.array(span.low))) / derivative
            if derivatives[1] == 0:
                return as_array(straight)
            vertex = span.low - xp.divide(derivative, curvature)
            half_width = xp.sqrt(2 * (values - at(vertex)) / curvature)
            earlier = xp.where(curvature == 0, straight, vertex - half_width)
            return as_array(xp.append(earlier, vertex + half_width))
        if near is None:
            return span.low + span.length * crossings(at_fractions, values)
        fraction = (near - span.low) / span.length
        return span.low + span.length * crossings_around(at_fractions, values, fraction)


@lru_cache(maxsize=256)
def _quadratic_derivatives(argument: Expr) -> tuple[Expr, Expr] | None:
    """Return the first two time derivatives of a polynomial of degree 2 or less, or else None."""
    if any(map(uses_time, argument.atoms(sympy.Function))) or uses_time(argument.diff(TIME, 2)):
        return None
    return argument.diff(TIME), argument.diff(TIME, 2)
