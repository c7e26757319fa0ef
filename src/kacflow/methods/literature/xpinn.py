"""XPINN (Jagtap and Karniadakis, 2020): a network for each subdomain, in space or in time.

Where two meet, their values, their fluxes and their residuals are to agree.
"""

from dataclasses import replace

import numpy as np
import sympy
from sympy import Expr

from kacflow.defaults import literature as defaults
from kacflow.errors import InputError
from kacflow.methods.collocation import plan as collocation
from kacflow.methods.collocation.problem import CollocationProblem
from kacflow.methods.collocation.solution_plan import SolutionPlan
from kacflow.methods.collocation.trial.windows import choose_windows
from kacflow.methods.solutions.method import SolutionMethod
from kacflow.networks.subdomains import SubdomainNetwork
from kacflow.problem.evaluate import Evaluator
from kacflow.problem.forms.properties import static_level_sets
from kacflow.problem.forms.strong import residual
from kacflow.problem.language.symbolic import Step, format_expr, names_in, symbol
from kacflow.problem.problem import Problem
from kacflow.spaces.sampling import sample_interior
from kacflow.training.budget import Budget


def _interfaces(problem: Problem) -> tuple[Expr, ...]:
    """Return the level sets whose zeros divide the subdomains.

    They are `training.cuts`, or else where a coefficient jumps. Failing both, the span of time is
    halved, or the longest axis of a steady problem.
    """
    domain = problem.domain
    jumps = static_level_sets(list(map(residual, problem.equations)), domain.coordinates)
    usable_jumps = tuple(jump for jump in jumps if not names_in(jump) & set(domain.periodic))
    if cuts := problem.settings.cuts or usable_jumps:
        return cuts
    bounded = [axis for axis in domain.axes if axis not in domain.periodic]
    if domain.steady and not bounded:
        raise InputError("A steady periodic problem has nowhere to cut. Use --method pinn.")
    name = max(bounded, key=lambda axis: domain.intervals[axis].length) if domain.steady else "t"
    return (symbol(name) - domain.spans[name].low - domain.spans[name].length / 2,)


def _subdomain_masks(problem: Problem) -> list[Expr]:
    """Return an indicator function for each combination of the cuts' sides that has points."""
    cuts, rng = _interfaces(problem), np.random.default_rng(0)
    evaluate = Evaluator(sample_interior(problem.domain, defaults.SUBDOMAIN_SEARCH_POINTS, rng))
    sides = np.array([evaluate(level) > 0 for level in cuts])
    for level, is_above in zip(cuts, sides, strict=True):
        if names_in(level) & set(problem.domain.periodic):
            raise InputError(
                f"The cut {format_expr(level)} = 0 crosses a periodic axis. Cut along another."
            )
        if problem.settings.cuts and is_above.all() == is_above.any():
            raise InputError(f"The cut {format_expr(level)} = 0 misses the domain.")
    subdomains = np.unique(sides.T, axis=0)
    if len(subdomains) > defaults.MAX_SUBDOMAINS:
        raise InputError(
            f"The cuts make {len(subdomains)} subdomains, past the limit of "
            f"{defaults.MAX_SUBDOMAINS}."
        )

    def side(level: Expr, above: bool) -> Expr:
        return Step(level) if above else 1 - Step(level)

    return [sympy.Mul(*map(side, cuts, subdomain)) for subdomain in subdomains]


def _check(problem: Problem) -> None:
    collocation.check(problem)
    _subdomain_masks(problem)


def _plan(
    formulation: CollocationProblem, budget: Budget, rng: np.random.Generator
) -> SolutionPlan:
    (window,) = choose_windows(formulation, single=True)
    masks = _subdomain_masks(formulation.problem)
    fraction = defaults.XPINN_WEIGHT_FRACTION / len(masks)
    network = SubdomainNetwork(collocation.dense_network([window], budget, fraction), len(masks))
    masked = replace(window, trial=replace(window.trial, features=(*window.trial.features, *masks)))
    plan = collocation.plan([masked], network, rng)
    return replace(plan, choices=plan.choices | {"subdomains": len(masks)})


XPINN = SolutionMethod(
    name="xpinn",
    networks=("mlp",),
    settings=(*collocation.SETTINGS, "cuts"),
    step_seconds=defaults.SOLUTION_STEP_SECONDS,
    check=_check,
    plan=_plan,
    formulate=lambda problem: CollocationProblem(problem, _interfaces(problem)),
)
