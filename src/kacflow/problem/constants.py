"""Reductions over regions and pieces of the boundary, and the values of those with no field."""

import re
from dataclasses import dataclass

import sympy
from sympy import Expr

from kacflow.errors import InputError, suggest
from kacflow.problem.domain import Domain
from kacflow.problem.extents import Extent
from kacflow.problem.language.products import ProductSplitter
from kacflow.problem.language.symbolic import (
    ONE,
    Larger,
    Maximum,
    Total,
    names_in,
    normal,
    piece_label,
    region_label,
)
from kacflow.problem.moving_extents import MovingExtent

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
        name = name if name in known else domain.names.axis_of(name)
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
        advice = suggest(name, (*domain.region_names, *map(domain.names.name_of, pieces)))
        raise InputError(f"'{name}' is not {kinds} of the boundary. {advice}")

    def evaluate(self, reduction: Expr) -> Expr:
        """Return the value of a reduction that has no field in it."""
        inner, axes = reduction.args[0], set(self.domain.axes)
        if deformation := self.domain.deformation:
            axes.update(deformation.names)  # a function of them is integrated on each shape
        others = names_in(inner) - axes - {normal(axis).name for axis in axes}
        if (products := ProductSplitter(axes, others)(inner)) is None:
            raise InputError(_NOT_SEPARABLE)
        terms = [(weight, shape) for (weight, _), shape in products.items()]
        fixed = Extent.of(self.domain, reduction, self.conditioned)
        extent = MovingExtent(fixed, deformation) if deformation else fixed
        if isinstance(reduction, Maximum):
            return _largest(terms, extent)
        total = sympy.Add(*(weight * _integral(shape, extent) for weight, shape in terms))
        return total if isinstance(reduction, Total) else total / extent.integral(ONE)


def _integral(shape: Expr, extent: Extent | MovingExtent) -> Expr:
    return shape * extent.integral(ONE) if shape.is_Number else extent.integral(shape)


def _largest(terms: list[tuple[Expr, Expr]], extent: Extent | MovingExtent) -> Expr:
    """Return the maximum of a sum of weights times shapes, of which only one may vary."""
    varying = [(weight, shape) for weight, shape in terms if not shape.is_Number]
    if len(varying) > 1:
        raise InputError(_NOT_SEPARABLE)
    total = sympy.Add(*(weight * shape for weight, shape in terms if shape.is_Number))
    for weight, shape in varying:
        total += Larger(*(weight * sign * extent.maximum(sign * shape) for sign in (1, -1)))
    return total
