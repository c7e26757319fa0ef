"""The load of the concentrated sources whose place in the mesh depends on an input or on time."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from kacflow.problem.forms.weak import Integrand
from kacflow.problem.language.symbolic import names_in
from kacflow.problem.problem import Problem
from kacflow.problem.sources import Support
from kacflow.solvers.fem.terms import integrands
from kacflow.spaces.elements import ElementEvaluator, FiniteElements, Quadrature
from kacflow.spaces.source_rules import distinct_places, source_rule
from kacflow.spaces.sources import is_point, point_rule


@lru_cache(maxsize=32)
def moving_terms(problem: Problem) -> dict[Support, list[Integrand]]:
    """Return the terms of the weak form on each support that is not fixed."""
    moving = (each for each in problem.sources if not each.is_fixed(problem.domain))
    return {each: [t for t in integrands(problem) if t.region == each.region] for each in moving}


def moving_load(
    problem: Problem,
    elements: FiniteElements,
    known: Mapping[str, Any],
    functions: Mapping[str, np.ndarray],
    count: int,
) -> np.ndarray:
    """Return their part of the residual, (count, unknowns). One outside the domain has none.

    Args:
        problem: It has some `moving_terms`.
        elements: Those of the level.
        known: The time and the inputs that are numbers, each (count,) or one for all.
        functions: The nodal values of the inputs that are functions of place, (nodes, count).
        count: The number of samples.
    """
    total = np.zeros((count, elements.node_count, len(problem.fields)))
    for support, terms in moving_terms(problem).items():
        names = sorted(set().union(*map(names_in, support.levels)) & set(known))
        place = tuple((name, tuple(np.broadcast_to(known[name], count))) for name in names)
        for rule, acts in _rules(problem, support, elements, place, count):
            evaluate, (rows, samples) = ElementEvaluator(elements, rule, known, functions), acts
            for term in terms:
                values = np.broadcast_to(evaluate(term.value), (rule.weights.size, count))
                weighted = (
                    values.reshape(*rule.weights.shape, -1)[rows, :, samples] * rule.weights[rows]
                )
                local = np.einsum("rp,rpc->rc", weighted, rule.reference[rows, 0])
                np.add.at(total, (samples[:, None], rule.nodes[rows], term.field), local)
    return total.reshape(count, -1)


@lru_cache(maxsize=16)
def _rules(
    problem: Problem,
    support: Support,
    elements: FiniteElements,
    place: tuple[tuple[str, tuple[float, ...]], ...],
    count: int,
) -> list[tuple[Quadrature, np.ndarray]]:
    """Return rules for each sample's `place`, with the pairs (2, pairs) of a row and its sample."""
    known = {name: np.array(values) for name, values in place}
    if is_point(support, problem.domain):
        return [(point_rule(support, elements, known, count), np.tile(range(count), (2, 1)))]
    found = []
    for numbers, samples in distinct_places(known, count):
        if rule := source_rule(problem, support, elements, numbers):
            rows = np.ones(len(rule.cells), bool)
            found.append((rule, np.array(np.nonzero(np.outer(rows, samples)))))
    return found
