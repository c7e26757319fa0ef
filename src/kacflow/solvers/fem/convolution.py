"""Linear equations with steady coefficients under histories, solved exactly in time.

A time step must end at each of a rough history's thousands of knots. Instead, each input's own
equations are projected on a rational Krylov space of their loads, which takes a few dozen solves
however long the history is. The modes of that small system answer by a convolution. A tighter
`StepControl` enlarges the space, so refining measures its error as it does that of steps.
"""

import math
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from sympy import Expr

from kacflow.defaults import histories as defaults
from kacflow.inputs.batch import Inputs
from kacflow.inputs.history import subdivided
from kacflow.numerics.convolution import LOAD_POINTS, MIN_TIME_CONSTANT, interval_response
from kacflow.numerics.small_systems import pencil_modes
from kacflow.problem.evaluate import Evaluator
from kacflow.problem.forms.flux import multipliers
from kacflow.problem.forms.weak import weak_forms
from kacflow.problem.language.symbolic import ONE, uses_time
from kacflow.problem.problem import Problem
from kacflow.problem.tabulated import Tabulated
from kacflow.solvers.fem.affine import affine_form, separate
from kacflow.solvers.fem.assembly import Assembler
from kacflow.solvers.fem.moving_sources import moving_terms
from kacflow.solvers.fem.projectable import has_decaying_modes
from kacflow.solvers.fem.terms import has_constant_jacobian
from kacflow.solvers.scheme import StepControl, TimeSegment, check_deadline
from kacflow.spaces.grid import Shape

_ROUNDING = 1e-12
_CHUNK_INTERVALS = 4096


@lru_cache(maxsize=32)
def solves_by_convolution(problem: Problem) -> bool:
    """Return whether it has decaying modes, and a history or a table that weights fixed loads."""
    tables = (table for term in problem.terms for table in term.atoms(Tabulated))
    if not (problem.time_inputs or any(map(uses_time, tables))):
        return False
    if moving_terms(problem) or not (
        has_constant_jacobian(problem) and has_decaying_modes(problem)
    ):
        return False
    forms = weak_forms(problem)
    if multipliers(problem) or any(form.ties for form in forms):
        return False
    moving = (value for form in forms for value in form.dirichlet.values() if uses_time(value))
    return all(separate(value, problem) is not None for value in moving) and not any(
        uses_time(term.value) for term in affine_form(problem).remainder
    )


def convolved_states(
    inputs: Inputs,
    shape: Shape,
    initial: np.ndarray,
    segments: list[TimeSegment],
    control: StepControl | None,
) -> Iterator[np.ndarray]:
    """Yield the states (N, unknowns) at the end of each segment, from those at the start."""
    intervals = _Intervals(inputs, segments)
    rtol = defaults.STEP_ERROR_FRACTION * control.rtol if control else defaults.DEFAULT_RTOL
    depth = max(defaults.MIN_DEPTH, math.ceil(math.log(rtol, defaults.ERROR_PER_SOLVE)))
    deadline, answers = control.deadline if control else math.inf, []
    for row in range(inputs.count):
        with np.errstate(all="ignore"):
            equations = _Equations(Assembler(inputs[row : row + 1], shape), initial[row])
            shapes = equations.krylov_space(intervals.shifts, depth, deadline)
            answers.append(equations.respond(shapes, intervals, row))
    for index in range(len(segments)):
        with np.errstate(all="ignore"):
            states = initial + [weights[index] @ shapes for weights, shapes in answers]
        yield states


class _Intervals:
    """The segments, cut at the knots and into their steps, and all that is known within them.

    Attributes:
        stops: The index of each segment's last interval.
        times: The load points of each interval, and then the end of each segment.
        shifts: The rates at which the equations are factorised.
    """

    def __init__(self, inputs: Inputs, segments: list[TimeSegment]) -> None:
        stops = np.array([segment.stop for segment in segments])
        start, self.duration = segments[0].start, stops[-1] - segments[0].start
        knots = np.concatenate([np.zeros(0), *(h.times for h in inputs.histories.values())])
        knots = np.unique(knots[(start < knots) & (knots < stops[-1])])
        ends = np.union1d([start, *stops], knots)
        lengths = np.diff(stops, prepend=start)
        steps = (lengths / [segment.steps for segment in segments])[
            np.searchsorted(stops, ends[1:])
        ]
        ends = subdivided(ends, steps)
        self.lengths, self.stops = np.diff(ends), np.searchsorted(ends, stops) - 1
        self.times = np.append(ends[:-1, None] + self.lengths[:, None] * LOAD_POINTS, stops)
        self.histories = inputs.at_times(self.times)
        shortest = min(np.median(lengths), lengths[0], np.diff(knots).min(initial=np.inf))
        shortest = max(shortest, defaults.MIN_TIME_FRACTION * self.duration)
        low, high = defaults.LOWEST_SHIFT / self.duration, defaults.HIGHEST_SHIFT / shortest
        high = max(high, defaults.SHIFT_RATIO * low)
        count = math.ceil(math.log(high / low, defaults.SHIFT_RATIO) - 1e-9)
        self.shifts = np.geomspace(low, high, count + 1)


