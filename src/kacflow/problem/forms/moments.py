"""A hidden field for a Laplacian, which turns a fourth derivative into a second one.

With m = laplace(u), the second derivative of u along one axis is m less the rest of the Laplacian.
Putting that in everywhere leaves no high derivative of u, if they came from laplace(laplace(u)).
"""

from dataclasses import replace

import numpy as np
import sympy
from sympy import Derivative, Expr

from kacflow.problem.forms.conditions import prescribed_values
from kacflow.problem.forms.probes import Probes
from kacflow.problem.language.expressions import Equation, Term
from kacflow.problem.language.symbolic import (
    ONE,
    TIME,
    ZERO,
    affine_parts,
    derivative_order,
    expand_derivatives,
    jumps_along,
    partial_derivative,
    quantities,
    symbol,
)
from kacflow.problem.problem import Problem

# A sum cancels if it is below this fraction of its parts.
_CANCELLATION = 1e-10


def has_fourth_derivative(field: str, problem: Problem) -> bool:
    """Return whether the highest derivative in space that the equations take of it is that."""
    terms = (term.value for equation in problem.equations for term in equation.terms)
    parts = (part for term in terms for part in term.atoms(Derivative))
    return max((derivative_order(part, {field}, "xyz") for part in parts), default=0) == 4


class Moment:
    """Rewrites a problem's expressions through one field's hidden Laplacian.

    Attributes:
        function: The hidden field.
        laplacian: That of the field.
        stiffness: The hidden field over that. It is a factor that jumps, so that their product
            does not, and otherwise 1.
    """

    def __init__(self, problem: Problem, field: str) -> None:
        self.problem, self.field = problem, field
        self.unknown = problem.field_function(field)
        self.axes = axes = list(map(symbol, problem.domain.axes))
        self.laplacian = sympy.Add(*(self.unknown.diff(axis, 2) for axis in axes))
        self.laplacian += problem.domain.radial_power * self.unknown.diff(axes[0]) / axes[0]
        self.function = problem.field_function(f"laplace({field})")
        self.stiffness = self._jumping_stiffness()

    def _jumping_stiffness(self) -> Expr:
        """Return EI of diff(EI*u_xx, x, x) if it jumps, or else 1."""
        curvature = self.unknown.diff(self.axes[0], 2)
        for term in (term for equation in self.problem.equations for term in equation.terms):
            for part in sorted(term.value.atoms(Derivative), key=str):
                weight = partial_derivative(part.expr, curvature)
                is_plain = derivative_order(weight, set(self.problem.fields)) < 0
                if is_plain and any(jumps_along(weight, axis) for axis in self.axes):
                    return weight.as_coeff_Mul()[1]
        return ONE

    @property
    def initial_value(self) -> Expr:
        """What the field's initial value gives."""
        initial = {self.unknown: self.problem.initial[self.field]}
        return self.stiffness * expand_derivatives(self.laplacian, initial)

    def in_equation(self, equation: Equation) -> Equation:
        """Return an equation with the hidden field, if it has more than second derivatives."""
        if all(self._order(term.value) <= 2 for term in equation.terms):
            return equation
        high = [term for term in equation.terms if self._order(term.value) > 2]
        # The terms of u_xxxx + 2*u_xxyy + u_yyyy cancel only together.
        total = self._substituted(sympy.Add(*(term.value for term in high)), self.axes[0])
        rest = [term for term in equation.terms if term not in high]
        return replace(equation, terms=(Term(" + ".join(t.text for t in high), total), *rest))

    def in_conditions(self, name: str, conditions: tuple[Equation, ...]) -> tuple[Equation, ...]:
        """Return a piece's conditions with the hidden field.

        Along a side of a box, a prescribed value gives the derivatives along that side.
        """
        domain, (axis, _, end) = self.problem.domain, name.partition("_")
        is_side = axis in domain.axes and end in ("min", "max") and name not in domain.parts
        across = symbol(axis) if is_side else self.axes[0]
        value = prescribed_values(self.problem, name).get(self.problem.fields.index(self.field))
        along = {
            self.unknown.diff(other, 2): value.diff(other, 2)
            for other in self.axes
            if is_side and value is not None and other != across
        }

        def rewritten(condition: Equation) -> Equation:
            total = sympy.Add(*(term.value for term in condition.terms))
            if self._order(total) < 2:
                return condition
            total = self._without_cancelled(
                expand_derivatives(self._substituted(total, across)).xreplace(along)
            )
            return replace(condition, terms=(Term(condition.source.text, total),))

        return tuple(map(rewritten, conditions))

    def in_output(self, output: Expr) -> Expr:
        """Return an output through the hidden field, if that leaves it no second derivative."""
        if self._order(output) < 2:
            return output
        rewritten = self._substituted(output, self.axes[0])
        return rewritten if self._order(rewritten) < 2 else output

    def _order(self, expression: Expr) -> float:
        return derivative_order(expression, {self.field}, "xyz")

    def _substituted(self, expression: Expr, axis: Expr) -> Expr:
        """Replace each derivative that is taken twice along this axis."""
        second = self.unknown.diff(axis, 2)
        curvature = self.function / self.stiffness - (self.laplacian - second)

        def replaced(part: Expr) -> Expr:
            if isinstance(part, Derivative) and part.expr == self.unknown:
                others = list(part.variables)
                if others.count(axis) < 2:
                    return part
                others.remove(axis)
                others.remove(axis)
                return replaced(curvature.diff(*others) if others else curvature)
            if isinstance(part, Derivative) and part.expr.has(self.unknown):
                inner = self._without_cancelled(replaced(part.expr))
                for along in part.variables:
                    is_lazy = along != TIME and jumps_along(inner, along)
                    inner = Derivative(inner, along) if is_lazy else inner.diff(along)
                return inner
            is_plain = part == self.unknown or not part.has(self.unknown)
            return part if is_plain else part.func(*map(replaced, part.args))

        return self._without_cancelled(replaced(expression))

    def _without_cancelled(self, expression: Expr) -> Expr:
        """Drop the derivatives of the field whose factors sum to zero."""
        probes = Probes(self.problem)
        for part in sorted(quantities(expression), key=str):
            is_own = isinstance(part, Derivative) and part.expr == self.unknown
            if is_own and (split := affine_parts(expression, part.__eq__)):
                summands = sympy.Add.make_args(sympy.expand_mul(split.get(part, ZERO)))
                values = np.array(list(map(probes, summands)), float)
                if np.all(np.abs(values.sum(0)) <= _CANCELLATION * np.abs(values).sum(0)):
                    expression = expression.xreplace({part: ZERO})
        return expression
