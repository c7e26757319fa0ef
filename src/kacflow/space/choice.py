"""Which space a problem's functions live in."""

from weakref import WeakKeyDictionary

from kacflow.problem.hypercube import refuse_hypercube
from kacflow.problem.problem import Problem
from kacflow.problem.shapes import box_region
from kacflow.problem.symbolic import names_in
from kacflow.problem.traits import fixed_levels, needs_elements
from kacflow.space.base import Layout, Space
from kacflow.space.lattice import Lattices
from kacflow.space.periodic import Periodic
from kacflow.space.stiffness import defeats_fourier_modes, grading
from kacflow.space.triangles import Triangulations

_SPACES: WeakKeyDictionary[Problem, Space] = WeakKeyDictionary()  # each keeps the meshes it made


def space_of(problem: Problem) -> Space:
    if problem not in _SPACES:
        _SPACES[problem] = _choose(problem)
    return _SPACES[problem]


def uses_elements(problem: Problem) -> bool:
    """Whether its functions are held on finite elements, and not as Fourier modes."""
    return not isinstance(space_of(problem), Periodic)


def restore_space(problem: Problem, layout: Layout) -> None:
    """Use the space that a run was saved with, whatever this release would have chosen."""
    if not layout:
        _SPACES[problem] = Periodic(problem.domain)
    space_of(problem).adopt(layout)


def _choose(problem: Problem) -> Space:
    refuse_hypercube(problem)
    domain, settings = problem.domain, problem.settings
    if not needs_elements(problem) and not defeats_fourier_modes(problem):
        return Periodic(domain)
    jumps = fixed_levels([*problem.terms, *problem.initial.values()], domain.axes)
    changes = fixed_levels(domain.parts.values(), domain.axes)
    region = domain.region
    # Triangles can follow a slanted jump, and crowd where a wall's condition changes.
    irregular = changes or any(len(names_in(level)) > 1 for level in jumps)
    on_a_grid = settings.network not in (None, "reduced", "mlp") or settings.method == "mcnp"
    gridded = on_a_grid or settings.grid or domain.periodic
    if region is None and domain.axes == ("x", "y") and irregular and not gridded:
        region = box_region(domain.bounds)
    if region:
        return Triangulations(domain, region, jumps, changes)
    return Lattices(domain, jumps + changes, {} if on_a_grid else grading(problem, jumps))
