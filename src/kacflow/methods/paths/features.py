"""Finding the few functions of position that a solution in many dimensions depends on.

It starts from those in the data, such as sum(x^2). Itô's formula gives the drift and the
covariance of these along a path. Any new function in them is added, and treated likewise. If none
is new, the functions form a Markov process of their own, and the solution depends on position
through them alone. Otherwise the first few are the leading terms of its expansion in time.
"""

from collections.abc import Callable, Iterator
from itertools import combinations_with_replacement

import numpy as np
from sympy import Expr

from kacflow.defaults import paths as defaults
from kacflow.methods.paths.smoothing import is_smooth
from kacflow.models.feature_solution import features_in
from kacflow.problem.forms.parabolic import ParabolicForm
from kacflow.problem.language import vector_calculus as calculus
from kacflow.problem.language.symbolic import tree_size
from kacflow.problem.language.vectors import (
    GRADIENT,
    POSITION,
    leaf,
    quantities_in,
    total,
    uses_field,
)
from kacflow.spaces.queries import Queries, QueryEvaluator

_GROUPS = 4  # of probes that share their time and parameters


def find_features(
    form: ParabolicForm, seeds: tuple[Expr, ...], probes: Queries, smooth: Callable[[Expr], Expr]
) -> tuple[list[Expr], bool]:
    """Return the features, starting with the `seeds`, and whether they are all that there are.

    Args:
        form: The equation.
        seeds: The features of the data.
        probes: Places that paths visit.
        smooth: It removes the kinks from a function that comes of the coefficients.
    """
    shared = np.arange(len(probes.elapsed)) % _GROUPS
    grouped = Queries(probes.points, probes.elapsed[shared], probes.parameters[shared])
    evaluate = QueryEvaluator(tuple(form.problem.random), grouped, np)
    features, seen, is_closed = dict.fromkeys(seeds, 0), set(seeds), True
    for candidate, order in _candidates(form, features):
        if candidate in seen or uses_field(candidate):
            continue
        seen.add(candidate)
        for feature in features_in((smooth(candidate),)):
            values = np.array(list(map(evaluate.scalar, [feature, *features])))
            if not np.isfinite(values).all() or not _is_usable(feature):
                is_closed = False
            elif _is_new(values):
                if len(features) >= max(defaults.MAX_FEATURES, len(seeds)):
                    return _leading(form, list(features), len(seeds)), False
                features[feature] = order
    return (
        (list(features), True) if is_closed else (_leading(form, list(features), len(seeds)), False)
    )


def _candidates(form: ParabolicForm, orders: dict[Expr, int]) -> Iterator[tuple[Expr, int]]:
    """Yield the functions in the features' drifts and covariances, the lowest order first.

    `orders` holds the features so far, and grows meanwhile. A drift adds one to the order. A
    covariance adds two, since it matters only as far as the solution is curved in the features.
    """
    dimensions, done = form.dimensions, set[tuple[Expr, ...]]()
    while True:
        waiting = {(each,): order + 1 for each, order in orders.items()}
        pairs = combinations_with_replacement(orders, 2)
        waiting |= {pair: sum(map(orders.__getitem__, pair)) + 2 for pair in pairs}
        if not (left := [job for job in waiting if job not in done]):
            return
        done.add(job := min(left, key=waiting.__getitem__))
        first, *second = (calculus.gradient(each, dimensions) for each in job)
        if second:
            terms = total(calculus.apply(form.diffusion, first) * second[0], dimensions)
        else:
            terms = form.diffuse(job[0]) + calculus.apply(form.lower_order, first, GRADIENT)
        yield from ((feature, waiting[job]) for feature in features_in((terms,)))


def _is_usable(feature: Expr) -> bool:
    return is_smooth(feature) and tree_size(feature)[0] <= defaults.MAX_FEATURE_NODES


def _is_new(values: np.ndarray) -> bool:
    """Return whether the first row is no affine function of the others, in some group of probes."""
    for group in range(_GROUPS):
        rows = values[:, group::_GROUPS]
        centred = rows - rows.mean(axis=1, keepdims=True)
        target, *others = (
            centred / (centred.std(axis=1) + 1e-9 * np.abs(rows).max(axis=1) + 1e-300)[:, None]
        )
        known = np.array(others).reshape(len(others), len(target)).T
        if np.std(target - known @ np.linalg.lstsq(known, target)[0]) > defaults.MIN_NOVELTY:
            return True
    return False


def _leading(form: ParabolicForm, features: list[Expr], seeds: int) -> list[Expr]:
    """Return the first few of features that do not suffice, and any that are linear.

    Each later one is a derivative of those before. It is rougher, and slows the training.
    """
    count = max(seeds, defaults.LEADING_FEATURES)
    gradients = (calculus.gradient(feature, form.dimensions) for feature in features[count:])
    pairs = zip(features[count:], gradients, strict=True)
    linear = [feature for feature, gradient in pairs if POSITION not in quantities_in(gradient)]
    return list(dict.fromkeys([*features[:count], *linear, *few_coordinates(form)]))


def few_coordinates(form: ParabolicForm) -> list[Expr]:
    """Return the components of x if they are few enough to be features themselves, else none."""
    count = form.dimensions * (form.dimensions <= defaults.MAX_PLAIN_DIMENSIONS)
    return [leaf(POSITION, index) for index in range(count)]
