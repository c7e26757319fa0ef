"""What the equation and the survey say about hopping: how far, and with what in view."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import sympy
from sympy import Expr
from sympy.core.function import AppliedUndef

from kacflow.methods.pace import net_turnovers, turnovers, typical_size
from kacflow.model.hopping import Senses
from kacflow.model.reflection import Mirrors
from kacflow.model.scales import Scales
from kacflow.problem.domain import Interval
from kacflow.problem.forms import semilinear_forms
from kacflow.problem.problem import Problem
from kacflow.problem.symbolic import names_in, quantities, underlying, uses_time
from kacflow.problem.traits import has_constant_coefficients, motions
from kacflow.solvers.survey import Survey
from kacflow.space.choice import uses_elements
from kacflow.space.eigenfunctions import wall_ends
from kacflow.space.evaluate import SpectralEvaluator
from kacflow.space.grid import Grid
from kacflow.space.inputs import Inputs
from kacflow.space.modes import leading_modes

_HOPS_FOR_A_TURNOVER = 3.0
_MOST_HOPS = 24
_MOST_MAPS = 8


@dataclass(frozen=True)
class Schedule:
    """Equal hops, each with frames at the same places, so that every frame can start a hop."""

    span: Interval
    hops: int
    steady: bool = False

    @property
    def frames_a_hop(self) -> int:
        return 1 if self.steady else max(3, math.ceil(16 / self.hops))

    @property
    def frames(self) -> int:
        return 1 + self.hops * self.frames_a_hop

    def draw_times(self, rng: np.random.Generator) -> np.ndarray:
        if self.steady:
            return np.array([self.span.low, self.span.high])
        inner = self.frames_a_hop - 1
        offsets = (np.arange(inner) + rng.uniform(0.1, 0.9)) / inner
        offsets = np.append(offsets ** (2 if self.hops == 1 else 1), 1)
        shares = np.append(0, np.arange(self.hops)[:, None] + offsets) / self.hops
        return self.span.low + self.span.length * shares


def choose_schedule(survey: Survey, asked: bool = True) -> Schedule:
    """A few hops for each time that drift and source turn a solution over."""
    problem, span = survey.problem, survey.problem.domain.time
    if problem.domain.steady:
        return Schedule(span, 1, steady=True)
    if (hops := asked and problem.settings.hops) or has_constant_coefficients(problem):
        return Schedule(span, hops or 1)
    if uses_elements(problem):
        rates = [motion.travel + motion.source for motion in motions(problem)]
    else:
        rates = [form.remaining_rate for form in semilinear_forms(problem)]
    # Drift and source may be large, and yet all but balance the diffusion.
    count = min(turnovers(survey, rates), net_turnovers(survey))
    wanted = max(_HOPS_FOR_A_TURNOVER * count, survey.solver.features.detail)
    return Schedule(span, int(np.clip(round(wanted), 1, _MOST_HOPS)))


def choose_strides(survey: Survey, hops: int) -> tuple[tuple[float, ...], ...]:
    """How far each field is typically carried along each axis in a hop, in spans of it."""
    problem, domain = survey.problem, survey.problem.domain
    hop = 0.0 if has_constant_coefficients(problem) or domain.steady else domain.time.length / hops
    return tuple(
        tuple(
            hop * typical_size(survey, drift) / length
            for drift, length in zip(motion.drift, domain.lengths, strict=True)
        )
        for motion in motions(problem)
    )


def choose_mirrors(problem: Problem) -> tuple[Mirrors, ...]:
    signs = {("periodic", "periodic"): 0, ("held", "held"): -1}
    return tuple(
        tuple(signs.get(wall_ends(problem, field, axis), 1) for axis in problem.domain.axes)
        for field in range(len(problem.fields))
    )


def choose_senses(survey: Survey, scales: Scales, rng: np.random.Generator) -> Senses:
    problem, grid = survey.problem, Grid.on(survey.problem.domain, survey.shape)
    names = survey.inputs.channel_names
    parts = [part for motion in motions(problem) for part in (*motion.drift, motion.source)]
    sources, filters = [], []
    for quantity in sorted(set().union(*map(quantities, parts)), key=sympy.default_sort_key):
        base = underlying(quantity)
        if (
            isinstance(base, AppliedUndef)
            and base != quantity
            and not names_in(quantity) & set(problem.numbers)
            and not uses_elements(problem)
        ):
            size = typical_size(survey, quantity) or 1
            sources.append(names.index(base.name))
            filters.append(
                SpectralEvaluator(grid, {}).fourier_symbol(quantity)
                * scales.sizes[sources[-1]]
                / size
            )
    modes = (*grid.shape[:-1], grid.shape[-1] // 2 + 1)
    stacked = np.reshape([np.broadcast_to(f, modes) for f in filters], (-1, *modes))
    shown = (
        [term.value for e in problem.equations for term in e.terms]
        if uses_elements(problem)
        else parts
    )
    maps = _maps(survey, [known for part in shown for known in _known_functions(part, survey)], rng)
    timed = any(map(uses_time, problem.terms))
    harmonics = min(2 * survey.solver.features.detail, _MOST_HOPS) if timed else 0
    return Senses(tuple(sources), np.array([stacked.real, stacked.imag], "f4"), maps, harmonics)


def _known_functions(expression: Expr, survey: Survey) -> Iterator[Expr]:
    """The largest parts that vary in space, and depend on no channel."""
    problem = survey.problem
    if not names_in(expression) & {*problem.fields, *problem.coefficients}:
        if names_in(expression) & set(problem.domain.axes):
            yield expression
    elif not isinstance(underlying(expression), AppliedUndef):
        for part in expression.args:
            yield from _known_functions(part, survey)


def _maps(survey: Survey, known: list[Expr], rng: np.random.Generator) -> np.ndarray:
    """A constant, and the leading shapes of the known functions over time and the parameters."""
    problem, shape, span = survey.problem, survey.shape, survey.problem.domain.time
    shapes = [np.ones((1, *shape))]
    for axis, indices in zip(problem.domain.axes, np.indices(shape), strict=True):
        if axis not in problem.domain.periodic:  # where a point is, and whether it is by a wall
            near = [np.exp(-distance / 2) for distance in (indices, indices.max() - indices)]
            shapes.append(np.array([2 * indices / indices.max() - 1, *near]))
    if known:
        draws = Inputs.draw(problem, survey.space.coarsest, 32, rng).values
        column = (-1, *[1] * len(shape))
        values = {name: draws[name].reshape(column) for name in problem.numbers}
        values["t"] = rng.uniform(span.low, span.high, 32).reshape(column)
        evaluate = survey.space.evaluator(shape, values)
        snapshots = [
            np.nan_to_num(np.broadcast_to(evaluate(part), (32, *shape)), posinf=0, neginf=0)
            for part in known
        ]
        snapshots = [s / (np.abs(s).max() or 1) for s in snapshots]
        modes, sizes = leading_modes(np.concatenate(snapshots), _MOST_MAPS)
        shapes.append(modes[sizes > 1e-3 * sizes[0]].reshape(-1, *shape) * math.prod(shape) ** 0.5)
    return np.concatenate(shapes).astype(np.float32)
