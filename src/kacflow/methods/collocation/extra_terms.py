"""Optional terms of the loss in the interior: a Sobolev residual, and a regulariser."""

from collections.abc import Sequence
from dataclasses import replace

from sympy import Expr

from kacflow.defaults import collocation as defaults
from kacflow.errors import InputError
from kacflow.methods.collocation.compiler import compile_residual
from kacflow.methods.collocation.trial.windows import TimeWindow
from kacflow.problem.language.symbolic import symbol
from kacflow.problem.problem import Problem


def check_regulariser(problem: Problem) -> None:
    """Refuse a regulariser that has no weight."""
    if problem.settings.regulariser and not problem.settings.regularisation:
        raise InputError(
            "training.regulariser needs its ε, such as training.regularisation = 0.001."
        )


def with_extra_terms(phases: list[TimeWindow]) -> list[TimeWindow]:
    """Add the terms that the settings ask for to each phase of training."""
    formulation = phases[0].formulation
    settings = formulation.problem.settings
    if settings.derivative_weight:
        phases = [_with_sobolev_terms(phase, settings.derivative_weight) for phase in phases]
    if settings.regularisation:
        # A second fit states the error. With the same ε it would share the first one's bias.
        second = 1 if formulation.determined else defaults.SECOND_FIT_REGULARISATION
        phases = [
            _with_regulariser(phase, settings.regularisation * (second if index else 1))
            for index, phase in enumerate(phases)
        ]
    return phases


def _with_sobolev_terms(window: TimeWindow, weight: float) -> TimeWindow:
    """Make the interior residual a Sobolev one: its first derivatives are to vanish too."""
    problem = window.formulation.problem
    gradients = [
        compile_residual(expression, problem).expression.diff(symbol(name))
        for expression in window.residual_terms[0].expressions
        for name in problem.domain.coordinates
    ]
    return _with_interior_terms(window, gradients, weight)


def _with_regulariser(window: TimeWindow, epsilon: float) -> TimeWindow:
    """Add ε²‖Lv‖² (Shin, Zhang and Karniadakis, 3.6). By default L is each field's gradient.

    Lv is relative, as the residuals are. Readings weigh less than the equations, and the term is
    scaled with them, so that ε compares with their relative noise as in Tikhonov's method.
    """
    problem = window.formulation.problem
    gradients = [part for field in problem.fields for part in problem.gradient(field)]
    weight = epsilon**2 / (defaults.MAX_PHYSICS_WEIGHT if problem.observations else 1)
    return _with_interior_terms(window, problem.settings.regulariser or gradients, weight)


def _with_interior_terms(window: TimeWindow, terms: Sequence[Expr], weight: float) -> TimeWindow:
    """Add `weight` times the mean squares of these terms to the loss."""
    interior, *others = window.residual_terms
    weights = interior.weights * (len(interior.expressions) // len(interior.weights))
    interior = replace(
        interior,
        expressions=(*interior.expressions, *terms),
        weights=weights + (weight,) * len(terms),
    )
    formulation = window.formulation.with_jets_for(terms)
    return replace(window, formulation=formulation, residual_terms=[interior, *others])
