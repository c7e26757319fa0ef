"""The equations of a domain with `dimensions`: u_τ = tr(A·∇∇u) + F(x, τ, u, ∇u).

τ is the time that has elapsed since the data. A steady equation has zero in the place of u_τ.
"""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import sympy
from sympy import Expr

from kacflow.errors import InputError
from kacflow.problem.domain import Domain
from kacflow.problem.language import vector_calculus as calculus
from kacflow.problem.language.expressions import Equation
from kacflow.problem.language.symbolic import ONE, TIME, ZERO, Piecewise, symbol
from kacflow.problem.language.vectors import (
    FIELD,
    GRADIENT,
    OPERAND,
    PARTIAL,
    RATE,
    parts_of,
    quantities_in,
    read_leaf,
    substitute,
    uses_field,
)
from kacflow.problem.problem import Problem

ELAPSED = symbol("elapsed time")


@dataclass(frozen=True, eq=False)
class ParabolicForm:
    """A problem's equation and data, in the elapsed time.

    Attributes:
        problem: The problem that it was read from.
        second_order: The terms tr(A·∇∇u), in which A does not depend on the field.
        lower_order: F.
        initial: The field at τ = 0, or None if the problem is steady.
        boundary: The field on the hypercube's boundary, or None if the domain is unbounded.
    """

    problem: Problem
    second_order: Expr
    lower_order: Expr
    initial: Expr | None
    boundary: Expr | None

    @property
    def domain(self) -> Domain:
        """The problem's domain."""
        return self.problem.domain

    @property
    def dimensions(self) -> int:
        """The number of components of x."""
        return len(self.domain.axes)

    @cached_property
    def diffusion(self) -> Expr:
        """The matrix A."""
        return calculus.matrix_of(self.second_order, self.dimensions)

    @cached_property
    def diffusivity(self) -> Expr:
        """The diagonal of A."""
        return calculus.entries(self.diffusion, tuple(range(self.dimensions)))

    @cached_property
    def drift(self) -> Expr:
        """The vector ∂F/∂∇u."""
        by_gradient = calculus.jacobian_by(self.lower_order, GRADIENT)
        return calculus.entries(by_gradient, tuple(range(self.dimensions)))

    @cached_property
    def reaction(self) -> Expr:
        """The scalar ∂F/∂u."""
        return calculus.derivative_by(self.lower_order, FIELD)

    @cached_property
    def is_linear(self) -> bool:
        """Whether F is affine in the field and its gradient."""
        switches = self.lower_order.atoms(Piecewise)
        return not any(map(uses_field, (self.drift, self.reaction, *switches)))

    @cached_property
    def factors(self) -> tuple[Expr, list[tuple[Expr, Expr]]] | None:
        """A as diag(a) + Σ pₖqₖᵀ: the vector a, and each pair (pₖ, qₖ). None if it has a band."""
        every, matrix = tuple(range(self.dimensions)), self.diffusion
        diagonal, pairs = ZERO, []
        for part in parts_of(matrix):
            if OPERAND not in quantities_in(part):
                continue
            others = (p for p in parts_of(matrix) if OPERAND in quantities_in(p))
            column = matrix.xreplace({other: ONE if other == part else ZERO for other in others})
            if (found := read_leaf(part)) and isinstance(found.components, tuple):
                if found.components != every:
                    return None
                diagonal = column
            else:
                pairs.append((column, calculus.entries(part, every)))
        return diagonal, pairs

    def diffuse(self, scalar: Expr) -> Expr:
        """Return tr(A·∇∇f) for a function f of position."""
        hessian = calculus.jacobian(calculus.gradient(scalar, self.dimensions), self.dimensions)
        return calculus.trace(calculus.apply(self.diffusion, hessian), self.dimensions)

    @cached_property
    def negated(self) -> "ParabolicForm":
        """The same steady equation, with the sign of every term changed."""
        return replace(self, second_order=-self.second_order, lower_order=-self.lower_order)


