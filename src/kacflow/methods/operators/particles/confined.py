"""The mean over particles that start from every node, and are mirrored in the boundary."""

from dataclasses import replace
from typing import Any, Protocol

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.problem.evaluate import Evaluator
from kacflow.problem.forms.conditions import BoundaryCondition, DirichletBC, boundary_conditions
from kacflow.problem.language.symbolic import normal, partial_derivative
from kacflow.problem.problem import Problem
from kacflow.spaces.boundary import condition_masks
from kacflow.spaces.choice import discretise
from kacflow.spaces.grid import Shape
from kacflow.spaces.lagrange.triangles import TriangleDiscretisation
from kacflow.spaces.lookup import Lookup
from kacflow.spaces.points import Points
from kacflow.stochastic.boundaries import (
    Absorb,
    Either,
    MirrorCondition,
    MirrorImage,
    RadialSymmetry,
    Reflect,
    Robin,
)
from kacflow.stochastic.distance import box_distance
from kacflow.stochastic.equation import periodic_rules
from kacflow.stochastic.lattice import lattice_step
from kacflow.stochastic.mirror import MirrorInShape, NearestBoundary
from kacflow.stochastic.particles import ParticleState, Rule
from kacflow.stochastic.process import Coefficients, ConstantProcess
from kacflow.stochastic.sampler import Sampler

# How far along a side its corners' conditions are read, as a fraction of the way to its middle.
_CORNER_INSET = 1e-4


class _Boundary(Protocol):
    """A domain's boundary."""

    def rule(self, field: int, values: dict[Any, Any]) -> Rule:
        """Return a field's rule, with its conditions evaluated for these values at the nodes."""


class ConfinedMean(eqx.Module):
    """The `step.ParticleMean` for any domain, and coefficients that vary."""

    lookup: Lookup
    boundary: _Boundary
    nodes: Any  # (1, *shape, axes)
    problem: Problem = eqx.field(static=True)
    particles: int = eqx.field(static=True)
    lattice: bool = eqx.field(static=True)  # otherwise the particles are independent

    @classmethod
    def create(
        cls, problem: Problem, shape: Shape, lookup: Lookup, particles: int, lattice: bool
    ) -> "ConfinedMean":
        """Return the mean on one level of the problem's discretisation."""
        discretisation = discretise(problem)
        boundary: _Boundary = _BoxBoundary(problem, shape)
        if isinstance(discretisation, TriangleDiscretisation):
            boundary = _ShapeBoundary.create(problem, discretisation, shape)
        nodes = discretisation.points(shape).to_array().reshape(1, *shape, -1).astype("f4")
        return cls(lookup, boundary, nodes, problem, particles, lattice)

    def __call__(
        self, index: int, field: Array, motion: Coefficients, values: Any, dt: Array, key: Array
    ) -> Array:
        """Step the particles, and read the field where they land."""
        domain, count = self.problem.domain, self.particles
        radial = [RadialSymmetry(domain.radial_power)] if domain.radial_power else []
        rules: tuple[Rule, ...] = (
            *radial,
            *periodic_rules(domain),
            self.boundary.rule(index, values),
        )
        if self.lattice:
            periods = domain.lengths if motion.jumps else None
            end = lattice_step(motion, rules, self.nodes, dt, key, count, periods)
        else:
            # The samples of a batch share Gaussian noise, which is cheaper, but not rare jumps.
            noise_shape = count, len(field) if motion.jumps else 1, *self.nodes.shape[1:]
            start = ParticleState.at(jnp.broadcast_to(self.nodes, noise_shape))
            end = Sampler(ConstantProcess(motion), rules).step(start, values["t"], dt, key)
            end = end._replace(weight=end.weight / count, accumulated=end.accumulated / count)
        return self.lookup.weighted_sum(field, end.position, end.weight) + end.accumulated.sum(0)

    def displaced(self, field: Array, displacement: Array) -> Array:
        """Return the field at each node plus `displacement` (..., axes), or near it if outside."""
        points = (self.nodes + displacement)[None]
        for rule in periodic_rules(self.problem.domain):
            points = rule.wrap(points)
        return self.lookup.weighted_sum(field, points, jnp.ones(points.shape[:-1], field.dtype))


