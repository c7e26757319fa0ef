"""Sorting a coupled system's conditions into values, ties and conditions on derivatives."""

from dataclasses import dataclass

import sympy
from sympy import Derivative, Expr

from kacflow.errors import InputError
from kacflow.problem.forms.conditions import prescribed_values
from kacflow.problem.forms.flux import Vector, flux_forms
from kacflow.problem.forms.matching import (
    auxiliary_fields,
    constrained_fields,
    is_first_order_wave,
    rate_fields,
)
from kacflow.problem.language.expressions import Equation
from kacflow.problem.language.symbolic import (
    ONE,
    TIME,
    ZERO,
    affine_parts,
    derivative_order,
    expand_derivatives,
    names_in,
    normal,
    partial_derivative,
    quantities,
)
from kacflow.problem.problem import Problem


@dataclass(frozen=True)
class Tie:
    """An essential condition Σ weight·field = value. The weights depend on position alone."""

    weights: Vector
    value: Expr


class StatedConditions:
    """One piece's conditions, by kind. Fields go by their indices.

    Attributes:
        normal: Its components, which are numbers on a side of the bounding box.
        dirichlet: The prescribed values.
        ties: The other essential conditions.
        pressures: The values that are given to multipliers.
        natural: The conditions with derivatives, each as an expression that is zero.
        sliding: The components of each vector whose normal part is given.
    """

    def __init__(self, problem: Problem, name: str) -> None:
        self.problem, self.name = problem, name
        self.unknowns = list(map(problem.field_function, problem.fields))
        self.constraints = constrained_fields(problem)
        self.known_normal = _known_normal(problem, name)
        self.normal = tuple(normal(a).xreplace(self.known_normal) for a in problem.domain.axes)
        fluxes = (form.flux(problem) for form in flux_forms(problem))
        self.has_flux = [any(part != 0 for part in flux) for flux in fluxes]
        self.dirichlet: dict[int, Expr] = {}
        self.ties: list[Tie] = []
        self.pressures: dict[int, Expr] = {}
        self.natural: list[Expr] = []
        self.sliding: list[list[int]] = []
        self._classify()
        self._prescribe_velocities()

    def _gradients_in(self, expression: Expr) -> set[Expr]:
        fields = set(self.problem.fields)
        return {q for q in quantities(expression) if derivative_order(q, fields, "xyz") > 0}

    def _error(self, message: str) -> InputError:
        return InputError(f"boundary.{self.name} {message}")

    def _classify(self) -> None:
        problem, fields = self.problem, set(self.problem.fields)
        prescribed = prescribed_values(problem, self.name).items()
        known = {self.unknowns[i]: value for i, value in prescribed if i not in self.constraints}
        for equation in problem.boundary[self.name]:
            written = expand_derivatives(sympy.Add(*(term.value for term in equation.terms)))
            total = written.xreplace(self.known_normal)
            if total == 0:  # the normal component of a tangential vector
                continue
            if max(derivative_order(total, fields, along) for along in ("xyz", "t")) > 1:
                raise _unreadable(equation, "it has a second derivative")
            if self._gradients_in(total):
                self.natural.append(total)
                continue
            if components := _normal_components(written, problem):
                self.sliding.append(components)
            if len(names_in(total) & fields) == 1:
                self._add_essential(equation, total)
            else:
                self._add_essential(equation, total.xreplace(known))

    def _prescribe_velocities(self) -> None:
        """Give v the rate of u's prescribed value, where u_t = v.

        The equation implies it. But the steps would then differentiate u, and lose their order.
        """
        for index, other in auxiliary_fields(self.problem).items():
            value, rate = self.dirichlet.get(index), self.unknowns[index].diff(TIME)
            field, velocity = self.problem.fields[index], self.problem.fields[other]
            if (
                value is None
                and other in self.dirichlet
                and other in rate_fields(self.problem).values()
            ):
                raise self._error(
                    f"prescribes {velocity}, and not {field}. Give its integral, as in "
                    f"{field} = 1 - cos(t) for {velocity} = sin(t)."
                )
            if value is None or other in self.dirichlet or self.has_flux[other]:
                continue
            source = flux_forms(self.problem)[other].source
            source = source.xreplace({rate: value.diff(TIME), self.unknowns[index]: value})
            parts = affine_parts(source, self.unknowns[other].__eq__) or {}
            if (weight := parts.get(self.unknowns[other], ZERO)) != 0:
                velocity = -parts.get(ONE, ZERO) / weight
                if not quantities(velocity):  # an input that is a function of time has no rate
                    self.dirichlet[other] = velocity

    def _add_essential(self, equation: Equation, total: Expr) -> None:
        problem = self.problem
        used = [index for index, field in enumerate(problem.fields) if field in names_in(total)]
        used = [index for index in used if index in self.constraints][:1] or used
        parts = affine_parts(total, [self.unknowns[index] for index in used].__contains__)
        if not used or not parts or any(TIME in d.variables for d in total.atoms(Derivative)):
            raise _unreadable(
                equation, "with no derivative in space, it must be linear in the fields' values"
            )
        weights, value = tuple(parts.get(u, ZERO) for u in self.unknowns), -parts.get(ONE, ZERO)
        if len(used) == 1:
            values = self.pressures if used[0] in self.constraints else self.dirichlet
            if used[0] in values:
                raise self._error(f"has two conditions for {problem.fields[used[0]]}.")
            values[used[0]] = value / weights[used[0]]
            return
        position = {*problem.domain.axes, *(normal(axis).name for axis in problem.domain.axes)}
        if names_in(sympy.Tuple(*weights)) - position:
            raise _unreadable(equation, "the factors on its fields may depend only on position")
        if not (all(self.has_flux[index] for index in used) or is_first_order_wave(problem)):
            raise _unreadable(equation, "it ties a field that has no flux to another")
        self.ties.append(Tie(weights, value))

    def _essential_rows(self) -> list[Vector]:
        count = len(self.unknowns)
        units = [tuple(ONE if j == i else ZERO for j in range(count)) for i in self.dirichlet]
        return [*units, *(tie.weights for tie in self.ties)]


def _unreadable(equation: Equation, reason: str) -> InputError:
    source = equation.source
    return InputError(f"{source.location}: '{source.text}' cannot be imposed: {reason}.")


def _normal_components(condition: Expr, problem: Problem) -> list[int]:
    """Return the fields that the normal multiplies, as in dot([u, v], normal) = 0."""
    normals = set(map(normal, problem.domain.axes))
    slopes = (partial_derivative(condition, problem.field_function(f)) for f in problem.fields)
    return [index for index, slope in enumerate(slopes) if slope.free_symbols & normals]


def _known_normal(problem: Problem, name: str) -> dict[Expr, Expr]:
    """Return the normal's components on a side of the bounding box, or else none."""
    domain, (axis, _, end) = problem.domain, name.partition("_")
    is_side = axis in domain.axes and end in ("min", "max") and name not in domain.parts
    if not is_side or domain.mesh is not None:
        return {}
    sign = ONE if end == "max" else -ONE
    return {normal(a): sign if a == axis else ZERO for a in domain.axes}
