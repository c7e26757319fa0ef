"""Random sums of the Laplacian's eigenfunctions, under a problem's walls made homogeneous."""

import math
from functools import lru_cache

import numpy as np
import scipy.linalg
from scipy import sparse

from kacflow.problem.conditions import Flux, Held, conditions
from kacflow.problem.families import Laplacian, Normal, Uniform
from kacflow.problem.problem import Problem
from kacflow.problem.symbolic import partial
from kacflow.space.choice import space_of
from kacflow.space.elements import ElementEvaluator
from kacflow.space.grid import Shape
from kacflow.space.numbers import extremes
from kacflow.space.points import Points
from kacflow.space.walls import lay_walls

_MOST_NODES = 1400  # for a dense eigenproblem
_MOST_WAVES = {1: 2048, 2: 256, 3: 48}

Ends = tuple[str, str]  # each "held", "free", "other" or "periodic"


def draw_between_walls(
    family: Laplacian,
    problem: Problem,
    field: int,
    of: tuple[str, ...],
    shape: Shape,
    count: int,
    rng: np.random.Generator,
) -> np.ndarray:
    space, domain = space_of(problem), problem.domain
    ends = {axis: wall_ends(problem, field, axis) for axis in of}
    plain = not (domain.region or domain.radial_power or "other" in sum(ends.values(), ()))
    if of == domain.axes and not plain:
        own, eigenvalues, functions = _computed(problem, field)
        heights = _heights(family, eigenvalues, count, rng)
        return space.resize((heights @ functions).reshape(count, *own), shape)
    box = space.along(of) if space.dimensions == len(domain.axes) else None
    points = space.points(shape).within(domain.box_along(of))
    sizes = points.shape if box else (int(math.sqrt(shape[0])),) * len(of)
    numbers, waves = zip(
        *map(_waves, points.phases(), sizes, ends.values(), [len(of)] * len(of)), strict=True
    )
    lengths = points.domain.lengths
    squares = [(k / length) ** 2 for k, length in zip(np.ix_(*numbers), lengths, strict=True)]
    heights = _heights(family, np.asarray(sum(squares)), count, rng) / math.sqrt(math.prod(lengths))
    values = _summed(heights, waves, points)
    return space.extend(values, of, shape) if box else values


def wall_ends(problem: Problem, field: int, axis: str) -> Ends:
    """What each of the two walls across an axis does to a field."""
    if axis in problem.domain.periodic:
        return "periodic", "periodic"
    space, unknown = space_of(problem), problem.unknown(problem.fields[field])
    kinds: list[set[str]] = [set(), set()]
    for name, facets in lay_walls(problem, space.elements(space.coarsest)).items():
        condition = conditions(problem)[name][field]
        absorbs = isinstance(condition, Flux) and partial(condition.rest, unknown) != 0
        kind = "held" if isinstance(condition, Held) else "other" if absorbs else "free"
        for end, sign in zip(kinds, (-1, 1), strict=True):
            if (sign * facets.places[f"normal {axis}"] > 0.99).any():
                end.add(kind)
    low, high = (end.pop() if len(end) == 1 else "other" if end else "free" for end in kinds)
    return low, high


def _heights(
    family: Laplacian, eigenvalues: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    varies = eigenvalues > 1e-8 * np.sort(eigenvalues.ravel())[1]
    sizes = family.sigma * np.where(varies, eigenvalues + family.tau**2, np.inf) ** (
        -family.alpha / 2
    )
    return np.asarray(sizes * rng.standard_normal((count, *eigenvalues.shape)))


def _waves(
    phases: np.ndarray, size: int, ends: Ends, dimensions: int
) -> tuple[np.ndarray, np.ndarray]:
    """The wavenumbers on a unit interval, and the orthonormal waves (waves, points)."""
    index = np.arange(min(size - 2, _MOST_WAVES[dimensions]))
    if ends[0] == "periodic":
        numbers, sine = 2 * np.pi * ((index + 1) // 2), index % 2 == 1
    else:
        numbers = np.pi * (index + ends.count("held") / 2)
        sine = np.array(ends[0] == "held")
    waves = np.cos(np.outer(phases, numbers) - np.pi / 2 * sine) * np.where(numbers, 2**0.5, 1)
    return numbers, waves.T


def _summed(heights: np.ndarray, waves: tuple[np.ndarray, ...], points: Points) -> np.ndarray:
    if points.scattered and len(waves) == 2:
        return np.stack([np.sum(waves[0] * (one @ waves[1]), axis=0) for one in heights])
    for along in waves:
        heights = np.tensordot(heights, along, (1, 0))
    return heights


@lru_cache(maxsize=8)
def _computed(problem: Problem, field: int) -> tuple[Shape, np.ndarray, np.ndarray]:
    """By finite elements. A Robin wall takes its coefficient from the middle of its range."""
    space, axes = space_of(problem), problem.domain.axes
    shape = space.fit((_MOST_NODES,) * space.dimensions, _MOST_NODES)
    elements = space.elements(shape)
    size, cells = len(elements.nodes), elements.interior
    stiffness = sparse.hstack(cells.integrals[1:]) @ sparse.vstack(cells.operators[1:])
    families = {name: problem.random[name].family for name in problem.numbers}
    numbers = {
        n: np.mean(extremes(f)) for n, f in families.items() if isinstance(f, Uniform | Normal)
    }
    zeros = dict.fromkeys((*problem.fields, *problem.coefficients), np.zeros((size, 1)))
    free = np.ones(size, bool)
    for name, facets in lay_walls(problem, elements).items():
        condition = conditions(problem)[name][field]
        if isinstance(condition, Held):
            free[facets.touched_nodes()] = False
        elif isinstance(condition, Flux):
            loss = -partial(condition.outward_slope(axes), problem.unknown(problem.fields[field]))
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
