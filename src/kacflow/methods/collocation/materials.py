"""Refusing the regions and contacts that a smooth function of position cannot follow."""

from sympy import Derivative, Expr

from kacflow.defaults import collocation as defaults
from kacflow.errors import InputError
from kacflow.problem.language.symbolic import derivative_order, partial_derivative
from kacflow.problem.problem import Problem
from kacflow.problem.regions import InRegion

_ADVICE = (
    "Use `kacflow simulate` for one solution, or make an input random to train a surrogate of it."
)


def check_materials(problem: Problem) -> None:
    """Raise `InputError` if regions or contacts put a kink or a jump in a field.

    A `where` gives a network the level set to bend along, and points at which to join the fluxes.
    A region has no such closed form, and its derivative would be taken as zero. A load, a capacity
    or a reaction by region leaves the gradient continuous, so it only has to be sampled.
    """
    if problem.contacts:
        raise InputError(
            f"A field jumps at contacts.{next(iter(problem.contacts))}, and a network is "
            f"continuous. {_ADVICE}"
        )
    for equation in problem.equations:
        for term in equation.terms:
            if _is_in_flux(term.value, problem):
                raise InputError(
                    f"{equation.source.location}: '{term.text}' has a material by region, and a "
                    f"smooth network cannot keep its flux continuous between regions. {_ADVICE}"
                )
    stated = (*problem.terms, *problem.initial_conditions.values())
    for indicator in sorted(set().union(*(part.atoms(InRegion) for part in stated)), key=str):
        mesh, name = indicator.mesh, indicator.region
        share = mesh.measures[mesh.in_region(name)].sum() / mesh.measures.sum()
        if 1e-12 < min(share, 1 - share) < defaults.MIN_REGION_SHARE:
            raise InputError(
                f"The region {name} is {100 * share:.3g}% of the domain, so a network's points "
                f"could miss where its values differ from the rest. {_ADVICE}"
            )


def _is_in_flux(term: Expr, problem: Problem) -> bool:
    """Return whether a region is differentiated in space, or multiplies a second derivative."""
    fields, axes = set(problem.fields), problem.domain.axes
    for derivative in term.atoms(Derivative) if term.has(InRegion) else ():
        if derivative.has(InRegion) and any(axis.name in axes for axis in derivative.variables):
            return True
        is_second = derivative_order(derivative, fields, axes) > 1
        if is_second and partial_derivative(term, derivative).has(InRegion):
            return True
    return False
