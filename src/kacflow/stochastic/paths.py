"""The Feynman-Kac step with sampled particles: at walls, at jumps in a material, and in flight.

A particle walks back in time from the point asked for. Its weight decays by the reaction, it
gathers the source, and it ends on the initial value or on a wall that holds one. Between two
steps its path is a Brownian bridge, so the deepest reach of that path into a wall can be drawn
exactly. That one number stops it at a Dirichlet wall, reflects it at a Neumann wall and partly
absorbs it at a Robin wall, and the step keeps its first order.
"""

from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import sympy
from jax import Array
from sympy import Expr

from kacflow.errors import InputError
from kacflow.problem.forms.conditions import DirichletBC, FluxBC, boundary_conditions
from kacflow.problem.forms.flux import flux_forms
from kacflow.problem.forms.properties import is_affine
from kacflow.problem.language import symbolic
from kacflow.problem.language.symbolic import ZERO, names_in, normal, symbol
from kacflow.problem.problem import Problem
from kacflow.spaces.boundary import in_boundary_part
from kacflow.spaces.evaluate import Evaluator
from kacflow.stochastic.boundaries import SignedDistance, signed_distance_of

WEIGHT_CUTOFF = 1e-5  # a weight that no longer matters


class ParticleState(NamedTuple):
    """The solution is the mean of gathered + weight·(the initial value at the place)."""

    position: Array  # (M, axes)
    weight: Array
    accumulated: Array


@dataclass(frozen=True, eq=False)
class StochasticProcess:
    """u_t = Σ diffusivity·u_xx + drift·∇u + growth·u + source - Σ rate·(-Δ)^(alpha/2) u."""

    problem: Problem
    capacity: Expr
    diffusivity: tuple[Expr, ...]
    drift: tuple[Expr, ...]
    reaction: Expr
    source: Expr
    levy_terms: tuple[tuple[Expr, Expr], ...]
    interfaces: tuple[Expr, ...]  # levels, at whose zeros the material jumps
    boundary: SignedDistance
    boundary_names: list[frozenset[str]]


@lru_cache(maxsize=32)
def process_of(problem: Problem) -> StochasticProcess:
    """It refuses what particles cannot solve."""
    form, *others = flux_forms(problem)
    axes = list(map(symbol, problem.domain.axes))
    unknown = problem.field_function(form.field)
    slopes = problem.gradient(form.field)
    diagonal = [row[index] for index, row in enumerate(form.conductivity)]
    objections = {
        "a single field": bool(others),
        "a linear equation and linear walls": not all(
            is_affine(t, problem.fields) for t in problem.terms
        ),
        "coefficients that are expressions, not random functions": bool(
            problem.coefficients + problem.time_inputs
        ),
        "no mixed derivatives": sum(k != 0 for row in form.conductivity for k in row)
        > sum(k != 0 for k in diagonal),
        "a drift that does not jump": any(part != 0 for part in form.advective_flux),
        "Lévy flights with constant rates": any(
            names_in(w / (form.capacity or 1)) - set(problem.scalar_inputs)
            for w, _ in form.fractional_terms
        ),
        "a fractional power from 0 to 2": any(
            a.is_Number and not 0 < a <= 2 for _, a in form.fractional_terms
        ),
    }
    for need in (need for need, lacking in objections.items() if lacking):
        raise InputError(f"Particles need {need}.")
    capacity = sympy.Add(*diagonal) if problem.domain.steady else form.capacity  # any clock will do
    switches = set().union(*map(symbolic.level_sets_in, (form.capacity, *diagonal)))
    levels = {level for level in switches if names_in(level) & set(problem.domain.axes)}
    drift = (
        symbolic.partial_derivative(form.source, s) + k.diff(a)
        for s, k, a in zip(slopes, diagonal, axes, strict=True)
    )
    return StochasticProcess(
        problem,
        capacity,
        tuple(k / capacity for k in diagonal),
        tuple(part / capacity for part in drift),
        symbolic.partial_derivative(form.source, unknown) / capacity,
        form.source.xreplace(dict.fromkeys((*slopes, unknown), ZERO)) / capacity,
        tuple((-weight / capacity, alpha) for weight, alpha in form.fractional_terms),
        tuple(
            sorted(
                {-lv if lv.could_extract_minus_sign() else lv for lv in levels},
                key=sympy.default_sort_key,
            )
        ),
        *signed_distance_of(problem.domain),
    )


