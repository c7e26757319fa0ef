"""Concentrated sources: the terms of an equation or a condition that have `delta` as a factor.

Such a term is a *strength* times the deltas of one or more level-set functions. It acts on its
*support*, where all of them are zero: a point, a line or a surface.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Protocol

import numpy as np
import sympy
from sympy import Derivative, Expr

from kacflow.errors import InputError
from kacflow.problem.domain import Domain
from kacflow.problem.evaluate import Evaluator
from kacflow.problem.language.expressions import Equation, Term
from kacflow.problem.language.symbolic import (
    ZERO,
    Delta,
    Where,
    format_expr,
    names_in,
    quantities,
    symbol,
)

Levels = tuple[Expr, ...]


@dataclass(frozen=True)
class Support:
    """The common zeros of `levels`: in the domain, or on the `piece`, a key of `[boundary]`."""

    levels: Levels
    piece: str = ""

    def __str__(self) -> str:
        deltas = "*".join(format_expr(Delta(level)) for level in self.levels)
        return f"{deltas} in boundary.{self.piece}" if self.piece else deltas

    @property
    def region(self) -> str:
        """Its name among the regions of a weak form."""
        return f"source {self.levels} {self.piece}"

    @property
    def is_sheet(self) -> bool:
        """Whether it divides the domain, so that a flux jumps across it."""
        return len(self.levels) == 1 and not self.piece

    def is_fixed(self, domain: Domain) -> bool:
        """Return whether it has one place in the mesh, for every input and time."""
        is_known = all(names_in(level) <= set(domain.axes) for level in self.levels)
        return is_known and not domain.deformation

    def is_on_axis(self, domain: Domain) -> bool:
        """Return whether it lies on the axis or at the centre of a symmetry."""
        on_axis = (level.xreplace({symbol("x"): ZERO}) == 0 for level in self.levels)
        return domain.has_symmetry_axis and any(on_axis)

    def codimension(self, domain: Domain) -> int:
        """Return the number of directions across it. From 2, it is a *pole* of a field."""
        return len(self.levels) + bool(self.piece) + domain.radial_power * self.is_on_axis(domain)


class Statement(Protocol):
    """What is needed here of a `Problem`."""

    @property
    def fields(self) -> tuple[str, ...]: ...  # noqa: D102
    @property
    def domain(self) -> Domain: ...  # noqa: D102
    @property
    def equations(self) -> tuple[Equation, ...]: ...  # noqa: D102
    @property
    def boundary(self) -> Mapping[str, tuple[Equation, ...]]: ...  # noqa: D102


class _MisplacedDeltaError(ValueError):
    """A delta stands where it has no meaning. The message completes a sentence about the term."""


def without_sources(expression: Expr) -> Expr:
    """Return what an expression is away from the supports."""
    return expression.xreplace(dict.fromkeys(expression.atoms(Delta), ZERO))


def strengths(expression: Expr) -> dict[Levels, Expr]:
    """Return the factor on each product of deltas in a term, in a reproducible order."""
    parts = _split(expression)
    ordered = sorted(filter(None, parts), key=sympy.default_sort_key)
    return {levels: parts[levels] for levels in ordered if parts[levels] != 0}


def _split(expression: Expr) -> dict[Levels, Expr]:
    """Return `strengths`, with all the rest under the key ()."""
    if not expression.has(Delta):
        return {(): expression}
    if isinstance(expression, Delta):
        return {expression.args: sympy.Integer(1)}
    if isinstance(expression, Derivative):
        raise _MisplacedDeltaError(
            "differentiates delta. For a dipole or a moment, put two opposite sources close "
            "together"
        )
    if isinstance(expression, Where) and not expression.args[0].has(Delta):
        condition, (on, off) = expression.args[0], map(_split, expression.args[1:])
        return {key: Where(condition, on.get(key, ZERO), off.get(key, ZERO)) for key in on | off}
    if not isinstance(expression, sympy.Add | sympy.Mul):
        raise _MisplacedDeltaError(
            "has delta in a power, a divisor, a condition or a function, where it has no meaning. "
            "It must be a factor of the term"
        )
    parts, total = [_split(part).items() for part in expression.args], dict[Levels, Expr]()
    is_sum = isinstance(expression, sympy.Add)
    for chosen in ([item] for part in parts for item in part) if is_sum else product(*parts):
        levels = tuple(sorted(sum((key for key, _ in chosen), ()), key=sympy.default_sort_key))
        total[levels] = total.get(levels, ZERO) + sympy.Mul(*(factor for _, factor in chosen))
    return total


def _terms_with_delta(problem: Statement) -> Iterator[tuple[str, Equation, Term]]:
    for piece, stated in {"": problem.equations, **problem.boundary}.items():
        for equation in stated:
            yield from ((piece, equation, each) for each in equation.terms if each.value.has(Delta))


def supports_in(problem: Statement) -> tuple[Support, ...]:
    """Return the distinct supports of the equations and their conditions."""
    terms = _terms_with_delta(problem)
    found = (Support(levels, piece) for piece, _, term in terms for levels in strengths(term.value))
    return tuple(dict.fromkeys(found))


def check_sources(problem: Statement, others: Mapping[str, Expr]) -> None:
    """Raise `InputError` for a delta with no meaning, or for any in the `others`, by their keys."""
    for location in (name for name, value in others.items() if value.has(Delta)):
        advice = "For a value at a point, write at(e, x=...). What a source gives is its strength."
        if location.startswith(("initial", "final")):
            advice = "For a sudden release, give the narrow Gaussian into which it soon spreads."
        raise InputError(
            f"{location} has delta, which only an equation or a boundary condition can. {advice}"
        )
    for piece, equation, term in _terms_with_delta(problem):
        try:
            for levels, strength in strengths(term.value).items():
                _check_support(Support(levels, piece), problem.domain, set(problem.fields))
                _check_strength(Support(levels, piece), strength, problem.domain)
            if piece and not any(each.value.has(Derivative) for each in equation.terms):
                raise _MisplacedDeltaError(
                    "has delta in a prescribed value. Only a flux can have one"
                )
        except _MisplacedDeltaError as fault:
            location = equation.source.location
            raise InputError(f"{location}: the term '{term.text}' {fault}.") from None


def _check_support(support: Support, domain: Domain, fields: set[str]) -> None:
    if domain.is_hypercube:
        raise _MisplacedDeltaError(
            "has delta, which needs the axes x, y and z in place of dimensions"
        )
    for level in support.levels:
        names = names_in(level)
        if names & fields or any(part.args != (symbol("t"),) for part in quantities(level)):
            raise _MisplacedDeltaError(
                "has a field or a random or unknown function of place inside delta. A source's "
                "position may depend on numbers and on time"
            )
        if not names & set(domain.axes):
            advice = (
                "An impulse at one time is not supported: write a short pulse of that area, as in "
                "where(t > 1 and t < 1.001, 1000, 0)"
                if "t" in names
                else "Write delta(x - a) for a source at x = a"
            )
            raise _MisplacedDeltaError(f"has a delta of no coordinate in space. {advice}")
    if len(support.levels) + bool(support.piece) > len(domain.axes) or _are_parallel(
        support.levels, domain
    ):
        raise _MisplacedDeltaError(
            "has more deltas than directions for them to act along. Add separate sources, and "
            "multiply deltas of different coordinates, as in delta(x - a)*delta(y - b)"
        )


def _are_parallel(levels: Levels, domain: Domain) -> bool:
    slopes = sympy.Matrix([[level.diff(symbol(axis)) for axis in domain.axes] for level in levels])
    if slopes.free_symbols:
        return len(set(levels)) < len(levels)
    return bool(np.linalg.matrix_rank(np.array(slopes, float)) < len(levels))


def _check_strength(support: Support, strength: Expr, domain: Domain) -> None:
    if strength.has(Derivative):
        raise _MisplacedDeltaError(
            "multiplies delta by a derivative. A source's strength may depend on the fields' "
            "values. For a lumped mass or resistance, mark out a thin layer with where"
        )
    if not support.is_on_axis(domain):
        return
    unknown = dict.fromkeys(quantities(strength), sympy.Float(0.7))
    plain = strength.replace(Where, lambda _, first, second: first + 2 * second).xreplace(unknown)
    radii = 1e-9 * domain.intervals["x"].high * np.array([1.0, 2.0])
    values = {name: np.float64(0.3) for name in names_in(plain)} | {"x": radii}
    near, far = np.broadcast_to(Evaluator(values)(plain), 2) * radii**domain.radial_power
    if abs(near - far) > 1e-3 * abs(far):
        measure = "2*pi*x" if domain.radial_power == 1 else "4*pi*x^2"
        raise _MisplacedDeltaError(
            "is at x = 0, where the symmetry leaves no volume. For a source of total strength Q "
            f"there, write Q*delta(x)/({measure})"
        )
