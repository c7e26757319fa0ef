"""Algorithm 1 of Zhang et al., Monte Carlo Neural PDE Solver (arXiv 2302.05104).

From each grid point, particles take one Euler step. The network's answer is upsampled, and read at
the point nearest to where each lands. The mean is the target for the answer a step later.
"""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import sympy
from jax import Array
from sympy import Expr

from kacflow.defaults import particles as defaults
from kacflow.errors import InputError
from kacflow.methods.operators import bootstrap
from kacflow.methods.operators.method import OperatorMethod, OperatorPlan, OperatorTask
from kacflow.networks.layers import Weights
from kacflow.problem.forms.conditions import BoundaryCondition, DirichletBC, boundary_conditions
from kacflow.problem.forms.flux import flux_forms
from kacflow.problem.forms.properties import transport_terms
from kacflow.problem.forms.semilinear import feynman_kac_forms
from kacflow.problem.language.symbolic import (
    ZERO,
    FracLaplace,
    derivative_order,
    level_sets_in,
    normal,
    symbol,
)
from kacflow.problem.problem import Problem
from kacflow.spaces.boundary import condition_masks
from kacflow.spaces.choice import discretise
from kacflow.spaces.evaluate import Evaluator
from kacflow.spaces.fourier import interpolation
from kacflow.spaces.grid import Shape
from kacflow.spaces.lagrange.tensor_product import TensorProductDiscretisation
from kacflow.stochastic.boundaries import Absorb, MirrorImage, RadialSymmetry, Reflect
from kacflow.stochastic.distance import box_distance
from kacflow.stochastic.equation import periodic_rules
from kacflow.stochastic.lattice import normal_lattice
from kacflow.stochastic.particles import ParticleState
from kacflow.stochastic.process import Coefficients, ConstantProcess, LevyJumps
from kacflow.stochastic.sampler import Sampler


@dataclass(frozen=True)
class _FieldProcess:
    """The expressions of one field's process. They may depend on the fields themselves."""

    drift: tuple[Expr, ...]
    diffusivity: tuple[Expr, ...]
    jumps: tuple[tuple[Expr, Expr], ...]  # a rate, and alpha
    source: Expr

    def frozen(self, evaluate: Evaluator) -> ConstantProcess:
        """Return the motion, with the coefficients of the grid point where each particle starts."""

        def vector(components: tuple[Expr, ...]) -> Array:
            return jnp.stack(jnp.broadcast_arrays(*map(evaluate, components)), axis=-1)

        diffusivity = vector(self.diffusivity) if any(k != 0 for k in self.diffusivity) else None
        jumps = tuple(LevyJumps(evaluate(rate), evaluate(alpha)) for rate, alpha in self.jumps)
        return ConstantProcess(Coefficients(vector(self.drift), diffusivity, jumps))


@lru_cache(maxsize=32)
def _field_processes(problem: Problem) -> tuple[_FieldProcess, ...]:
    read = _from_semilinear_form if discretise(problem).is_spectral else _from_flux_form
    return tuple(read(problem, index) for index in range(len(problem.fields)))


def _from_flux_form(problem: Problem, index: int) -> _FieldProcess:
    """Read a process whose diffusivity may vary. Raise `InputError` if a step cannot follow it."""
    form, transport = flux_forms(problem)[index], transport_terms(problem)[index]
    diagonal = [row[i] for i, row in enumerate(form.conductivity)]
    drift = tuple(
        sympy.expand(velocity + k.diff(symbol(axis)) / form.capacity)
        for velocity, k, axis in zip(transport.drift, diagonal, problem.domain.axes, strict=True)
    )
    diffusivity = tuple(k / form.capacity for k in diagonal)
    if (
        not sympy.Matrix(form.conductivity).is_diagonal()
        or any(form.advective_flux)
        or level_sets_in(sympy.Add(*diffusivity))
        or any(part.has(sympy.Derivative) for part in (*drift, transport.source))
    ):
        raise InputError(
            f"{form.location}: its Euler step takes no jump, mixed derivative or gradient in "
            "a coefficient. Use --method feynman-kac."
        )
    return _FieldProcess(drift, diffusivity, (), transport.source)