@partial(jax.jit, static_argnums=0)
def simulate_paths(
    process: StochasticProcess,
    numbers: dict[str, Array],
    starts: Array,
    times: Array,
    lengths: Array,
    steps: Array,
    key: Array,
    stops: Array,
) -> ParticleState:
    """From `starts` (M, axes) at `times` (M,), back by `steps` steps of `lengths` (M,).

    A step also ends at each of the increasing `stops`. If there are any, the first is the start.
    """

    def going(state: tuple[Array, Array, ParticleState]) -> Array:
        return (state[0] < steps + len(stops)) & (jnp.abs(state[2].weight).mean() > WEIGHT_CUTOFF)

    def one_step(state: tuple[Array, Array, ParticleState]) -> tuple[Array, Array, ParticleState]:
        index, now, walkers = state
        length = lengths
        if len(stops):
            stop = stops[jnp.maximum(jnp.searchsorted(stops, now) - 1, 0)]
            then = jnp.maximum(now - lengths, stop)
            length = now - then
        else:
            then = times - (index + 1) * lengths
        step = _EulerMaruyamaStep(process, numbers | {"t": then + length / 2}, length)
        return index + 1, then, step.advance(walkers, jax.random.fold_in(key, index))

    fresh = ParticleState(starts, jnp.ones_like(times), jnp.zeros_like(times))
    return jax.lax.while_loop(going, one_step, (jnp.array(0), times, fresh))[2]


def sample_stable(key: Array, alpha: Any, shape: tuple[int, int]) -> Array:
    """Isotropic, with E exp(ik·S) = exp(-|k|^alpha): a Gaussian run for Kanter's random time."""
    angle_key, wait_key, normal_key = jax.random.split(key, 3)
    half = alpha / 2
    angle = jnp.pi * jax.random.uniform(angle_key, shape[:1], minval=1e-12)
    waiting = (jnp.sin((1 - half) * angle) / jax.random.exponential(wait_key, shape[:1])) ** (
        1 / half - 1
    )
    duration = jnp.sin(half * angle) / jnp.sin(angle) ** (1 / half) * waiting
    return jnp.sqrt(2 * duration)[:, None] * jax.random.normal(normal_key, shape)


