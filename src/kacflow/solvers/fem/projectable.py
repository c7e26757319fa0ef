"""The weak form as the sum of products that a reduced basis projects, and when one suits.

This carries the split of `affine` on to what that leaves over. Each product has a *mixed* factor,
which holds whatever depends on the fields, or on position and the inputs together. A reduced basis
interpolates that factor from a few points.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product

import sympy
from sympy import Expr

from kacflow.defaults import reduced_basis as defaults
from kacflow.errors import InputError
from kacflow.problem.forms.components import vector_fields
from kacflow.problem.forms.flux import flux_forms, is_coupled, multipliers
from kacflow.problem.forms.matching import has_waves
from kacflow.problem.forms.properties import algebraic_fields, needs_flux_form
from kacflow.problem.forms.stated_conditions import Tie
from kacflow.problem.forms.weak import INTERIOR, Integrand, weak_forms
from kacflow.problem.initial import time_order
from kacflow.problem.language.symbolic import (
    ONE,
    TIME,
    ZERO,
    Reduction,
    Where,
    function,
    level_sets_in,
    names_in,
    normal,
    quantities,
    symbol,
)
from kacflow.problem.problem import Problem
from kacflow.solvers.fem.affine import separate
from kacflow.solvers.fem.superposable import continues_past_span, needs_own_knots
from kacflow.solvers.fem.terms import has_constant_jacobian, rate_name, trial_quantities, with_rates

METHOD = "reduced-basis"
NETWORK = "galerkin"
# Any other key of `[training]` is a network's.
NEUTRAL_SETTINGS = {"method", "network", "seconds", "steps", "tolerance", "seed", "grid"}

# A sum of products weight·mixed·factor, as the factor of position by (weight, mixed).
Products = dict[tuple[Expr, Expr], Expr]


@dataclass(frozen=True)
class ProjectedTerm:
    """The integral of weight·mixed·trial times an integrand whose value is of position alone.

    Attributes:
        weight: An expression of the scalar inputs, time and the inputs that are functions of it.
        mixed: What does not separate, which is 1 in an affine term.
        trial: A field's index, 0 for its value or else the axis of its derivative from 1, and
            whether it is the rate. A load has None.
    """

    integrand: Integrand
    weight: Expr
    mixed: Expr
    trial: tuple[int, int, bool] | None


def position_names(problem: Problem) -> set[str]:
    """Return the names of the coordinates in space, and of the normal's components."""
    return {*problem.domain.axes, *(normal(axis).name for axis in problem.domain.axes)}


def products(expression: Expr, problem: Problem) -> Products:
    """Write any expression as a sum of products, with as little in each mixed factor as may be."""
    if not names_in(expression) & {*problem.fields, *map(rate_name, problem.fields)} and (
        (factors := separate(expression, problem)) is not None
    ):
        return {(weight, ONE): factor for weight, factor in factors.items()}
    total: Products = defaultdict(lambda: ZERO)
    if isinstance(expression, sympy.Add):
        for part in expression.args:
            for key, factor in products(part, problem).items():
                total[key] += factor
    elif isinstance(expression, sympy.Mul):
        parts = [products(part, problem).items() for part in expression.args]
        if math.prod(map(len, parts)) > defaults.MAX_PRODUCTS:
            return _by_cases(expression, problem)
        for chosen in product(*parts):
            weight, mixed = (sympy.Mul(*(key[i] for key, _ in chosen)) for i in (0, 1))
            total[weight, mixed] += sympy.Mul(*(factor for _, factor in chosen))
    else:
        return _by_cases(expression, problem)
    return {key: factor for key, factor in total.items() if factor != 0}


def _by_cases(expression: Expr, problem: Problem) -> Products:
    """Take an expression in each region in turn. With no regions in it, it is all mixed."""
    position = position_names(problem)
    choices = (part for part in sympy.preorder_traversal(expression) if isinstance(part, Where))
    condition = next((c.args[0] for c in choices if names_in(c.args[0]) <= position), None)
    if condition is None:
        return {(ONE, expression): ONE}

    def branch(index: int) -> Products:
        taken = expression.replace(
            lambda part: isinstance(part, Where) and part.args[0] == condition,
            lambda part: part.args[index],
        )
        return products(taken, problem)

    inside, outside = branch(1), branch(2)
    return {
        key: Where(condition, inside.get(key, ZERO), outside.get(key, ZERO))
        for key in inside | outside
    }


