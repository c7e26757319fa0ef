"""Closed forms that change a function's normal derivative on one wall, and on no other.

A wall is one side of a box, or one straight edge or arc. Its shape function ψ is zero on the whole
boundary. Its inward derivative is 1 on that wall, and 0 on the other walls with a flux condition.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass

import sympy
from sympy import Expr

from kacflow.defaults import collocation as defaults
from kacflow.methods.collocation.problem import CollocationProblem
from kacflow.methods.collocation.trial.distances import curve_distances
from kacflow.problem.language.symbolic import ONE, normal, symbol

# Added to a squared relative distance, so that its reciprocal is finite on the wall. So is its
# square, in float32, which a gradient needs.
_TINY = 1e-18


@dataclass(frozen=True, eq=False)
class Wall:
    """A smooth piece of the boundary, with closed forms that hold throughout the domain.

    Attributes:
        key: Its key in [boundary].
        distance: From its whole line, plane or circle, to first order. It is positive inside.
        squared: The square of the distance from the piece itself, over that of the domain's size.
        normals: The outward normal's components, by their symbols.
        side: For a side of a box, its coordinate's value there. Otherwise it is empty.
    """

    key: str
    distance: Expr
    squared: Expr
    normals: dict[Expr, Expr]
    side: dict[Expr, Expr]


# Walls whose conditions are mended at once, each with its shape function.
Stage = dict[Wall, Expr]


def find_walls(formulation: CollocationProblem, keys: Collection[str]) -> list[Wall]:
    """Return the walls under these keys of [boundary].

    Raises:
        InputError: If one is not a side of a box, a straight edge or an arc.
    """
    domain = formulation.problem.domain
    size, walls = max(domain.lengths), []

    def add(key: str, distance: Expr, squared: Expr, side: dict[Expr, Expr]) -> None:
        normals = {normal(axis): -distance.diff(symbol(axis)) for axis in domain.axes}
        walls.append(Wall(key, distance, squared + _TINY, normals, side))

    for key in keys:
        if not domain.is_box or domain.parts:
            for distance, squared in curve_distances(
                formulation.problem, formulation.boundary, key
            ):
                add(key, size * distance, squared, {})
            continue
        for axis, span in domain.intervals.items():
            for sign, end in ((-1, span.low), (1, span.high)):
                if (formulation.boundary[key][normal(axis).name] == sign).any():
                    distance = sign * (end - symbol(axis))
                    add(key, distance, (distance / size) ** 2, {symbol(axis): sympy.Float(end)})
    return walls


def side_stages(formulation: CollocationProblem, walls: list[Wall]) -> list[Stage]:
    """Return a stage for each axis of a box, with Hermite's polynomials as shape functions.

    They are smooth. Each stage keeps what the earlier ones did if the data agree at the corners.
    """
    stages = []
    for axis, span in formulation.problem.domain.intervals.items():
        ends = [wall for wall in walls if symbol(axis) in wall.side]
        stages.append({w: w.distance * (1 - w.distance / span.length) ** len(ends) for w in ends})
    return [stage for stage in stages if stage]


def blended_stage(walls: list[Wall], held: Expr | None = None) -> Stage:
    """Return one stage for any shape, which weighs each wall by its inverse squared distance.

    This is Rvachev's transfinite interpolation. At a corner the weights depend on the direction.
    `held` is the relative distance from the parts with a prescribed value, if there are any.
    """
    rest = defaults.WALL_REACH**-2 if held is None else 1 / (held**2 + _TINY)
    return {
        wall: wall.distance
        / (1 + wall.squared * sympy.Add(rest, *(1 / w.squared for w in walls if w is not wall)))
        for wall in walls
    }


def corner_singularity(
    formulation: CollocationProblem, wall: Wall, held: Wall, transfer: Expr
) -> Expr:
    """Return Im(z·log z)·2/π about the corner between two sides of a box, cut off at the far sides.

    It is harmonic at the corner and zero on the side `held`, yet on `wall` it has ∂u/∂n +
    transfer·u = -1 right up to the corner. A solution has this term if its data disagree there.
    """
    intervals = formulation.problem.domain.intervals
    width, height = (intervals[next(iter(each.side)).name].length for each in (wall, held))
    across, along = wall.distance, held.distance + 1e-12 * height
    angle = math.pi / 2 - sympy.atan(across / along)
    harmonic = along * sympy.log((across**2 + along**2) / height**2) / 2 + across * angle
    cut_off = (1 + transfer * across) * (1 - (across / width) ** 2) * (1 - held.distance / height)
    return 2 / math.pi * cut_off * harmonic


def bubbles(formulation: CollocationProblem, walls: list[Wall]) -> list[Expr]:
    """Return functions, up to about 1, whose product vanishes with its gradient on every wall.

    A box has one for each axis, and another shape has one in all.
    """
    if not walls[0].side:
        return [1 / sympy.Add(ONE, *(defaults.WALL_REACH**2 / wall.squared for wall in walls))]
    lengths = {symbol(a): span.length for a, span in formulation.problem.domain.intervals.items()}
    return [
        sympy.Mul(*((len(stage) * w.distance / lengths[next(iter(w.side))]) ** 2 for w in stage))
        for stage in side_stages(formulation, walls)
    ]
