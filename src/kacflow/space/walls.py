"""Which boundary condition holds where."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import shapely
import sympy
from sympy import Expr

from kacflow.errors import InputError
from kacflow.problem.conditions import Held, conditions
from kacflow.problem.domain import Domain
from kacflow.problem.problem import Problem
from kacflow.problem.shapes import Curve
from kacflow.problem.symbolic import Step, Where, names_in, symbol
from kacflow.space.elements import Elements, Quadrature
from kacflow.space.evaluate import Evaluator
from kacflow.space.points import NEAR, Points

_ON_A_CURVE = 1e-5  # of the domain's size; a circle is held as a polygon that is closer than this


def has_axis(domain: Domain) -> bool:
    """Whether the domain reaches the radius 0, which is no wall."""
    return bool(domain.radial_power) and domain.space["x"].low == 0


def is_wall(curve: Curve, domain: Domain) -> bool:
    wraps = any(f"{a}_{end}" in curve.names for a in domain.periodic for end in ("min", "max"))
    return not wraps and not (has_axis(domain) and not curve.points[:, 0].any())


def in_part(condition: Expr, domain: Domain, evaluate: Evaluator) -> Any:
    """Whether a part's condition holds, exactly or with `==` and `<=` allowed some rounding."""
    slack = (_ON_A_CURVE * max(domain.lengths)) ** 2

    def snapped(level: Expr) -> Expr:
        steepness = sympy.Add(*(level.diff(symbol(axis)) ** 2 for axis in domain.axes))
        return Where(Step(level**2 - slack * steepness), Step(level), 0)

    lenient = condition.xreplace({step: snapped(step.args[0]) for step in condition.atoms(Step)})
    return (evaluate(condition) != 0) | (evaluate(lenient) != 0)


def pieces_at(domain: Domain, points: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """For points (points, axes): which lie on a wall, and which on each named piece."""
    on = {name: np.zeros(len(points), bool) for name in domain.wall_names}
    if domain.region is None:
        for along, (axis, span) in zip(points.T, domain.space.items(), strict=True):
            for name, end in ((f"{axis}_min", span.low), (f"{axis}_max", span.high)):
                if name in on and not (name == "x_min" and has_axis(domain)):
                    on[name] = np.abs(along - end) <= NEAR * span.length
                    on["outline"] |= on[name]
        walled = on["outline"]
    else:
        walls = [curve for curve in domain.region.curves if is_wall(curve, domain)]
        tree = shapely.STRtree([wall.line for wall in walls])
        reach = _ON_A_CURVE * max(domain.lengths)
        rows, near = tree.query(shapely.points(points), "dwithin", reach)
        walled = np.isin(np.arange(len(points)), rows)
        for name, mask in on.items():
            mask[rows[np.array([name in wall.names for wall in walls], bool)[near]]] = True
    digits = 12 - np.ceil(np.log10(np.abs([domain.origins, domain.lengths]).sum(axis=0))).astype(
        int
    )
    rounded = {a: along.round(d) for a, along, d in zip(domain.axes, points.T, digits, strict=True)}
    for name, condition in domain.parts.items():
        on[name] = walled & in_part(condition, domain, Evaluator({**rounded}))
    return walled, on


def conditions_at(problem: Problem, points: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Which points lie on a wall, and which under each key of `[boundary]`."""
    walled, on = pieces_at(problem.domain, points)
    named = {name: on[name] for name in problem.boundary if name != "rest"}
    if "rest" in problem.boundary:
        named["rest"] = walled & ~np.any([np.zeros_like(walled), *named.values()], axis=0)
    return walled, named


def lay_walls(problem: Problem, elements: Elements) -> dict[str, Quadrature]:
    """The facets under each key of `[boundary]`. Each facet of a wall must be under just one."""
    domain, centres = problem.domain, elements.boundary.centres()
    walled, named = conditions_at(problem, centres)
    pieces = pieces_at(domain, centres)[1]

    def describe(where: np.ndarray) -> str:
        row = int(np.argmax(where))
        return ", ".join(f"{a} = {x:.4g}" for a, x in zip(domain.axes, centres[row], strict=True))

    for name in domain.parts:
        if not pieces[name].any():
            raise InputError(f"domain.parts.{name} matches no stretch of the boundary.")
    for name, mask in named.items():
        if name == "x_min" and has_axis(domain):
            if any(isinstance(condition, Held) for condition in conditions(problem)[name]):
                raise InputError(
                    "boundary.x_min is the axis of symmetry, where no value can be held."
                )
        elif name != "rest" and not mask.any():
            raise InputError(f"boundary.{name} matches no stretch of the boundary.")
    count = np.sum([np.zeros(len(centres), int), *named.values()], axis=0)
    if (twice := count > 1).any():
        first, second, *_ = (name for name, mask in named.items() if mask[np.argmax(twice)])
        raise InputError(
            f"boundary.{first} and boundary.{second} both cover the wall at {describe(twice)}. "
            "Give each piece one condition; `rest` stands for all that is not named."
        )
    if (bare := walled & (count == 0)).any():
        names = sorted(
            (n for n in pieces if pieces[n][np.argmax(bare)]), key=lambda n: pieces[n].sum()
        )
        raise InputError(
            f"The boundary has no condition on {names[0] if names else 'the wall'} (at "
            f"{describe(bare)}). Name it or `rest` under [boundary], or list the axis as periodic."
        )
    return {name: elements.boundary[mask] for name, mask in named.items() if mask.any()}


@dataclass(frozen=True, eq=False)
class Pins:
    """The points, among some, at which a wall holds a field's value."""

    points: Points
    held: list[tuple[int, np.ndarray, Expr]]  # a field, indices into the points, and the value

    @classmethod
    def among(cls, points: Points, problem: Problem) -> "Pins":
        named = conditions_at(problem, points.listed())[1] if problem.boundary else {}
        held = [
            (field, np.flatnonzero(mask), condition.value)
            for name, mask in named.items()
            for field, condition in enumerate(conditions(problem)[name])
            if isinstance(condition, Held) and mask.any()
        ]
        return cls(points, held)

    @property
    def names(self) -> set[str]:
        return set().union(*(names_in(value) for _, _, value in self.held))

    def apply(
        self,
        values: Any,
        known: dict[str, Any],
        times: Any,
        histories: dict[str, Any],
        xp: Any = np,
    ) -> Any:
        """For (N, times, fields, *points), with `known` numbers (N,) and functions (N, *points)."""
        flat = values.reshape(*values.shape[:3], -1)
        for field, indices, value in self.held:
            at = dict(zip(self.points.coordinates, self.points.listed()[indices].T, strict=True))
            for name, array in known.items():
                rows = array.reshape(len(array), 1, -1)
                at[name] = rows[..., indices] if array.ndim > 1 else rows
            wall = Evaluator(
                {**at, **{n: h[..., None] for n, h in histories.items()}, "t": times[:, None]}, xp
            )(value)
            if xp is np:
                flat[:, :, field, indices] = wall
            else:
                flat = flat.at[:, :, field, indices].set(wall)
        return flat.reshape(values.shape)