def _from_semilinear_form(problem: Problem, index: int) -> _FieldProcess:
    """Read a process on a periodic box. Linear terms that move no particle join the source."""
    field, transport = problem.fields[index], transport_terms(problem)[index]
    unknown = problem.field_function(field)
    weights: dict[Expr, Expr] = {}
    for term in feynman_kac_forms(problem)[index].process.linear:
        weights[term.quantity] = weights.get(term.quantity, ZERO) + term.coefficient
    jumps = tuple(
        (-weight, q.args[1])
        for q, weight in weights.items()
        if isinstance(q, FracLaplace) and derivative_order(q, {field}) > 0 and q.args[0] == unknown
    )
    diffusivity = tuple(weights.pop(unknown.diff(symbol(a), 2), ZERO) for a in problem.domain.axes)
    remainder = sympy.Add(
        *(weight * q for q, weight in weights.items() if q not in problem.gradient(field)),
        *(rate * FracLaplace(unknown, alpha) for rate, alpha in jumps),
    )
    return _FieldProcess(transport.drift, diffusivity, jumps, transport.source + remainder)


@lru_cache(maxsize=128)
def _side_condition(problem: Problem, field: int, axis: int, end: int) -> BoundaryCondition:
    """Return a field's condition at the middle of a side. The low `end` is 0, and the high 1."""
    middle = problem.domain.bounds.mean(axis=1)
    middle[axis] = problem.domain.bounds[axis, end]
    masks = condition_masks(problem, middle[None])[1] if problem.boundary else {}
    names = (name for name, mask in masks.items() if mask[0])
    return next((boundary_conditions(problem)[name][field] for name in names), None)


class _ParticleStep(eqx.Module):
    """The `bootstrap.TimeStepper` that takes a mean over particles."""

    upsampling: tuple[Weights, ...]  # a matrix (fine points, points) for each axis
    problem: Problem = eqx.field(static=True)
    shape: Shape = eqx.field(static=True)
    particles: int = eqx.field(static=True)
    lattice: bool = eqx.field(static=True, default=False)

    def __call__(self, values: dict[Any, Any], dt: Array, key: Array) -> Array:
        # The paper reads the drift and the source at the end of the step.
        at_end = values | {"t": values["t"] + dt}
        evaluate = discretise(self.problem).evaluator(self.shape, at_end, jnp)
        keys = jax.random.split(key, len(self.problem.fields))
        means = [self._mean(i, values, evaluate, dt, keys[i]) for i in range(len(keys))]
        return jnp.stack(means, axis=1)

    def _mean(
        self, field: int, values: dict[Any, Any], evaluate: Evaluator, dt: Array, key: Array
    ) -> Array:
        """Return (N, *shape): one field a step later."""
        domain, process = self.problem.domain, _field_processes(self.problem)[field]
        current = values[self.problem.fields[field]]
        mirror = self._mirror_image(field, values, evaluate)
        radial = [RadialSymmetry(domain.radial_power)] if domain.radial_power else []
        sampler = Sampler(process.frozen(evaluate), (*radial, mirror, *periodic_rules(domain)))
        # The samples of a batch share Gaussian noise, which is cheaper, but not their rare jumps.
        noise_shape = self.particles, len(current) if process.jumps else 1, *self.shape
        grid = [jnp.broadcast_to(evaluate(symbol(axis)), noise_shape) for axis in domain.axes]
        start = ParticleState.at(jnp.stack(grid, axis=-1))
        weights = jnp.full(self.particles, 1 / self.particles, current.dtype)
        if self.lattice:
            nodes, weights = normal_lattice(key, self.particles)
            sampler = replace(sampler, normals=lambda *_: nodes.reshape(-1, 1, 1, 1))
        end = sampler.step(start, evaluate(symbol("t")), jnp.asarray(dt), key)
        samples = end.accumulated + end.weight * self._nearest_values(current, end.position)
        # Unlike `mean`, a product lets XLA compute the samples in one pass on a CPU.
        mean = jnp.tensordot(weights, samples, 1, precision="highest")
        return mean + dt * evaluate(process.source)

    def _nearest_values(self, field: Array, positions: Array) -> Array:
        """Upsample `field` (N, *shape), and read it nearest to (particles, N, *shape, axes)."""
        domain = self.problem.domain
        index = jnp.arange(len(field)).reshape(-1, *[1] * len(self.shape))
        for axis, (name, span) in enumerate(domain.intervals.items()):
            matrix = self.upsampling[axis]
            field = jnp.moveaxis(jnp.tensordot(matrix, field, (1, axis + 1)), 0, axis + 1)
            fraction = (positions[..., axis] - span.low) / span.length
            fraction = jnp.clip(jnp.where(jnp.isfinite(fraction), fraction, 0), 0, 1)
            cells = len(matrix) if name in domain.periodic else len(matrix) - 1
            nearest = jnp.round(fraction * cells).astype(int)
            index = index * len(matrix) + jnp.where(nearest == len(matrix), 0, nearest)
        return field.ravel()[index]

    def _mirror_image(self, field: int, values: dict[Any, Any], evaluate: Evaluator) -> MirrorImage:
        """Return the rule at the box's sides. An axis of symmetry is a mirror too."""
        box = box_distance(replace(self.problem.domain, radial_power=0).geometry)
        conditions: list[Absorb | Reflect] = []
        for axis, end in zip(box.axes.tolist(), map(int, box.signs < 0), strict=True):
            condition = _side_condition(self.problem, field, axis, end)
            on_side = self._side_evaluator(values, evaluate, axis, end)
            if condition is None:
                conditions.append(Reflect())
            elif isinstance(condition, DirichletBC):
                conditions.append(Absorb(on_side(condition.value)))
            else:  # The network's value on the side makes any flux condition a Neumann one.
                derivative = condition.normal_derivative(self.problem.domain.axes)
                conditions.append(Reflect(on_side(derivative)))
        return MirrorImage(box, tuple(conditions))

    def _side_evaluator(
        self, values: dict[Any, Any], evaluate: Evaluator, axis: int, end: int
    ) -> Evaluator:
        """Return an evaluator at the projection of each grid point onto one side."""
        domain = self.problem.domain
        known = {
            name: jnp.take(array, np.array([end * (array.shape[axis + 1] - 1)]), axis + 1)
            for name, array in values.items()
        }
        for index, name in enumerate(domain.axes):
            known[name] = domain.bounds[axis, end] if index == axis else evaluate(symbol(name))
            known[normal(name).name] = jnp.asarray((2.0 * end - 1) * (index == axis))
        return Evaluator(known, jnp)


