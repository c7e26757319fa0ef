"""The space on which to integrate over a patch that the solution's own mesh knows nothing of."""

import math
from functools import lru_cache

from sympy import Expr

from kacflow import limits
from kacflow.geometry.construction import box_region
from kacflow.problem.forms.properties import static_level_sets
from kacflow.problem.language.symbolic import At, mask_reductions, names_in
from kacflow.problem.problem import Problem
from kacflow.spaces.discretisation import Discretisation
from kacflow.spaces.grid import Shape
from kacflow.spaces.lagrange.tensor_product import TensorProductDiscretisation
from kacflow.spaces.lagrange.triangles import TriangleDiscretisation


@lru_cache(maxsize=32)
def integration_discretisation(
    reduction: Expr, own: Discretisation, problem: Problem
) -> Discretisation:
    """One whose cells also end where the integrand switches, if the problem's `own` do not."""
    domain = problem.domain
    levels = static_level_sets([mask_reductions(reduction.args[0])], domain.axes)
    is_large = own.is_spectral and own.ndim == 3  # elements would take gigabytes
    if isinstance(reduction, At) or set(levels) <= own.aligned_level_sets or is_large:
        return own
    jumps = static_level_sets([*problem.terms, *problem.initial.values()], domain.axes) + levels
    changes = static_level_sets(domain.parts.values(), domain.axes)
    slanted = any(len(names_in(level)) > 1 for level in levels)
    if isinstance(own, TriangleDiscretisation):
        return TriangleDiscretisation(domain, own.region, jumps, changes)
    if slanted and domain.axes == ("x", "y") and not domain.periodic:
        return TriangleDiscretisation(domain, box_region(domain.bounds), jumps, changes)
    return TensorProductDiscretisation(
        domain, jumps + changes, own.grading if isinstance(own, TensorProductDiscretisation) else {}
    )


def integration_shape(discretisation: Discretisation, shape: Shape) -> Shape:
    """One of that space that loses little of a function which has this shape in another."""
    wanted = shape if len(shape) == discretisation.ndim else (math.prod(shape),)
    most = limits.ELEMENT_NODES[len(discretisation.domain.axes)]
    return discretisation.fit_shape(
        discretisation.finer_shape(discretisation.fit_shape(wanted, most)), most
    )
