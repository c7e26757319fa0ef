"""Solving with a classical solver."""

from dataclasses import replace
from typing import Any

import numpy as np

from kacflow.api.arguments import (
    ArraySource,
    ProblemLike,
    Times,
    as_points,
    as_problem,
    as_times,
    check_output_size,
    diagonal_points,
    equation_times,
    parameter_rows,
    paths_in,
)
from kacflow.api.sample import default_points
from kacflow.api.solution import Solution, SolutionBatch
from kacflow.api.tally import Tally
from kacflow.defaults import prediction as defaults
from kacflow.defaults.estimators import FAILURE_THRESHOLD
from kacflow.defaults.solvers import MAX_PART_SECONDS, MAX_SOLVE_SECONDS
from kacflow.errors import InputError, suggest, warn_failure
from kacflow.estimators.paths.monte_carlo import PathSolve, PathSolver
from kacflow.files.naming import Hints
from kacflow.inputs.reader import SampleReader
from kacflow.inputs.user_arrays import ResampledInputs, resample_inputs
from kacflow.methods.paths.method import check_paths
from kacflow.problem.forms.lowering import lowered
from kacflow.problem.problem import Problem
from kacflow.problem.settings import Tolerance, read_tolerance
from kacflow.problem.wording import in_users_words
from kacflow.solvers import SCHEMES, default_scheme
from kacflow.solvers.shapes import moves_to, solve_on_shapes
from kacflow.solvers.solve import SolveResult, resampling_error
from kacflow.solvers.well_posed import check_fully_specified
from kacflow.spaces.boundary import DirichletNodes
from kacflow.spaces.moving.nodes import moved_points
from kacflow.spaces.points import Points, mesh_points
from kacflow.spaces.queries import elapsed_of
from kacflow.stochastic import monte_carlo

# For each solver, a function that raises `InputError` if it does not apply to a problem.
SOLVER_CHECKS = {name: scheme.check for name, scheme in SCHEMES.items()}
SOLVER_CHECKS[monte_carlo.NAME] = monte_carlo.check


@in_users_words
def simulate(
    problem: ProblemLike,
    inputs: ArraySource | None = None,
    *,
    times: Times = None,
    at: ArraySource | None = None,
    solver: str | None = None,
    tolerance: str | float | None = None,
    seed: int = 0,
    hints: Hints | None = None,
) -> Solution:
    """Solve with a classical solver, refining until the tolerance or the work limit is reached.

    Args:
        problem: A `Problem`, the path of a problem file, or the name of an example.
        inputs: The random values, as for `Model.predict`. A problem that has none takes none.
        times: The times of the snapshots. The default is 11 even times over the problem's span.
        at: Scattered points at which to answer: a vector for each axis, by name, or a file of
            them. The default is the inputs' own points, or else a mesh's nodes, or else points
            that resolve the problem.
        solver: The name of a solver, from those that `check` lists. The default suits the domain.
        tolerance: The error to reach: relative to how the solution varies, as in `"0.1%"` or
            `1e-3`, or in a field's units, as in `"T=0.5"`. The default is 0.01% on one axis, 0.1%
            on more, and 2% for particles.
        seed: The seed of the particles. No other solver uses it.
        hints: How to read the files: their variables' names, units and order of axes.

    Returns:
        A `Solution` like that of `Model.predict`. `notes["tolerance_met"]` says whether the
        tolerance was met. Either way, `NAME_error` states the error.

    Raises:
        InputError: If the problem or an argument is invalid, or the solver does not apply.
        SolveError: If the solution blows up.

    Warns:
        FailureWarning: If the error at the work limit is too large for the answer to be of use.
    """
    hints = hints or Hints()
    problem = lowered(as_problem(problem, hints.encoding).alone())
    solver = _resolve_solver(problem, solver)
    if inputs is None and problem.random:
        raise InputError(
            f"The problem has random values ({', '.join(problem.random)}), so it needs an input. "
            "`kacflow sample` makes some."
        )
    if seed < 0:
        raise InputError("The seed must be at least 0.")
    target = _resolve_tolerance(problem, solver, tolerance)
    samples = SampleReader.from_source(problem, inputs or {}, hints)
    arrays, times = samples.read(), as_times(times, problem)
    resampled = resample_inputs(problem, arrays)
    points = as_points(at, problem.domain, hints, samples) or resampled.points
    if problem.domain.is_hypercube:
        points = points or diagonal_points(problem.domain)
    elif problem.domain.mesh is not None:
        points = points or mesh_points(problem.domain)
    points = points or default_points(problem)[0]
    check_output_size(resampled.inputs.count, len(times), len(problem.result_names), *points.shape)
    steps = defaults.DEFAULT_PARTICLE_STEPS if tolerance is None else defaults.MAX_PARTICLE_STEPS
    if problem.domain.is_hypercube:
        solution = _simulate_paths(problem, arrays, times, points, target, steps, seed)
    elif solver == monte_carlo.NAME:
        solution = _simulate_particles(resampled, times, points, target, steps, seed)
    else:
        # A user who names a tolerance in 3D will wait for the elements that it takes.
        is_dear = len(problem.domain.axes) == 3 and not resampled.inputs.discretisation.is_spectral
        seconds = MAX_PART_SECONDS if is_dear and tolerance is not None else MAX_SOLVE_SECONDS
        solution = _simulate_scheme(solver, resampled, times, points, target, seconds)
    if "failure" in solution.notes:
        warn_failure(solution.notes["failure"])
    return solution.of_samples(samples).add_sources(paths_in(inputs, at))


