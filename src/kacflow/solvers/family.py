"""Refusing a problem that is ill-posed anywhere in the range of its random numbers."""

import itertools

import numpy as np

from kacflow.errors import InputError
from kacflow.problem.families import Normal, Uniform
from kacflow.problem.problem import Problem
from kacflow.problem.strong import lacks_a_start
from kacflow.problem.traits import needs_elements
from kacflow.solvers import FEM
from kacflow.solvers.stability import check_damped
from kacflow.space.choice import space_of
from kacflow.space.derived import check_derivable
from kacflow.space.inputs import Inputs
from kacflow.space.numbers import extremes

_MOST_CORNERS = 6  # numbers whose extremes are tried in every combination


def check_stated(problem: Problem) -> None:
    """Refuse a problem that only observations complete."""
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
    corners, rng = (
        np.array(list(itertools.product(*ranges[:_MOST_CORNERS]))),
        np.random.default_rng(0),
    )
    values = dict(zip(problem.numbers, corners.T, strict=False))
    for name, ends in zip(problem.numbers, ranges, strict=True):
        values.setdefault(name, rng.choice(ends, len(corners)))
    if not needs_elements(problem):
        check_damped(Inputs(problem, len(corners), values))
        return
    FEM.check(problem)
    space = space_of(problem)
    shape = space.finer(space.coarsest)
    drawn = Inputs.draw(problem, shape, len(corners), rng)
    FEM.check_inputs(Inputs(problem, len(corners), drawn.values | values), shape)
