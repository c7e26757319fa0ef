"""The mesh for an output whose integrand jumps where the solution's mesh has no cell edge."""

import math
from functools import lru_cache

from sympy import Expr

from kacflow import limits
from kacflow.problem.forms.properties import static_level_sets
from kacflow.problem.language.symbolic import At, mask_reductions
from kacflow.problem.problem import Problem
from kacflow.spaces.choice import any_slanted, lagrange_discretisation
from kacflow.spaces.discretisation import Discretisation
from kacflow.spaces.grid import Shape
from kacflow.spaces.lagrange.meshes import MeshDiscretisation
from kacflow.spaces.lagrange.tensor_product import TensorProductDiscretisation
from kacflow.spaces.lagrange.triangles import TriangleDiscretisation


@lru_cache(maxsize=32)
def integration_discretisation(
    reduction: Expr, base: Discretisation, problem: Problem
) -> Discretisation:
    """Return a discretisation whose cells also end where the reduction's integrand jumps.

    That is `base`, the solution's discretisation, if its cells do already.
    """
    levels = static_level_sets([mask_reductions(reduction.args[0])], problem.domain.axes)
    is_large = base.is_spectral and base.ndim == 3  # elements would take gigabytes
    is_fixed = is_large or isinstance(base, MeshDiscretisation)
    if isinstance(reduction, At) or set(levels) <= base.aligned_level_sets or is_fixed:
        return base
    return lagrange_discretisation(
        problem,
        prefer_triangles=isinstance(base, TriangleDiscretisation) or any_slanted(levels),
        grading=lambda: base.grading if isinstance(base, TensorProductDiscretisation) else {},
        extra_jumps=levels,
    )


def integration_shape(discretisation: Discretisation, shape: Shape) -> Shape:
    """Return a level that loses little of a function which has `shape` in another hierarchy."""
    target = shape if len(shape) == discretisation.ndim else (math.prod(shape),)
    max_nodes = limits.ELEMENT_NODES[len(discretisation.domain.axes)]
    comparable = discretisation.fit_shape(target, max_nodes)
    return discretisation.fit_shape(discretisation.finer_shape(comparable), max_nodes)