class _Equations:
    """One input's M·ẇ + K·w + Σ weight·load = 0 for its change w since the start.

    At the prescribed unknowns, w is Σ weight·lift.
    """

    def __init__(self, assembler: Assembler, initial: np.ndarray) -> None:
        self.assembler, self.dofs = assembler, assembler.dofs
        dofs, start, zero = self.dofs, assembler.problem.domain.time.low, 0 * initial[None]
        self.entries = assembler.jacobians(zero, zero, start)
        self.stiffness, self.mass = map(dofs.pattern.matrix, self.entries)
        loads = {w: dofs.fixed_loads[w] for w in dofs.fixed_loads if uses_time(w)}
        lifts = _moving_lifts(assembler)
        first = Evaluator(assembler.known_values(start))
        steady = assembler.load(start)[0] - sum(first(w) * each for w, each in loads.items())
        loads[ONE] = steady + self.stiffness @ initial
        if np.all(np.abs(loads[ONE]) <= _ROUNDING * (abs(self.stiffness) @ np.abs(initial))):
            del loads[ONE]  # it starts at rest
        jump = assembler.constrained(initial[None], assembler.dirichlet_values(start), start)[0]
        lifts[ONE] = jump - initial - sum(first(w) * each for w, each in lifts.items())
        self.loads = {w: each * ~dofs.is_dirichlet for w, each in loads.items()}
        self.lifts = {w: each for w, each in lifts.items() if each.any()}

    def krylov_space(self, shifts: np.ndarray, depth: int, deadline: float) -> np.ndarray:
        """Return orthonormal vectors (rank, unknowns), from `depth` solves a load at each shift.

        It also extends the lifts into the domain.
        """
        dofs, solver = self.dofs, self.dofs.linear_solver()
        space = np.empty((len(shifts) * depth * (len(self.loads) + len(self.lifts)), dofs.size))
        rank, free = 0, ~dofs.is_dirichlet
        for shift in shifts:
            entries = self.entries[0] + shift * self.entries[1]
            inverse = solver.factorise(dofs.eliminate_dirichlet(entries))
            if not rank:
                # A lift that solves these equations inside acts only through the mass.
                for lift in self.lifts.values():
                    lift -= inverse((dofs.pattern.matrix(entries) @ lift * free)[None])[0]
                sides = [*self.loads.values(), *(self.mass @ v for v in self.lifts.values())]
                latest = np.reshape(sides, (-1, dofs.size))
            for _ in range(depth):
                check_deadline(deadline)
                if not len(latest):
                    return space[:rank]
                found = inverse(latest * free, defaults.SOLVE_RTOL)
                if not np.isfinite(found).all():
                    return np.full((1, dofs.size), np.nan)
                new = _orthonormal_rest(found, space[:rank])
                space[rank : rank + len(new)] = new
                rank, latest = rank + len(new), (self.mass @ new.T).T
        return space[:rank]

    def respond(
        self, space: np.ndarray, intervals: _Intervals, row: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return w at each segment's end, as weights (segments, R) of shapes (R, unknowns)."""
        size, duration = self.dofs.size, intervals.duration
        known = self.assembler.numbers | {name: h[row] for name, h in intervals.histories.items()}
        evaluate = Evaluator(known | {"t": intervals.times})
        weights = np.zeros((len(intervals.times), len(self.loads) + len(self.lifts)))
        for column, weight in zip(weights.T, [*self.loads, *self.lifts], strict=True):
            column[:] = evaluate(weight)
        loads, lifts = (np.reshape([*e.values()], (-1, size)) for e in (self.loads, self.lifts))
        # Time is in units of the duration from here on.
        stiffness, mass = space @ self.stiffness, space @ self.mass / duration
        constants, vectors, shift = _modes(stiffness @ space.T, mass @ space.T)
        # Each mode takes on its overlap with the lifts, which rids it of their time derivative.
        overlap = vectors.T @ (mass @ lifts.T) / constants[:, None]
        of_lifts = vectors.T @ (stiffness @ lifts.T) - (1 - shift * constants)[:, None] * overlap
        couplings = -np.hstack([vectors.T @ (space @ loads.T), of_lifts])
        within, at_stops = np.split(weights, [-len(intervals.stops)])
        within = within.reshape(len(intervals.lengths), len(LOAD_POINTS), -1)
        modes = _convolve(intervals, within, couplings, constants, shift)
        prescribed = at_stops[:, len(loads) :]
        modes = (modes - prescribed @ overlap.T) @ vectors.T
        return np.hstack([modes, prescribed]), np.vstack([space, lifts])


def _moving_lifts(assembler: Assembler) -> dict[Expr, np.ndarray]:
    """Return the prescribed values' shapes (unknowns,), by their weights that change in time."""
    dofs, lifts = assembler.dofs, dict[Expr, np.ndarray]()
    for (nodes, field, value), normals in zip(dofs.dirichlet, dofs.dirichlet_normals, strict=True):
        unknowns = nodes * dofs.field_count + field
        for lift in lifts.values():  # at a corner the last condition wins
            lift[unknowns] = 0
        places = dict(zip(dofs.problem.domain.axes, dofs.elements.nodes[nodes].T, strict=True))
        evaluate = Evaluator(places | {name: each[:, 0] for name, each in normals.items()})
        factors = separate(value, dofs.problem) if uses_time(value) else None
        for weight, factor in (factors or {}).items():
            if uses_time(weight):
                lifts.setdefault(weight, np.zeros(dofs.size))[unknowns] = evaluate(factor)
    return lifts


def _orthonormal_rest(vectors: np.ndarray, space: np.ndarray) -> np.ndarray:
    """Return an orthonormal basis of what the space lacks of these vectors, beyond rounding."""
    rest = vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-300)
    for floor in (_ROUNDING, 0.5):  # once leaves a nearly dependent vector far from orthogonal
        rest = rest - (rest @ space.T) @ space
        directions, sizes, _ = np.linalg.svd(rest.T, full_matrices=False)
        rest = directions.T[sizes > floor]
    return np.asarray(rest)


