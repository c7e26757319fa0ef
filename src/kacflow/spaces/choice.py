"""The choice of discretisation for a problem: Fourier modes, or elements on some kind of mesh."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from weakref import WeakKeyDictionary

from sympy import Expr

from kacflow import limits
from kacflow.geometry.construction import box_region
from kacflow.problem.forms.parabolic import reject_hypercube
from kacflow.problem.forms.properties import needs_flux_form, static_level_sets
from kacflow.problem.language.symbolic import names_in, reductions_in, region_of
from kacflow.problem.problem import Problem
from kacflow.problem.regions import InRegion
from kacflow.spaces.discretisation import Discretisation, MeshLayout
from kacflow.spaces.fourier.discretisation import FourierDiscretisation
from kacflow.spaces.grading import is_unsuited_to_fourier, mesh_grading
from kacflow.spaces.lagrange.meshes import MeshDiscretisation, fewest_nodes, follows
from kacflow.spaces.lagrange.tensor_product import TensorProductDiscretisation
from kacflow.spaces.lagrange.triangles import TriangleDiscretisation

# One for each problem, since a discretisation keeps the meshes that it has made.
_DISCRETISATIONS: WeakKeyDictionary[Problem, Discretisation] = WeakKeyDictionary()


def discretise(problem: Problem) -> Discretisation:
    """Return the problem's discretisation. It is chosen on the first call, and then kept."""
    if problem not in _DISCRETISATIONS:
        _DISCRETISATIONS[problem] = _choose_discretisation(problem)
    return _DISCRETISATIONS[problem]


def restore_discretisation(problem: Problem, layout: MeshLayout) -> None:
    """Use the mesh that a run was saved with, whatever this release would have chosen.

    An empty layout stands for Fourier modes.
    """
    if not layout:
        _DISCRETISATIONS[problem] = FourierDiscretisation(problem.domain)
    elif problem.domain.mesh is not None:
        is_remeshed = len(layout) == 2
        _DISCRETISATIONS[problem] = (
            lagrange_discretisation(problem, prefer_triangles=True, grading=dict)
            if is_remeshed
            else _mesh_discretisation(problem)
        )
    discretise(problem).restore_layout(layout)


def lagrange_discretisation(
    problem: Problem,
    *,
    prefer_triangles: bool,
    grading: Callable[[], Mapping[str, list[float]]],
    extra_jumps: Sequence[Expr] = (),
) -> Discretisation:
    """Return quadratic elements whose cells end where a coefficient or a condition changes.

    A plane region gets triangles, and a box a tensor-product mesh.

    Args:
        problem: Its terms, initial values and boundary parts say where cells must end.
        prefer_triangles: Triangulate a box too, if it is a rectangle with no periodic side.
        grading: Returns further cell edges along each axis, as fractions of it. It is called only
            for a tensor-product mesh.
        extra_jumps: Further level-set functions, on whose zeros cells must end.
    """
    domain, region = problem.domain, problem.domain.region
    jumps = [*_coefficient_jumps(problem), *extra_jumps]
    changes = _condition_changes(problem)
    if region is None and prefer_triangles and domain.axes == ("x", "y") and not domain.periodic:
        region = box_region(domain.bounds)
    if region is not None:
        return TriangleDiscretisation(domain, region, jumps, changes)
    return TensorProductDiscretisation(domain, jumps + changes, grading())


def any_slanted(levels: Iterable[Expr]) -> bool:
    """Return whether any depends on several axes, so that a tensor mesh cannot follow its zeros."""
    return any(len(names_in(level)) > 1 for level in levels)


def _choose_discretisation(problem: Problem) -> Discretisation:
    reject_hypercube(problem)
    if problem.domain.mesh is not None and not _is_remeshed(problem):
        return _mesh_discretisation(problem)
    if not needs_flux_form(problem) and not is_unsuited_to_fourier(problem):
        return FourierDiscretisation(problem.domain)
    settings, jumps = problem.settings, _coefficient_jumps(problem)
    # Triangles can follow a slanted jump, and be refined where a boundary condition changes.
    is_irregular = bool(_condition_changes(problem)) or any_slanted(jumps)
    needs_grid = settings.network not in (None, "reduced", "mlp") or settings.method == "mcnp"
    return lagrange_discretisation(
        problem,
        prefer_triangles=is_irregular and not needs_grid and not settings.grid,
        grading=lambda: {} if needs_grid else mesh_grading(problem, jumps),
    )


def _mesh_discretisation(problem: Problem) -> MeshDiscretisation:
    of_outputs = static_level_sets(problem.outputs.values(), problem.domain.axes)
    levels = [*_coefficient_jumps(problem), *of_outputs]
    return MeshDiscretisation(problem.domain, problem.contacts, levels)


def _is_remeshed(problem: Problem) -> bool:
    """Return whether a plane mesh gives only its outline, since other cells would serve better.

    They can follow a jump that its own cut through, or keep within the limit on nodes, and
    particles read only quadratic triangles.
    """
    domain = problem.domain
    if domain.region is None or domain.mesh is None or problem.contacts:
        return False
    stated = [*problem.terms, *problem.initial.values(), *problem.outputs.values()]
    reductions = (reduction for part in stated for reduction in reductions_in(part))
    if any(part.has(InRegion) for part in stated) or any(map(region_of, reductions)):
        return False
    if fewest_nodes(domain.mesh, 2) > limits.ELEMENT_NODES[2]:
        return True
    levels = [*_coefficient_jumps(problem), *_condition_changes(problem)]
    is_cut = not all(follows(domain, domain.mesh, level) for level in levels)
    return is_cut or problem.settings.method == "mcnp"


def _coefficient_jumps(problem: Problem) -> list[Expr]:
    """Return the level-set functions on whose zeros a term or an initial value jumps."""
    return static_level_sets([*problem.terms, *problem.initial.values()], problem.domain.axes)


def _condition_changes(problem: Problem) -> list[Expr]:
    """Return the level-set functions on whose zeros a named part of the boundary ends."""
    return static_level_sets(problem.domain.parts.values(), problem.domain.axes)