@lru_cache(maxsize=32)
def projected_terms(problem: Problem) -> tuple[ProjectedTerm, ...]:
    """Return the weak form, as it is written, with none of the solver's safeguards."""
    rates = [function(rate_name(field), problem.domain.axes) for field in problem.fields]
    trials: dict[Expr, tuple[int, int, bool]] = {}
    for index, field in enumerate(problem.fields):
        parts = trial_quantities(problem, field, wrt_rate=True)
        trials |= {part: (index, i, True) for i, part in enumerate(parts)}
    for index, field in enumerate(problem.fields):
        trials |= {part: (index, i, False) for i, part in enumerate(problem.gradient(field), 1)}
    values = {problem.field_function(f): (i, 0, False) for i, f in enumerate(problem.fields)}
    terms = []
    for form, rate in zip(weak_forms(problem), rates, strict=True):
        for integrand in form.integrands(form.capacity * rate):
            value = integrand.value if integrand.region == INTERIOR else _cancel(integrand.value)
            for (weight, mixed), factor in products(with_rates(value, problem), problem).items():
                # A field's value is the trial function only where the term is linear.
                known = trials | (values if len(quantities(mixed) & set(values)) == 1 else {})
                unknown = next((p for p in known if p in sympy.Mul.make_args(mixed)), ONE)
                if unknown in values and (mixed / unknown).has(unknown):
                    unknown = ONE
                place = replace(integrand, value=factor)
                terms.append(ProjectedTerm(place, weight, mixed / unknown, known.get(unknown)))
    return tuple(terms)


def _cancel(outflow: Expr) -> Expr:
    """Cancel the conductivity in n·Kn·∂u/∂n against that of the condition which gives ∂u/∂n."""
    if isinstance(outflow, sympy.Add):
        return sympy.Add(*map(_cancel, outflow.args))

    def factored(part: Expr) -> Expr:
        summands = sympy.Add.make_args(part)
        shared = set.intersection(*(set(sympy.Mul.make_args(each)) for each in summands))
        common = sympy.Mul(*shared)
        return common * sympy.Add(*(each / common for each in summands))

    return sympy.Mul(*map(factored, sympy.Mul.make_args(outflow)))


def check_projectable(problem: Problem) -> None:
    """Raise `InputError` with the reason unless the equations project on a fixed basis."""
    if problem.deformation:
        raise InputError(
            f"'{problem.deformation.names[0]}' changes the shape, and a reduced basis projects the "
            "equations on one mesh. Leave out the method, and one that suits is chosen."
        )
    if moving := [each for each in problem.sources if not each.is_fixed(problem.domain)]:
        raise InputError(
            f"{moving[0]} moves, and a reduced basis needs sources that stay in place. Use "
            "--method supervised."
        )
    if problem.coefficients:
        raise InputError(
            f"'{problem.coefficients[0]}' is a random function of place, and a reduced basis takes "
            "numbers, functions of time and initial values. Use --method supervised."
        )
    if not needs_flux_form(problem) or any(f.fractional_terms for f in flux_forms(problem)):
        raise InputError(
            "A reduced basis projects finite elements, and Fourier modes solve this problem. Use "
            "--method feynman-kac."
        )
    if reason := _why_unsound(problem):
        raise InputError(
            f"A reduced basis does not apply: {reason}. Leave out the method, and one that suits "
            "is chosen."
        )
    if any((term.weight * term.mixed).has(Reduction) for term in projected_terms(problem)):
        raise InputError(
            "A reduced basis cannot project an integral of a field or of an input. Use --method "
            "supervised."
        )


def _why_unsound(problem: Problem) -> str | None:
    """Return any reason why modes of one field each cannot hold the equations."""
    fields = problem.fields
    if problem.domain.steady and (indices := multipliers(problem)):
        return f"{fields[indices[0]]} enforces a constraint, which it projects only in time"
    if has_waves(problem) and (multipliers(problem) or not has_constant_jacobian(problem)):
        return "it takes waves only if they are linear, with steady coefficients and no constraint"
    if tied := _tied_pieces(problem):
        return f"boundary.{tied[0]} ties several fields together, and each mode is of one field"
    rates = set(map(rate_name, fields))
    if any(names_in(term.mixed) & rates for term in projected_terms(problem)):
        return "the equations are not linear in their time derivatives"
    for field in (fields[index] for index in algebraic_fields(problem)):
        if time_order(field, problem.equations) and not problem.initial[field].is_number:
            return f"the equation for {field} has no term in {field}_t, and initial.{field} varies"
    return None


def _tied_pieces(problem: Problem) -> list[str]:
    """Return where a condition ties fields. A wave's modes can keep a roller's tie."""
    vectors = list(map(set, vector_fields(problem))) if has_waves(problem) else []

    def is_roller(tie: Tie) -> bool:
        tied = {index for index, weight in enumerate(tie.weights) if weight != 0}
        return tie.value == 0 and any(tied <= vector for vector in vectors)

    pieces = (piece for form in weak_forms(problem) for piece in form.ties.items())
    return [name for name, ties in pieces if not all(map(is_roller, ties))]


