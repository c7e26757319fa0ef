"""Algorithm 1 of Zhang et al., Monte Carlo Neural PDE Solver (arXiv 2302.05104).

From each grid point, particles take one Euler step. The network's answer is upsampled, and read at
the point nearest to where each lands. The mean is the target for the answer a step later.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import sympy
from jax import Array
from sympy import Expr

from kacflow.errors import InputError
from kacflow.methods.method import OperatorMethod, OperatorPlan, OperatorTask
from kacflow.methods.operators import bootstrap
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
from kacflow.stochastic.paths import sample_stable

_PARTICLES = {1: 64, 2: 16, 3: 8}
_FINE_POINTS = {1: 2048, 2: 256, 3: 64}  # along an axis


@dataclass(frozen=True)
class _ParticleProcess:
    """One field's particles."""

    drift: tuple[Expr, ...]
    diffusivities: tuple[Expr, ...]
    levy_jumps: tuple[tuple[Expr, Expr], ...]  # a rate, and alpha
    source: Expr
    boundary_conditions: tuple[
        tuple[BoundaryCondition, BoundaryCondition], ...
    ]  # at the two ends of each axis


@lru_cache(maxsize=32)
def _particle_processes(problem: Problem) -> tuple[_ParticleProcess, ...]:
    axes, walks = list(map(symbol, problem.domain.axes)), []
    for index, (field, motion) in enumerate(
        zip(problem.fields, transport_terms(problem), strict=True)
    ):
        own = problem.field_function(field)
        walls = tuple(_end_conditions(problem, index, axis) for axis in range(len(axes)))
        if not discretise(problem).is_spectral:
            form = flux_forms(problem)[index]
            diagonal = [row[i] for i, row in enumerate(form.conductivity)]
            drift = tuple(
                sympy.expand(d + k.diff(a) / form.capacity)
                for d, k, a in zip(motion.drift, diagonal, axes, strict=True)
            )
            diffusivities = tuple(k / form.capacity for k in diagonal)
            plain = (
                sympy.Matrix(form.conductivity).is_diagonal()
                and not any(form.advective_flux)
                and not level_sets_in(sympy.Add(*diffusivities))
            )
            if not plain or any(part.has(sympy.Derivative) for part in (*drift, motion.source)):
                raise InputError(
                    f"{form.location}: its Euler step takes no jump, mixed derivative or gradient in "
                    "a coefficient. Use --method feynman-kac."
                )
            walks.append(_ParticleProcess(drift, diffusivities, (), motion.source, walls))
            continue
        weights: dict[Expr, Expr] = {}
        for term in feynman_kac_forms(problem)[index].process.linear:
            weights[term.quantity] = weights.get(term.quantity, ZERO) + term.coefficient
        flights = tuple(
            (-w, q.args[1])
            for q, w in weights.items()
            if isinstance(q, FracLaplace) and derivative_order(q, {field}) > 0 and q.args[0] == own
        )
        diffusivities = tuple(weights.pop(own.diff(axis, 2), ZERO) for axis in axes)
        rest = sympy.Add(
            *(w * q for q, w in weights.items() if q not in problem.gradient(field)),
            *(r * FracLaplace(own, a) for r, a in flights),
        )
        walks.append(
            _ParticleProcess(motion.drift, diffusivities, flights, motion.source + rest, walls)
        )
    return tuple(walks)


def _end_conditions(
    problem: Problem, field: int, axis: int
) -> tuple[BoundaryCondition, BoundaryCondition]:
    middles = np.tile(problem.domain.bounds.mean(axis=1), (2, 1))
    middles[:, axis] = problem.domain.bounds[axis]
    named = condition_masks(problem, middles)[1] if problem.boundary else {}
    low, high = (
        next((boundary_conditions(problem)[n][field] for n, on in named.items() if on[end]), None)
        for end in (0, 1)
    )
    return low, high


