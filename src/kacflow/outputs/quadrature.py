"""The points and weights of a reduction: an integral, a mean, a maximum or a point value."""

from dataclasses import replace
from functools import lru_cache

import numpy as np
from sympy import Expr

from kacflow.errors import InputError
from kacflow.geometry.mesh import left_inverse
from kacflow.numerics.peaks import PolynomialCells
from kacflow.problem.domain import Domain
from kacflow.problem.language.symbolic import (
    At,
    Maximum,
    Mean,
    boundary_name_of,
    mask_reductions,
    names_in,
    normal,
    region_of,
)
from kacflow.problem.problem import Problem
from kacflow.spaces.boundary import boundary_masks, condition_masks
from kacflow.spaces.elements import FiniteElements, Quadrature
from kacflow.spaces.points import Points, read_points
from kacflow.spaces.sampling import PointSet, stack_points, with_normals


@lru_cache(maxsize=8)
def quadrature_for(
    reduction: Expr, problem: Problem, elements: FiniteElements
) -> tuple[Quadrature, np.ndarray]:
    """Return the cells or facets that a reduction is over, and the weights of their points.

    The weights (points,) sum to the measure of the whole solid under a symmetry, or to 1 for a
    mean. Raises `InputError` if the reduction names a piece of boundary that has no facet.
    """
    if piece := boundary_name_of(reduction):
        centres = elements.boundary.centres()
        masks = boundary_masks(problem.domain, centres)[1] | condition_masks(problem, centres)[1]
        if piece not in masks or not masks[piece].any():
            raise InputError(
                f"An output names '{piece}', which matches no stretch of the boundary."
            )
        quadrature = elements.boundary[masks[piece]]
    elif region := region_of(reduction):
        quadrature = elements.interior[elements.mesh.regions[region]]
    else:
        quadrature = elements.interior
    weights = quadrature.weights.ravel() * problem.domain.solid_angle
    return quadrature, weights / weights.sum() if isinstance(reduction, Mean) else weights


@lru_cache(maxsize=8)
def cells_for(
    reduction: Expr, problem: Problem, elements: FiniteElements
) -> tuple[np.ndarray, PolynomialCells]:
    """Return the nodes of what a reduction is over, and its cells or facets in terms of them."""
    element, nodes = elements.element, elements.cell_nodes
    if boundary_name_of(reduction):
        rule = quadrature_for(reduction, problem, elements)[0]
        nodes = np.take_along_axis(rule.nodes, element.facet_nodes[rule.sides], axis=1)
        return PolynomialCells(element.facet, nodes).among(np.s_[:])
    if region := region_of(reduction):
        return PolynomialCells(element, nodes).among(elements.mesh.regions[region])
    return np.arange(elements.node_count), PolynomialCells(element, nodes)


@lru_cache(maxsize=4)
def rule_at_nodes(rule: Quadrature, elements: FiniteElements) -> Quadrature:
    """Move a rule's points to the nodes of each of its cells or facets. It has no weights.

    A derivative, or a value by region, is there taken from the row's own cell.
    """
    mesh, element, axes = elements.mesh, elements.element, rule.axes
    on_facets = len(rule.points) > len(axes)
    local = element.on_facets(element.facet.nodes) if on_facets else element.nodes[None]
    shape, is_affine = (len(rule.cells), local.shape[1]), mesh.is_affine.all()
    positions = np.empty((*shape, len(axes)))
    inverses = np.empty((shape[0], 1 if is_affine else shape[1], len(axes), len(axes)))
    for side, at in enumerate(local):
        rows = rule.sides == side
        positions[rows] = mesh.map(at, rule.cells[rows])
        inverses[rows] = left_inverse(mesh.jacobians(at[: inverses.shape[1]], rule.cells[rows]))
    points = dict(zip(axes, np.moveaxis(positions, -1, 0), strict=True))
    if on_facets:
        normals = np.einsum("fd,fpda->afp", element.facet_normals[rule.sides], inverses)
        normals = np.broadcast_to(normals / np.linalg.norm(normals, axis=0), (len(axes), *shape))
        points |= {normal(axis).name: along for axis, along in zip(axes, normals, strict=True)}
    reference = np.stack([element.tabulate(at) for at in local])
    weights = np.broadcast_to(np.nan, shape)
    return replace(
        rule, reference=reference, inverse_jacobians=inverses, weights=weights, points=points
    )


@lru_cache(maxsize=4)
def rule_at_points(points: Points, elements: FiniteElements) -> Quadrature:
    """Return a rule with one row for each point, in a cell that holds it. It has no weights."""
    mesh, element, rows = elements.mesh, elements.element, points.to_array()
    if points.mesh and points.mesh.cells is elements.cell_nodes:
        (cells, sides), local = elements.owners, element.nodes
    else:
        found = mesh.locate(rows)
        cells, sides, local = found.cells, np.arange(len(rows)), found.local
    return Quadrature(
        axes=points.domain.axes,
        node_count=elements.node_count,
        mesh=mesh,
        reference=element.tabulate(local).swapaxes(0, 1)[:, :, None],
        cells=cells,
        sides=sides,
        nodes=elements.cell_nodes[cells],
        inverse_jacobians=left_inverse(mesh.map_each(local[sides], cells)[1])[:, None],
        weights=np.full((len(rows), 1), np.nan),
        points=dict(zip(points.domain.axes, rows.T[..., None], strict=True)),
        middles=rows,
    )


def point_of(reduction: Expr, domain: Domain) -> PointSet:
    """Return the one point of `at(...)`, or raise `InputError` if it lies outside the domain."""
    coordinates = zip(domain.axes, reduction.args[1:], strict=True)
    point = {axis: np.array([float(x)]) for axis, x in coordinates}
    read_points(point, domain, scattered=True)
    return with_normals_if_needed(reduction.args[0], domain, point)


def uses_normal(expression: Expr, domain: Domain) -> bool:
    """Return whether an expression has `dn` outside its reductions, and so needs a boundary."""
    normals = {normal(axis).name for axis in domain.axes}
    return bool(names_in(mask_reductions(expression)) & normals)


def with_normals_if_needed(expression: Expr, domain: Domain, points: PointSet) -> PointSet:
    """Return the points, with the boundary's normal at each if the expression uses `dn`.

    Raises `InputError` if it does, and a point is not on the boundary.
    """
    if not uses_normal(expression, domain):
        return points
    points = with_normals(domain, points)
    if (inside := np.isnan(points[normal(domain.axes[0]).name])).any():
        point = ", ".join(f"{axis} = {points[axis][inside.argmax()]:g}" for axis in domain.axes)
        raise InputError(
            f"dn is the derivative across a boundary, and the point {point} is on none."
        )
    return points


def meshfree_quadrature(
    reduction: Expr, problem: Problem, elements: FiniteElements
) -> tuple[PointSet, np.ndarray]:
    """Return a reduction's points and weights, for a function that can be evaluated anywhere."""
    if isinstance(reduction, At):
        return point_of(reduction, problem.domain), np.ones(1)
    quadrature, weights = quadrature_for(reduction, problem, elements)
    points = {name: values.ravel() for name, values in quadrature.points.items()}
    if isinstance(reduction, Maximum) and not boundary_name_of(reduction):
        # A maximum is often on the boundary, where the cells have nodes and no quadrature points.
        nodes = elements.nodes[cells_for(reduction, problem, elements)[0]]
        listed = np.vstack([stack_points(points, problem.domain.axes), nodes])
        return dict(zip(problem.domain.axes, listed.T, strict=True)), np.ones(len(listed))
    return points, weights
