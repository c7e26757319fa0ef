"""A problem with hidden fields, which lower its order, and the way back to what the user stated."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, TypeVar

from kacflow.problem.problem import Problem

_Value = TypeVar("_Value")


class LoweredProblem(Problem):
    """A problem as the solvers and operators take it. `forms.lowering.lowered` makes one.

    The hidden fields follow the user's in `fields`, and each field's equation has its index.
    `document` is the user's, so `with_changes` returns a problem with no hidden fields.

    Attributes:
        stated: The user's problem.
        rates: The hidden field that is each field's time derivative, by that field.
        moments: Likewise, the one that is its Laplacian.
    """

    def __init__(
        self, stated: Problem, rates: dict[str, str], moments: dict[str, str], **replaced: Any
    ) -> None:
        for name, value in (vars(stated) | replaced).items():
            if not isinstance(getattr(Problem, name, None), cached_property):
                setattr(self, name, value)
        self.stated, self.rates, self.moments = stated, rates, moments


def as_stated(problem: Problem) -> Problem:
    """Return the problem as the user stated it."""
    return problem.stated if isinstance(problem, LoweredProblem) else problem


def hidden_fields(problem: Problem) -> tuple[str, ...]:
    """Return the names of the fields that no result shows."""
    return problem.fields[len(as_stated(problem).fields) :]


def moment_fields(problem: Problem) -> dict[int, int]:
    """Return the index of each hidden Laplacian, by that of its field."""
    moments = problem.moments if isinstance(problem, LoweredProblem) else {}
    return {problem.fields.index(f): problem.fields.index(m) for f, m in moments.items()}


def without_hidden(problem: Problem, by_name: Mapping[str, _Value]) -> dict[str, _Value]:
    """Return the entries that are not those of a hidden field."""
    return {name: each for name, each in by_name.items() if name not in hidden_fields(problem)}
