"""Finite elements, as a scheme: what they can solve, and at what cost."""

import math
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import sympy

from kacflow.cores import release_freed_memory
from kacflow.defaults import fem as defaults
from kacflow.defaults import histories
from kacflow.errors import InputError
from kacflow.inputs.batch import Inputs
from kacflow.problem.evaluate import Evaluator
from kacflow.problem.forms.flux import FluxForm, flux_forms, is_coupled
from kacflow.problem.forms.weak import INTERIOR
from kacflow.problem.language.symbolic import ZERO, names_in
from kacflow.problem.problem import Problem
from kacflow.solvers.fem.assembly import Assembler
from kacflow.solvers.fem.bands import spatial_bands, unresolved_fraction
from kacflow.solvers.fem.convolution import convolved_states, solves_by_convolution
from kacflow.solvers.fem.cost import check_fits_memory, solve_seconds
from kacflow.solvers.fem.cut_cells import cut_cell_error
from kacflow.solvers.fem.degenerate import check_signs
from kacflow.solvers.fem.dofs import dof_map_of, is_large
from kacflow.solvers.fem.sdirk import SDIRKStepper
from kacflow.solvers.fem.steady import steady_state, uniform_guess
from kacflow.solvers.fem.step_control import AdaptiveIntegrator
from kacflow.solvers.fem.terms import has_constant_jacobian
from kacflow.solvers.fem.well_posed import check_well_posed
from kacflow.solvers.free_motions.check import check_held
from kacflow.solvers.scheme import Scheme, SegmentResult, StepControl, TimeSegment, check_deadline
from kacflow.spaces.choice import discretise
from kacflow.spaces.grid import Shape


def _as_state(fields: np.ndarray) -> np.ndarray:
    """Reorder nodal values (N, fields, *shape) as a state (N, unknowns)."""
    return fields.reshape(*fields.shape[:2], -1).mT.reshape(len(fields), -1)


def _snapshot_evaluators(
    assembler: Assembler, values: np.ndarray, times: np.ndarray
) -> list[Evaluator]:
    """Return evaluators for some evenly spaced snapshots of (N, times, fields, *shape)."""
    stride = 1 + len(times) // defaults.MAX_CHECKED_SNAPSHOTS
    return [
        assembler.interior_evaluator(_as_state(snapshot), time)
        for snapshot, time in zip(values.swapaxes(0, 1)[::stride], times[::stride], strict=True)
    ]


