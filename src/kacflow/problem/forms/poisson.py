"""The equations that can be solved in many dimensions: diffusivity·Δu + source(x, u) = 0."""

from dataclasses import dataclass
from functools import lru_cache

from sympy import Derivative, Expr

from kacflow.errors import InputError
from kacflow.problem.forms.strong import residual
from kacflow.problem.language.symbolic import ONE, ZERO, FracLaplace, affine_parts, level_sets_in
from kacflow.problem.problem import Problem


@dataclass(frozen=True)
class PoissonForm:
    """Δu + source = 0, with a value held on every side."""

    source: Expr
    dirichlet_value: Expr


def reject_hypercube(problem: Problem) -> None:
    if problem.domain.is_hypercube:
        raise InputError("With domain.dimensions, only the method sampled-dimensions applies.")


@lru_cache(maxsize=8)
def poisson_form(problem: Problem) -> PoissonForm:
    if not problem.domain.is_hypercube:
        raise InputError("It is for a domain with dimensions.")
    if (
        len(problem.fields) > 1
        or problem.random
        or problem.unknowns
        or problem.observations
        or problem.outputs
    ):
        raise InputError(
            "With domain.dimensions, there is one field, with nothing random or unknown, and no "
            "outputs."
        )
    unknown = problem.field_function(problem.fields[0])
    total = residual(problem.equations[0])
    parts = (
        affine_parts(total, lambda quantity: isinstance(quantity, Derivative | FracLaplace)) or {}
    )
    rest, weights = parts.pop(ONE, ZERO), set(parts.values())
    second = {
        q.variables[0]
        for q in parts
        if q.is_Derivative and q.expr == unknown and q.variables == q.variables[:1] * 2
    }
    if (
        not len(parts) == len(second) == len(problem.domain.axes)
        or len(weights) > 1
        or not min(weights).is_Number
        or level_sets_in(rest)
    ):
        raise InputError(
            f"With domain.dimensions, the equation must be k*laplace({problem.fields[0]}) = f, "
            "with a "
            "constant k, and an f that has no derivative of the field and no jump."
        )
    walls = [equation for equations in problem.boundary.values() for equation in equations]
    held = affine_parts(residual(walls[0]), lambda quantity: True) if len(walls) == 1 else None
    if held is None or set(held) - {ONE} != {unknown}:
        raise InputError(
            "With domain.dimensions, [boundary] must hold one value on the whole outline."
        )
    return PoissonForm(rest / min(weights), -held.get(ONE, ZERO) / held[unknown])
