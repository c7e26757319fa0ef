"""Refusing a problem that is ill-posed anywhere in the range of its random numbers."""

import itertools

import numpy as np

from kacflow.errors import InputError
from kacflow.problem.families import Normal, Uniform
from kacflow.problem.flux import flux_forms
from kacflow.problem.hypercube import refuse_hypercube
from kacflow.problem.problem import Problem
from kacflow.problem.strong import lacks_a_start
from kacflow.problem.symbolic import names_in
from kacflow.solvers import FEM
from kacflow.solvers.stability import check_damped
from kacflow.space.choice import space_of, uses_elements
from kacflow.space.derived import check_derivable
from kacflow.space.inputs import Inputs
from kacflow.space.numbers import extremes

_MOST_CORNERS = 6  # numbers whose extremes are tried in every combination


def check_stated(problem: Problem) -> None:
    """Refuse a problem that only observations complete."""
    refuse_hypercube(problem)
    if problem.unknowns:
        raise InputError(
            f"{next(iter(problem.unknowns.values())).place} is unknown. `kacflow train` fits it."
        )
    if lacks_a_start(problem):
        raise InputError('An initial value is "none". `kacflow train` fits it to observations.')


def check_family(problem: Problem) -> None:
    check_stated(problem)
    check_derivable(problem)
    families = [problem.random[name].family for name in problem.numbers]
    ranges = [extremes(family) for family in families if isinstance(family, Uniform | Normal)]
    corners = np.array(list(itertools.product(*ranges[:_MOST_CORNERS])))
    rng = np.random.default_rng(0)
    values = dict(zip(problem.numbers, corners.T, strict=False))
    for name, ends in zip(problem.numbers, ranges, strict=True):
        values.setdefault(name, rng.choice(ends, len(corners)))
    if not uses_elements(problem):
        check_damped(Inputs(problem, len(corners), values))
        return
    FEM.check(problem)
    space = space_of(problem)
    shape = space.finer(space.coarsest)
    drawn = Inputs.draw(problem, shape, len(corners), rng)
    FEM.check_inputs(Inputs(problem, len(corners), drawn.values | values, drawn.histories), shape)


def has_positive_diffusivity(inputs: Inputs, channels: np.ndarray) -> np.ndarray:
    """(N,): a quick look at the points of these channels, where a random function sets it."""
    problem, space = inputs.problem, inputs.space
    result = np.ones(inputs.count, bool)
    if not problem.coefficients or not uses_elements(problem):
        return result
    evaluate = inputs.with_channels(channels).evaluator(space.shape_of(channels))
    for form in flux_forms(problem):
        for axis, row in enumerate(form.conductivity):
            if names_in(ratio := row[axis] / (form.capacity or 1)) & set(
                problem.coefficients
            ) and not names_in(ratio) & set(problem.histories):
                values = evaluate(ratio).reshape(inputs.count, -1)
                result &= (values > 0).all(axis=1)
    return result