@dataclass(frozen=True)
class _EulerMaruyamaStep:
    process: StochasticProcess
    known: dict[str, Array]
    dt: Array

    def evaluator(self, places: Array, **more: Array) -> Evaluator:
        return Evaluator(
            self.known | dict(zip(self.process.problem.domain.axes, places.T, strict=True)) | more,
            jnp,
        )

    def evaluate_vector(self, components: Any, places: Array) -> Array:
        evaluate = self.evaluator(places)
        return jnp.stack([jnp.broadcast_to(evaluate(c), len(places)) for c in components], axis=1)

    def advance(self, walkers: ParticleState, key: Array) -> ParticleState:
        process, domain, start = self.process, self.process.problem.domain, walkers.position
        keys = iter(jax.random.split(key, 8 + len(process.levy_terms) + len(process.interfaces)))
        variance = 2 * self.evaluate_vector(process.diffusivity, start) * self.dt[:, None]
        place = start + self.evaluate_vector(process.drift, start) * self.dt[:, None]
        if any(part != 0 for part in process.diffusivity):
            place += jnp.sqrt(variance) * jax.random.normal(next(keys), start.shape, "float32")
        if domain.radial_power:  # it walks in the full space, and only its radius is kept
            aside = jax.random.normal(next(keys), (len(start), domain.radial_power), "float32")
            place = place.at[:, 0].set(
                jnp.sqrt(place[:, 0] ** 2 + variance[:, 0] * jnp.sum(aside**2, axis=1))
            )
        for rate, alpha in (
            (self.evaluator(start)(part) for part in flight) for flight in process.levy_terms
        ):
            place += (rate * self.dt[:, None]) ** (1 / alpha) * sample_stable(
                next(keys), alpha, (len(start), len(domain.axes))
            )
        for level in process.interfaces:
            place = self.cross_interface(level, start, place, variance, next(keys))

        evaluate = self.evaluator(start)
        half = jnp.exp(evaluate(process.reaction) * self.dt / 2)
        share = walkers.weight * half * evaluate(process.source) * self.dt / 2
        moved = ParticleState(place, walkers.weight * half, walkers.accumulated + share)
        normals: list[Array] = []
        for _ in range(
            min(len(domain.axes), len(process.boundary_names))
        ):  # as many walls as meet in a corner
            moved = self.hit_boundary(start, moved, variance, normals, next(keys))
        wraps = np.isin(domain.axes, domain.periodic)
        origins, lengths = np.array([domain.origins, domain.lengths])
        place = jnp.where(wraps, origins + (moved.position - origins) % lengths, moved.position)
        place = jnp.where(moved.weight[:, None] == 0, start, place)
        evaluate = self.evaluator(place)
        share = moved.weight * evaluate(process.source) * self.dt / 2
        weight = moved.weight * jnp.exp(evaluate(process.reaction) * self.dt / 2)
        return ParticleState(place, weight, moved.accumulated + share)

    def hit_boundary(
        self, start: Array, moved: ParticleState, variance: Array, normals: list[Array], key: Array
    ) -> ParticleState:
        """The nearest wall that the step has not met yet. Its normal joins `normals`."""
        barriers, reach = self.process.boundary, 3 * jnp.sqrt(variance.sum(axis=1))
        before, _ = barriers.distances(start)
        after, inward = barriers.distances(moved.position)
        share = jnp.abs(before) / (jnp.abs(before) + jnp.abs(after) + 1e-300)
        nearest = start[:, None] + share[..., None] * (moved.position - start)[:, None]
        size = max(self.process.problem.domain.lengths)
        met = (before > -reach[:, None] / 6 - 1e-4 * size) & barriers.within_extent(nearest, reach)
        for earlier in normals:  # a wall that nearly continues another is the same wall
            met &= jnp.sum(inward * earlier[:, None], axis=-1) < 0.5
        closeness = jnp.where(after < 0, after, (jnp.maximum(before, 0) + 1e-9 * size) * after)
        which = jnp.argmin(jnp.where(met, closeness, jnp.inf), axis=1)
        met, before, after, inward = (
            a[jnp.arange(len(start)), which] for a in (met, before, after, inward)
        )
        normals.append(inward * met[:, None])
        across = jnp.sum(variance * inward**2, axis=1)
        depth = jnp.where(met, _bridge_penetration(jnp.maximum(before, 0), after, across, key), 0)
        pushed = jnp.where(
            across[:, None] > 0, variance * inward / (across[:, None] + 1e-300), inward
        )
        foot = moved.position - after[:, None] * inward
        kept, gained = self.boundary_terms(foot, inward, which, depth)
        return ParticleState(
            moved.position + depth[:, None] * pushed,
            moved.weight * kept,
            moved.accumulated + moved.weight * gained,
        )

    def boundary_terms(
        self, foot: Array, inward: Array, which: Array, depth: Array
    ) -> tuple[Array, Array]:
        """The share of its weight that each keeps, and what it gains for a unit of weight."""
        problem, axes = self.process.problem, self.process.problem.domain.axes
        evaluate = self.evaluator(
            foot, **{normal(a).name: -n for a, n in zip(axes, inward.T, strict=True)}
        )
        unknown = problem.field_function(problem.fields[0])
        kept = jnp.ones_like(depth)
        gained = jnp.zeros_like(depth)
        for name, (condition,) in sorted(
            boundary_conditions(problem).items(), key=lambda item: item[0] != "rest"
        ):
            if name in problem.domain.parts:
                here = in_boundary_part(problem.domain.parts[name], problem.domain, evaluate)
            else:
                here = jnp.array(
                    [name == "rest" or name in names for names in self.process.boundary_names]
                )[which]
            keeps: Array | float = 1.0
            gains = 0.0
            if isinstance(condition, DirichletBC):
                keeps, gains = 0.0, evaluate(condition.value)
            elif isinstance(condition, FluxBC):
                slope = condition.normal_derivative(axes)
                absorbed = -evaluate(symbolic.partial_derivative(slope, unknown)) * depth
                keeps = jnp.exp(-absorbed)
                mean = jnp.where(absorbed == 0, 1, -jnp.expm1(-absorbed) / absorbed)
                gains = evaluate(slope.xreplace({unknown: ZERO})) * depth * mean
            kept = jnp.where(here & (depth > 0), keeps, kept)
            gained = jnp.where(here & (depth > 0), gains, gained)
        return kept, gained

    def cross_interface(
        self, level: Expr, start: Array, place: Array, variance: Array, key: Array
    ) -> Array:
        """A path that meets a jump leaves by either side, in proportion to its effusivity."""
        process, domain = self.process, self.process.problem.domain
        gradient = [level.diff(symbol(axis)) for axis in domain.axes]

        def distance(places: Array) -> tuple[Array, Array]:
            slope = self.evaluate_vector(gradient, places)
            steepness = jnp.linalg.norm(slope, axis=1) + 1e-300
            return self.evaluator(places)(level) / steepness, slope / steepness[:, None]

        (before, _), (after, direction) = distance(start), distance(place)
        across = jnp.sum(variance * direction**2, axis=1)
        foot = place - after[:, None] * direction
        for _ in range(2):
            off, along = distance(foot)
            foot -= off[:, None] * along
        sides = [foot + sign * 1e-7 * max(domain.lengths) * direction for sign in (1, -1)]
        speeds = [
            jnp.sqrt(jnp.sum(self.evaluate_vector(process.diffusivity, s) * direction**2, axis=1))
            for s in sides
        ]
        up, down = (
            speed * jnp.abs(self.evaluator(side)(process.capacity))
            for speed, side in zip(speeds, sides, strict=True)
        )
        meeting, leaving = jax.random.split(key)
        met = (
            _bridge_penetration(
                jnp.abs(before), jnp.where(before < 0, -after, after), across, meeting
            )
            > 0
        )
        upward = jax.random.uniform(leaving, met.shape) * (up + down) < up
        beyond = (
            jnp.abs(after)
            * jnp.sqrt(2 * self.dt / (across + 1e-300))
            * jnp.where(upward, speeds[0], -speeds[1])
        )
        return jnp.where(met[:, None], foot + beyond[:, None] * direction, place)


def _bridge_penetration(before: Array, after: Array, variance: Array, key: Array) -> Array:
    """How far below zero a Brownian bridge between these distances reaches, or else zero.

    It reaches zero with probability exp(-2·before·after/variance).
    """
    chance = jax.random.exponential(key, before.shape, "float32")
    return (
        jnp.maximum(jnp.sqrt((after - before) ** 2 + 2 * variance * chance) - before - after, 0) / 2
    )
