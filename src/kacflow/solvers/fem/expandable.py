"""When a problem's solutions can be expanded in polynomials of its inputs, and when that suits."""

from functools import lru_cache

from kacflow.defaults import chaos as defaults
from kacflow.errors import InputError
from kacflow.problem.language.symbolic import level_sets_in, names_in
from kacflow.problem.problem import Problem
from kacflow.solvers.fem.projectable import NEUTRAL_SETTINGS, projects_well, uses_reduced_basis
from kacflow.solvers.fem.terms import has_constant_jacobian

METHOD = "polynomial-chaos"
NETWORK = "legendre"


def _obstacle(problem: Problem) -> str | None:
    if problem.domain.is_hypercube or not problem.domain.steady:
        return "is for steady problems on a mesh"
    if functions := [name for name in problem.random if name not in problem.scalar_inputs]:
        return f"takes only numbers, and '{functions[0]}' is a random function"
    if not problem.deformation and not all(s.is_fixed(problem.domain) for s in problem.sources):
        return "needs a field that is smooth in its inputs, which a moving delta's is not"
    if len(problem.scalar_inputs) > defaults.MAX_INPUTS:
        return f"takes at most {defaults.MAX_INPUTS} random numbers"
    return None


def check_expandable(problem: Problem) -> None:
    """Raise `InputError` with the reason unless it is steady, and its inputs are a few numbers."""
    if obstacle := _obstacle(problem):
        raise InputError(f"Polynomial chaos {obstacle}. Use --method supervised.")


@lru_cache(maxsize=32)
def suits_polynomial_chaos(problem: Problem) -> bool:
    """Return whether it is the default: it applies, and the equations do not jump or project.

    A user who names another network, or any of its settings, keeps the network.
    """
    network = problem.settings.network
    settings = set(problem.document.get("training", {}))
    if settings - NEUTRAL_SETTINGS or network not in (None, NETWORK):
        return False
    if not problem.random or _obstacle(problem):
        return False
    return network == NETWORK or not (projects_well(problem) or _jumps_with_an_input(problem))


def _jumps_with_an_input(problem: Problem) -> bool:
    """Return whether a term switches at a value of an input that the mesh does not follow."""
    followed = problem.deformation.names if problem.deformation else ()
    others = set(problem.scalar_inputs) - set(followed)
    levels = (names_in(level) for term in problem.terms for level in level_sets_in(term))
    return any(names & others and not names & set(problem.fields) for names in levels)


def uses_polynomial_chaos(problem: Problem) -> bool:
    """Return whether training will expand the problem, by request or by default."""
    method = problem.settings.method
    return method == METHOD if method else suits_polynomial_chaos(problem)


def budget_per_solve(problem: Problem) -> float:
    """Return the work budget that buys one solve with its derivatives, over a bare solve's cost."""
    solve = 1 if has_constant_jacobian(problem) else defaults.WARM_START_COST
    return (solve + defaults.DERIVATIVE_COST * len(problem.scalar_inputs)) / defaults.SOLVE_FRACTION


def uses_few_solves(problem: Problem) -> bool:
    """Return whether the model is built from few solves, and so adds little to its mesh's error."""
    return uses_reduced_basis(problem) or uses_polynomial_chaos(problem)
