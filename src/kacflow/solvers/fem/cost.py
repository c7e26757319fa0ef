"""The nominal seconds of one solve on one core, and its size: from counts, and not from a clock."""

import math
from contextlib import suppress

from kacflow.defaults import fem as defaults
from kacflow.numerics.reference_elements import ReferenceElement, reference_element
from kacflow.problem.forms.weak import INTERIOR
from kacflow.problem.problem import Problem
from kacflow.solvers.fem.affine import affine_form
from kacflow.solvers.fem.linear import cholesky_ns
from kacflow.solvers.fem.sdirk import STAGES
from kacflow.solvers.fem.terms import has_constant_jacobian
from kacflow.solvers.scheme import TimeSegment, WorkLimitError
from kacflow.spaces.choice import discretise
from kacflow.spaces.grid import Shape


def solve_seconds(
    problem: Problem, shape: Shape, segments: list[TimeSegment], group_size: int
) -> float:
    """Return the time for one input, of `group_size` that share their factorisations."""
    count = _solid_ns if len(problem.domain.axes) == 3 else _banded_ns
    return 1e-9 * count(problem, shape, segments, group_size)


def check_fits_memory(problem: Problem, shape: Shape) -> None:
    """Raise `WorkLimitError` for a level in 3D whose matrices would take over 8 GiB."""
    if len(problem.domain.axes) < 3:
        return
    if (entries := _solid_entries(problem, shape)) > defaults.MAX_MATRIX_ENTRIES:
        raise WorkLimitError(
            f"The matrix for {math.prod(shape):,} nodes would have about {entries:,} entries, and "
            f"the limit is {defaults.MAX_MATRIX_ENTRIES:,}. Use a coarser mesh: the solver refines "
            "it where it has to."
        )


def _banded_ns(
    problem: Problem, shape: Shape, segments: list[TimeSegment], group_size: int
) -> float:
    """Count the banded solves and factorisations. Past the widest band, they grow no dearer."""
    axes, fields, nodes = len(problem.domain.axes), len(problem.fields), math.prod(shape)
    linear = has_constant_jacobian(problem)
    band = min(fields * 2 * nodes ** (1 - 1 / axes), defaults.MAX_BANDWIDTH * math.sqrt(fields))
    solve_ns = defaults.SOLVE_NS + defaults.SOLVE_NS_PER_DIAGONAL * band
    if not linear:
        solve_ns += defaults.NONLINEAR_ASSEMBLY_NS * axes**2
    factorise_ns = defaults.JACOBIAN_ASSEMBLY_NS * axes**2 + defaults.FACTORISE_NS * band**2
    solve, factorise = fields * nodes * solve_ns, fields * nodes * factorise_ns / group_size
    if problem.domain.steady:
        iterations = 1 if linear else defaults.TYPICAL_STEADY_ITERATIONS
        return float(iterations * (solve + defaults.STEADY_FACTORISATIONS * factorise))
    stages = STAGES * sum(segment.steps for segment in segments)
    iterations = 1 if linear else defaults.TYPICAL_STAGE_ITERATIONS
    factorisations = 1 if linear else defaults.TYPICAL_FACTORISATIONS
    return float(stages * solve * iterations + len(segments) * factorise * factorisations)


def _solid_ns(
    problem: Problem, shape: Shape, segments: list[TimeSegment], group_size: int
) -> float:
    """Count the matrix's entries, which all the work follows but for that of the coarse level."""
    element, fields = _element(problem, shape), len(problem.fields)
    unknowns, linear = fields * math.prod(shape), has_constant_jacobian(problem)
    entries: float = _solid_entries(problem, shape)
    entries *= 1 + min(entries / defaults.CACHED_ENTRIES, defaults.MAX_UNCACHED_FACTOR - 1)
    entries *= defaults.FIRST_ORDER_FACTOR if element.order == 1 else 1
    corners = unknowns / element.order**3
    fill = defaults.BOX_FILL if problem.domain.is_box else defaults.PART_FILL
    fill *= fields**2 * (corners / fields) ** (4 / 3)
    prepare = (defaults.PREPARE_NS * entries + cholesky_ns(fill, corners)) / group_size
    solve = defaults.SOLID_SOLVE_NS * entries
    in_cells = any(term.region == INTERIOR for term in affine_form(problem).remainder)
    if problem.domain.steady:
        newton = 0 if linear else defaults.NEWTON_CORNER_NS * corners
        extra = newton + defaults.STEADY_EXTRA_NS[linear, in_cells] * entries
        return float(prepare + solve + extra)
    stages = STAGES * sum(segment.steps for segment in segments)
    stage = defaults.STAGE_NS[linear, in_cells] * entries
    stage += defaults.STAGE_CORNER_NS * corners if in_cells and not linear else 0
    return float(prepare + defaults.UNPROJECTED_SOLVES[linear, in_cells] * solve + stages * stage)


def _solid_entries(problem: Problem, shape: Shape) -> int:
    """Return about how many entries a matrix has in 3D, if all the fields are coupled."""
    element, by_order = _element(problem, shape), defaults.TETRAHEDRON_ROW_ENTRIES
    per_row = by_order[min(element.order, len(by_order)) - 1]
    if not element.is_simplex:
        per_row = (element.order + 2) ** 3
    return len(problem.fields) ** 2 * math.prod(shape) * per_row


def _element(problem: Problem, shape: Shape) -> ReferenceElement:
    """Return a level's element. A level past the limit on nodes is only a count of them."""
    if problem.domain.mesh is None:
        return reference_element("hexahedron", 2)
    with suppress(KeyError):
        return discretise(problem).elements(shape).element
    return reference_element(problem.domain.mesh.cell_type, len(defaults.TETRAHEDRON_ROW_ENTRIES))
