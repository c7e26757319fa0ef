"""Refusing a steady problem in which one of several separate bodies has no solution."""

from collections.abc import Iterable, Mapping

import numpy as np
import sympy
from sympy import Expr

from kacflow.errors import InputError
from kacflow.geometry.base import COORDINATE_RTOL
from kacflow.geometry.mesh import Mesh
from kacflow.geometry.mesh_checks import describe_point
from kacflow.problem.domain import Domain
from kacflow.problem.language.expressions import Equation


def check_bodies_held(
    domain: Domain,
    fields: Mapping[str, Expr],
    equations: Iterable[Equation],
    boundary: Mapping[str, Iterable[Equation]],
) -> None:
    """Raise `InputError` if conditions fix a field's level on some bodies, and not on another."""
    mesh = domain.mesh
    if mesh is None or not domain.steady or not mesh.bodies.any():
        return
    bodies = mesh.bodies[mesh.cell_and_side(mesh.boundary_facets)[0]]
    under = _facets_under(domain, mesh, boundary)
    for name, field in fields.items():
        keys = [key for key, conditions in boundary.items() if _fix_level(conditions, field)]
        if keys and not _fix_level(equations, field):
            held = bodies[np.any([under[key] for key in keys], axis=0)]
            for body in np.setdiff1d(bodies, held):
                raise InputError(
                    f"The body {_describe(mesh, body)} touches no other, and no condition on it "
                    f"fixes the steady {name}. Join it to the rest, give it such a condition, or "
                    "remove it."
                )


def _fix_level(equations: Iterable[Equation], field: Expr) -> bool:
    """Return whether they depend on the value of a field that is the same everywhere."""
    level = sympy.Dummy()
    terms = (term.value for equation in equations for term in equation.terms)
    return any(term.xreplace({field: level}).doit().has(level) for term in terms)


def _facets_under(domain: Domain, mesh: Mesh, keys: Iterable[str]) -> dict[str, np.ndarray]:
    """Return a mask of the boundary's facets for each key of `[boundary]`."""
    surface = mesh.facet_mesh(mesh.boundary_facets)
    if domain.part:
        pieces = domain.part.pieces
    else:
        centres = surface.map(surface.element.centre)[:, 0]
        pieces = domain.geometry.boundary_masks(centres, COORDINATE_RTOL)[1]
    nowhere = np.zeros(len(surface.cells), bool)
    masks = {key: pieces.get(key, nowhere) for key in keys if key != "rest"}
    rest = ~np.any([nowhere, *masks.values()], axis=0)
    # In a plane, a part may end within a facet, so it could be on any body.
    return masks | {"rest": rest} | {key: ~nowhere for key in domain.parts if key not in pieces}


def _describe(mesh: Mesh, body: int) -> str:
    is_own = mesh.bodies == body
    place = f"at {describe_point(mesh.points[mesh.corners[is_own]].mean(axis=(0, 1)))}"
    names = [name for name, cells in mesh.regions.items() if is_own[cells].any()]
    return f"'{min(names, key=lambda name: len(mesh.regions[name]))}', {place}," if names else place
