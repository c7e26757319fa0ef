"""The random points at which a physics-informed DeepONet's residuals are taken.

They lie anywhere in the domain. At the nodes alone, a trunk can meet the equation with any values,
by bending between them. The inputs are known only at the nodes, so they are interpolated once: the
pool is divided among a few sets of points, and each part is kept at its own set.
"""

import math
from collections.abc import Iterable
from typing import Any, Literal

import equinox as eqx
import jax
import numpy as np
from jax import Array
from sympy import Expr

from kacflow.defaults import literature as defaults
from kacflow.methods.collocation.compiler import CompiledResidual, compile_residual
from kacflow.methods.operators.method import OperatorTask
from kacflow.methods.operators.training_set import InputPool
from kacflow.networks.layers import Weights
from kacflow.problem.domain import Domain
from kacflow.problem.evaluate import key_of
from kacflow.problem.forms.strong import residual
from kacflow.problem.language.symbolic import function
from kacflow.spaces.points import Points
from kacflow.spaces.sampling import (
    PointSet,
    count_points,
    is_inside,
    sample_boundary,
    select_points,
    split_by_condition,
    volume_fraction,
)

Place = Literal["interior", "start", "boundary"]


class ResidualGroup(eqx.Module):
    """Residuals that vanish in one place: inside, at the initial time, or on a piece of boundary.

    Attributes:
        coordinates: Each axis and any normal, (sets, points), in physical units.
        phases: A number from 0 to 1 for each point, from which its time is made.
        quantities: The random functions that the residuals take, and their derivatives.
        values: Each of those, (sets, inputs in a set, points).
    """

    residuals: tuple[CompiledResidual, ...] = eqx.field(static=True)
    place: Place = eqx.field(static=True)
    coordinates: dict[str, Weights]
    phases: Weights
    quantities: tuple[Expr, ...] = eqx.field(static=True)
    values: tuple[Weights, ...]

    def draw(self, point_set: Array, members: Array, key: Array) -> tuple[dict[Any, Array], Array]:
        """Return what is known at a run of a set's points, and their phases, randomly shifted.

        The coordinates are (points,), and the inputs of these `members` are (members, points).
        """
        count, uniform = _points_per_step(self.place), jax.random.uniform(key, (2,), "f4")
        chosen = (uniform[0] * (self.phases.shape[1] - count)).astype(int) + np.arange(count)
        known: dict[Any, Array] = {n: of[point_set, chosen] for n, of in self.coordinates.items()}
        for quantity, values in zip(self.quantities, self.values, strict=True):
            known[key_of(quantity)] = values[point_set, members[:, None], chosen]
        return known, (self.phases[point_set, chosen] + uniform[1]) % 1


def residual_groups(task: OperatorTask, pool: InputPool) -> tuple[ResidualGroup, ...]:
    """Return the groups of the equations, of any initial values, and of each boundary condition."""
    problem, domain, rng = task.pilot.problem, task.pilot.problem.domain, task.rng
    given = pool.physical_values(
        problem, task.scales, slice(None), pool.channels.astype(float), np.zeros(1)
    )
    # In a residual, a field's name stands for the network's answer.
    starts = {field: f"{field} at the start" for field in problem.fields}
    given = {starts.get(name, name): values for name, values in given.items()}
    evaluate = task.pilot.discretisation.evaluator(task.pilot.shape, given)

    def group(terms: Iterable[Expr], place: Place, points: PointSet) -> ResidualGroup:
        residuals = tuple(compile_residual(term, problem) for term in terms)
        needed = (q for each in residuals for q in each.quantities if q not in each.derivatives)
        quantities = tuple(dict.fromkeys(needed))
        # A short piece of boundary has too few points, and repeats them.
        sets = {name: np.resize(along, _shape_of_sets(place)) for name, along in points.items()}
        values = tuple(_at_own_points(task, evaluate(each), sets) for each in quantities)
        coordinates = {name: along.astype("f4") for name, along in sets.items()}
        phases = coordinates.pop("t")
        return ResidualGroup(residuals, place, coordinates, phases, quantities, values)

    interior = _spread_inside(domain, math.prod(_shape_of_sets("interior")), rng)
    groups = [group(map(residual, problem.equations), "interior", interior)]
    if not domain.steady:
        misfits = (problem.field_function(f) - function(starts[f], domain.axes) for f in starts)
        groups.append(group(misfits, "start", interior))
    if problem.boundary:
        count = math.prod(_shape_of_sets("boundary")) * len(problem.boundary)
        boundary = sample_boundary(domain, count, rng)
        count = count_points(boundary)
        boundary = select_points(boundary, rng.permutation(count)) | {"t": rng.random(count)}
        groups += [
            group(map(residual, problem.boundary[name]), "boundary", points)
            for name, points in split_by_condition(problem, boundary).items()
            if problem.boundary[name]
        ]
    return tuple(groups)


def _points_per_step(place: Place) -> int:
    counts = {"interior": defaults.INTERIOR_POINTS, "start": defaults.INITIAL_POINTS}
    return counts.get(place, defaults.BOUNDARY_POINTS)


def _shape_of_sets(place: Place) -> tuple[int, int]:
    return defaults.POINT_SETS, defaults.STEPS_PER_POINT_SET * _points_per_step(place)


def _spread_inside(domain: Domain, count: int, rng: np.random.Generator) -> PointSet:
    """Return about `count` interior points, with phases as `t`, of which any run is evenly spread.

    They are a Kronecker sequence on the generalised golden ratio. Over such points the short waves
    of a residual cancel in a local mean, far better than over independent ones.
    """
    dimensions = len(domain.coordinates)
    ratio = np.roots([1, *[0] * (dimensions - 1), -1, -1]).real.max()
    indices = np.arange(int(1.1 * count / volume_fraction(domain)))
    strides = ratio ** -np.arange(1.0, dimensions + 1)
    fractions = (rng.random((dimensions, 1)) + np.outer(strides, indices)) % 1
    spans = zip(domain.intervals.items(), fractions, strict=False)
    points = {axis: span.low + span.length * along for (axis, span), along in spans}
    return select_points(points | {"t": fractions[-1]}, is_inside(domain, points))


def _at_own_points(task: OperatorTask, nodal: np.ndarray, sets: PointSet) -> np.ndarray:
    """Interpolate each part of the pool (N, *shape) to its set, as (sets, N / sets, points)."""
    domain, per_set = task.pilot.problem.domain, len(nodal) // defaults.POINT_SETS
    parts = [
        task.pilot.discretisation.interpolate(
            nodal[index * per_set : (index + 1) * per_set],
            Points(domain, {axis: sets[axis][index] for axis in domain.axes}, scattered=True),
        )
        for index in range(defaults.POINT_SETS)
    ]
    return np.array(parts, np.float32)