class _BoxBoundary(eqx.Module):
    """The sides of a box. The particles from a node read a side's data at its projection."""

    problem: Problem = eqx.field(static=True)
    shape: Shape = eqx.field(static=True)

    def rule(self, field: int, values: dict[Any, Any]) -> Rule:
        """An axis of symmetry is a mirror too."""
        box = box_distance(replace(self.problem.domain, radial_power=0).geometry)
        sides = zip(box.axes.tolist(), map(int, box.signs < 0), strict=True)
        conditions = tuple(self._side(field, values, *side) for side in sides)
        return MirrorImage(box, conditions, self.problem.domain.radial_power)

    def _side(self, field: int, values: dict[Any, Any], axis: int, end: int) -> MirrorCondition:
        """Return the condition on one side. The low `end` is 0, and the high 1."""
        domain, along = self.problem.domain, np.arange(len(self.shape)) != axis
        nodes = discretise(self.problem).points(self.shape).to_array().reshape(*self.shape, -1)
        points = nodes.take([-end], axis)
        known = {
            name: jnp.take(array, np.array([end * (array.shape[axis + 1] - 1)]), axis + 1)
            for name, array in values.items()
        }
        inset = _CORNER_INSET * along * (domain.bounds.mean(axis=1) - points)
        masks = _masks(self.problem, points + inset)
        normals = (2.0 * end - 1) * ~along
        return _condition(self.problem, field, masks, known, np.moveaxis(points, -1, 0), normals)


class _ShapeBoundary(eqx.Module):
    """The edge of a plane shape, whose data are read at closely spaced points."""

    nearest: NearestBoundary
    masks: dict[str, Any]  # (boundary points,), by the key of `[boundary]`
    stencils: tuple[
        Any, Any
    ]  # the nodes and the factors (boundary points, 6) that interpolate there
    problem: Problem = eqx.field(static=True)

    @classmethod
    def create(
        cls, problem: Problem, discretisation: TriangleDiscretisation, shape: Shape
    ) -> "_ShapeBoundary":
        domain = problem.domain
        nearest = NearestBoundary.create(domain, discretisation.boundary_curves())
        points = nearest.points.T
        matrix = discretisation.interpolation_matrix(shape, Points.from_array(domain, points))
        stencils = matrix.indices.reshape(-1, 6), matrix.data.reshape(-1, 6).astype("f4")
        return cls(nearest, _masks(problem, points), stencils, problem)

    def rule(self, field: int, values: dict[Any, Any]) -> Rule:
        nodes, factors = self.stencils
        known = {
            name: jnp.sum(jnp.take(array, nodes, 1) * factors, -1) if array.shape[1] > 1 else array
            for name, array in values.items()
        }
        points, normals = self.nearest.points, self.nearest.normals
        condition = _condition(self.problem, field, self.masks, known, points, normals)
        return MirrorInShape(self.nearest, condition)


def _masks(problem: Problem, points: np.ndarray) -> dict[str, Any]:
    """Return which of (..., axes) are under each key of `[boundary]` that has any."""
    rows = points.reshape(-1, points.shape[-1])
    named = condition_masks(problem, rows)[1] if problem.boundary else {}
    return {name: mask.reshape(points.shape[:-1]) for name, mask in named.items() if mask.any()}


def _condition(
    problem: Problem,
    field: int,
    masks: dict[str, Any],
    known: dict[Any, Any],
    points: Any,
    normals: Any,
) -> MirrorCondition:
    """Return a field's condition at boundary points (axes, ...), where the inputs are `known`."""
    for axis, coordinate, component in zip(problem.domain.axes, points, normals, strict=True):
        known = known | {axis: coordinate, normal(axis).name: jnp.asarray(component)}
    evaluate, combined = Evaluator(known, jnp), None
    for name, mask in masks.items():
        condition = _evaluated(problem, field, boundary_conditions(problem)[name][field], evaluate)
        combined = condition if combined is None else Either(mask, condition, combined)
    return Reflect() if combined is None else combined


def _evaluated(
    problem: Problem, field: int, condition: BoundaryCondition, evaluate: Evaluator
) -> MirrorCondition:
    """A nonlinear flux condition is linearised about the field's value on the boundary."""
    if condition is None:
        return Reflect()
    if isinstance(condition, DirichletBC):
        return Absorb(evaluate(condition.value))
    unknown = problem.field_function(problem.fields[field])
    derivative = condition.normal_derivative(problem.domain.axes)
    rate = -partial_derivative(derivative, unknown)
    if rate == 0:
        return Reflect(evaluate(derivative))
    return Robin(evaluate((derivative + rate * unknown).expand()), evaluate(rate))
