"""The space on which to integrate over a patch that the solution's own mesh knows nothing of."""

import math
from functools import lru_cache

from sympy import Expr

from kacflow import limits
from kacflow.problem.problem import Problem
from kacflow.problem.shapes import box_region
from kacflow.problem.symbolic import At, names_in, outside_reductions
from kacflow.problem.traits import fixed_levels
from kacflow.space.base import Space
from kacflow.space.grid import Shape
from kacflow.space.lattice import Lattices
from kacflow.space.periodic import Periodic
from kacflow.space.triangles import Triangulations


@lru_cache(maxsize=32)
def integration_space(reduction: Expr, own: Space, problem: Problem) -> Space:
    """One whose cells also end where the integrand switches, if the problem's `own` do not."""
    domain = problem.domain
    levels = fixed_levels([outside_reductions(reduction.args[0])], domain.axes)
    is_large = isinstance(own, Periodic) and own.dimensions == 3  # elements would take gigabytes
    if isinstance(reduction, At) or set(levels) <= own.aligned or is_large:
        return own
    jumps = fixed_levels([*problem.terms, *problem.initial.values()], domain.axes) + levels
    changes = fixed_levels(domain.parts.values(), domain.axes)
    slanted = any(len(names_in(level)) > 1 for level in levels)
    if isinstance(own, Triangulations):
        return Triangulations(domain, own.region, jumps, changes)
    if slanted and domain.axes == ("x", "y") and not domain.periodic:
        return Triangulations(domain, box_region(domain.bounds), jumps, changes)
    return Lattices(domain, jumps + changes, own.grading if isinstance(own, Lattices) else {})


def integration_shape(space: Space, shape: Shape) -> Shape:
    """One of that space that loses little of a function which has this shape in another."""
    wanted = shape if len(shape) == space.dimensions else (math.prod(shape),)
    most = limits.ELEMENT_NODES[len(space.domain.axes)]
    return space.fit(space.finer(space.fit(wanted, most)), most)
