"""One solve with rings of cells around the suspect sites, and what it shows."""

import copy
import itertools
import logging
import math
from dataclasses import replace

import numpy as np
from sympy import Expr

from kacflow.defaults import singularities as defaults
from kacflow.errors import InputError, SolveError
from kacflow.geometry.mesh import Mesh
from kacflow.inputs.batch import Inputs
from kacflow.outputs.snapshots import Snapshots
from kacflow.outputs.unbounded import Singularity, UnboundedNotes, UnboundedOutputs
from kacflow.problem.language.symbolic import At, Maximum, names_in, reductions_in
from kacflow.solvers.refine import RefinementResult
from kacflow.solvers.singularities.poles import at_poles
from kacflow.solvers.singularities.suspects import Suspects, operand_values
from kacflow.solvers.solver import Resolution
from kacflow.spaces.choice import use_discretisation
from kacflow.spaces.lagrange.meshes import fewest_nodes
from kacflow.spaces.lagrange.rings import RingDiscretisation, Site
from kacflow.spaces.points import Points

_LOG = logging.getLogger(__name__)
_READ_RINGS = 4


def find_unbounded(refined: RefinementResult, rows: slice = np.s_[:]) -> UnboundedOutputs:
    """Return the unbounded outputs of these rows of a refinement's inputs.

    It takes one more solve if any output is suspect. There are none if that solve fails.
    """
    suspects, times = Suspects(refined, rows), refined.hierarchy.times
    inputs, problem = suspects.inputs, suspects.inputs.problem
    every = dict.fromkeys(r for output in problem.outputs.values() for r in reductions_in(output))
    reductions = [] if inputs.discretisation.is_spectral else every
    found: dict[Expr, Singularity | None] = {}
    with np.errstate(all="ignore"):
        of_fields = [r for r in reductions if names_in(r) & set(problem.fields)]
        for reduction in of_fields if problem.sources else ():
            found[reduction] = at_poles(suspects.coarse, reduction, inputs.count)
        sites = {r: suspects.of(r) for r in of_fields if not found.get(r)}
        rings = _choose_rings(suspects, list(sites.values())) if any(sites.values()) else {}
        if rings and (solved := _solve_on_rings(suspects, rings)):
            for reduction, each in sites.items():
                if examined := {site: rings[site] for site in each if site in rings}:
                    found[reduction] = _singularity(suspects, solved, reduction, examined)
    return UnboundedOutputs(inputs, times, {r: each for r, each in found.items() if each})


def _cells_at(mesh: Mesh, site: Site) -> np.ndarray:
    return np.asarray(np.isin(mesh.corners, site).sum(axis=1) == len(site))


def _middle(mesh: Mesh, site: Site) -> np.ndarray:
    """Return the vertex, or the middle of the edge, which may be curved."""
    cell, nodes = np.flatnonzero(_cells_at(mesh, site))[:1], mesh.element.linear.nodes
    return np.asarray(mesh.map(np.isin(mesh.corners[cell], site) @ nodes / len(site), cell)[0, 0])


def _radius(mesh: Mesh, site: Site) -> float:
    offsets = mesh.points[mesh.corners[_cells_at(mesh, site)]] - _middle(mesh, site)
    return float(np.linalg.norm(offsets, axis=2).max())


def _choose_rings(suspects: Suspects, lists: list[list[Site]]) -> dict[Site, int]:
    """Return how many rings to cut around the first few of each list. No two share a cell."""
    mesh, domain, rings = suspects.elements.mesh, suspects.inputs.problem.domain, dict[Site, int]()
    smallest = defaults.SMALLEST_RING[len(domain.axes)] * np.abs(domain.bounds).max()
    is_taken, wraps = np.zeros(len(mesh.cells), bool), np.isin(domain.axes, domain.periodic)

    def is_free(site: Site) -> bool:
        # On a periodic side, the opposite one would no longer match.
        phases = (_middle(mesh, site) - domain.origins) / domain.lengths
        is_on_side = np.any(wraps & (np.abs(2 * phases - 1) > 1 - 1e-9))
        return site in rings or not (is_on_side or is_taken[_cells_at(mesh, site)].any())

    for sites in sorted(lists, key=len):  # a point has only one site
        for site in itertools.islice(filter(is_free, sites), defaults.MAX_SITES[len(domain.axes)]):
            is_taken[_cells_at(mesh, site)] = True
            count = math.log(smallest / _radius(mesh, site), defaults.RING_RATIO)
            rings[site] = max(defaults.MIN_RINGS, math.ceil(count))
    return rings


def _solve_on_rings(suspects: Suspects, rings: dict[Site, int]) -> Snapshots | None:
    """Solve a copy of the problem, so that no other solve meets this level."""
    refined, inputs = suspects.refined, suspects.inputs
    problem, times = copy.copy(inputs.problem), refined.hierarchy.times
    most = defaults.MAX_CUBIC_NODES[len(problem.domain.axes)]
    order = 3 if fewest_nodes(suspects.elements.mesh, 3) <= most else 2
    cut = RingDiscretisation(suspects.elements, problem.contacts, rings, defaults.RING_RATIO, order)
    use_discretisation(problem, cut)
    nodes = Points.from_array(problem.domain, cut.elements(cut.shape).nodes)
    values = {
        name: inputs.discretisation.interpolate(array, nodes) if array.ndim > 1 else array
        for name, array in inputs.values.items()
    }
    inputs = Inputs(problem, inputs.count, values, inputs.histories)
    solver = replace(refined.hierarchy.solver, problem=problem, deadline=math.inf)
    _LOG.info("looking for singularities at %d points", len(rings))
    try:
        solved = solver.march(inputs, times, Resolution(cut.shape, refined.start.steps))
    except (SolveError, InputError):
        return None
    return Snapshots(inputs, solved.solution, times)


