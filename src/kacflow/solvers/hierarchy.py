"""One batch's solves at every resolution tried, and what their failures mean."""

import logging
import math
from dataclasses import replace

import numpy as np

from kacflow import limits
from kacflow.defaults import solvers as defaults
from kacflow.errors import SolveError
from kacflow.inputs.batch import Inputs
from kacflow.solvers.solver import MarchResult, Resolution, Solver
from kacflow.spaces.field import Field
from kacflow.spaces.grid import Shape, format_shape

_LOG = logging.getLogger(__name__)


def max_grid_points(solver: Solver) -> int:
    """Return the most grid points or mesh nodes that the solver may use."""
    axes = len(solver.problem.domain.axes)
    periodic = min(limits.GRID_POINTS, (2 * limits.AXIS_POINTS) ** axes)
    return periodic if solver.scheme.is_spectral else limits.ELEMENT_NODES[axes]


class SolveHierarchy:
    """The solves of one batch at each resolution so far. A solve is *lost* if it is not finite."""

    def __init__(self, solver: Solver, inputs: Inputs, times: np.ndarray) -> None:
        self.solver = solver
        self.inputs = inputs
        self.times = times
        self.solves: dict[Resolution, MarchResult] = {}
        self.finer_shapes: dict[Shape, Shape] = {}

    def next_levels(self, coarse: Resolution) -> tuple[Resolution, Resolution]:
        """Return the resolution with half the step, and that with a finer shape too."""
        steady = self.solver.problem.domain.steady
        halved = coarse if steady else replace(coarse, steps=2 * coarse.steps)
        return halved, self._finer_in_space(halved)

    def _finer_in_space(self, resolution: Resolution) -> Resolution:
        return replace(resolution, shape=self.finer_shape(resolution.shape))

    def finer_shape(self, shape: Shape) -> Shape:
        """Return the level after this one, adapted to the solution if it is known by now."""
        if shape not in self.finer_shapes:
            discretisation = self.solver.discretisation
            known = [field for r, field in self.finite_solves().items() if r.shape == shape]
            self.finer_shapes[shape] = (
                discretisation.adapted_shape(known[-1].coefficients)
                if known
                else discretisation.finer_shape(shape)
            )
        return self.finer_shapes[shape]

    def solve(self, resolution: Resolution) -> MarchResult:
        """Return the solve at a resolution, which is computed only once."""
        if resolution not in self.solves:
            points, steps = format_shape(resolution.shape), self._describe_steps(resolution)
            _LOG.info("solving with %s points%s", points, steps)
            latest = next(reversed(self.finite_solves().values()), None)
            self.solves[resolution] = self.solver.march(self.inputs, self.times, resolution, latest)
        return self.solves[resolution]

    def cost(self, resolution: Resolution) -> float:
        """Return the nominal seconds for one input, with extra steps as in the latest solve."""
        return self._latest_work_ratio * self.solver.cost(resolution, self.times)

    def total_cost(self, *planned: Resolution) -> float:
        """Return the nominal seconds for all inputs, of the solves so far and those `planned`."""
        solver = self.solver
        measured = {resolution: solve.work_ratio for resolution, solve in self.solves.items()}
        work_ratios = dict.fromkeys(planned, self._latest_work_ratio) | measured
        overhead = solver.scheme.overhead(solver.problem)
        return sum(
            ratio * (self.inputs.count * solver.cost(r, self.times) + overhead * r.steps)
            for r, ratio in work_ratios.items()
        )

    @property
    def _latest_work_ratio(self) -> float:
        return next(reversed(self.solves.values())).work_ratio if self.solves else 1

    def within_limits(self, resolution: Resolution) -> bool:
        """Return whether a solve would stay within the limits on points and memory."""
        points = math.prod(resolution.shape)
        size = 8 * points * self.inputs.count * len(self.times) * len(self.solver.problem.fields)
        return points <= max_grid_points(self.solver) and size <= limits.SOLVE_BYTES

    def finite_solves(self) -> dict[Resolution, Field]:
        """Return the solutions in which no input was lost."""
        return {r: s.solution for r, s in self.solves.items() if np.isinf(s.lost_at).all()}

    def refinement_pairs(self) -> list[tuple[Field, Field]]:
        """Return pairs of solutions that differ by one refinement in space, coarsest first."""
        solves, pairs = self.finite_solves(), {}
        for coarse, values in solves.items():
            if (fine := replace(coarse, shape=self.finer_shapes.get(coarse.shape, ()))) in solves:
                pairs[coarse.shape] = values, solves[fine]
        return [pairs[shape] for shape in sorted(pairs, key=math.prod)]

    def _response_ratios(self) -> np.ndarray:
        """Return (refinements, N): each steady response to a load, over the one before."""
        responses = [s.response for s in self.solves.values() if s.response is not None]
        sizes = np.reshape(responses, (-1, self.inputs.count)) + 1e-300
        return np.asarray(sizes[1:] / sizes[:-1])

    def _unconverged(self) -> np.ndarray:
        changes = np.abs(np.log(self._response_ratios()))
        return np.asarray(changes > np.log(defaults.CONVERGED_RATIO))

    def is_nonsingular(self) -> bool:
        """Return whether the steady response to a load has converged, or there is none.

        A singular problem's never converges. It raises `SolveError` if one keeps growing.
        """
        unconverged, levels = self._unconverged(), defaults.SINGULAR_LEVELS
        growth = np.cumprod(self._response_ratios(), axis=0).max(axis=0, initial=1)
        if len(unconverged) >= levels:
            diverges = growth > defaults.DIVERGENT_RATIO**levels
            self.check_nonsingular(unconverged[-levels:].all(axis=0) & diverges)
        return not unconverged[-1:].any()

    def check_nonsingular(self, suspects: np.ndarray) -> None:
        """Raise `SolveError` if the response of any of `suspects` (N,) jumped between meshes."""
        if (singular := suspects & self._unconverged().any(axis=0)).any():
            parameters = self._describe_parameters(int(singular.argmax()))
            if self._has_unresolved_coefficient():
                raise SolveError(
                    f"The solution does not settle as the mesh is refined{parameters}. A `where` "
                    "or a table jumps inside the mesh's cells: give each side a region or a "
                    "surface of its own. If it still does not settle, it is at a resonance."
                )
            raise SolveError(
                f"The problem has no single steady state{parameters}: "
                "its response to a load does not settle as the mesh is refined, as at a "
                "resonance. So there is no solution, or there are many. Add damping, or change a "
                "coefficient or a condition."
            )

    def _has_unresolved_coefficient(self) -> bool:
        solves, scheme = list(self.finite_solves().values()), self.solver.scheme
        if not (solves and self.solver.discretisation.is_nested):
            return False
        return bool(scheme.unresolved_error(self.inputs, solves[0].coefficients, self.times).any())

    def _survival_time(self, resolution: Resolution) -> float:
        """Return the time from the start until the first input was lost, or infinity."""
        return float(self.solve(resolution).lost_at.min() - self.solver.problem.domain.time.low)

    def retry_resolution(self, coarse: Resolution) -> Resolution | None:
        """Solve `coarse` and its next levels. Return what to try next if any is lost, else None.

        Refining moves an instability in time, and not a blow-up, which raises `SolveError`.
        """
        halved, finest = self.next_levels(coarse)
        if math.isinf(self._survival_time(coarse)) and math.isinf(self._survival_time(halved)):
            if math.isinf(self._survival_time(finest)):
                return None
        elif math.isinf(self._survival_time(halved)) or not self._fail_together(coarse, halved):
            return halved
        if self._fail_together(halved, finest):
            self._check_blow_up(halved, finest)
        return replace(coarse, shape=finest.shape)

    def _fail_together(self, first: Resolution, second: Resolution) -> bool:
        early, late = sorted(map(self._survival_time, (first, second)))
        return early >= (1 - defaults.BLOW_UP_TIME_RTOL) * late

    def _check_blow_up(self, halved: Resolution, finest: Resolution) -> None:
        """Raise `SolveError` if the solution itself ends where two solves were both lost.

        Two grids also fail together where a shock forms, but they differ just before it.
        """
        solver = self.solver
        row = int(self.solve(finest).lost_at.argmin())
        survival_time = min(map(self._survival_time, (halved, finest)))
        fractions = np.array(defaults.BLOW_UP_FRACTIONS)
        times = solver.problem.domain.time.low + survival_time * fractions
        coarse, fine = (
            solver.march(self.inputs[row : row + 1], times, resolution).solution[0]
            for resolution in (halved, finest)
        )
        with np.errstate(all="ignore"):
            agree = np.all(coarse.distance(fine) <= defaults.BLOW_UP_AGREEMENT_RTOL * fine.rms())
            values = fine.coefficients.reshape(len(times), len(solver.problem.fields), -1)
            extremes = [values.max(axis=-1), -values.min(axis=-1)]
            first_rise, second_rise = np.diff(extremes, axis=1).swapaxes(0, 1)
            accelerates = second_rise > defaults.BLOW_UP_ACCELERATION * first_rise
            rises = first_rise > defaults.BLOW_UP_MIN_RISE * np.ptp(values[0], axis=-1)
        if agree and (accelerates & rises).any():
            raise SolveError(f"The solution blows up {self._describe_failure(finest)}.")
        if (agree or not survival_time) and not solver.scheme.is_spectral:
            raise SolveError(
                f"The solution cannot be continued {self._describe_failure(finest)}: no step is "
                "short enough. Check that each term stays finite and real there."
            )

    def _describe_steps(self, resolution: Resolution) -> str:
        return "" if self.solver.problem.domain.steady else f" and {resolution.steps:,} steps"

    def _describe_parameters(self, row: int) -> str:
        values = self.inputs.values.items()
        numbers = ", ".join(f"{name} = {array[row]:g}" for name, array in values if array.ndim == 1)
        return f", with {numbers}" if numbers else ""

    def _describe_failure(self, resolution: Resolution) -> str:
        lost_at = self.solve(resolution).lost_at
        time = self.solver.problem.domain.clock(lost_at.min())
        return f"at about t = {time:.3g}{self._describe_parameters(int(lost_at.argmin()))}"

    def failure_error(self, coarse: Resolution) -> SolveError:
        """Return the error to raise if refinement stops at `coarse` with no finite answer."""
        if not (lost := [r for r in self.solves if not math.isinf(self._survival_time(r))]):
            grid = f"{format_shape(coarse.shape)} grid{self._describe_steps(coarse)}"
            return SolveError(
                f"The problem's smallest features need a {grid}, and checking such a solve is "
                "past the limit on a solver's work or memory. Widen them"
                + (", or ask for fewer times." if len(self.times) > 1 else ".")
            )
        return SolveError(
            f"The {self.solver.scheme.name} solver is unstable {self._describe_failure(lost[-1])}, "
            "up to its limit on work. The solution may blow up there, or form a shock that needs "
            "more diffusion."
        )
