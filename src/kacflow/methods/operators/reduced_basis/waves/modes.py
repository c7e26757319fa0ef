"""The modes of a wave, from snapshots of a few solves.

A field and its rate share their modes. The projected equations then keep the energy that the full
ones keep, where modes of their own would let them grow.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from scipy.sparse.csgraph import connected_components

from kacflow.defaults import reduced_basis as basis_defaults
from kacflow.defaults import waves as defaults
from kacflow.errors import SolveError
from kacflow.inputs.batch import Inputs
from kacflow.methods.operators.reduced_basis.full_order import FullOrderModel
from kacflow.methods.operators.reduced_basis.task import BasisTask
from kacflow.problem.forms.matching import defining_rows, rate_fields
from kacflow.problem.forms.properties import algebraic_fields
from kacflow.problem.forms.weak import weak_forms
from kacflow.problem.hidden import moment_fields
from kacflow.problem.problem import Problem
from kacflow.solvers.solver import Resolution


@dataclass(frozen=True, eq=False)
class Group:
    """Fields that make each mode together: one, or the components that a roller ties.

    Attributes:
        moments: Their hidden Laplacians. Each mode's own is a mode of those, since with any others
            some mode would seem to have no stiffness.
        vectors: The modes (rank, unknowns), with their moments, each times its singular value.
        sizes: Those values, which fall.
    """

    fields: list[int]
    moments: list[int]
    vectors: np.ndarray
    sizes: np.ndarray


@dataclass(frozen=True, eq=False)
class WaveModes:
    """The modes of every group in the order of their use, and how they were made.

    Attributes:
        lifts: The prescribed values' vectors (lifts, unknowns), extended smoothly into the domain.
        snapshots: How many there were.
        error: What the modes that were made without the last solves lost of them.
    """

    task: BasisTask
    groups: list[Group]
    lifts: np.ndarray
    snapshots: int = 0
    rounds: int = 0
    solves: int = 0
    error: float = math.inf

    @cached_property
    def tails(self) -> np.ndarray:
        """The root mean square of what the snapshots lose with each mode and those after it."""
        sizes = np.sort(np.concatenate([group.sizes for group in self.groups]))
        return np.asarray(np.sqrt(np.cumsum(sizes**2)[::-1] / self.snapshots))

    def leading(self, rank: int) -> tuple[np.ndarray, np.ndarray, int]:
        """Return trial and test vectors for so many modes, and how many last ones are algebraic.

        Each test vector is of the equation that has its trial vector's time derivative.
        """
        task, problem = self.task, self.task.problem
        rates, rows = rate_fields(problem), defining_rows(problem)
        least = np.sort(np.concatenate([group.sizes for group in self.groups]))[-rank]
        evolving, algebraic = list[tuple[np.ndarray, ...]](), list[tuple[np.ndarray, ...]]()
        for group in self.groups:
            fields, vectors = group.fields, group.vectors[group.sizes >= least]
            own = self._orthonormal(vectors, fields)
            if fields[0] in rates:
                paired, defining = [rates[f] for f in fields], [rows[f] for f in fields]
                driven = [f + rates[f] - rows[f] for f in fields]
                moved = partial(self._moved, own, fields)
                velocities = moved(paired) * self._unit(paired) / self._unit(fields)
                evolving += [(own, moved(defining)), (velocities, moved(driven))]
            else:
                is_algebraic = fields[0] in algebraic_fields(problem)
                (algebraic if is_algebraic else evolving).append((own, own))
            algebraic += [(self._orthonormal(vectors, [m]),) * 2 for m in group.moments]
        trial, test = (np.vstack(each) for each in zip(*evolving, *algebraic, strict=True))
        return trial * ~task.dofs.is_dirichlet, test, sum(len(each) for each, _ in algebraic)

    @property
    def lift_rates(self) -> np.ndarray:
        """The vectors (lifts, unknowns) of the rates, where each lift rises at a unit rate."""
        rates = rate_fields(self.task.problem)
        return self._moved(self.lifts, [*rates], [*rates.values()]) / self.task.scales.duration

    def _unit(self, fields: list[int]) -> float:
        return float(self.task.variations[fields].max())

    def metric(self, fields: list[int]) -> np.ndarray:
        """Return the factors (unknowns,) that make a vector's norm these fields' relative size."""
        is_own = np.isin(np.arange(self.task.scales.num_fields), fields)
        factors = np.outer(np.sqrt(self.task.node_weights), is_own / self._unit(fields))
        return np.asarray(factors.ravel() * self.task.units)

    def _orthonormal(self, vectors: np.ndarray, fields: list[int]) -> np.ndarray:
        metric = self.metric(fields)
        modes, (own,) = np.zeros(vectors.shape), np.nonzero(metric * vectors.any(axis=0))
        modes[:, own] = np.linalg.qr((vectors * metric)[:, own].T)[0].T / metric[own]
        return modes

    def _moved(self, vectors: np.ndarray, sources: list[int], targets: list[int]) -> np.ndarray:
        """Return vectors in which the `targets` have the physical values of the `sources`."""
        task, moved = self.task, np.zeros(vectors.shape)
        count = task.scales.num_fields
        for source, target in zip(sources, targets, strict=True):
            moved[:, target::count] = vectors[:, source::count] * task.units[source]
        return np.asarray(moved / task.units)

    def extended(self, vectors: np.ndarray) -> "WaveModes":
        """Return the modes of the earlier snapshots and of these, which are free of the lifts."""
        task, groups, lost = self.task, [], np.zeros(len(vectors))
        snapshots = self.snapshots + len(vectors)
        floor = task.snapshot_rtol / defaults.FLOOR_MARGIN * math.sqrt(snapshots)
        for group in self.groups:
            metric, known = self.metric(group.fields), len(group.sizes)
            rows = np.vstack([group.vectors, vectors])
            weighted = (rows * metric)[:, metric > 0]
            gram = weighted @ weighted.T
            held = np.sum((gram[:known, known:] / group.sizes[:, None]) ** 2, axis=0)
            lost += np.maximum(np.diagonal(gram)[known:] - held, 0)
            squares, combinations = (each[..., ::-1] for each in np.linalg.eigh(gram))
            count = min(int(np.sum(squares > floor**2)), 2 * task.max_modes)
            modes = combinations[:, :count].T @ rows
            groups.append(replace(group, vectors=modes, sizes=np.sqrt(squares[:count])))
        error = math.sqrt(lost.mean())
        return replace(self, groups=groups, snapshots=snapshots, error=error)


def solved_modes(model: FullOrderModel) -> WaveModes:
    """Solve a few inputs at a time, until the modes hold new solves or the budget is spent.

    Raises:
        SolveError: If the solves are not finite, or all zero.
    """
    task, span = model.task, model.task.problem.domain.time
    count = defaults.SOLVES_PER_ROUND[len(task.problem.domain.axes)]
    modes = WaveModes(task, _empty_groups(task), np.zeros((0, task.dofs.size)))

    def plan(index: int) -> tuple[np.ndarray, Resolution]:
        snapshots = defaults.SNAPSHOTS[index % len(defaults.SNAPSHOTS)]
        times = np.linspace(span.low, span.high, snapshots + 1)[1:]
        return times, Resolution(task.shape, task.solver.min_steps(times))

    def solve(inputs: Inputs, times: np.ndarray, resolution: Resolution) -> np.ndarray:
        return task.vectors(task.solver.march(inputs, times, resolution).solution.coefficients)

    times, resolution = plan(0)
    overhead = task.solver.scheme.overhead(task.problem) * resolution.steps
    cost = defaults.WORK_RATIO * (count * task.solver.cost(resolution, times) + overhead)
    affordable = task.work_budget / cost
    for index, fetch in enumerate(task.rounds(basis_defaults.SOLVE_FRACTION * affordable)):
        inputs = task.pool[np.arange(index * count, (index + 1) * count) % task.pool.count]
        times, resolution = plan(index)
        vectors = fetch(partial(solve, inputs, times, resolution))
        if not np.isfinite(vectors).all():
            raise SolveError("The solves that would give a reduced basis are not finite.")
        each = task.values(inputs[np.arange(count).repeat(len(times))])
        weights = model.lifts.weights(each.at(np.tile(task.scales.encode_times(times), count))).T
        if not index:
            modes = replace(modes, lifts=_extended_lifts(model, weights, vectors))
        before, modes = (
            modes.error,
            modes.extended((vectors - weights @ modes.lifts) * ~task.dofs.is_dirichlet),
        )
        modes = replace(modes, rounds=index + 1, solves=(index + 1) * count)
        aim = max([task.snapshot_rtol, *modes.tails[task.max_modes :][:1]])
        is_stalled = modes.error > defaults.MIN_ROUND_GAIN * before
        if index and (modes.error <= aim / defaults.TAIL_MARGIN or is_stalled):
            break
    if not len(modes.tails):
        raise SolveError("No input moves the fields, so there is no basis to find.")
    return modes


def _extended_lifts(model: FullOrderModel, weights: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Return the lifts with the part of the snapshots that follows each, and with no rates."""
    task, problem = model.task, model.task.problem
    fields = np.arange(task.dofs.size) % len(problem.fields)
    is_kept = ~np.isin(fields, list(rate_fields(problem).values()))
    lifts = np.reshape(model.lifts.arrays, (-1, task.dofs.size)) * is_kept
    scaled = weights * lifts.any(axis=1) / (sizes := np.linalg.norm(weights, axis=0) + 1e-300)
    # Lifts that nearly move together would get huge extensions, which then cancel.
    extensions = np.linalg.pinv(scaled, 1e-3) @ vectors / sizes[:, None]
    return np.asarray(lifts + extensions * (is_kept & ~task.dofs.is_dirichlet))


def _empty_groups(task: BasisTask) -> list[Group]:
    problem, moments = task.problem, moment_fields(task.problem)
    followers = {*rate_fields(problem).values(), *moments.values()}
    _, labels = connected_components(_tied(problem))
    groups = [np.flatnonzero(labels == label).tolist() for label in np.unique(labels)]
    none = np.zeros((0, task.dofs.size)), np.zeros(0)
    return [
        Group(fields, [moments[field] for field in fields if field in moments], *none)
        for fields in groups
        if fields[0] not in followers
    ]


def _tied(problem: Problem) -> np.ndarray:
    """Return (fields, fields): whether a condition ties the two together."""
    tied = np.zeros((len(problem.fields),) * 2, bool)
    for form in weak_forms(problem):
        for tie in (tie for ties in form.ties.values() for tie in ties):
            tied[form.field] |= [weight != 0 for weight in tie.weights]
    return tied
