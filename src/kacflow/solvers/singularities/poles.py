"""The outputs that are unbounded because they read a field at a point or a line source.

The growth there is known: the field goes as -log r with two directions across the source, and as
1/r with three. An operand is tried with ever larger values of the field and its gradient, so no
mesh need resolve the source.
"""

from collections.abc import Iterator
from itertools import product

import numpy as np
import sympy
from sympy import Expr

from kacflow.defaults import sources as defaults
from kacflow.outputs.quadrature import quadrature_for, rule_at_points
from kacflow.outputs.snapshots import Snapshots
from kacflow.outputs.unbounded import Singularity
from kacflow.problem.evaluate import Evaluator
from kacflow.problem.forms.weak import weak_forms
from kacflow.problem.language.symbolic import (
    At,
    Maximum,
    boundary_name_of,
    mask_reductions,
    names_in,
    normal,
    partial_derivative,
    reductions_in,
    region_of,
    symbol,
)
from kacflow.problem.problem import Problem
from kacflow.problem.sources import Support
from kacflow.spaces.elements import FiniteElements, Quadrature
from kacflow.spaces.points import Points
from kacflow.spaces.source_rules import distinct_places, source_rule

_GAIN = 1e6  # from one trial value to the next
_MAX_ROWS = 64  # of a line's segments that are tried


def at_poles(snapshots: Snapshots, reduction: Expr, count: int) -> Singularity | None:
    """Return how a reduction is unbounded at the sources, for snapshots of `count` inputs."""
    problem, signs, found = snapshots.problem, np.zeros(snapshots.count), None
    snapshots.find_reductions(reduction.args[0])
    for support in (each for each in problem.sources if each.codimension(problem.domain) > 1):
        pushes = _pushes(problem, support)
        if not names_in(reduction) & set(pushes):
            continue
        for rows, rule in _places(snapshots, support, reduction):
            own, exponents = _limits(snapshots, support, pushes, reduction, rule)
            is_new = (own != 0) & rows & (signs == 0)
            if is_new.any():
                place, snapshot = np.argwhere(is_new)[-1]
                point = tuple(float(rule.columns[axis][place, 0]) for axis in rule.axes)
                row = int(snapshot) * count // snapshots.count
                found = found or (row, point, float(exponents[place, snapshot]))
                signs += np.sign(np.sum(own * is_new, axis=0) + 0.5) * is_new.any(axis=0)
    if not problem.domain.steady:  # no source has acted yet at the start
        signs *= snapshots.numbers["t"] > problem.domain.time.low
    return found and Singularity(signs.reshape(count, -1), *found)


def _pushes(problem: Problem, support: Support) -> dict[str, Expr]:
    """Return each field that is infinite at a source, and a value that has its sign there.

    It is the one that diffuses in the source's equation, which need not be that equation's own.
    """
    pushes = {}
    for form in (each for each in weak_forms(problem) if support.region in each.sources):
        for field in (problem.fields[form.field], *problem.fields):
            trace = sympy.Add(*map(partial_derivative, form.flux, problem.gradient(field)))
            if trace != 0:
                pushes[field] = -form.sources[support.region] * trace
                break
    return pushes