def _singularity(
    suspects: Suspects, solved: Snapshots, reduction: Expr, rings: dict[Site, int]
) -> Singularity | None:
    """Return where a reduction is unbounded, with the place at which it grows most."""
    signs = [1] if isinstance(reduction, Maximum) else [1, -1]
    exponents, heights = np.moveaxis(_growth(suspects, solved, reduction, rings, signs), -2, 0)
    is_singular = np.isfinite(exponents)
    # Integrals that diverge both ways may well cancel.
    limit = np.dot(signs, is_singular.any(axis=0))
    if isinstance(reduction, At):  # its limit depends on the direction
        limit = np.where(is_singular.any(axis=(0, 1)), np.where(limit < 0, -1, 1), 0)
    if not limit.any():
        return None
    best = np.where(is_singular & (limit != 0), heights, -np.inf).argmax()
    index, _, snapshot = place = np.unravel_index(best, heights.shape)
    row = int(snapshot) * suspects.inputs.count // solved.count
    point = _middle(suspects.mesh_of(row), list(rings)[index])
    point = reduction.args[1:] if isinstance(reduction, At) else point
    limit = limit.reshape(suspects.inputs.count, -1)
    return Singularity(limit, row, tuple(map(float, point)), float(exponents[place]))


def _growth(
    suspects: Suspects, solved: Snapshots, reduction: Expr, rings: dict[Site, int], signs: list[int]
) -> np.ndarray:
    """Return (sites, signs, 2, snapshots): `_exponents`, and the last ring's relative value."""
    cut, mesh = solved.discretisation, suspects.elements.mesh
    assert isinstance(cut, RingDiscretisation)
    is_integral = not isinstance(reduction, At | Maximum)
    rule, values = operand_values(suspects.coarse, reduction)
    sizes = np.nan_to_num(np.abs(values))
    scale = np.tensordot(rule.weights, sizes) if is_integral else sizes.max(axis=(0, 1))
    rule, values = operand_values(solved, reduction)
    cell_size = np.sqrt(np.mean(np.ptp(mesh.points[mesh.corners], axis=1) ** 2))
    result = np.full((len(rings), len(signs), 2, solved.count), np.nan)
    for index, (site, count) in enumerate(rings.items()):
        read = np.arange(-_READ_RINGS, 0) + count - defaults.SKIPPED_RINGS
        rows = cut.around(site)[rule.cells] & (cut.ring_of[rule.cells] == read[:, None])
        if not rows.any(axis=1).all():
            continue
        # Where the first mesh is graded, the singularity itself has raised the scale.
        distance = max(1, _radius(mesh, site) / cell_size) * defaults.RING_RATIO ** read[-1]
        least = 0 if is_integral else suspects.corners.least_exponent(site)
        for column, sign in enumerate(signs):
            if is_integral:
                parts = [_ring_integral(rule.weights[r], sign * values[r]) for r in rows]
                # In 3D, a ring holds ever less of the edge along which the integral diverges.
                lengths = defaults.RING_RATIO ** (read[:, None] * (len(rule.axes) == 3))
                peaks = np.cumsum(parts / lengths, axis=0)
            else:
                peaks = np.array([(sign * values[r]).max(axis=(0, 1)) for r in rows])
            result[index, column] = _exponents(peaks, scale, distance, least), peaks[-1] / scale
    return result


def _ring_integral(weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return (snapshots,), with zero for what the elements' error leaves of terms that cancel."""
    net, gross = np.tensordot(weights, values), np.tensordot(weights, np.abs(values))
    return np.where(net > defaults.MIN_NET_FRACTION * gross, net, 0)


def _exponents(peaks: np.ndarray, scale: np.ndarray, distance: float, least: float) -> np.ndarray:
    """Return (snapshots,): the exponent of each singularity, or NaN where there is none.

    Args:
        peaks: (rings, snapshots): the reduction's value as far in as each ring.
        scale: (snapshots,): its size on the first mesh.
        distance: The last ring's size, over that of the first mesh's cells, there or overall.
        least: The weakest singularity that counts.
    """
    steps, log_ratio = np.diff(peaks, axis=0), -math.log(defaults.RING_RATIO)
    # The steps know nothing of a constant that is added, and their sum shows a logarithm.
    of_steps = np.log(steps[1:] / steps[:-1]).min(axis=0) / log_ratio
    of_values = steps[-1] / np.maximum(np.abs(peaks[-1]), scale) / log_ratio
    amplitude = steps[-1] * distance ** np.maximum(of_steps, 0)
    is_singular = (
        (steps > 0).all(axis=0)
        & (of_steps > -defaults.MAX_DECAY_EXPONENT)
        & ((of_values > least) | (of_steps > max(least, defaults.MIN_EXPONENT)))
        & (amplitude > defaults.MIN_AMPLITUDE * scale)
    )
    return np.where(is_singular, np.maximum(of_steps, 0), np.nan)


def family_notes(refined: RefinementResult) -> UnboundedNotes:
    """Describe the outputs that are unbounded for any of a family's first few samples."""
    count = defaults.FAMILY_SAMPLES[len(refined.hierarchy.inputs.problem.domain.axes)]
    unbounded = find_unbounded(refined, np.s_[:count])
    return unbounded.notes(unbounded.limits(refined.solution[:count]))