def _modes(stiffness: np.ndarray, mass: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the modes' time constants, their vectors as columns, and the shift σ.

    They are NaN if some mode grows past any number.
    """
    for shift in 2.0 ** np.arange(11) if np.isfinite(stiffness + mass).all() else ():
        try:
            np.linalg.cholesky(stiffness + shift / 2 * mass)
        except np.linalg.LinAlgError:
            continue
        constants, vectors = pencil_modes(
            mass[..., None], (stiffness + shift * mass)[..., None], np
        )
        return np.maximum(constants[:, 0], MIN_TIME_CONSTANT), vectors[..., 0], float(shift)
    return np.full(len(mass), np.nan), np.nan * mass, 1.0


def _convolve(
    intervals: _Intervals,
    weights: np.ndarray,
    couplings: np.ndarray,
    constants: np.ndarray,
    shift: float,
) -> np.ndarray:
    """Return the modes (segments, rank), for the loads' weights (intervals, points, loads)."""
    modes, is_stop = np.zeros(len(constants)), np.zeros(len(weights), bool)
    is_stop[intervals.stops], found = True, []
    for first in range(0, len(weights), _CHUNK_INTERVALS):
        part = slice(first, first + _CHUNK_INTERVALS)
        # Even knots differ by rounding, and share one response.
        fractions = intervals.lengths[part] / intervals.duration
        _, unique, kinds = np.unique(
            np.log(fractions).round(9), return_index=True, return_inverse=True
        )
        growths, factors = interval_response(fractions[unique, None], constants, shift, np)
        terms = [f[kinds] * (weights[part, p] @ couplings.T) for p, f in enumerate(factors)]
        forced = np.sum(terms, axis=0)
        for decay, change, stops in zip((1 + growths)[kinds], forced, is_stop[part], strict=True):
            modes = decay * modes + change
            if stops:
                found.append(modes)
    return np.array(found)