def _places(
    snapshots: Snapshots, support: Support, reduction: Expr
) -> Iterator[tuple[np.ndarray, Quadrature]]:
    """Yield some snapshots (snapshots,), and the points of the source that a reduction reads."""
    problem, domain = snapshots.problem, snapshots.problem.domain
    elements, size = snapshots.discretisation.elements(snapshots.shape), max(domain.lengths)
    names = set().union(*map(names_in, support.levels)) - set(domain.axes)
    names.update(problem.deformation.names if problem.deformation else ())
    numbers = {name: snapshots.numbers[name] for name in sorted(names)}
    for known, rows in distinct_places(numbers, snapshots.count):
        own = elements
        if problem.deformation:
            moved = problem.deformation.moved(elements.mesh, known)
            own = FiniteElements(domain, moved, elements.order, elements.cell_nodes)
        if isinstance(reduction, At):
            points = np.array([reduction.args[1:]], float)
            points = points[_is_on(support, domain.axes, known, points[0], size)]
            piece = support.piece and source_rule(problem, support, own, known)
            if piece and len(points) and own.mesh.locate(points).cells[0] not in _around(piece):
                continue
        elif rule := source_rule(problem, support, own, known):
            rule = rule[:: 1 + len(rule.cells) // _MAX_ROWS]
            if region := region_of(reduction):
                rule = rule[own.in_region(region)[rule.cells]]
            points = rule.middles
            if boundary_name_of(reduction):
                wall = quadrature_for(reduction, problem, elements)[0]
                facets = wall.cells * len(elements.element.facet_corners) + wall.sides
                near = own.mesh.facet_mesh(facets).cells_near(points, defaults.ON_SOURCE * size)
                points = points[np.unique(near.rows)]
        else:
            continue
        if len(points):
            if domain.has_symmetry_axis:  # where the strength is divided by the radius
                points[:, 0] = np.maximum(points[:, 0], defaults.SHIFT * size)
            yield rows, rule_at_points(Points.from_array(domain, points), elements)


def _around(rule: Quadrature) -> np.ndarray:
    """Return the cells that share a corner with any of a rule's."""
    corners = rule.mesh.corners
    return np.flatnonzero(np.isin(corners, corners[rule.cells]).any(axis=1))


def _is_on(
    support: Support, axes: tuple[str, ...], known: dict[str, float], point: np.ndarray, size: float
) -> np.ndarray:
    """Return (1,): whether a point is on the zeros of every level."""
    evaluate = Evaluator(known | dict(zip(axes, point, strict=True)))
    slopes = ([evaluate(level.diff(symbol(axis))) for axis in axes] for level in support.levels)
    allowed = [defaults.ON_SOURCE * size * np.linalg.norm(each) for each in slopes]
    return np.all(np.abs(list(map(evaluate, support.levels))) <= allowed, keepdims=True)


def _limits(
    snapshots: Snapshots,
    support: Support,
    pushes: dict[str, Expr],
    reduction: Expr,
    rule: Quadrature,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sign of the operand's infinite limit or 0, and its exponent: (points, snapshots).

    The gradient is tried from each side, since a maximum needs only one.
    """
    problem, domain, operand = snapshots.problem, snapshots.problem.domain, reduction.args[0]
    axes, across = domain.axes, support.codimension(domain)
    outward = {normal(axis): sympy.Float(len(axes) ** -0.5) for axis in axes}  # any will do
    changes = {}
    for field, push in pushes.items():
        size = 1e-300 + float(np.abs(snapshots.functions[field]).mean())
        changes[problem.field_function(field)] = size * sympy.sign(push, evaluate=False)
    has_slope = mask_reductions(operand).has(sympy.Derivative)
    signs, exponents = [], []
    for axis, side in product(axes, (1, -1)) if has_slope else [(axes[0], 0)]:
        values = []
        for gain in (1.0, _GAIN, _GAIN**2):
            moved = {part: part for part in reductions_in(operand)}
            for unknown, change in changes.items():
                slopes = problem.gradient(unknown.name)
                moved |= {unknown: unknown + gain * change} | {each: each for each in slopes}
                moved[slopes[axes.index(axis)]] += side * gain * change / domain.lengths[0]
            values.append(snapshots.values_on(rule, operand.xreplace(moved).xreplace(outward)))
        first, second = np.diff(values, axis=0)
        is_growing = ((np.abs(second) > np.abs(first) / 2) & (first != 0)) | np.isinf(values[1])
        signs.append(np.where(is_growing, np.sign(first), 0))
        power = np.nan_to_num(np.log(np.abs(second / first)) / np.log(_GAIN), posinf=0).clip(0)
        exponents.append(power * (across - 2 + has_slope))
    highest, lowest, exponent = np.max(signs, 0), np.min(signs, 0), np.max(exponents, 0)
    if isinstance(reduction, Maximum):
        return highest.clip(0), exponent
    if isinstance(reduction, At):
        return np.where(highest > 0, highest, lowest), exponent
    # An integral is finite if the two sides cancel, or if the measure shrinks faster.
    diverges = exponent > across - bool(boundary_name_of(reduction)) - 0.01
    return np.sign(highest + lowest) * diverges, exponent
