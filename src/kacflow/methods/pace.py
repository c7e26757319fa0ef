"""How fast a family's solutions move, measured on the survey's members."""

import math

import numpy as np
import sympy
from sympy import Expr

from kacflow.problem.forms import feynman_kac_forms
from kacflow.problem.symbolic import function, symbol
from kacflow.solvers.survey import Survey, time_weights
from kacflow.space import fourier
from kacflow.space.evaluate import Evaluator
from kacflow.space.grid import Grid
from kacflow.space.measures import spread

_FEWEST_HARMONICS, _MOST_HARMONICS = 2, 256


def typical_size(survey: Survey, expression: Expr) -> float:
    """Its root mean square over the members, space and time."""
    return _over_time(survey, fourier.rms(_values(survey, expression), len(survey.shape)))


def turnovers(survey: Survey, rates: list[Expr]) -> float:
    """How often, in the span of time, these rates change a field by as much as it varies."""
    dimensions = len(survey.shape)
    sizes = spread(survey.best.values, dimensions)
    sizes = np.maximum(sizes, sizes.mean(axis=1, keepdims=True))
    changes = np.stack([spread(_values(survey, rate), dimensions) for rate in rates], axis=-1)
    speeds = np.divide(changes, sizes, out=np.zeros_like(sizes), where=sizes > 0)
    return survey.problem.domain.time.length * _over_time(survey, speeds.max(axis=-1))


def harmonics(survey: Survey) -> int:
    """How many half waves in time a solution has, from its travelling and its sources."""
    problem, axes = survey.problem, survey.problem.domain.axes
    rates = []
    for field, form in zip(problem.fields, feynman_kac_forms(problem), strict=True):
        slopes = [function(field, (*axes, "t")).diff(symbol(axis)) for axis in axes]
        rates.append(sympy.Add(*map(sympy.Mul, form.whole_drift(axes), slopes)))
    wanted = turnovers(survey, rates) + 2 * survey.solver.features.divisions
    return int(np.clip(math.ceil(wanted), _FEWEST_HARMONICS, _MOST_HARMONICS))


def _values(survey: Survey, expression: Expr) -> np.ndarray:
    """(N, times, *grid)."""
    problem, shape = survey.problem, survey.best.resolution.shape
    column = (-1, 1, *[1] * len(shape))
    values = {name: survey.inputs.values[name].reshape(column) for name in problem.numbers}
    values |= {name: survey.inputs.channel(name, shape)[:, None] for name in problem.coefficients}
    values |= {name: survey.best.values[:, :, i] for i, name in enumerate(problem.fields)}
    values["t"] = survey.times.reshape(column).swapaxes(0, 1)
    evaluate = Evaluator(Grid.on(problem.domain, shape), {**values})
    return np.broadcast_to(evaluate(expression), survey.best.values[:, :, 0].shape)


def _over_time(survey: Survey, sizes: np.ndarray) -> float:
    weights = time_weights(survey.problem.domain.time, survey.times)
    return float(np.sqrt(np.mean(sizes**2 @ weights)))
