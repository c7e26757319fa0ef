"""The quadrature rules of a problem's concentrated sources, on one level."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from kacflow.errors import InputError
from kacflow.problem.forms.properties import static_level_sets
from kacflow.problem.language.symbolic import names_in
from kacflow.problem.problem import Problem
from kacflow.problem.sources import Support, strengths
from kacflow.spaces.boundary import condition_masks
from kacflow.spaces.elements import FiniteElements, Quadrature
from kacflow.spaces.sources import PlacedSupport


def source_rule(
    problem: Problem, support: Support, elements: FiniteElements, known: Mapping[str, Any]
) -> Quadrature | None:
    """Return the rule where these numbers put a source, or None if that is outside the domain."""
    mesh, facets = elements.mesh, None
    if support.piece:
        masks = condition_masks(problem, elements.boundary.centres())[1]
        facets = mesh.boundary_facets[masks[support.piece]]
    jumps = _jumps(problem, support)
    return PlacedSupport(support, problem.domain, mesh, known, facets, jumps).rule(elements)


def distinct_places(
    known: Mapping[str, np.ndarray], count: int
) -> Iterator[tuple[dict[str, float], np.ndarray]]:
    """Yield each distinct set of some numbers (count,), and a mask of the samples that have it."""
    places = np.reshape(list(known.values()), (len(known), count)).T
    for place in np.unique(places, axis=0) if known else places[:1]:
        yield dict(zip(known, place, strict=True)), (places == place).all(axis=1)


@lru_cache(maxsize=256)
def _jumps(problem: Problem, support: Support) -> list[Any]:
    own = [strengths(term).get(support.levels) for term in problem.terms]
    return static_level_sets([each for each in own if each is not None], problem.domain.axes)


@lru_cache(maxsize=4)
def fixed_source_rules(problem: Problem, elements: FiniteElements) -> dict[str, Quadrature]:
    """Return the rule of each source that never moves, by its region.

    Raises:
        InputError: If one lies outside the domain, or off its piece of the boundary.
    """
    rules = {}
    for support in (each for each in problem.sources if each.is_fixed(problem.domain)):
        if (rule := source_rule(problem, support, elements, {})) is None:
            where = "does not cross that piece" if support.piece else "lies outside the domain"
            if len(support.levels) == 1 and len(names_in(support.levels[0])) > 1:
                where += (
                    ", or is a closed curve that is too small to mesh. For a point, write "
                    "delta(x - a)*delta(y - b)"
                )
            raise InputError(f"{support} acts nowhere: it {where}.")
        rules[support.region] = rule
    return rules