def is_projectable(problem: Problem) -> bool:
    """Return whether `check_projectable` accepts the problem."""
    try:
        check_projectable(problem)
    except InputError:
        return False
    return True


def is_nonlinear(problem: Problem) -> bool:
    """Return whether any coefficient depends on a field."""
    return any(names_in(term.mixed) & set(problem.fields) for term in projected_terms(problem))


@lru_cache(maxsize=32)
def has_decaying_modes(problem: Problem) -> bool:
    """Return whether it is linear in time, with matrices that are symmetric and constant."""
    if problem.domain.steady or has_waves(problem):
        return False
    if is_nonlinear(problem) or algebraic_fields(problem):
        return False
    entries: dict[tuple[object, ...], Expr] = defaultdict(lambda: ZERO)
    for term in projected_terms(problem):
        if term.trial is None:
            continue
        if names_in(term.weight * term.mixed) & {"t", *problem.time_inputs}:
            return False
        part, (*column, is_rate) = term.integrand, term.trial
        matrix, row = (part.region, term.weight, term.mixed, is_rate), (part.field, part.test)
        entries[matrix, row, tuple(column)] += part.value
        entries[matrix, tuple(column), row] -= part.value
    return not any(entries.values())


def answers_past_span(problem: Problem) -> bool:
    """Return whether a reduced basis takes longer histories than those of training.

    Without decaying modes, the solves that measure its error there are affordable only on a line.
    """
    is_cheap = len(problem.domain.axes) == 1 and not has_waves(problem)
    return continues_past_span(problem) and (is_cheap or has_decaying_modes(problem))


def switch_levels(problem: Problem) -> set[Expr]:
    """Return the expressions at whose zeros a term or a prescribed value jumps."""
    parts = [term.weight * term.mixed for term in projected_terms(problem)]
    return set().union(*map(level_sets_in, (*parts, *_prescribed(problem))))


def _prescribed(problem: Problem) -> list[Expr]:
    return [value for form in weak_forms(problem) for value in form.dirichlet.values()]


@lru_cache(maxsize=32)
def suits_reduced_basis(problem: Problem) -> bool:
    """Return whether a reduced basis is the default: few modes are sure to hold the solutions.

    A user who names a network, or any of its settings, keeps the network.
    """
    settings = problem.document.get("training", {})
    if set(settings) - NEUTRAL_SETTINGS or problem.settings.network not in (None, NETWORK):
        return False
    if problem.domain.is_hypercube or not problem.random:
        return False
    if problem.settings.network == NETWORK:
        return is_projectable(problem)
    return projects_well(problem) and _has_low_rank(problem)


def projects_well(problem: Problem) -> bool:
    """Return whether it projects, and is not a steady nonlinear system, as of large strain.

    Such a system has so many terms to interpolate that polynomial chaos is more accurate.
    """
    if not is_projectable(problem):
        return False
    return not (problem.domain.steady and is_coupled(problem) and is_nonlinear(problem))


def _has_low_rank(problem: Problem) -> bool:
    """Nothing may move: no source, front or initial shape, nor a switch at an unknown time.

    A smooth source may in a steady state in 3D, where a network would have too few solves.
    """
    is_dear = problem.domain.steady and len(problem.domain.axes) == 3
    terms, fields = projected_terms(problem), set(problem.fields)
    for mixed in {term.mixed for term in terms}:
        masked = mixed.xreplace({part: sympy.Dummy() for part in quantities(mixed)})
        if names_in(masked) & position_names(problem) and (level_sets_in(mixed) or not is_dear):
            return False
    if any(separate(value, problem) is None for value in _prescribed(problem)):
        return False
    for level in switch_levels(problem):
        is_fixed = names_in(level) <= {"t"} or "t" not in names_in(level)
        if names_in(level) & {*fields, *problem.time_inputs} or not (
            is_fixed or not level.diff(TIME).has(TIME)
        ):
            return False
    if problem.domain.steady:
        return not is_nonlinear(problem) or len(problem.domain.axes) > 1
    if has_waves(problem):  # a network would need as many modes, and learn each one's phase
        return True
    numbers = {name for name, declared in problem.random.items() if not declared.axes}
    for value in problem.initial.values():
        masked = value.xreplace({symbol(name): TIME for name in numbers})
        if separate(masked, problem) is None:
            return False
    if needs_own_knots(problem) or answers_past_span(problem):
        return True
    # Elsewhere solves are cheap, and a network learns from thousands of them.
    is_plane_system = is_coupled(problem) and len(problem.domain.axes) == 2
    return has_decaying_modes(problem) or len(problem.domain.axes) == 3 or is_plane_system


def uses_reduced_basis(problem: Problem) -> bool:
    """Return whether training will project the problem, by request or by default."""
    method = problem.settings.method
    return method == METHOD if method else suits_reduced_basis(problem)
