"""Reductions over regions and pieces of the boundary, and the values of those with no field."""

import re
from dataclasses import dataclass

import sympy
from sympy import Expr

from kacflow.errors import InputError, suggest
from kacflow.problem.domain import Domain
from kacflow.problem.extents import Extent
from kacflow.problem.language.symbolic import (
    ONE,
    ZERO,
    Larger,
    Maximum,
    Total,
    Where,
    names_in,
    piece_label,
    region_label,
)

_MOST_TERMS = 64  # each is integrated by itself
_NOT_SEPARABLE = (
    "outside outputs, this must reduce to numbers. So time and each random or unknown number must "
    "only multiply functions of position, as in integral(P*x^2), and there can be no random "
    "function of position and no dn."
)


@dataclass(frozen=True, eq=False)
class DomainMeasures:
    """What an expression's reductions need to know of the domain."""

    domain: Domain
    conditioned: tuple[str, ...]  # the keys of `[boundary]`, which say what `rest` is

    def label(self, name: str) -> Expr:
        """Return the symbol by which a reduction names a region or a piece of the boundary."""
        domain = self.domain
        pieces = (*domain.boundary_names, "rest") if domain.has_boundary else ()
        # A file's name such as "left wall" is written left_wall.
        known = (*pieces, *domain.region_names, *domain.group_errors)
        if name not in known:
            spelt = [each for each in known if re.sub(r"\W+", "_", each) == name]
            name = spelt[0] if len(set(spelt)) == 1 else name
        if name in pieces:
            # A plane mesh's curves had their names first, and often share one with its surface.
            if name in domain.region_names and domain.part:
                raise InputError(f"'{name}' is both a region and a surface. Rename one of them.")
            return piece_label(name)
        if name in domain.region_names:
            return region_label(name)
        if name in domain.group_errors:
            raise InputError(domain.group_errors[name])
        kinds = "a region or a piece" if domain.region_names else "a piece"
        advice = suggest(name, (*domain.region_names, *pieces))
        raise InputError(f"'{name}' is not {kinds} of the boundary. {advice}")

    def evaluate(self, reduction: Expr) -> Expr:
        """Return the value of a reduction that has no field in it."""
        axes = set(self.domain.axes)
        terms = _separate(reduction.args[0], axes)
        varying = {shape: factor for shape, factor in terms.items() if shape != ONE}
        uniform = terms.get(ONE, ZERO)
        if not varying and not isinstance(reduction, Total):
            return uniform
        extent = Extent.of(self.domain, reduction, self.conditioned)
        if isinstance(reduction, Maximum):
            if len(varying) > 1:
                raise InputError(_NOT_SEPARABLE)
            ((shape, factor),) = varying.items()
            ends = (factor * sign * extent.maximum(sign * shape) for sign in (1, -1))
            return uniform + Larger(*ends)
        total = sympy.Add(*(factor * extent.integral(shape) for shape, factor in terms.items()))
        return total if isinstance(reduction, Total) else total / extent.integral(ONE)


def _separate(expression: Expr, axes: set[str]) -> dict[Expr, Expr]:
    """Write it as a sum of functions of position alone, each with a factor that is free of it."""
    names = names_in(expression)
    if not names & axes:
        return {ONE: expression}
    if names <= axes:
        return {expression: ONE}
    if isinstance(expression, sympy.Add):
        pairs = [pair for part in expression.args for pair in _separate(part, axes).items()]
    elif isinstance(expression, Where):
        condition, *branches = expression.args
        pairs = []
        for branch, place in zip(branches, (1, -1), strict=True):
            for shape, factor in _separate(branch, axes).items():
                if names_in(condition) <= axes:
                    pairs.append((Where(condition, *(shape, ZERO)[::place]), factor))
                elif not names_in(condition) & axes:
                    pairs.append((shape, Where(condition, *(factor, ZERO)[::place])))
                else:
                    raise InputError(_NOT_SEPARABLE)
    else:
        pairs = [(ONE, ONE)]
        for part in _factors(expression):
            terms = _separate(part, axes).items()
            pairs = [(a * shape, b * factor) for a, b in pairs for shape, factor in terms]
            if len(pairs) > _MOST_TERMS:
                raise InputError(_NOT_SEPARABLE)
    result: dict[Expr, Expr] = {}
    for shape, factor in pairs:
        if factor != ZERO:
            result[shape] = result.get(shape, ZERO) + factor
    return result


def _factors(expression: Expr) -> list[Expr]:
    if isinstance(expression, sympy.Mul):
        return list(expression.args)
    if isinstance(expression, sympy.Pow) and expression.exp in (2, 3, 4):
        return [expression.base] * int(expression.exp)
    raise InputError(_NOT_SEPARABLE)
