"""The choice of discretisation for a problem: Fourier modes, or elements on some kind of mesh."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from weakref import WeakKeyDictionary

from sympy import Expr

from kacflow import limits
from kacflow.geometry.construction import box_region
from kacflow.problem.forms.flux import is_coupled, multipliers
from kacflow.problem.forms.parabolic import reject_hypercube
from kacflow.problem.forms.properties import needs_flux_form, static_level_sets
from kacflow.problem.language.symbolic import Step, names_in, reductions_in, region_of
from kacflow.problem.problem import Problem
from kacflow.problem.regions import InRegion
from kacflow.spaces.discretisation import Discretisation, MeshLayout
from kacflow.spaces.fourier.discretisation import FourierDiscretisation
from kacflow.spaces.grading import is_unsuited_to_fourier, mesh_grading
from kacflow.spaces.lagrange.discretisation import LagrangeDiscretisation
from kacflow.spaces.lagrange.first_mesh import FirstMesh
from kacflow.spaces.lagrange.meshes import MeshDiscretisation, fewest_nodes, follows
from kacflow.spaces.lagrange.poles import Poles
from kacflow.spaces.lagrange.tensor_product import TensorProductDiscretisation
from kacflow.spaces.lagrange.triangles import TriangleDiscretisation

# One for each problem, since a discretisation keeps the meshes that it has made.
_DISCRETISATIONS: WeakKeyDictionary[Problem, Discretisation] = WeakKeyDictionary()
_QUADRATIC: WeakKeyDictionary[Problem, Discretisation] = WeakKeyDictionary()


def discretise(problem: Problem) -> Discretisation:
    """Return the problem's discretisation. It is chosen on the first call, and then kept."""
    if problem not in _DISCRETISATIONS:
        _DISCRETISATIONS[problem] = _choose_discretisation(problem)
    return _DISCRETISATIONS[problem]


def use_discretisation(problem: Problem, discretisation: Discretisation) -> None:
    """Use this discretisation for the problem, in place of the one that would be chosen."""
    _DISCRETISATIONS[problem] = discretisation


def meshfree_discretisation(problem: Problem) -> Discretisation:
    """Return the discretisation whose cells and curves serve a network that needs no mesh.

    It is `discretise`'s, except that a system's generated mesh gives way to quadratic elements.
    """
    chosen = discretise(problem)
    if not (isinstance(chosen, MeshDiscretisation) and chosen.first.is_generated):
        return chosen
    if problem not in _QUADRATIC:
        _QUADRATIC[problem] = _quadratic_discretisation(problem)
    return _QUADRATIC[problem]


def restore_discretisation(problem: Problem, layout: MeshLayout) -> None:
    """Use the mesh that a run was saved with, whatever this release would have chosen.

    An empty layout stands for Fourier modes, and one of vectors for a tensor-product mesh.
    Quadratic triangles have two arrays, and a nested level more.
    """
    if not layout:
        _DISCRETISATIONS[problem] = FourierDiscretisation(problem.domain)
    elif layout[0].ndim == 1:
        _DISCRETISATIONS[problem] = meshfree_discretisation(problem)
    elif len(layout) > 2:
        is_generated = problem.domain.mesh is None or _needs_nested_levels(problem)
        _DISCRETISATIONS[problem] = _mesh_discretisation(problem, is_generated)
    elif problem.domain.mesh is not None or _needs_nested_levels(problem):
        _DISCRETISATIONS[problem] = lagrange_discretisation(
            problem, prefer_triangles=True, grading=dict
        )
    discretise(problem).restore_layout(layout)


def lagrange_discretisation(
    problem: Problem,
    *,
    prefer_triangles: bool,
    grading: Callable[[], Mapping[str, list[float]]],
    extra_jumps: Sequence[Expr] = (),
) -> LagrangeDiscretisation:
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
    return TensorProductDiscretisation(domain, jumps + changes + _source_levels(problem), grading())


def any_slanted(levels: Iterable[Expr]) -> bool:
    """Return whether any depends on several axes, so that a tensor mesh cannot follow its zeros."""
    return any(len(names_in(level)) > 1 for level in levels)


