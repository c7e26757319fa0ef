"""Refusing a problem that is ill-posed anywhere in the range of its random parameters."""

import itertools

import numpy as np

from kacflow.defaults import solvers as defaults
from kacflow.errors import InputError
from kacflow.inputs.batch import Inputs
from kacflow.outputs.compute import check_output_expressions
from kacflow.problem.families import Normal, Uniform
from kacflow.problem.forms.flux import flux_forms
from kacflow.problem.forms.parabolic import reject_hypercube
from kacflow.problem.forms.strong import lacks_initial_condition
from kacflow.problem.language.symbolic import names_in
from kacflow.problem.problem import Problem
from kacflow.solvers import FEM
from kacflow.solvers.fourier.stability import check_damped
from kacflow.spaces.backends import backend_of
from kacflow.spaces.choice import discretise


def check_fully_specified(problem: Problem) -> None:
    """Raise `InputError` for a problem that only observations complete, or on a hypercube."""
    reject_hypercube(problem)
    if problem.unknowns:
        raise InputError(
            f"{next(iter(problem.unknowns.values())).location} is unknown. `kacflow train` fits it."
        )
    if lacks_initial_condition(problem):
        raise InputError('An initial value is "none". `kacflow train` fits it to observations.')


def check_family(problem: Problem) -> None:
    """Raise `InputError` if the problem is ill-posed at a corner of its parameters' ranges."""
    check_fully_specified(problem)
    check_output_expressions(problem)
    families = [problem.random[name].family for name in problem.scalar_inputs]
    ranges = [family.bounds for family in families if isinstance(family, Uniform | Normal)]
    corners = np.array(list(itertools.product(*ranges[: defaults.MAX_CORNER_PARAMETERS])))
    rng = np.random.default_rng(0)
    values = dict(zip(problem.scalar_inputs, corners.T, strict=False))
    for name, ends in zip(problem.scalar_inputs, ranges, strict=True):
        values.setdefault(name, rng.choice(ends, len(corners)))
    if discretise(problem).is_spectral:
        check_damped(Inputs(problem, len(corners), values))
        return
    FEM.check(problem)
    discretisation = discretise(problem)
    shape = discretisation.coarsest_shape
    if problem.domain.mesh is None:
        shape = discretisation.finer_shape(shape)
    samples = Inputs.sample(problem, shape, len(corners), rng)
    extremes = Inputs(problem, len(corners), samples.values | values, samples.histories)
    FEM.check_inputs(extremes, shape)


def has_positive_diffusivity(inputs: Inputs, channels: np.ndarray) -> np.ndarray:
    """Return (N,): whether any diffusivity that a random function sets is positive.

    It is a quick check, at the points of `channels` only.
    """
    problem, discretisation = inputs.problem, inputs.discretisation
    result = np.ones(inputs.count, bool)
    if not problem.coefficients or discretise(problem).is_spectral:
        return result
    shape, backend = discretisation.shape_of(channels), backend_of(channels)
    known = discretisation.broadcast_inputs(inputs.with_channels(channels).values, shape)
    for form in flux_forms(problem):
        for axis, row in enumerate(form.conductivity):
            diffusivity = row[axis] / (form.capacity or 1)
            names = names_in(diffusivity)
            if names & set(problem.coefficients) and not names & set(problem.time_inputs):
                values = backend.evaluate_at_nodes(discretisation, shape, known, diffusivity)
                result = result & (values.reshape(inputs.count, -1) > 0).all(axis=1)
    return result
