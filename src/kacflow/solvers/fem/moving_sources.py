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
from kacflow.spaces.elements import ElementEvaluator, FiniteElements
from kacflow.spaces.source_rules import source_rule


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
        places = np.reshape([np.broadcast_to(known[name], count) for name in names], (-1, count))
        for place in np.unique(places.T, axis=0) if names else places.T[:1]:
            rows = np.flatnonzero((place == places.T).all(axis=1))
            if rule := source_rule(
                problem, support, elements, dict(zip(names, place, strict=True))
            ):
                evaluate = ElementEvaluator(elements, rule, known, functions)
                for term in terms:
                    values = np.broadcast_to(evaluate(term.value), (rule.weights.size, count))
                    weighted = values[:, rows].T.reshape(-1, *rule.weights.shape) * rule.weights
                    local = np.einsum("nrp,rpc->nrc", weighted, rule.shape_function(0))
                    np.add.at(total, (rows[:, None, None], rule.nodes, term.field), local)
    return total.reshape(count, -1)
