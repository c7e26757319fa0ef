"""One solution's error, from checks that share nothing with its training but the problem."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kacflow.defaults import estimators as defaults
from kacflow.errors import InputError, SolveError
from kacflow.estimators.solutions.classical import (
    ClassicalSolution,
    forward_problem,
    solve_classically,
)
from kacflow.estimators.solutions.correction.windows import solve_corrections
from kacflow.estimators.solutions.field_errors import FieldErrors
from kacflow.estimators.solutions.normalisation import Normalisation
from kacflow.estimators.solutions.output_errors import OutputEstimate, estimate_outputs
from kacflow.estimators.solutions.pointwise import PointwiseError
from kacflow.estimators.solutions.posterior import Posterior, fitted_values
from kacflow.methods.collocation.evidence import Hyperparameters
from kacflow.methods.collocation.null_space import undetermined_field
from kacflow.methods.collocation.outputs import SolutionOutputs
from kacflow.methods.collocation.problem import CollocationProblem
from kacflow.methods.collocation.quadrature import reduction_rule
from kacflow.models.solution import TimeWindowedSolution
from kacflow.problem.forms.properties import is_linear
from kacflow.problem.language.symbolic import reductions_in
from kacflow.spaces.points import Points
from kacflow.spaces.sampling import PointSet, sample_interior
from kacflow.training.budget import Budget


@dataclass(frozen=True, eq=False)
class APosterioriEstimate:
    """All that is reported about a trained solution's error. Each part is computed on first use.

    The checks are a defect correction, a classical solve where one applies, and a second network
    where the conditions do not settle the solution.
    """

    formulation: CollocationProblem
    model: TimeWindowedSolution
    hyperparameters: Hyperparameters
    budget: Budget
    forward: ClassicalSolution | None  # solved beforehand, where nothing is unknown
    second_model: TimeWindowedSolution | None  # trained from another start

    @cached_property
    def _pointwise(self) -> PointwiseError:
        formulation = self.formulation
        rows = [] if formulation.determined else self.hyperparameters.data_rows(formulation, None)
        local = [part for part in rows if not reductions_in(part.terms[0])]  # to keep it banded
        deadline = self.budget.deadline(defaults.NEWTON_DEADLINE_FRACTION)
        corrections = solve_corrections(
            formulation, self.model, local, self.budget.work_budget, deadline
        )
        return PointwiseError(
            formulation, self.model, corrections, self.second_model, self.sample_points
        )

    @cached_property
    def posterior(self) -> Posterior | None:
        """The misfits and the unknowns' intervals. None if the problem has no observations."""
        if not self.formulation.problem.observations:
            return None
        return Posterior.linearise(self._pointwise, self.hyperparameters)

    @cached_property
    def classical(self) -> ClassicalSolution | None:
        """A classical solve, with any unknowns at their fitted values."""
        problem = self.formulation.problem
        if not problem.unknowns or not self.formulation.determined:
            return self.forward
        values = fitted_values(self.model)
        try:
            return solve_classically(forward_problem(problem, values), self.budget)
        except (InputError, SolveError):  # the fit may have left the range in which it is sound
            return None

    @cached_property
    def _fields(self) -> FieldErrors:
        return FieldErrors(self._pointwise, self.posterior, self.classical)

    @property
    def answer(self) -> TimeWindowedSolution:
        """The network within the problem's physical limits, as users get it."""
        return self._fields.answer

    @cached_property
    def _outputs(self) -> list[OutputEstimate]:
        return estimate_outputs(self._fields)

    @cached_property
    def errors(self) -> np.ndarray:
        """The root mean square errors of the fields and then the outputs. NaN where unverified."""
        return np.append(self._fields.total, [output.error for output in self._outputs])

    @cached_property
    def normalisation(self) -> Normalisation:
        """The scales that turn `errors` into relative errors."""
        outputs = [(output.corrected, output.error) for output in self._outputs]
        return self._fields.normalisation.with_outputs(outputs)

    @property
    def output_values(self) -> list[np.ndarray]:
        """The network's values of each output, at the first few `sample_points`."""
        return [output.values for output in self._outputs]

    @cached_property
    def sample_points(self) -> PointSet:
        """Uniformly random points of the domain. There are fewer if there are many unknowns."""
        count = defaults.NORM_POINTS // (1 + len(self.model.unknown_values) // 8)
        return sample_interior(self.formulation.problem.domain, count, np.random.default_rng(2))

    @property
    def sampled_errors(self) -> tuple[np.ndarray, PointSet]:
        """Errors (points, fields) by the check that decided, up to their sign; and those points."""
        return self._fields.sampled

    def max_errors(self) -> list[tuple[float, dict[str, float]]]:
        """Return each field's largest sampled error, and the coordinates where it is."""
        errors, points = self.sampled_errors
        rows = np.nan_to_num(np.abs(errors)).argmax(axis=0)
        return [
            (abs(float(errors[row, field])), {name: float(x[row]) for name, x in points.items()})
            for field, row in enumerate(rows)
        ]

    def reference(self, points: Points, times: np.ndarray) -> np.ndarray:
        """Return the deciding check's solution (times, fields, points), at `snapshot_times`."""
        return self._fields.reference(points, times)

    def output_snapshots(self, name: str, points: Points, times: np.ndarray) -> np.ndarray:
        """Return an output that varies in space, at `snapshot_times`: (2, times, points).

        The first is the network's, and the second is the deciding check's.
        """
        problem, classical = self.formulation.problem, self._fields.deciding_solve

        def snapshots(outputs: SolutionOutputs) -> np.ndarray:
            at_times = [{}] if problem.domain.steady else [{"t": time} for time in times]
            return np.array([outputs(name, points.coordinates | when) for when in at_times])

        own, corrected = self._output_functions
        with np.errstate(all="ignore"):
            if classical and classical.output_errors is not None:
                reference = classical.output_at(name, points)[classical.rows(times)]
            else:
                reference = snapshots(corrected)
            return np.array([snapshots(own), reference])

    @cached_property
    def _output_functions(self) -> list[SolutionOutputs]:
        problem = self.formulation.problem
        rule = reduction_rule(problem, defaults.OUTPUT_NODES)
        return [SolutionOutputs(problem, u, rule) for u in (self.answer, self._pointwise.corrected)]

    @property
    def description(self) -> str:
        """The check that decided, as words that follow "Checked by"."""
        if self.second_model:
            return "a second network, trained from another start"
        if classical := self._fields.deciding_solve:
            return f"the {classical.solver} solver"
        return "a spline solve for the error that the residual drives"

    @cached_property
    def failure(self) -> str | None:
        """Why the network cannot stand as the solution, whatever the size of its stated error."""
        if reason := self._pointwise.unreliable_reason:
            return None if self.classical else f"The error cannot be verified: {reason}."
        field = self._singular_field()
        return field and (
            f"The problem is singular at the network's answer: {field} can change with no effect "
            "on the residuals, so there is no solution or more than one. Add a condition that "
            f"fixes {field}, or move the coefficients away from the critical value."
        )

    def _singular_field(self) -> str | None:
        """Return a field that a steady nonlinear problem leaves free at the corrected solution."""
        formulation, problem = self.formulation, self.formulation.problem
        if not problem.domain.steady or problem.observations or self.second_model:
            return None
        if is_linear(problem):  # which was tested before training
            return None
        (correction,), orders = self._pointwise.corrections, formulation.context.orders
        return undetermined_field(
            formulation,
            lambda points: correction.corrected_jets(points, orders),
            correction.relative_residual,
        )