def reject_hypercube(problem: Problem) -> None:
    """Raise `InputError` if the domain is given by `domain.dimensions`."""
    if problem.domain.is_hypercube:
        raise InputError(
            "It needs a grid, which cannot hold a domain with dimensions. Use --method paths, "
            "or --solver particles."
        )


def in_elapsed_time(expression: Expr, problem: Problem) -> Expr:
    """Write an expression in τ."""
    changes = {TIME: ELAPSED + (problem.domain.time.low or 0)}
    return substitute(expression, lambda part: changes.get(part, part))


@lru_cache(maxsize=8)
def parabolic_form(problem: Problem) -> ParabolicForm:
    """Return a problem's parabolic form. Raise `InputError` with the term that does not fit."""
    domain, (field, *_) = problem.domain, problem.fields
    if not domain.is_hypercube:
        raise InputError("It is for a domain with dimensions.")
    if problem.unknowns or problem.observations:
        raise InputError("With domain.dimensions, nothing can be unknown or observed.")
    for name, declared in problem.random.items():
        if declared.axes or name == field:
            raise InputError(
                f"{declared.location}: with domain.dimensions, only numbers under [parameters] "
                "can be random."
            )
    right_side = _right_side(problem, problem.equations[0])
    second_order, lower_order = calculus.split_second_order(right_side)
    if PARTIAL not in quantities_in(second_order):
        raise InputError(
            f"With domain.dimensions, the equation needs a term such as laplace({field})."
        )
    form = ParabolicForm(problem, second_order, lower_order, _initial(problem), _boundary(problem))
    if uses_field(form.diffusion):
        raise InputError(
            f"With domain.dimensions, the coefficients of the second derivatives cannot depend on "
            f"{field} or its gradient."
        )
    return form


def _residual(problem: Problem, equation: Equation) -> Expr:
    return in_elapsed_time(sympy.Add(*(term.value for term in equation.terms)), problem)


def _right_side(problem: Problem, equation: Equation) -> Expr:
    """Solve the equation for u_τ."""
    residual, field = _residual(problem, equation), problem.fields[0]
    if problem.domain.steady:
        return residual
    capacity = calculus.derivative_by(residual, RATE)
    if capacity == ZERO or uses_field(capacity) or _switches_on(residual, RATE):
        raise InputError(
            f"With domain.dimensions and a span of time, the equation needs {field}_t as a term, "
            f"with a coefficient that does not depend on {field}."
        )
    return -substitute(residual, lambda part: ZERO if part == RATE else part) / capacity


def _switches_on(expression: Expr, variable: Expr) -> bool:
    return any(switch.has(variable) for switch in expression.atoms(Piecewise))


def _initial(problem: Problem) -> Expr | None:
    field = problem.fields[0]
    if problem.domain.steady:
        return None
    if (field, 0) not in problem.initial_conditions:
        raise InputError(f"The equation needs the value of {field} under [initial] or [final].")
    value = in_elapsed_time(problem.initial[field], problem)
    if uses_field(value):
        raise InputError(f"The {'final' if problem.is_backward else 'initial'} value uses {field}.")
    return substitute(value, lambda part: ZERO if part == ELAPSED else part)


def _boundary(problem: Problem) -> Expr | None:
    if problem.domain.unbounded:
        return None
    conditions = [equation for equations in problem.boundary.values() for equation in equations]
    residual = _residual(problem, conditions[0]) if len(conditions) == 1 else ZERO
    factor = calculus.derivative_by(residual, FIELD)
    rest = substitute(residual, lambda part: ZERO if part == FIELD else part)
    if factor == ZERO or uses_field(factor) or uses_field(rest) or _switches_on(residual, FIELD):
        advice = "" if problem.domain.steady else ' For all of space, write unbounded = ["x"].'
        raise InputError(
            "With domain.dimensions, [boundary] must prescribe one value on the whole outline."
            + advice
        )
    return -rest / factor
