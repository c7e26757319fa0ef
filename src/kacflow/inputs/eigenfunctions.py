"""Random sums of the Laplacian's eigenfunctions, under a problem's walls made homogeneous."""

import math
from functools import lru_cache

import numpy as np
import scipy.linalg
from scipy import sparse

from kacflow.problem.families import LaplacianField, Normal, Uniform
from kacflow.problem.forms.conditions import DirichletBC, FluxBC, boundary_conditions
from kacflow.problem.language.symbolic import partial_derivative
from kacflow.problem.problem import Problem
from kacflow.spaces.boundary import boundary_facets
from kacflow.spaces.choice import discretise
from kacflow.spaces.distributions import family_bounds
from kacflow.spaces.elements import ElementEvaluator
from kacflow.spaces.grid import Shape
from kacflow.spaces.points import Points

_MAX_NODES = 1400  # for a dense eigenproblem
_MAX_MODES = {1: 2048, 2: 256, 3: 48}

BCKinds = tuple[str, str]  # each "held", "free", "other" or "periodic"


def sample_laplacian_field(
    family: LaplacianField,
    problem: Problem,
    field: int,
    of: tuple[str, ...],
    shape: Shape,
    count: int,
    rng: np.random.Generator,
) -> np.ndarray:
    discretisation, domain = discretise(problem), problem.domain
    ends = {axis: axis_bc_kinds(problem, field, axis) for axis in of}
    plain = not (domain.region or domain.radial_power or "other" in sum(ends.values(), ()))
    if of == domain.axes and not plain:
        own, eigenvalues, functions = _fem_eigenpairs(problem, field)
        heights = _sample_coefficients(family, eigenvalues, count, rng)
        return discretisation.resize((heights @ functions).reshape(count, *own), shape)
    box = discretisation.subspace(of) if discretisation.ndim == len(domain.axes) else None
    points = discretisation.points(shape).with_domain(domain.sub_box(of))
    sizes = points.shape if box else (int(math.sqrt(shape[0])),) * len(of)
    numbers, waves = zip(
        *map(
            _interval_eigenpairs,
            points.unit_coordinates(),
            sizes,
            ends.values(),
            [len(of)] * len(of),
        ),
        strict=True,
    )
    lengths = points.domain.lengths
    squares = [(k / length) ** 2 for k, length in zip(np.ix_(*numbers), lengths, strict=True)]
    heights = _sample_coefficients(family, np.asarray(sum(squares)), count, rng) / math.sqrt(
        math.prod(lengths)
    )
    values = _sum_modes(heights, waves, points)
    return discretisation.extend(values, of, shape) if box else values


def axis_bc_kinds(problem: Problem, field: int, axis: str) -> BCKinds:
    """What each of the two walls across an axis does to a field."""
    if axis in problem.domain.periodic:
        return "periodic", "periodic"
    discretisation, unknown = discretise(problem), problem.field_function(problem.fields[field])
    kinds: list[set[str]] = [set(), set()]
    for name, facets in boundary_facets(
        problem, discretisation.elements(discretisation.coarsest_shape)
    ).items():
        condition = boundary_conditions(problem)[name][field]
        absorbs = (
            isinstance(condition, FluxBC) and partial_derivative(condition.remainder, unknown) != 0
        )
        kind = "held" if isinstance(condition, DirichletBC) else "other" if absorbs else "free"
        for end, sign in zip(kinds, (-1, 1), strict=True):
            if (sign * facets.points[f"normal {axis}"] > 0.99).any():
                end.add(kind)
    low, high = (end.pop() if len(end) == 1 else "other" if end else "free" for end in kinds)
    return low, high


def _sample_coefficients(
    family: LaplacianField, eigenvalues: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    varies = eigenvalues > 1e-8 * np.sort(eigenvalues.ravel())[1]
    sizes = family.sigma * np.where(varies, eigenvalues + family.tau**2, np.inf) ** (
        -family.alpha / 2
    )
    return np.asarray(sizes * rng.standard_normal((count, *eigenvalues.shape)))


def _interval_eigenpairs(
    phases: np.ndarray, size: int, ends: BCKinds, dimensions: int
) -> tuple[np.ndarray, np.ndarray]:
    """The wavenumbers on a unit interval, and the orthonormal waves (waves, points)."""
    index = np.arange(min(size - 2, _MAX_MODES[dimensions]))
    if ends[0] == "periodic":
        numbers, sine = 2 * np.pi * ((index + 1) // 2), index % 2 == 1
    else:
        numbers = np.pi * (index + ends.count("held") / 2)
        sine = np.array(ends[0] == "held")
    waves = np.cos(np.outer(phases, numbers) - np.pi / 2 * sine) * np.where(numbers, 2**0.5, 1)
    return numbers, waves.T


def _sum_modes(heights: np.ndarray, waves: tuple[np.ndarray, ...], points: Points) -> np.ndarray:
    if points.scattered and len(waves) == 2:
        return np.stack([np.sum(waves[0] * (one @ waves[1]), axis=0) for one in heights])
    for along in waves:
        heights = np.tensordot(heights, along, (1, 0))
    return heights


@lru_cache(maxsize=8)
def _fem_eigenpairs(problem: Problem, field: int) -> tuple[Shape, np.ndarray, np.ndarray]:
    """By finite elements. A Robin wall takes its coefficient from the middle of its range."""
    discretisation, axes = discretise(problem), problem.domain.axes
    shape = discretisation.fit_shape((_MAX_NODES,) * discretisation.ndim, _MAX_NODES)
    elements = discretisation.elements(shape)
    size, cells = len(elements.nodes), elements.interior
    stiffness = sparse.hstack(cells.integrals[1:]) @ sparse.vstack(cells.operators[1:])
    families = {name: problem.random[name].family for name in problem.scalar_inputs}
    numbers = {
        n: np.mean(family_bounds(f)) for n, f in families.items() if isinstance(f, Uniform | Normal)
    }
    zeros = dict.fromkeys((*problem.fields, *problem.coefficients), np.zeros((size, 1)))
    free = np.ones(size, bool)
    for name, facets in boundary_facets(problem, elements).items():
        condition = boundary_conditions(problem)[name][field]
        if isinstance(condition, DirichletBC):
            free[facets.active_nodes()] = False
        elif isinstance(condition, FluxBC):
            loss = -partial_derivative(
                condition.normal_derivative(axes), problem.field_function(problem.fields[field])
            )
            evaluate = ElementEvaluator(
                elements, facets, numbers | {"t": problem.domain.time.low}, zeros
            )
            weight = np.clip(np.nan_to_num(evaluate(loss), posinf=0), 0, None) + np.zeros(
                (facets.weights.size, 1)
            )
            stiffness = stiffness + facets.integrals[0] @ (facets.operators[0] * weight)
    matrices = (matrix.toarray()[np.ix_(free, free)] for matrix in (stiffness, elements.mass))
    eigenvalues, vectors = scipy.linalg.eigh(*matrices)
    functions = np.zeros((len(eigenvalues), size))
    functions[:, free] = vectors.T
    return shape, eigenvalues, functions
