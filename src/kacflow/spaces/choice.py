"""Which space a problem's functions live in."""

from weakref import WeakKeyDictionary

from kacflow.geometry.construction import box_region
from kacflow.problem.forms.poisson import reject_hypercube
from kacflow.problem.forms.properties import needs_flux_form, static_level_sets
from kacflow.problem.language.symbolic import names_in
from kacflow.problem.problem import Problem
from kacflow.spaces.discretisation import Discretisation, MeshLayout
from kacflow.spaces.fourier.discretisation import FourierDiscretisation
from kacflow.spaces.grading import is_unsuited_to_fourier, mesh_grading
from kacflow.spaces.lagrange.tensor_product import TensorProductDiscretisation
from kacflow.spaces.lagrange.triangles import TriangleDiscretisation

_SPACES: WeakKeyDictionary[Problem, Discretisation] = (
    WeakKeyDictionary()
)  # each keeps the meshes it made


def discretise(problem: Problem) -> Discretisation:
    if problem not in _SPACES:
        _SPACES[problem] = _choose_discretisation(problem)
    return _SPACES[problem]


def restore_discretisation(problem: Problem, layout: MeshLayout) -> None:
    """Use the space that a run was saved with, whatever this release would have chosen."""
    if not layout:
        _SPACES[problem] = FourierDiscretisation(problem.domain)
    discretise(problem).restore_layout(layout)


def _choose_discretisation(problem: Problem) -> Discretisation:
    reject_hypercube(problem)
    domain, settings = problem.domain, problem.settings
    if not needs_flux_form(problem) and not is_unsuited_to_fourier(problem):
        return FourierDiscretisation(domain)
    jumps = static_level_sets([*problem.terms, *problem.initial.values()], domain.axes)
    changes = static_level_sets(domain.parts.values(), domain.axes)
    region = domain.region
    # Triangles can follow a slanted jump, and crowd where a wall's condition changes.
    irregular = changes or any(len(names_in(level)) > 1 for level in jumps)
    on_a_grid = settings.network not in (None, "reduced", "mlp") or settings.method == "mcnp"
    gridded = on_a_grid or settings.grid or domain.periodic
    if region is None and domain.axes == ("x", "y") and irregular and not gridded:
        region = box_region(domain.bounds)
    if region:
        return TriangleDiscretisation(domain, region, jumps, changes)
    return TensorProductDiscretisation(
        domain, jumps + changes, {} if on_a_grid else mesh_grading(problem, jumps)
    )
