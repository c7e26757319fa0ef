"""The nominal seconds of one solve on one core, and its size: from counts, and not from a clock."""

import math
from contextlib import suppress

from kacflow.defaults import fem as defaults
from kacflow.numerics.reference_elements import ReferenceElement, reference_element
from kacflow.problem.forms.flux import is_coupled, multipliers
from kacflow.problem.forms.weak import INTERIOR, weak_forms
from kacflow.problem.language.symbolic import uses_time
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
    count = _banded_ns
    if len(problem.domain.axes) == 3:
        count = _constrained_solid_ns if _is_constrained(problem) else _solid_ns
    return 1e-9 * count(problem, shape, segments, group_size)


def check_fits_memory(problem: Problem, shape: Shape) -> None:
    """Raise `WorkLimitError` for a level in 3D whose matrices would take over 8 GiB."""
    if len(problem.domain.axes) < 3:
        return
    if _is_constrained(problem) and _constrained_fill(problem, shape) > defaults.MAX_FILL:
        raise WorkLimitError(
            "A constraint or a slip condition needs a factorised matrix, and that for "
            f"{math.prod(shape):,} nodes would not fit in memory. Use a coarser mesh: the solver "
            "refines it where it has to."
        )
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
        iterations = defaults.TYPICAL_STEADY_ITERATIONS
        if linear or is_coupled(problem):
            iterations = 1 if linear else defaults.TYPICAL_WARM_ITERATIONS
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
    fill = fields**2 * _corner_fill(problem, corners / fields)
    prepare = (defaults.PREPARE_NS * entries + cholesky_ns(fill, corners)) / group_size
    solve = defaults.SOLID_SOLVE_NS * entries
    in_cells = any(term.region == INTERIOR for term in affine_form(problem).remainder)
    if problem.domain.steady:
        newton = 0 if linear else defaults.NEWTON_CORNER_NS * corners
        extra = newton + defaults.STEADY_EXTRA_NS[linear, in_cells] * entries
        return float(prepare + solve + extra)
    stages = STAGES * sum(segment.steps for segment in segments)
    stage = defaults.STAGE_NS[linear, in_cells] * entries
    if linear and any(uses_time(term.value) for term in affine_form(problem).remainder):
        stage += defaults.MOVING_STAGE_NS * entries
    stage += defaults.STAGE_CORNER_NS * corners if in_cells and not linear else 0
    return float(prepare + defaults.UNPROJECTED_SOLVES[linear, in_cells] * solve + stages * stage)


def _constrained_solid_ns(
    problem: Problem, shape: Shape, segments: list[TimeSegment], group_size: int
) -> float:
    """Add the factors of the whole matrix, since the iteration takes no constraint."""
    fill, linear = _constrained_fill(problem, shape), has_constant_jacobian(problem)
    factorise = cholesky_ns(fill, len(problem.fields) * math.prod(shape)) / group_size
    factorise *= 1 if linear else defaults.LU_FACTOR
    stages = STAGES * sum(segment.steps for segment in segments) * (not problem.domain.steady)
    solves = stages * (1 if linear else defaults.TYPICAL_STAGE_ITERATIONS)
    factors = len(segments) * factorise + solves * defaults.SUBSTITUTION_NS * fill
    return _solid_ns(problem, shape, segments, group_size) + factors


def _is_constrained(problem: Problem) -> bool:
    return bool(multipliers(problem)) or any(form.ties for form in weak_forms(problem))


def _corner_fill(problem: Problem, corners: float) -> float:
    """Return about how many entries one field's Cholesky factor has at order 1."""
    return (defaults.BOX_FILL if problem.domain.is_box else defaults.PART_FILL) * corners ** (4 / 3)


def _constrained_fill(problem: Problem, shape: Shape) -> float:
    """Return the same for a whole level. It follows the unknowns on a surface, squared."""
    order, lower = _element(problem, shape).order, len(multipliers(problem))
    on_surface = (len(problem.fields) - lower) * order**2 + lower * (order - 1) ** 2
    return on_surface**2 * _corner_fill(problem, math.prod(shape) / order**3)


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
