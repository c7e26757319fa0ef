"""Refusing a closed domain into which more of an incompressible flow is sent than can leave."""

import numpy as np
import sympy
from sympy import Expr

from kacflow.defaults import fem as defaults
from kacflow.errors import InputError
from kacflow.problem.evaluate import Evaluator
from kacflow.problem.forms.coupled_conditions import coupled_conditions
from kacflow.problem.forms.flux import flux_forms, without_gradients
from kacflow.problem.forms.matching import constrained_fields
from kacflow.problem.forms.weak import INTERIOR, dot
from kacflow.problem.language.symbolic import ONE, ZERO, normal, partial_derivative, uses_time
from kacflow.problem.problem import Problem
from kacflow.solvers.fem.assembly import Assembler


def check_net_inflow(assembler: Assembler, state: np.ndarray) -> None:
    """Raise `InputError` unless the prescribed flows balance wherever a multiplier's level is free.

    The state (N, unknowns) gives any other field that the constraint has, such as a density.
    """
    problem, dofs = assembler.problem, assembler.dofs
    span, count = problem.domain.time, 9 if any(map(uses_time, problem.terms)) else 1
    for gauge in dofs.constraints.gauges if dofs.constraints else ():
        terms = {name: _flow(problem, gauge.field, name) for name in dofs.boundary}
        terms[INTERIOR] = [_production(problem, gauge.field)]
        for time in np.linspace(span.low, span.high, count):
            evaluators = assembler.evaluators(state, np.zeros_like(state), time)
            net, gross, rounding = np.zeros((3, assembler.count))
            for region, parts in terms.items():
                rule = dofs.quadratures[region]
                weights = (rule.weights * gauge.has_node[rule.nodes[:, :1]]).reshape(-1, 1)
                for part in parts:
                    flows = weights * evaluators[region](part)
                    net, gross = net + flows.sum(axis=0), gross + np.abs(flows).sum(axis=0)
                    rounding += weights.sum() * _rounding(problem, part, evaluators[INTERIOR])
            if (np.abs(net) > defaults.NET_INFLOW_RTOL * gross + rounding).any():
                when = f" at t = {problem.domain.clock(time):g}" if count > 1 else ""
                raise InputError(
                    f"{flux_forms(problem)[gauge.field].location} cannot hold{when}: the flows "
                    f"that are prescribed in and out differ by {np.abs(net).max():.3g}. Balance "
                    "them, or give an outlet a traction, as in dot(stress, normal) = 0."
                )


def _rounding(problem: Problem, flow: Expr, inside: Evaluator) -> np.ndarray:
    """Return (N or 1,): the flow per area that is rounding, from the size of its formula inside.

    On the wall it may have no size: a lid's flow is along it, and sin(pi*x) is 1e-16 at x = 1.
    """
    head_on = flow.xreplace({normal(axis): ONE for axis in problem.domain.axes})
    sizes = np.nan_to_num(np.abs(np.atleast_2d(inside(head_on))), posinf=0)
    return np.asarray(1e-12 * sizes.mean(axis=0))


def _flow(problem: Problem, multiplier: int, name: str) -> list[Expr]:
    """Return each component's share of the prescribed flow through a piece."""
    source, piece = flux_forms(problem)[multiplier].source, coupled_conditions(problem)[name]
    outward, shares = tuple(map(normal, problem.domain.axes)), []
    for index in constrained_fields(problem)[multiplier]:
        gradient = problem.gradient(problem.fields[index])
        tied = (
            tie.weights[index] * tie.value / dot(tie.weights, tie.weights) for tie in piece.ties
        )
        value = piece.dirichlet.get(index, sympy.Add(*tied))
        shares.append(value * dot(tuple(partial_derivative(source, g) for g in gradient), outward))
    return shares


def _production(problem: Problem, multiplier: int) -> Expr:
    """Return the constraint's source term."""
    flowing = (problem.fields[index] for index in constrained_fields(problem)[multiplier])
    source = without_gradients(flux_forms(problem)[multiplier].source, problem)
    return source.xreplace(dict.fromkeys(map(problem.field_function, flowing), ZERO))