class _ParticleStep(eqx.Module):
    upsampling: tuple[Weights, ...]  # a matrix for each axis
    problem: Problem = eqx.field(static=True)
    shape: Shape = eqx.field(static=True)
    particles: int = eqx.field(static=True)

    def __call__(self, values: dict[Any, Any], length: Array, key: Array) -> Array:
        # The paper reads the drift and the source at the end of the step.
        evaluate = discretise(self.problem).evaluator(
            self.shape, values | {"t": values["t"] + length}, jnp
        )
        keys = jax.random.split(key, len(self.problem.fields))
        walks = _particle_processes(self.problem)
        return jnp.stack(
            [
                self._particle_mean(walk, field, values, evaluate, length, own)
                for walk, field, own in zip(walks, self.problem.fields, keys, strict=True)
            ],
            axis=1,
        )

    def _particle_mean(
        self,
        walk: _ParticleProcess,
        field: str,
        values: dict[Any, Any],
        evaluate: Evaluator,
        length: Array,
        key: Array,
    ) -> Array:
        domain, fine = self.problem.domain, values[field]
        size = (self.particles, 1, *self.shape)
        key, *keys = jax.random.split(key, 1 + len(walk.levy_jumps))
        noise = jax.random.normal(key, (len(domain.axes), *size), jnp.float32)
        moves = [
            evaluate(d) * length + jnp.sqrt(2 * evaluate(k) * length) * z
            for d, k, z in zip(walk.drift, walk.diffusivities, noise, strict=True)
        ]
        for (rate, alpha), own in zip(walk.levy_jumps, keys, strict=True):
            power = jnp.broadcast_to(evaluate(alpha), (*size[:1], len(fine), *size[2:]))
            flight = sample_stable(own, power.ravel(), (power.size, len(moves))).T.reshape(
                -1, *power.shape
            )
            moves = [
                move + (evaluate(rate) * length) ** (1 / power) * jump
                for move, jump in zip(moves, flight, strict=True)
            ]
        index = jnp.arange(len(fine)).reshape(-1, *[1] * len(self.shape))
        crossings = []
        for number, ((axis, span), matrix) in enumerate(
            zip(domain.intervals.items(), self.upsampling, strict=True)
        ):
            fine = jnp.moveaxis(jnp.tensordot(matrix, fine, (1, number + 1)), 0, number + 1)
            phase = jnp.nan_to_num(
                (evaluate(symbol(axis)) - span.low + moves[number]) / span.length,
                posinf=0,
                neginf=0,
            )
            if axis in domain.periodic:
                nearest = jnp.round(phase % 1 * len(matrix)).astype(int) % len(matrix)
            else:
                crossings += [
                    (axis, end, walk.boundary_conditions[number][end], span.length * depth)
                    for end, depth in enumerate((-phase, phase - 1))
                ]
                nearest = jnp.round(
                    jnp.clip(1 - jnp.abs(1 - jnp.abs(phase)), 0, 1) * (len(matrix) - 1)
                ).astype(int)
            index = index * len(matrix) + nearest
        found = fine.ravel()[index]
        for axis, end, condition, depth in crossings:
            found = jnp.where(
                depth > 0,
                self._ghost_value(found, field, values, evaluate, (axis, end, condition, depth)),
                found,
            )
        return found.mean(axis=0) + length * evaluate(walk.source)

    def _ghost_value(
        self,
        image: Array,
        field: str,
        values: dict[Any, Any],
        evaluate: Evaluator,
        crossing: tuple[str, int, BoundaryCondition, Array],
    ) -> Array:
        """From the value at the mirror image. An odd image counts the paths that a wall stops."""
        (axis, end, condition, depth), domain = crossing, self.problem.domain
        number = domain.axes.index(axis) + 1
        at_wall = {
            n: jnp.take(v, np.array([end * (v.shape[number] - 1)]), number)
            for n, v in values.items()
        }
        at_wall |= {
            a: domain.bounds[number - 1, end] if a == axis else evaluate(symbol(a))
            for a in domain.axes
        }
        there = Evaluator(
            at_wall | {normal(a).name: (2 * end - 1.0) * (a == axis) for a in domain.axes}, jnp
        )
        if isinstance(condition, DirichletBC):
            return jnp.asarray(2 * there(condition.value) - image)
        return image + (
            2 * depth * there(condition.normal_derivative(domain.axes)) if condition else 0
        )


def _upsampling_matrices(task: OperatorTask) -> tuple[np.ndarray, ...]:
    """Fourier's along a periodic axis, and the elements' own between walls."""
    discretisation = task.pilot.discretisation
    shape = task.pilot.shape
    domain = task.pilot.problem.domain
    matrices = []
    for number, (axis, size) in enumerate(zip(domain.axes, shape, strict=True)):
        factor = task.pilot.problem.settings.upsampling or max(
            2, math.ceil(_FINE_POINTS[len(shape)] / size)
        )
        if isinstance(discretisation, TensorProductDiscretisation):
            wall = axis not in domain.periodic
            matrices.append(
                discretisation.lines[number]
                .interpolation_matrix(size, np.linspace(0, 1, factor * (size - wall) + wall, wall))
                .toarray()
            )
        else:
            matrices.append(interpolation.resize(np.eye(size), (factor * size,)).T)
    return tuple(matrix.astype(np.float32) for matrix in matrices)


def _check(problem: Problem) -> None:
    bootstrap.check(problem)
    if problem.domain.parts or discretise(problem).ndim < len(problem.domain.axes):
        raise InputError(
            "It needs a box with one condition on each side. Use --method feynman-kac."
        )
    _particle_processes(problem)


def _plan(task: OperatorTask) -> OperatorPlan:
    problem = task.pilot.problem
    shape = task.pilot.shape
    matrices = _upsampling_matrices(task)
    particles = problem.settings.particles or _PARTICLES[len(shape)]
    choices = {"particles": particles, "upsampled_grid": list(map(len, matrices))}
    return bootstrap.plan(task, _ParticleStep(matrices, problem, shape, particles), choices)


MCNP = OperatorMethod(
    "mcnp",
    bootstrap.NETWORKS,
    (*bootstrap.SETTINGS, "particles", "upsampling"),
    0.01,
    _check,
    bootstrap.preview,
    _plan,
)
