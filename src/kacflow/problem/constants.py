"""Reductions over regions and pieces of the boundary, and the values of those with no field."""

import re
from dataclasses import dataclass

import sympy
from sympy import Expr

from kacflow.errors import InputError, suggest
from kacflow.problem.domain import Domain
from kacflow.problem.language.symbolic import (
    Total,
    boundary_name_of,
    names_in,
    piece_label,
    region_label,
    region_of,
)


@dataclass(frozen=True, eq=False)
class DomainMeasures:
    """What an expression's reductions need to know of the domain."""

    domain: Domain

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
        inner, domain = reduction.args[0], self.domain
        if names_in(inner) & set(domain.axes) or domain.mesh is None:
            raise InputError("this cannot be integrated yet.")
        if not isinstance(reduction, Total):
            return inner
        if (piece := boundary_name_of(reduction)) and domain.part:
            sizes = domain.part.surface.measures[domain.part.pieces[piece]]
        elif region := region_of(reduction):
            sizes = domain.mesh.measures[domain.mesh.regions[region]]
        else:
            sizes = domain.mesh.measures
        return sympy.Float(sizes.sum()) * inner
