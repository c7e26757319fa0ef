"""One batch's solves at every resolution tried, and what their failures mean."""

import logging
import math
from dataclasses import replace

import numpy as np

from kacflow import limits
from kacflow.errors import SolveError
from kacflow.inputs.batch import Inputs
from kacflow.solvers.solver import MarchResult, Resolution, Solver
from kacflow.spaces.field import Field
from kacflow.spaces.grid import format_shape

_LOG = logging.getLogger(__name__)
_BLOW_UP_TIME_RTOL = 0.03  # how closely blow-up times must agree, as a share of the time elapsed
_BLOW_UP_FRACTIONS = np.array(
    [0.75, 0.85, 0.95]
)  # shares of that time, at which to look for a blow-up
_CONVERGED_RATIO, _DIVERGENT_RATIO = (
    1.3,
    4.0,
)  # ratios of a steady response on one mesh to that on the last
_SINGULAR_LEVELS = 4  # finer meshes, over each of which the response has grown


def max_grid_points(solver: Solver) -> int:
    axes = len(solver.problem.domain.axes)
    periodic = min(limits.GRID_POINTS, (2 * limits.AXIS_POINTS) ** axes)
    return periodic if solver.scheme.compiles else limits.ELEMENT_NODES[axes]


class SolveHierarchy:
    def __init__(self, solver: Solver, inputs: Inputs, times: np.ndarray) -> None:
        self.solver, self.inputs, self.times = solver, inputs, times
        self.solves: dict[Resolution, MarchResult] = {}

    def next_levels(self, coarse: Resolution) -> tuple[Resolution, Resolution]:
        """With half the step, and then with a finer shape too."""
        halved = (
            coarse if self.solver.problem.domain.steady else replace(coarse, steps=2 * coarse.steps)
        )
        return halved, replace(halved, shape=self.solver.discretisation.finer_shape(coarse.shape))

    def solve(self, resolution: Resolution) -> MarchResult:
        if resolution not in self.solves:
            steps = f" and {resolution.steps:,} steps" * (not self.solver.problem.domain.steady)
            _LOG.info("solving with %s points%s", format_shape(resolution.shape), steps)
            self.solves[resolution] = self.solver.march(self.inputs, self.times, resolution)
        return self.solves[resolution]

    def cost(self, resolution: Resolution) -> float:
        """Nominal seconds for one input, with as many extra steps as the latest solve took."""
        return self._latest_work_ratio * self.solver.cost(resolution, self.times)

    def total_cost(self, *more: Resolution) -> float:
        """Nominal seconds for every input: of the solves so far, and of these."""
        solver, efforts = self.solver, {r: s.work_ratio for r, s in self.solves.items()}
        efforts = dict.fromkeys(more, self._latest_work_ratio) | efforts
        overhead = solver.scheme.overhead(solver.problem)
        return sum(
            effort * (self.inputs.count * solver.cost(r, self.times) + overhead * r.steps)
            for r, effort in efforts.items()
        )

    @property
    def _latest_work_ratio(self) -> float:
        return next(reversed(self.solves.values())).work_ratio if self.solves else 1

    def within_limits(self, resolution: Resolution) -> bool:
        points = math.prod(resolution.shape)
        size = 8 * points * self.inputs.count * len(self.times) * len(self.solver.problem.fields)
        return points <= max_grid_points(self.solver) and size <= limits.SOLVE_BYTES

    def finite_solves(self) -> dict[Resolution, Field]:
        return {r: s.solution for r, s in self.solves.items() if np.isinf(s.lost_at).all()}

    def refinement_pairs(self) -> list[tuple[Field, Field]]:
        """From coarse to fine: for each shape, a solve on it and the same solve on a finer one."""
        solves, pairs = self.finite_solves(), {}
        for coarse, values in solves.items():
            if (
                fine := replace(coarse, shape=self.solver.discretisation.finer_shape(coarse.shape))
            ) in solves:
                pairs[coarse.shape] = values, solves[fine]
        return [pairs[shape] for shape in sorted(pairs, key=math.prod)]

    def _response_ratios(self) -> np.ndarray:
        """(refinements, N), for a steady problem."""
        responses = [s.response for s in self.solves.values() if s.response is not None]
        sizes = np.reshape(responses, (-1, self.inputs.count)) + 1e-300
        return np.asarray(sizes[1:] / sizes[:-1])

    def _unconverged(self) -> np.ndarray:
        return np.asarray(np.abs(np.log(self._response_ratios())) > np.log(_CONVERGED_RATIO))

    def is_nonsingular(self) -> bool:
        """Whether a steady response to a load has settled. A singular problem's never does."""
        unsettled = self._unconverged()
        growth = np.cumprod(self._response_ratios(), axis=0).max(axis=0, initial=1)
        if len(unsettled) >= _SINGULAR_LEVELS:
            lately = unsettled[-_SINGULAR_LEVELS:].all(axis=0)
            self.check_nonsingular(lately & (growth > _DIVERGENT_RATIO**_SINGULAR_LEVELS))
        return not unsettled[-1:].any()

    def check_nonsingular(self, suspects: np.ndarray) -> None:
        """Any of the suspects (N,) whose steady response has jumped from one mesh to the next."""
        if (singular := suspects & self._unconverged().any(axis=0)).any():
            raise SolveError(
                f"The problem has no single steady state{self._describe_parameters(int(singular.argmax()))}: "
                "its response to a load does not settle as the mesh is refined, as at a "
                "resonance. So there is no solution, or there are many. Add damping, or change a "
                "coefficient or a condition."
            )

    def _survival_time(self, resolution: Resolution) -> float:
        return float(self.solve(resolution).lost_at.min() - self.solver.problem.domain.time.low)

    def retry_resolution(self, coarse: Resolution) -> Resolution | None:
        """What to try next if a solve was lost. Instability moves on refining; a blow-up stays."""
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
        return early >= (1 - _BLOW_UP_TIME_RTOL) * late

    def _check_blow_up(self, halved: Resolution, finest: Resolution) -> None:
        """Two grids also fail together where a shock forms, but they differ just before it."""
        solver = self.solver
        row = int(self.solve(finest).lost_at.argmin())
        lasted = min(map(self._survival_time, (halved, finest)))
        times = solver.problem.domain.time.low + lasted * _BLOW_UP_FRACTIONS
        rough, fine = (
            solver.march(self.inputs[row : row + 1], times, resolution).solution[0]
            for resolution in (halved, finest)
        )
        with np.errstate(all="ignore"):
            agree = np.all(rough.distance(fine) <= 0.2 * fine.rms())
            flat = fine.coefficients.reshape(len(times), len(solver.problem.fields), -1)
            first, then = np.diff([flat.max(axis=-1), -flat.min(axis=-1)], axis=1).swapaxes(0, 1)
            runs_away = (then > 1.2 * first) & (first > 0.01 * np.ptp(flat[0], axis=-1))
        if agree and runs_away.any():
            raise SolveError(f"The solution blows up {self._describe_failure(finest)}.")
        if (agree or not lasted) and not solver.scheme.compiles:
            raise SolveError(
                f"The solution cannot be continued {self._describe_failure(finest)}: no step is short enough. "
                "Check that each term stays finite and real there."
            )

    def _describe_parameters(self, row: int) -> str:
        values = self.inputs.values.items()
        numbers = ", ".join(f"{name} = {array[row]:g}" for name, array in values if array.ndim == 1)
        return f", with {numbers}" if numbers else ""

    def _describe_failure(self, resolution: Resolution) -> str:
        lost_at = self.solve(resolution).lost_at
        return f"at about t = {lost_at.min():.3g}{self._describe_parameters(int(lost_at.argmin()))}"

    def failure_error(self, coarse: Resolution) -> SolveError:
        if not (lost := [r for r in self.solves if not math.isinf(self._survival_time(r))]):
            steps = f" and {coarse.steps:,} steps" * (not self.solver.problem.domain.steady)
            return SolveError(
                f"The problem's smallest features need a {format_shape(coarse.shape)} grid{steps}, and "
                "checking such a solve is past the limit on a solver's work or memory. Widen them"
                + (", or ask for fewer times." if len(self.times) > 1 else ".")
            )
        return SolveError(
            f"The {self.solver.scheme.name} solver is unstable {self._describe_failure(lost[-1])}, up to its "
            "limit on work. The solution may blow up there, or form a shock that needs more "
            "diffusion."
        )
