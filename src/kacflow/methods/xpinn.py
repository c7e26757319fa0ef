"""XPINN (Jagtap and Karniadakis, 2020): a network for each subdomain, in space or in time.

Where two meet, their values, their fluxes and their residuals are to agree.
"""

from dataclasses import replace

import numpy as np
import sympy
from sympy import Expr

from kacflow.errors import InputError
from kacflow.methods.collocation import plan as collocation
from kacflow.methods.collocation.statement import Statement
from kacflow.methods.collocation.windows import choose_windows
from kacflow.methods.method import SolutionMethod, SolutionPlan
from kacflow.networks.patches import Patches
from kacflow.problem.problem import Problem
from kacflow.problem.strong import residual
from kacflow.problem.symbolic import Step, names_in, show, symbol
from kacflow.problem.traits import fixed_levels
from kacflow.space.evaluate import Evaluator
from kacflow.space.places import in_domain
from kacflow.training.budget import Budget

_MOST_SUBDOMAINS = 8


def _cuts(problem: Problem) -> tuple[Expr, ...]:
    """As given; or else where a coefficient jumps; or else halfway in time, or along the length."""
    domain = problem.domain
    jumps = fixed_levels(list(map(residual, problem.equations)), domain.coordinates)
    if cuts := problem.settings.cuts or tuple(
        j for j in jumps if not names_in(j) & set(domain.periodic)
    ):
        return cuts
    walled = [axis for axis in domain.axes if axis not in domain.periodic]
    if domain.steady and not walled:
        raise InputError("A steady periodic problem has nowhere to cut. Use --method pinn.")
    name = max(walled, key=lambda axis: domain.space[axis].length) if domain.steady else "t"
    return (symbol(name) - domain.spans[name].low - domain.spans[name].length / 2,)


def _masks(problem: Problem) -> list[Expr]:
    """One for each combination of sides that the domain has points on."""
    cuts = _cuts(problem)
    evaluate = Evaluator(in_domain(problem.domain, 50_000, np.random.default_rng(0)))
    sides = np.array([evaluate(level) > 0 for level in cuts])
    for level, own in zip(cuts, sides, strict=True):
        if names_in(level) & set(problem.domain.periodic):
            raise InputError(
                f"The cut {show(level)} = 0 crosses a periodic axis. Cut along another."
            )
        if problem.settings.cuts and own.all() == own.any():
            raise InputError(f"The cut {show(level)} = 0 misses the domain.")
    if len(found := np.unique(sides.T, axis=0)) > _MOST_SUBDOMAINS:
        raise InputError(
            f"The cuts make {len(found)} subdomains, past the limit of {_MOST_SUBDOMAINS}."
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
    _masks(problem)


def _plan(statement: Statement, budget: Budget, rng: np.random.Generator) -> SolutionPlan:
    (window,) = choose_windows(statement, single=True)
    masks = _masks(statement.problem)
    network = Patches(collocation.dense_network([window], budget, 1.2 / len(masks)), len(masks))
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
    lambda problem: Statement(problem, _cuts(problem)),
)
