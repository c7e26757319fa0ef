"""The times at which a term of the equations jumps, has a kink or changes suddenly.

A solver stops at each.
"""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np
import sympy
from sympy import Expr

from kacflow.inputs.batch import Inputs
from kacflow.inputs.history import TimeSeries
from kacflow.problem.domain import Interval
from kacflow.problem.families import Normal, Uniform
from kacflow.problem.forms.breakpoints import max_branches
from kacflow.problem.language.functions import SATURATING_FUNCTIONS
from kacflow.problem.language.symbolic import (
    TIME,
    ZERO,
    Exp,
    Larger,
    Step,
    is_reciprocal,
    names_in,
    uses_time,
)
from kacflow.problem.problem import Problem
from kacflow.problem.tabulated import Tabulated
from kacflow.spaces.distributions import family_bounds
from kacflow.spaces.evaluate import Evaluator
from kacflow.spaces.level_sets import crossings

_KINK_RTOL = 1e-3  # of a table's range: how far a row lies off the line between its neighbours
_SATURATION_ARGUMENTS = np.array(
    [0.4, 1.5, 4, 9, 20]
)  # sizes of their arguments, at which steps end
_TAIL_ARGUMENTS = 20 * 3.0 ** np.arange(
    1, 13
)  # further ones, for a pulse that falls off like a power
_DECAY_E_FOLDINGS = 45.0  # e-foldings, past which even a very long step adds nothing
_PULSE_FRACTION = 0.05  # of the span of time


def depends_only_on_time(level: Expr, problem: Problem) -> bool:
    """Whether it depends on the time, and otherwise only on inputs that are the same everywhere."""
    return uses_time(level) and names_in(level) <= {
        "t",
        *problem.scalar_inputs,
        *problem.time_inputs,
    }


@lru_cache(maxsize=256)
def pulse_argument(part: Expr, problem: Problem) -> Expr | None:
    """For a smooth pulse or step that can be over within a small part of the span of time.

    It is the function of time alone, past whose sizes of about 1 the pulse or the step lies.
    """
    argument = None
    if isinstance(part, Exp):  # its other terms only scale it
        terms = sympy.Add.make_args(part.args[0])
        argument = sympy.Add(*(term for term in terms if depends_only_on_time(term, problem)))
        argument = None if uses_time(part.args[0] - argument) else argument
    elif isinstance(part, SATURATING_FUNCTIONS):
        argument = part.args[0]
    elif is_reciprocal(part) and depends_only_on_time(part.base, problem):
        slope, curvature = _quadratic_derivatives(part.base) or (ZERO, ZERO)
        if curvature == 0:  # it is no Lorentzian, whose width its least value gives
            return None
        vertex = TIME - slope / curvature
        least = part.base.xreplace({TIME: vertex.xreplace({TIME: ZERO})})
        argument = slope / sympy.sqrt(2 * least * curvature)
    if argument is None or not depends_only_on_time(argument, problem):
        return None
    if names_in(argument) & set(problem.time_inputs):
        return None
    span, rng = problem.domain.time, np.random.default_rng(0)
    corners = {
        name: rng.choice(family_bounds(declared.family), (16, 1))
        for name, declared in problem.random.items()
        if isinstance(declared.family, Uniform | Normal)
    }
    values = Evaluator(corners | {"t": np.linspace(span.low, span.high, 4096)})(argument)
    shares = np.mean(np.abs(values) < _SATURATION_ARGUMENTS[-1], axis=-1)
    if not (np.isfinite(values).all() and np.min(shares) < _PULSE_FRACTION):
        return None
    if _is_plain_exponential(part, argument):  # it has no peak, and its constants say when it acts
        return sympy.Add(
            *(term for term in terms if names_in(term) <= {"t", *problem.scalar_inputs})
        )
    return argument


def _is_plain_exponential(part: Expr, argument: Expr) -> bool:
    return isinstance(part, Exp) and not uses_time(argument.diff(TIME))


@lru_cache(maxsize=32)
def _event_functions(problem: Problem, kinks: bool) -> list[tuple[Expr, np.ndarray]]:
    """Each function of time, and the values of it at which a term jumps or has a kink."""
    found: dict[Expr, list[float]] = {}
    for term in problem.terms:
        for argument, values in _thresholds(term, problem, kinks):
            for branch in max_branches(argument) if depends_only_on_time(argument, problem) else ():
                found.setdefault(branch, []).extend(values)
    return [(part, np.unique(values)) for part, values in found.items() if uses_time(part)]


