"""XPINN (Jagtap and Karniadakis, 2020): a network for each subdomain, in space or in time.

Where two meet, their values, their fluxes and their residuals are to agree.
"""

from dataclasses import replace

import numpy as np
import sympy
from sympy import Expr

from kacflow.errors import InputError
from kacflow.methods.collocation import plan as collocation
from kacflow.methods.collocation.problem import CollocationProblem
from kacflow.methods.collocation.trial.windows import choose_windows
from kacflow.methods.method import SolutionMethod, SolutionPlan
from kacflow.networks.subdomains import SubdomainNetwork
from kacflow.problem.forms.properties import static_level_sets
from kacflow.problem.forms.strong import residual
from kacflow.problem.language.symbolic import Step, format_expr, names_in, symbol
from kacflow.problem.problem import Problem
from kacflow.spaces.evaluate import Evaluator
from kacflow.spaces.sampling import sample_interior
from kacflow.training.budget import Budget

_MAX_SUBDOMAINS = 8


def _interfaces(problem: Problem) -> tuple[Expr, ...]:
    """As given; or else where a coefficient jumps; or else halfway in time, or along the length."""
    domain = problem.domain
    jumps = static_level_sets(list(map(residual, problem.equations)), domain.coordinates)
    if cuts := problem.settings.cuts or tuple(
        j for j in jumps if not names_in(j) & set(domain.periodic)
    ):
        return cuts
    walled = [axis for axis in domain.axes if axis not in domain.periodic]
    if domain.steady and not walled:
        raise InputError("A steady periodic problem has nowhere to cut. Use --method pinn.")
    name = max(walled, key=lambda axis: domain.intervals[axis].length) if domain.steady else "t"
    return (symbol(name) - domain.spans[name].low - domain.spans[name].length / 2,)


def _subdomain_masks(problem: Problem) -> list[Expr]:
    """One for each combination of sides that the domain has points on."""
    cuts = _interfaces(problem)
    evaluate = Evaluator(sample_interior(problem.domain, 50_000, np.random.default_rng(0)))
    sides = np.array([evaluate(level) > 0 for level in cuts])
    for level, own in zip(cuts, sides, strict=True):
        if names_in(level) & set(problem.domain.periodic):
            raise InputError(
                f"The cut {format_expr(level)} = 0 crosses a periodic axis. Cut along another."
            )
        if problem.settings.cuts and own.all() == own.any():
            raise InputError(f"The cut {format_expr(level)} = 0 misses the domain.")
    if len(found := np.unique(sides.T, axis=0)) > _MAX_SUBDOMAINS:
        raise InputError(
            f"The cuts make {len(found)} subdomains, past the limit of {_MAX_SUBDOMAINS}."
        )
    return [
        sympy.Mul(
            *(
                Step(level) if above else 1 - Step(level)
                for level, above in zip(cuts, row, strict=True)
            )
        )
        for row in found
    ]


def _check(problem: Problem) -> None:
    collocation.check(problem)
    _subdomain_masks(problem)


def _plan(statement: CollocationProblem, budget: Budget, rng: np.random.Generator) -> SolutionPlan:
    (window,) = choose_windows(statement, single=True)
    masks = _subdomain_masks(statement.problem)
    network = SubdomainNetwork(
        collocation.dense_network([window], budget, 1.2 / len(masks)), len(masks)
    )
    masked = replace(window, trial=replace(window.trial, features=(*window.trial.features, *masks)))
    plan = collocation.plan([masked], network, rng)
    return replace(plan, choices=plan.choices | {"subdomains": len(masks)})


XPINN = SolutionMethod(
    "xpinn",
    ("mlp",),
    (*collocation.SETTINGS, "cuts"),
    0.1,
    _check,
    _plan,
    lambda problem: CollocationProblem(problem, _interfaces(problem)),
)