def _resolve_solver(problem: Problem, requested: str | None) -> str:
    if problem.domain.is_hypercube:
        if requested not in (None, monte_carlo.NAME):
            raise InputError("No grid can hold a domain with dimensions. Use --solver particles.")
        check_paths(problem)
        return monte_carlo.NAME
    check_fully_specified(problem)
    default = default_scheme(problem)
    name = requested or default.name
    if name not in SOLVER_CHECKS:
        raise InputError(f"There is no solver '{name}'. {suggest(name, SOLVER_CHECKS)}")
    try:
        SOLVER_CHECKS[name](problem)
    except InputError as rejection:
        default.check(problem)  # if the fault is in the problem, that is what to say
        raise InputError(
            f"The {name} solver does not apply. {rejection} Use --solver {default.name}."
        ) from None
    return name


def _resolve_tolerance(problem: Problem, solver: str, requested: str | float | None) -> Tolerance:
    """Return the user's tolerance. A field that it leaves out has the solver's default."""
    rtol = defaults.SIMULATE_RTOL_1D if len(problem.domain.axes) == 1 else defaults.SIMULATE_RTOL
    if solver == monte_carlo.NAME:
        rtol = defaults.SIMULATE_RTOL_PARTICLES
    if requested is None:
        return Tolerance(rtol, {})
    tolerance = read_tolerance(requested, problem.fields)
    return replace(tolerance, relative=tolerance.relative or rtol)


def _simulate_scheme(
    solver: str,
    resampled: ResampledInputs,
    times: np.ndarray,
    points: Points,
    target: Tolerance,
    max_seconds: float,
) -> Solution:
    problem = resampled.inputs.problem
    solved = solve_on_shapes(
        SCHEMES[solver], resampled, equation_times(times, problem), points, target, max_seconds
    )
    notes: dict[str, Any] = {
        "solver": solver,
        "grid": list(solved.finest.shape),
        "tolerance_met": solved.converged,
    }
    if resampled.inputs.discretisation.is_nested and moves_to(resampled.inputs).all():
        elements = resampled.inputs.discretisation.elements(solved.finest.shape)
        notes["element_order"] = elements.order
        notes["degrees_of_freedom"] = elements.node_count * len(problem.fields)
    if not problem.domain.steady:
        notes["steps"] = solved.finest.steps
    notes |= _failure(solved)
    trusted = np.ones(resampled.inputs.count, bool)
    batch = SolutionBatch(problem, points, times, solved.values, solved.errors, trusted)
    batch = replace(batch, positions=moved_points(problem, points, resampled.inputs.values, np))
    batch.unbounded.update(solved.unbounded)
    return Solution.from_batch(batch, _batch_notes(batch) | notes)


def _simulate_particles(
    resampled: ResampledInputs,
    times: np.ndarray,
    points: Points,
    target: Tolerance,
    max_steps: float,
    seed: int,
) -> Solution:
    """Solve by the Feynman-Kac formula, with at most `max_steps` particles times steps."""
    inputs = resampled.inputs
    problem, discretisation = inputs.problem, inputs.discretisation
    own_times = equation_times(times, problem)
    # Particles need no grid. This coarse one only serves to check the inputs and find their size.
    counts = (16,) * len(problem.domain.axes)
    shape = discretisation.fit_shape(discretisation.shape_for_counts(counts))
    default_scheme(problem).check_inputs(inputs, shape)
    estimate, error, converged = monte_carlo.adaptive_estimate(
        inputs, own_times, points, target, max_steps, seed
    )
    layout = (inputs.count, len(times), 1, *points.shape)
    dirichlet = DirichletNodes.from_points(points, problem)
    values = inputs.apply_dirichlet(estimate.values.reshape(layout), own_times, dirichlet)
    inherited = resampling_error(resampled, inputs.initial_field(shape)[:, None])
    errors = np.hypot(error[..., None], inherited)
    notes = {
        "solver": monte_carlo.NAME,
        "walkers": estimate.particle_count,
        "steps": estimate.steps,
        "tolerance_met": converged,
    }
    batch = SolutionBatch(problem, points, times, values, errors, np.ones(inputs.count, bool))
    noise = batch.data_vars("_standard_error", estimate.standard_errors.reshape(layout))
    return Solution.from_batch(batch, _batch_notes(batch) | notes, noise)


def _simulate_paths(
    problem: Problem,
    arrays: dict[str, np.ndarray],
    times: np.ndarray,
    points: Points,
    target: Tolerance,
    max_steps: float,
    seed: int,
) -> Solution:
    """Solve by the Feynman-Kac formula in many dimensions."""
    solver = PathSolver(problem, elapsed_of(times, problem), points.to_array(), target, max_steps)
    solved = solver.solve(parameter_rows(problem, arrays), seed)
    notes = {
        "solver": monte_carlo.NAME,
        "walkers": solved.paths,
        "steps": solved.steps,
        "tolerance_met": solved.converged,
    } | _failure(solved)
    trusted = np.ones(len(solved.values), bool)
    batch = SolutionBatch(problem, points, times, solved.values, solved.errors, trusted)
    noise = batch.data_vars("_standard_error", solved.standard_errors)
    return Solution.from_batch(batch, _batch_notes(batch) | notes, noise)


def _failure(solved: SolveResult | PathSolve) -> dict[str, Any]:
    if solved.converged or solved.relative_error <= FAILURE_THRESHOLD:
        return {}
    failure = (
        f"At its limit on work, the solver's error is {solved.relative_error:.0%} of how the "
        "solution varies. Widen the problem's thinnest features, let a mesh's cells end at any "
        "jump, or shorten any span of time."
    )
    return {"failure": failure}


def _batch_notes(batch: SolutionBatch) -> dict[str, object]:
    tally = Tally()
    tally.add(batch)
    return tally.notes()