def _thresholds(term: Expr, problem: Problem, kinks: bool) -> Iterator[tuple[Expr, np.ndarray]]:
    for part in term.atoms(Step):
        yield part.args[0], np.zeros(1)
    for part in term.atoms(Larger) if kinks else ():
        yield part.args[0] - part.args[1], np.zeros(1)
    for part in term.atoms(sympy.Pow, *SATURATING_FUNCTIONS) if kinks else ():
        if (argument := pulse_argument(part, problem)) is not None:
            sizes = (
                np.append(_SATURATION_ARGUMENTS, _TAIL_ARGUMENTS)
                if is_reciprocal(part)
                else _SATURATION_ARGUMENTS
            )
            yield argument, np.append(-sizes, sizes)
            if _is_plain_exponential(part, argument):  # it may also decay from the start
                start = argument.xreplace({TIME: sympy.Float(problem.domain.time.low)})
                yield argument - start, -sizes
                yield argument, np.array([-_DECAY_E_FOLDINGS])
    for table in term.atoms(Tabulated):
        lookup = table.lookup
        for axis, line in enumerate(lookup.coordinates.values()):
            rows = np.moveaxis(lookup.values, axis, 0).reshape(len(line), -1)
            if lookup.is_stepwise:
                yield table.args[axis], lookup.knots[axis][1:][np.diff(rows, axis=0).any(axis=1)]
            elif kinks:
                yield table.args[axis], _kinks(line, rows, lookup.kind == "linear")


def _kinks(line: np.ndarray, rows: np.ndarray, linear: bool) -> np.ndarray:
    """The rows that stand out, and their neighbours. On a smooth curve, only crowded ones do."""
    gaps = np.diff(line)
    before, after = gaps[:-1, None], gaps[1:, None]
    chord = (after * rows[:-2] + before * rows[2:]) / (before + after)
    sharp = np.abs(rows[1:-1] - chord).max(axis=1) > _KINK_RTOL * np.ptp(rows)
    sharp &= linear | (np.minimum(before, after)[:, 0] < gaps.mean() / 2)
    return line[np.convolve(np.pad(sharp, 1), np.ones(3))[1:-1] > 0]


def fixed_events(problem: Problem, span: Interval, kinks: bool = True) -> np.ndarray:
    """The increasing times, within the span, that every input shares: jumps, and any `kinks`."""
    times = [
        _crossings(argument, values, span, {}, {})
        for argument, values in _event_functions(problem, kinks)
        if names_in(argument) == {"t"}
    ]
    return np.unique(np.concatenate([np.zeros(0), *times]))


def input_events(inputs: Inputs, span: Interval) -> list[np.ndarray]:
    """For each input, the increasing times within the span that depend on that input."""
    problem = inputs.problem
    moving = [pair for pair in _event_functions(problem, kinks=True) if names_in(pair[0]) != {"t"}]
    sampled = [_kinks(h.times, h.values.T, linear=False) for h in inputs.histories.values()]
    shared = np.concatenate([np.zeros(0), *sampled])
    shared = np.unique(shared[(span.low < shared) & (shared < span.high)])
    if not moving:
        return [shared] * inputs.count

    def of_one(row: int) -> np.ndarray:
        numbers = {name: inputs.values[name][row] for name in problem.scalar_inputs}
        histories = {name: history[row : row + 1] for name, history in inputs.histories.items()}
        times = [_crossings(*pair, span, numbers, histories) for pair in moving]
        return np.unique(np.concatenate([shared, *times]))

    return list(map(of_one, range(inputs.count)))


def _crossings(
    argument: Expr,
    values: np.ndarray,
    span: Interval,
    numbers: dict[str, float],
    histories: dict[str, TimeSeries],
) -> np.ndarray:
    """The times within the span at which the argument passes any of the values."""
    used = {name: histories[name] for name in names_in(argument) & set(histories)}

    def at(times: np.ndarray) -> np.ndarray:
        known = {name: history.at(times)[0] for name, history in used.items()}
        return np.asarray(Evaluator(numbers | known | {"t": times})(argument))

    with np.errstate(all="ignore"):
        if derivatives := _quadratic_derivatives(argument):
            slope, curvature = map(Evaluator(numbers | {"t": span.low}), derivatives)
            if curvature == 0:
                times = span.low + (values - at(np.array(span.low))) / slope
            else:
                vertex = np.array(span.low - slope / curvature)
                reach = np.sqrt(2 * (values - at(vertex)) / curvature)
                times = np.append(vertex - reach, vertex + reach)
        else:
            shares = crossings(lambda shares: at(span.low + span.length * shares), values)
            times = span.low + span.length * shares
    return np.asarray(times[(span.low < times) & (times < span.high)])


@lru_cache(maxsize=256)
def _quadratic_derivatives(argument: Expr) -> tuple[Expr, Expr] | None:
    """Its first two derivatives, if it is a polynomial in time of no higher degree."""
    if any(map(uses_time, argument.atoms(sympy.Function))) or uses_time(argument.diff(TIME, 2)):
        return None
    return argument.diff(TIME), argument.diff(TIME, 2)
