"""Recognising what a boundary condition says: a value that is held, or a flux."""

from dataclasses import dataclass
from functools import lru_cache

import sympy
from sympy import Derivative, Expr

from kacflow.errors import InputError
from kacflow.problem.expressions import Equation
from kacflow.problem.problem import Problem
from kacflow.problem.symbolic import ONE, TIME, ZERO, affine_parts, names_in, normal, order


@dataclass(frozen=True)
class Held:
    """A Dirichlet condition."""

    value: Expr


@dataclass(frozen=True)
class Flux:
    """direction·∇u + rest = 0: a Neumann or Robin condition, or a radiating wall."""

    direction: tuple[Expr, ...]
    rest: Expr

    def outward_slope(self, axes: tuple[str, ...]) -> Expr:
        along = sympy.Add(*(a * normal(axis) for a, axis in zip(self.direction, axes, strict=True)))
        return -self.rest / along


Condition = Held | Flux | None


@lru_cache(maxsize=32)
def conditions(problem: Problem) -> dict[str, tuple[Condition, ...]]:
    """For each named piece of boundary, each field's condition. None where it has none."""
    result = {}
    for name, equations in problem.boundary.items():
        by_field: dict[str, Condition] = {}
        for equation in equations:
            field, condition = _recognise(equation, problem)
            if field in by_field:
                raise InputError(f"boundary.{name} has two conditions for {field}.")
            by_field[field] = condition
        result[name] = tuple(map(by_field.get, problem.fields))
    return result


def _recognise(equation: Equation, problem: Problem) -> tuple[str, Held | Flux]:
    total = sympy.Add(*(term.value for term in equation.terms))
    place = equation.source.place
    sloped = [field for field in problem.fields if order(total, {field}) > 0]
    used = sloped or [field for field in problem.fields if field in names_in(total)]
    if len(used) == 1 and not any(TIME in d.variables for d in total.atoms(Derivative)):
        (field,) = used
        chosen = problem.gradient(field) if sloped else (problem.unknown(field),)
        parts = affine_parts(total, chosen.__contains__) or {}
        rest = parts.get(ONE, ZERO)
        weights = tuple(parts.get(part, ZERO) for part in chosen)
        if parts and sloped and max(order(part, {field}) for part in parts.values()) <= 0:
            return field, Flux(weights, rest)
        if parts and not sloped and weights != (ZERO,):
            return field, Held(-rest / weights[0])
    field = problem.fields[0]
    raise InputError(
        f"{place}: '{equation.source.text}' must give one field's value, as in {field} = 0, or "
        f"its normal derivative, as in dn({field}) = h*(20 - {field})."
    )