def _choose_discretisation(problem: Problem) -> Discretisation:
    reject_hypercube(problem)
    if problem.domain.mesh is not None and not _is_remeshed(problem):
        return _mesh_discretisation(problem, is_generated=False)
    if _needs_nested_levels(problem):
        return _mesh_discretisation(problem, is_generated=True)
    if not needs_flux_form(problem) and not is_unsuited_to_fourier(problem):
        return FourierDiscretisation(problem.domain)
    return _quadratic_discretisation(problem)


def _quadratic_discretisation(problem: Problem) -> Discretisation:
    settings, jumps = problem.settings, _coefficient_jumps(problem)
    # Triangles can follow a slanted jump, and be refined where a boundary condition changes.
    is_irregular = bool(_condition_changes(problem)) or any_slanted(jumps)
    needs_grid = _needs_grid(problem)
    poles = None if needs_grid or _needs_nested_levels(problem) else _poles(problem)

    def grading() -> Mapping[str, list[float]]:
        layers = {} if needs_grid else mesh_grading(problem, jumps)
        if not poles:
            return layers
        return {axis: [*layers.get(axis, ()), *edges] for axis, edges in poles.grading().items()}

    is_triangulated = is_irregular and not needs_grid and not settings.grid
    chosen = lagrange_discretisation(problem, prefer_triangles=is_triangulated, grading=grading)
    chosen.poles = poles
    return chosen


def _needs_grid(problem: Problem) -> bool:
    """Return whether the network or the method that is asked for does best on a tensor mesh."""
    settings = problem.settings
    takes_any_mesh = settings.network in (None, "reduced", "neural-field", "mlp")
    return not takes_any_mesh or settings.method == "mcnp"


def _needs_nested_levels(problem: Problem) -> bool:
    """Return whether a shape with no mesh must be given one, on which the order can be raised.

    That is so for a coupled system in the plane. Stresses and forces are derivatives, and a
    constraint costs one order, so order 2 is too low. And a pole needs local refinement.
    """
    domain = problem.domain
    is_plane_system = domain.axes == ("x", "y") and len(problem.fields) > 1
    if len(domain.axes) == 1 or domain.periodic or not (is_plane_system or _poles(problem)):
        return False
    if domain.mesh is not None and not _is_remeshed(problem):
        return False
    if domain.is_box and (_needs_grid(problem) or problem.settings.grid):
        return False
    return bool(_poles(problem)) or is_coupled(problem)


def _poles(problem: Problem) -> Poles | None:
    domain = problem.domain
    found = (s for s in problem.sources if s.is_fixed(domain) and s.codimension(domain) > 1)
    return Poles(domain, supports) if (supports := tuple(found)) else None


def _source_levels(problem: Problem) -> list[Expr]:
    """Return the fixed sources' level-set functions of one axis, which a box's cells can follow."""
    fixed = (support for support in problem.sources if support.is_fixed(problem.domain))
    return [level for support in fixed for level in support.levels if len(names_in(level)) == 1]


def _mesh_discretisation(problem: Problem, is_generated: bool) -> MeshDiscretisation:
    of_outputs = static_level_sets(problem.outputs.values(), problem.domain.axes)
    levels, poles = [*_coefficient_jumps(problem), *of_outputs], _poles(problem)
    if is_generated and len(problem.domain.axes) == 3:
        levels += _source_levels(problem)
    first = FirstMesh(
        problem.domain,
        list(dict.fromkeys(levels)),
        _condition_changes(problem),
        tuple(problem.boundary),
        is_generated,
        is_graded=is_generated or problem.deformation is not None,
        poles=poles,
    )
    return MeshDiscretisation(problem.domain, problem.contacts, levels, first, multipliers(problem))


def _is_remeshed(problem: Problem) -> bool:
    """Return whether a plane mesh gives only its outline, since other cells would serve better.

    They can follow a jump that its own cut through, or keep within the limit on nodes, and
    particles read only quadratic triangles.
    """
    domain = problem.domain
    if domain.region is None or domain.mesh is None or problem.contacts or problem.deformation:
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
    """Return the level-set functions on whose zeros a term, an initial value or a flux jumps."""
    sheets = [Step(*each.levels) for each in problem.sources if each.is_sheet]
    stated = [*problem.terms, *problem.initial.values(), *sheets]
    return static_level_sets(stated, problem.domain.axes)


def _condition_changes(problem: Problem) -> list[Expr]:
    """Return the level-set functions on whose zeros a named part of the boundary ends."""
    return static_level_sets(problem.domain.parts.values(), problem.domain.axes)
