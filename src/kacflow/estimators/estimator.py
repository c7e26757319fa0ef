"""The base class of the error estimators, and the report that each returns."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Generic

import numpy as np

from kacflow.methods.context import TrainingContext
from kacflow.methods.method import Plan, Untrained
from kacflow.outputs.unbounded import UnboundedNotes
from kacflow.problem.hidden import as_stated, hidden_fields
from kacflow.problem.problem import Problem
from kacflow.training.loop import Validator


@dataclass(frozen=True, eq=False, kw_only=True)
class ErrorReport:
    """A trained surrogate, and how wrong it is.

    Each array has an entry for every field, and then for the outputs that it covers. An entry that
    is not finite has no meaning, as the relative error of a constant has none.

    Attributes:
        components: The surrogate and whatever states its error, as a run stores them.
        error: The root mean square error, in each quantity's own units.
        relative_error: That over how the quantity varies.
        max_error: The largest error seen.
        relative_l2: The error over the quantity's own size, which papers report.
        tolerance_met: Whether the problem has a tolerance, and the fields' errors meet it.
        plot_data: The values that the report's figures show.
        verified: False if too few samples were measured for the figures to be stated.
        failure: Why the surrogate is useless, if that is for more than the size of its error.
        unbounded: The outputs that have no finite value, and so no error.
        details: This estimator's further entries of `result.json`.
    """

    components: dict[str, Any]
    error: np.ndarray
    relative_error: np.ndarray
    max_error: np.ndarray
    relative_l2: np.ndarray
    tolerance_met: bool
    plot_data: object
    verified: bool = True
    failure: str | None = None
    unbounded: UnboundedNotes = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)

    def to_result(self, problem: Problem) -> dict[str, Any]:
        """Return its entries of `result.json`, but for the failure."""
        figures = {
            "error": self.error,
            "error_share": self.relative_error,
            "largest_error": self.max_error,
            "relative_l2": self.relative_l2,
        }
        unknown = dict.fromkeys(as_stated(problem).result_names)
        result: dict[str, Any] = {
            key: by_name(problem, values) if self.verified else unknown
            for key, values in figures.items()
        }
        met = self.tolerance_met and self.verified if problem.settings.tolerance else None
        result |= {"tolerance_met": met} | self.details
        for key in result.keys() & {*figures, "outputs"}:
            result[key] = {n: None if n in self.unbounded else v for n, v in result[key].items()}
        return result | ({"unbounded": self.unbounded} if self.unbounded else {})


class ErrorEstimator(ABC, Generic[Untrained]):
    """Measures one kind of surrogate's error, while it trains and afterwards.

    The job calls `make_reference_data`, `make_validator` and `estimate`, once each and in that
    order. `Untrained` is the type of `Plan.untrained` that it understands.
    """

    def __init__(self, context: TrainingContext) -> None:
        self.context = context

    def make_reference_data(self) -> None:
        """Do any work that has first call on the budget, before the method makes its plan."""

    @abstractmethod
    def make_validator(self, plan: Plan[Untrained]) -> Validator:
        """Return the validator that the training loop consults."""

    @abstractmethod
    def estimate(self, trained: Any) -> ErrorReport:
        """Measure the error of the trainer's result.

        Where the error is measured on samples, they must be ones that the validator never saw.
        Those chose the model, and so would read low.
        """


def by_name(problem: Problem, figures: Iterable[float]) -> dict[str, float | None]:
    """Name a figure for each field and then each output, as JSON can hold it."""
    return {
        name: float(figure) if np.isfinite(figure) else None
        for name, figure in zip(problem.result_names, figures, strict=False)
        if name not in hidden_fields(problem)
    }
