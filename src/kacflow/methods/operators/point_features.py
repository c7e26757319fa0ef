"""What a neural field is shown of a point: its position, and the problem's own functions there."""

import math

import numpy as np
import sympy
from sympy import Expr

from kacflow.data.pilot import PilotStudy
from kacflow.defaults import regression as defaults
from kacflow.models.galerkin.formulas import Formula
from kacflow.models.neural_field import NodeSet
from kacflow.models.scales import Scales
from kacflow.problem.evaluate import Evaluator
from kacflow.problem.forms.moving import known_functions, moves
from kacflow.problem.language.symbolic import TIME, Exp, symbol
from kacflow.problem.problem import Problem
from kacflow.problem.regions import InRegion


def bare_nodes(pilot: PilotStudy) -> NodeSet:
    """Return the surrogate's nodes, with their coordinates as the only features."""
    domain, discretisation = pilot.problem.domain, pilot.discretisation
    positions = (discretisation.points(pilot.shape).to_array() - domain.origins) / domain.lengths
    bounded = tuple(i for i, axis in enumerate(domain.axes) if axis not in domain.periodic)
    angles = 2 * np.pi * np.delete(positions, bounded, axis=1)
    features = np.c_[np.ones(len(positions)), 4 * positions[:, bounded] - 2]
    features = np.c_[features, np.cos(angles), np.sin(angles)]
    weights = np.abs(discretisation.weights(pilot.shape)).ravel()
    weights = weights / weights.sum()
    return NodeSet(positions.astype("f4"), weights.astype("f4"), features.astype("f4"), bounded)


def fixed_features(pilot: PilotStudy, visited: np.ndarray) -> np.ndarray:
    """Return (nodes, features): the known functions that rest, of order one at `visited` nodes."""
    problem, points = pilot.problem, pilot.discretisation.points(pilot.shape).to_array()
    evaluate = Evaluator(dict(zip(problem.domain.axes, points.T, strict=True)))
    columns = [np.zeros((len(points), 0))]
    for function in (f for f in known_functions(problem) if not moves(f, problem)):
        values = np.nan_to_num(evaluate(function), posinf=0, neginf=0)
        if squashing := _squashing(values[visited]):
            width, shift, scale = squashing
            columns.append(((np.arcsinh(values / width) - shift) / scale)[:, None])
    return np.hstack(columns)[:, : defaults.MAX_KNOWN_FEATURES]


def moving_formulas(
    problem: Problem, scales: Scales, visited: dict[str, np.ndarray]
) -> tuple[Formula, ...]:
    """Return the known functions that move, as formulas of order one at the visited points.

    Those are given by name: positions in the unit box, encoded times and encoded numbers. The
    formulas take the same, so that float32 loses nothing to a distant origin.
    """
    physical, formulas = _in_encoded_variables(problem, scales), []
    for function in known_functions(problem):
        if not moves(function, problem) or function.has(InRegion):
            continue
        encoded = function.xreplace(physical)
        values = np.nan_to_num(Formula.of(encoded)(visited, np), posinf=0, neginf=0)
        if squashing := _squashing(values):
            width, shift, scale = map(sympy.Float, squashing)
            squashed = sympy.asinh(encoded / width, evaluate=False)
            formulas.append(Formula.of((squashed - shift) / scale))
    return tuple(formulas[: defaults.MAX_KNOWN_FEATURES])


def _squashing(values: np.ndarray) -> tuple[float, float, float] | None:
    """Return w, and the mean and the deviation of asinh(values/w). A constant has none.

    That is linear near zero, where a source or a front lies, and logarithmic far from it.
    """
    sizes = np.abs(np.ravel(values))
    if not np.ptp(values) > 1e-9 * sizes.max():
        return None
    significant = sizes[sizes > defaults.NEGLIGIBLE_FEATURE * sizes.max()]
    width = float(np.quantile(significant, defaults.LINEAR_FEATURE_QUANTILE))
    squashed = np.arcsinh(values / width)
    return width, float(squashed.mean()), float(squashed.std())


def _in_encoded_variables(problem: Problem, scales: Scales) -> dict[Expr, Expr]:
    """Return each coordinate and scalar input as an expression of its own encoded value."""
    domain, number = problem.domain, sympy.Float
    physical = {TIME: number(scales.start_time) + number(scales.duration) * TIME}
    for axis, origin, length in zip(domain.axes, domain.origins, domain.lengths, strict=True):
        physical[symbol(axis)] = number(origin) + number(length) * symbol(axis)
    for name, scale in zip(problem.scalar_inputs, scales.parameters, strict=True):
        offset = number(scale.scale) * symbol(name)
        physical[symbol(name)] = (
            number(math.exp(scale.centre)) * Exp(offset)
            if scale.logarithmic
            else number(scale.centre) + offset
        )
    return physical