def _steady_states(
    inputs: Inputs, shape: Shape, control: StepControl | None, guesses: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return `steady_state` for a batch. On a large mesh, each sample builds on those before it."""
    dofs = dof_map_of(inputs.problem, shape)
    solver = None  # a moved mesh has normals and means of its own in its constraints
    if not inputs.problem.deformation:
        solver = dofs.linear_solver(projects=has_constant_jacobian(inputs.problem))
    size, solves = 1 if dofs.is_large else inputs.count, []
    for first in range(0, inputs.count, size):
        check_deadline(control.deadline if control else math.inf)
        assembler = Assembler(inputs[first : first + size], shape)
        guess = guesses[first : first + size]
        solves.append(
            steady_state(SDIRKStepper(assembler, control, solver), guess if guess.any() else None)
        )
    if dofs.is_large:
        del solver, assembler
        release_freed_memory()
    states, responses = zip(*solves, strict=True)
    return np.concatenate(states), np.concatenate(responses)


def _graded_to_knots(
    segment: TimeSegment, inputs: Inputs, control: StepControl | None
) -> list[TimeSegment]:
    """Halve a segment's last step again and again, until it is as short as the knots are apart.

    A solution holds the detail of a history's latest moments only, and long steps pass over that.
    """
    step, stop, halvings = (segment.stop - segment.start) / segment.steps, segment.stop, 0
    for knots in (history.times for history in inputs.histories.values()):
        passed = np.diff(np.searchsorted(knots, [stop - step, stop])).item()
        refinement = 1 / min(1, control.max_growth) if control else 1
        halvings = max(halvings, math.ceil(math.log2(passed * refinement)) if passed > 1 else 0)
    if not halvings:
        return [segment]
    ends = [*(stop - step / 2.0 ** np.arange(halvings + 1)).tolist(), stop]
    earlier = [TimeSegment(segment.start, ends[0], segment.steps - 1)] * (segment.steps > 1)
    return earlier + [TimeSegment(*pair, 1) for pair in pairwise(ends)]


def _check_form(form: FluxForm, problem: Problem) -> None:
    if form.fractional_terms:
        raise InputError(f"{form.location}: finite elements cannot take a fractional Laplacian.")
    leading = {form.capacity, *sum(form.conductivity, ())}
    lower_order = sympy.Add(form.source, *form.advective_flux)
    if leading == {ZERO} and form.field not in names_in(lower_order) and not is_coupled(problem):
        raise InputError(f"{form.location} does not determine {form.field}.")


class _FEMScheme(Scheme):
    """Continuous Lagrange elements, with an SDIRK method of fourth order in time."""

    name = "fem"
    order = 4
    is_spectral = False
    pads_batches = False

    def check(self, problem: Problem) -> None:
        """Refuse a nonlocal term, an equation that leaves its field open, and a free motion."""
        for form in flux_forms(problem):
            _check_form(form, problem)
        dof_map_of(problem, discretise(problem).coarsest_shape)
        check_held(problem)

    def check_inputs(self, inputs: Inputs, shape: Shape) -> None:
        """Check the equations at the initial value, or at a steady problem's first guess."""
        size = max(1, defaults.CHECKED_NODES // math.prod(shape))
        size = 1 if inputs.problem.deformation else size
        for batch in (inputs[first : first + size] for first in range(0, inputs.count, size)):
            assembler = Assembler(batch, shape)
            with np.errstate(all="ignore"):
                if inputs.problem.domain.steady:
                    check_well_posed(assembler, uniform_guess(assembler))
                else:
                    check_well_posed(assembler, _as_state(batch.initial(shape)))

    def cost(
        self, problem: Problem, shape: Shape, segments: list[TimeSegment], group_size: int
    ) -> float:
        """Return `solve_seconds`. A convolution takes as many solves however many the steps."""
        if not solves_by_convolution(problem):
            return solve_seconds(problem, shape, segments, group_size)
        steps = histories.STEPS_PER_SHIFT + histories.STEPS_PER_HISTORY * len(problem.time_inputs)
        shifts = [TimeSegment(0, 1, steps)] * histories.TYPICAL_SHIFTS
        intervals = histories.INTERVAL_SECONDS * sum(segment.steps for segment in segments)
        return solve_seconds(problem, shape, shifts, 1) + histories.INPUT_SECONDS + intervals

    def overhead(self, problem: Problem) -> float:
        """Return Python's time in a step, which is larger where each stage assembles."""
        if solves_by_convolution(problem):
            return 0.0
        if has_constant_jacobian(problem):
            return defaults.LINEAR_STEP_OVERHEAD
        return defaults.NONLINEAR_STEP_OVERHEAD

    def batch_size(self, problem: Problem, shape: Shape) -> int:
        """Return the largest power of two whose nodes together fit in one batch."""
        if problem.deformation:
            return 1
        if is_large(problem, shape):
            shares = problem.domain.steady and has_constant_jacobian(problem)
            return defaults.LARGE_BATCH_SIZE if shares else 1
        is_1d = len(problem.domain.axes) == 1
        fitting = (defaults.BATCH_NODES_1D if is_1d else defaults.BATCH_NODES) / math.prod(shape)
        return int(np.clip(2 ** np.floor(np.log2(fitting)), 1, defaults.MAX_BATCH_SIZE))

    def is_sequential(self, problem: Problem, shape: Shape) -> bool:
        """Return whether the problem is steady and the mesh is large."""
        return problem.domain.steady and is_large(problem, shape)

    def fills_memory(self, problem: Problem, shape: Shape) -> bool:
        """Return whether the mesh is so large that one solve takes gigabytes."""
        return len(problem.fields) ** 2 * math.prod(shape) > defaults.MAX_CONCURRENT_UNKNOWNS

    def group_size(self, problem: Problem) -> int:
        """Group samples if they can share factorisations, which are most of the work beyond 1D."""
        if problem.deformation or solves_by_convolution(problem):
            return 1
        scalars = len(problem.scalar_inputs)
        scalars_fix_matrix = has_constant_jacobian(problem) and not problem.coefficients
        other_inputs_vary = scalars < len(problem.random)
        if not (scalars_fix_matrix and other_inputs_vary and len(problem.domain.axes) > 1):
            return 1
        if scalars <= defaults.FEW_SCALAR_INPUTS:
            return defaults.GROUP_SIZE_FEW_SCALARS
        return defaults.GROUP_SIZE_MANY_SCALARS

    def safety_factor(self, problem: Problem) -> float:
        """Allow for an error that falls only like h, as at a corner or a jump inside a cell."""
        return defaults.SAFETY_FACTOR

    def check_solution(self, inputs: Inputs, values: np.ndarray, times: np.ndarray) -> None:
        """Refuse a solution that makes a conductivity, or the base of a root, negative."""
        shape, domain = values.shape[3:], inputs.problem.domain
        for rows in inputs.by_shape():
            assembler = Assembler(inputs[rows], shape)
            snapshots = _snapshot_evaluators(assembler, values[rows], times)
            if not domain.steady:
                initial = _as_state(inputs[rows].initial(shape))
                snapshots.insert(0, assembler.interior_evaluator(initial, domain.time.low))
            check_signs(inputs.problem, snapshots, assembler.dofs.quadratures[INTERIOR].weights)

    def unresolved_error(self, inputs: Inputs, values: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Return the relative error from a coefficient's peaks or jumps between the points."""
        problem, factor = inputs.problem, self.safety_factor(inputs.problem)
        with np.errstate(all="ignore"):
            misplaced = cut_cell_error(inputs, values.shape[3:])
        # The start is left out, since no mesh has points within a jump of the initial value.
        later = problem.domain.steady | (times > problem.domain.time.low)
        if not spatial_bands(problem) or not later.any():
            return factor * misplaced
        worst = np.empty(inputs.count)
        for rows in inputs.by_shape():
            assembler = Assembler(inputs[rows], values.shape[3:])
            snapshots = _snapshot_evaluators(assembler, values[rows][:, later], times[later])
            with np.errstate(all="ignore"):
                worst[rows] = np.max([unresolved_fraction(problem, s) for s in snapshots], axis=0)
        return np.asarray(factor * (misplaced + worst))

    def advance(
        self,
        inputs: Inputs,
        initial: np.ndarray,
        segments: list[TimeSegment],
        control: StepControl | None,
    ) -> Iterator[SegmentResult]:
        """Integrate over each segment in turn. A steady problem yields its one state.

        For a steady problem, `initial` is a first guess, unless it is zero.
        """

        def as_fields(state: np.ndarray) -> np.ndarray:
            return state.reshape(len(state), -1, initial.shape[1]).mT.reshape(initial.shape)

        shape = initial.shape[2:]
        check_fits_memory(inputs.problem, shape)
        if inputs.problem.domain.steady:
            with np.errstate(all="ignore"):
                state, response = _steady_states(inputs, shape, control, _as_state(initial))
            never = np.full(inputs.count, np.inf)
            yield SegmentResult(as_fields(state), never, segments[0].steps, response)
            return
        if solves_by_convolution(inputs.problem):
            states = convolved_states(inputs, shape, _as_state(initial), segments, control)
            for segment, state in zip(segments, states, strict=True):
                lost_at = np.where((np.abs(state) < 1e150).all(axis=1), np.inf, segment.stop)
                yield SegmentResult(as_fields(state), lost_at, 0)
            return
        with np.errstate(all="ignore"):
            integrator = AdaptiveIntegrator(Assembler(inputs, shape), _as_state(initial), control)
        start = None
        if (is_algebraic := integrator.stepper.is_algebraic).any():
            start = initial.copy()
            start[:, is_algebraic] = as_fields(integrator.state)[:, is_algebraic]
        for segment in segments:
            work_before = integrator.stepper.work
            with np.errstate(all="ignore"):
                for part in _graded_to_knots(segment, inputs, control):
                    if np.isfinite(lost_at := integrator.integrate(part)).any():
                        break
            work = integrator.stepper.work - work_before
            yield SegmentResult(as_fields(integrator.state), lost_at, work, start=start)


FEM = _FEMScheme()