def _upsampling_matrices(task: OperatorTask) -> tuple[np.ndarray, ...]:
    """Return each axis's interpolation onto an even, finer grid: Fourier's, or the elements'."""
    discretisation, shape, problem = task.pilot.discretisation, task.pilot.shape, task.pilot.problem
    matrices = []
    for axis, (name, size) in enumerate(zip(problem.domain.axes, shape, strict=True)):
        default_factor = max(2, math.ceil(defaults.MCNP_UPSAMPLED_POINTS[len(shape)] / size))
        factor = problem.settings.upsampling or default_factor
        if isinstance(discretisation, TensorProductDiscretisation):
            bounded = name not in problem.domain.periodic
            fine = np.linspace(0, 1, factor * (size - bounded) + bounded, endpoint=bounded)
            matrices.append(discretisation.lines[axis].interpolation_matrix(size, fine).toarray())
        else:
            matrices.append(interpolation.resize(np.eye(size), (factor * size,)).T)
    return tuple(matrix.astype(np.float32) for matrix in matrices)


def _check(problem: Problem) -> None:
    bootstrap.check(problem)
    if problem.domain.parts or discretise(problem).ndim < len(problem.domain.axes):
        raise InputError(
            "It needs a box with one condition on each side. Use --method feynman-kac."
        )
    _field_processes(problem)


def _plan(task: OperatorTask) -> OperatorPlan:
    problem = task.pilot.problem
    shape = task.pilot.shape
    matrices = _upsampling_matrices(task)
    jumps = any(process.jumps for process in _field_processes(problem))
    lattice = problem.settings.sampling != "independent" and len(shape) == 1 and not jumps
    default_particles = 16 if lattice else defaults.MCNP_PARTICLES[len(shape)]
    particles = problem.settings.particles or default_particles
    choices = {"particles": particles, "upsampled_grid": list(map(len, matrices))}
    stepper = _ParticleStep(matrices, problem, shape, particles, lattice)
    return bootstrap.plan(task, stepper, choices)


MCNP = OperatorMethod(
    "mcnp",
    bootstrap.NETWORKS,
    (*bootstrap.SETTINGS, "particles", "sampling", "upsampling"),
    0.01,
    _check,
    bootstrap.preview,
    _plan,
)
