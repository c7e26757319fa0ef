"""Newton's method for the correction on one window of time."""

import time
from dataclasses import replace
from operator import methodcaller

import numpy as np

from kacflow.cores import thread_map
from kacflow.defaults import estimators as defaults
from kacflow.estimators.solutions.correction.cells import AdaptiveMesh
from kacflow.estimators.solutions.correction.defect import DefectCorrection
from kacflow.estimators.solutions.correction.system import CorrectionSystem, ResidualBlock
from kacflow.networks.jets import MultiIndexSet
from kacflow.numerics.banded import banded_least_squares
from kacflow.problem.forms.properties import is_linear
from kacflow.problem.forms.strong import nullspace_fields
from kacflow.problem.problem import Problem
from kacflow.solvers.count import record_solves

_NO_SOLUTION = (
    "Newton's method finds no solution near the network. The problem may have none, as past a fold "
    "or a blow-up; if it has one, train for longer"
)


def solve_window(system: CorrectionSystem, work_budget: float, deadline: float) -> DefectCorrection:
    """Solve for the correction, on as many cells as the nominal seconds `work_budget` warrant.

    A nonlinear problem in several coordinates starts on coarser cells, since the network may be far
    off. No further step starts after `deadline`, on the monotonic clock.
    """
    problem = system.formulation.problem
    mesh = AdaptiveMesh(system.formulation, system.model, system.span)
    cells, coarse_cells = _cell_counts(problem, work_budget)
    if len(problem.domain.coordinates) == 1 or is_linear(problem):
        return _newton(system, mesh, cells, None, defaults.NEWTON_STEPS, deadline)[0]
    first, steps = _newton(system, mesh, coarse_cells, None, defaults.COARSE_NEWTON_STEPS, deadline)
    # After a single step, the network itself is as good a start.
    coarse = None if steps == 1 or first.unreliable_reason else first
    return _newton(system, mesh, cells, coarse, defaults.FINE_NEWTON_STEPS, deadline)[0]


def _cell_counts(problem: Problem, work_budget: float) -> tuple[int, int]:
    """Return the number of cells along each coordinate, for the fine solve and the coarse one."""
    coordinates, fields = len(problem.domain.coordinates), len(problem.fields)
    multiple = work_budget / defaults.CORRECTION_NOMINAL_BUDGET
    multiple = float(np.clip(multiple, *defaults.CORRECTION_SIZE_RANGE)) if coordinates > 1 else 1
    dofs = multiple * defaults.CORRECTION_DOFS[coordinates]
    fine_dofs = dofs / fields**defaults.CORRECTION_FIELD_EXPONENT
    fine = max(5, round(fine_dofs ** (1 / coordinates)) - 2)
    coarse = round((defaults.COARSE_CORRECTION_DOFS / fields) ** (1 / coordinates))
    return fine, max(4, min(fine // 2, coarse))


def _newton(
    system: CorrectionSystem,
    mesh: AdaptiveMesh,
    cells: int,
    coarse: DefectCorrection | None,
    max_steps: int,
    deadline: float,
) -> tuple[DefectCorrection, int]:
    """Take damped Gauss-Newton steps from zero. Return the correction and the number of steps."""
    problem, basis = system.formulation.problem, mesh.spline_space(cells)
    blocks = system.blocks(basis, cells, coarse)
    record_solves(1)
    polish = system.formulation.determined and not nullspace_fields(problem)
    iterate = np.zeros((basis.count, 1))
    for taken in range(1, max_steps + 1):
        linearised = thread_map(methodcaller("linearise", iterate), blocks)
        jacobians, rights = zip(*linearised, strict=True)
        right = np.vstack(rights)
        step, sensitivities = np.split(banded_least_squares(jacobians, right, polish), [1], axis=1)
        coefficients = np.hstack([iterate + step, sensitivities])
        result = DefectCorrection(system.model, system.span, basis, coefficients, coarse)
        if is_linear(problem):
            return result, taken
        before, after = -right[:, 0], _residuals(blocks, iterate + step)
        predicted = np.concatenate([jacobian @ step[:, 0] for jacobian in jacobians])
        allowed = defaults.NEWTON_LINEARITY_RTOL * _norm(predicted) + 1e-12
        if _norm(after - before - predicted) <= allowed:
            return result, taken
        if (coarse or taken > 1) and _is_small(system, step, result):
            return result, taken
        if (damped := _backtrack(blocks, iterate, step, before, after)) is None:
            break
        iterate = iterate + damped
        if time.monotonic() > deadline:
            break
    coefficients = np.hstack([iterate, sensitivities])
    return replace(result, coefficients=coefficients, unreliable_reason=_NO_SOLUTION), taken


def _residuals(blocks: list[ResidualBlock], coefficients: np.ndarray) -> np.ndarray:
    return np.concatenate([block.residuals(coefficients) for block in blocks])


def _backtrack(
    blocks: list[ResidualBlock],
    iterate: np.ndarray,
    step: np.ndarray,
    before: np.ndarray,
    after: np.ndarray,
) -> np.ndarray | None:
    """Halve the step until the residuals `after` it are smaller than `before`. None if never."""
    for _ in range(defaults.NEWTON_HALVINGS):
        if _norm(after) < _norm(before):
            return step
        step = step / 2
        after = _residuals(blocks, iterate + step)
    return None


def _is_small(system: CorrectionSystem, step: np.ndarray, correction: DefectCorrection) -> bool:
    """Return whether a step is small beside the whole correction, for the fields together."""
    formulation, basis = system.formulation, correction.spline_space
    points = formulation.sample(system.terms[0], system.span, 2000, np.random.default_rng(1))
    values_only = MultiIndexSet.closure([(0,) * len(basis.splines)])
    mean_counts = ~np.isin(formulation.problem.fields, nullspace_fields(formulation.problem))

    def size(jets: np.ndarray) -> float:
        values = jets[:, 0, :, 0]
        each = values.std(axis=0) + np.abs(values.mean(axis=0)) * mean_counts
        return _norm(each / formulation.scales.amplitudes)

    allowed = defaults.NEWTON_STEP_RTOL * size(correction.jets(points, values_only))
    return size(basis.jets(step, points, values_only)) <= allowed < np.inf


def _norm(values: np.ndarray) -> float:
    """Return the Euclidean norm, or infinity if it is not finite."""
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(np.linalg.norm(values), nan=np.inf, posinf=np.inf))
