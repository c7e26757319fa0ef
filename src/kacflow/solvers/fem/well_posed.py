"""Refusing a problem with no stable solution, or whose conditions do not fit its equations."""

from collections.abc import Iterable

import numpy as np
import sympy

from kacflow.defaults import fem as defaults
from kacflow.errors import InputError
from kacflow.problem.backward import direction_advice
from kacflow.problem.evaluate import Evaluator
from kacflow.problem.forms.conditions import FluxBC, boundary_conditions
from kacflow.problem.forms.flux import FluxForm, Vector, flux_forms, is_coupled
from kacflow.problem.forms.weak import INTERIOR, conormal_vector, contact_region, dot
from kacflow.problem.language.symbolic import format_expr, names_in, normal, partial_derivative
from kacflow.problem.problem import Problem
from kacflow.solvers.fem.assembly import Assembler
from kacflow.solvers.fem.degenerate import check_signs, nonnegative_conductivity
from kacflow.solvers.fem.net_inflow import check_net_inflow
from kacflow.solvers.fem.terms import integrands, jacobian_terms


class ObliqueBoundaryError(InputError):
    """A flux condition is not along the conormal: a limit of the solver, and no user's fault."""


def check_well_posed(assembler: Assembler, state: np.ndarray) -> None:
    """Check the coefficients and the boundary conditions at an initial state (N, unknowns).

    Raises:
        InputError: If a term is not finite, a diffusivity is negative, a capacity vanishes, or a
            piece of boundary lacks the condition that it needs or has one that it cannot take.
    """
    problem, quadratures = assembler.problem, assembler.dofs.quadratures
    evaluators = assembler.evaluators(state, np.zeros_like(state), problem.domain.time.low)
    _check_integrands_finite(problem, evaluators)
    if not problem.domain.steady:
        check_signs(problem, [evaluators[INTERIOR]], quadratures[INTERIOR].weights)
    _check_dirichlet_finite(assembler)
    if is_coupled(problem):
        for form in (each for each in flux_forms(problem) if each.capacity != 0):
            _capacity_signs(form, evaluators[INTERIOR])
        _check_elliptic(assembler, evaluators[INTERIOR])
        check_net_inflow(assembler, state)
        return
    for index, form in enumerate(flux_forms(problem)):
        _check_diffusivity(assembler, form, evaluators[INTERIOR])
        for name in assembler.dofs.boundary:
            condition = boundary_conditions(problem)[name][index]
            if condition is None:
                _check_needs_no_condition(problem, form, name, evaluators[name])
            elif isinstance(condition, FluxBC):
                _check_flux_condition(problem, form, name, condition, evaluators[name])


def _check_integrands_finite(problem: Problem, evaluators: dict[str, Evaluator]) -> None:
    for integrand in integrands(problem):
        region = integrand.region
        if region in evaluators and not np.isfinite(evaluators[region](integrand.value)).all():
            equation = flux_forms(problem)[integrand.field].location
            contacts = {contact_region(name): f"contacts.{name}" for name in problem.contacts}
            location = ({INTERIOR: equation} | contacts).get(region, f"boundary.{region}")
            raise InputError(f"{location} is not a finite real number everywhere at the start.")


def _check_dirichlet_finite(assembler: Assembler) -> None:
    domain = assembler.problem.domain
    for time in np.linspace(domain.time.low, domain.time.high, 9):
        values = np.hstack([assembler.dirichlet_values(time), assembler.tie_values(time)])
        if not np.isfinite(values).all():
            when = "" if domain.steady else f" at t = {domain.clock(time):g}"
            raise InputError(
                f"A value that [boundary] prescribes is not a finite real number{when}."
            )


def _capacity_signs(form: FluxForm, evaluate: Evaluator) -> np.ndarray:
    """Return a capacity's signs. Refuse one that vanishes."""
    capacity = evaluate(form.capacity)
    if not np.all(capacity * np.atleast_2d(capacity)[:1] > 0):
        raise InputError(
            f"{form.location}: the factor on {form.field}_t, {format_expr(form.capacity)}, is "
            "zero somewhere."
        )
    return np.asarray(np.sign(capacity))


def _check_elliptic(assembler: Assembler, evaluate: Evaluator) -> None:
    """Refuse a system in which short waves along some direction grow, or meet negative stiffness.

    The fields with a time derivative are tested together, and so are those with none.
    """
    problem, forms = assembler.problem, flux_forms(assembler.problem)
    axes, count = len(problem.domain.axes), len(forms)
    stride = 1 + assembler.dofs.elements.interior.weights.size // defaults.MAX_SYMBOL_POINTS
    slopes = {
        (t.integrand.field, t.field, t.integrand.test - 1, t.trial - 1): np.atleast_2d(
            evaluate(t.value / (forms[t.integrand.field].capacity or 1))
        )[::stride]
        for t in jacobian_terms(problem)
        if t.integrand.region == INTERIOR and t.integrand.test and t.trial and not t.wrt_rate
    }
    shape = np.broadcast_shapes((1, 1), *(each.shape for each in slopes.values()))
    tensor = np.zeros((*shape, count, count, axes, axes))
    for index, values in slopes.items():
        tensor[(..., *index)] = np.nan_to_num(values, posinf=0, neginf=0)
    directions = np.vstack([np.eye(axes), np.ones(axes), (-1) ** np.arange(axes)])
    symbols = np.einsum("pnijab,da,db->pndij", tensor, directions, directions)
    own = np.diagonal(symbols, axis1=-2, axis2=-1)
    means = np.copysign(*(each.mean(axis=(0, 2), keepdims=True) for each in (np.abs(own), own)))
    for is_steady in (False, True):
        chosen = [i for i, form in enumerate(forms) if (form.capacity == 0) == is_steady]
        if not (chosen := [i for i in chosen if not is_steady or means[..., i].all()]):
            continue
        block = symbols[..., chosen, :][..., chosen]
        if is_steady:  # each such equation may be written with either sign, and in any units
            block = block / means[..., chosen, None]
        eigenvalues = np.linalg.eigvals(block)
        is_negative = eigenvalues.real < -1e-7 * np.abs(eigenvalues).max(axis=-1, keepdims=True)
        if (negative := is_negative.any(axis=(2, 3))).any():
            names = ", ".join(forms[index].field for index in chosen)
            mask = negative.repeat(stride, axis=0) if len(negative) > 1 else negative
            raise InputError(
                f"The equations for {names} have negative stiffness or diffusivity"
                f"{_describe_first(assembler, mask)}, so there is no stable solution. Check the "
                "signs and the ranges of their coefficients."
            )


def _check_diffusivity(assembler: Assembler, form: FluxForm, evaluate: Evaluator) -> None:
    """Refuse a capacity that vanishes, or a conductivity with an eigenvalue of the other sign."""
    problem, dimensions = assembler.problem, len(form.conductivity)
    eigenvalues = _eigenvalues(nonnegative_conductivity(form, problem), evaluate)
    if not problem.domain.steady:
        sign = _capacity_signs(form, evaluate)
    elif problem.coefficients:
        sign = np.ones(())
    else:
        # A steady equation may be written with either sign.
        sign = np.copysign(1, eigenvalues.sum(axis=-1).mean(axis=0))
    signed = eigenvalues * sign[..., None]
    negative = (signed < -1e-10 * np.abs(signed).max(axis=-1, keepdims=True)).any(axis=-1)
    if negative.any():
        mean = sympy.Add(*(row[i] for i, row in enumerate(form.conductivity))) / dimensions
        raise InputError(
            f"{form.location} has negative diffusivity{_describe_first(assembler, negative)}, so "
            f"there is no stable solution. Its conductivity is {format_expr(mean)}."
            + direction_advice(problem.domain)
            * bool(negative.all())
        )


def _eigenvalues(rows: tuple[Vector, ...], evaluate: Evaluator) -> np.ndarray:
    """Return those of a tensor's symmetric part, (points or 1, N or 1, axes or fewer)."""

    def stacked(parts: Iterable[sympy.Expr]) -> np.ndarray:
        return np.stack(np.broadcast_arrays(*(np.atleast_2d(evaluate(k)) for k in parts)), axis=-1)

    if all(k == 0 for i, row in enumerate(rows) for j, k in enumerate(row) if i != j):
        return stacked(dict.fromkeys(row[i] for i, row in enumerate(rows)))
    entries = stacked(k for row in rows for k in row)
    tensor = entries.reshape(*entries.shape[:2], len(rows), len(rows))
    return np.asarray(np.linalg.eigvalsh(tensor + tensor.mT))


def _describe_first(assembler: Assembler, mask: np.ndarray) -> str:
    """Return " where x = ..., k = ..." for the first true entry of a mask (points or 1, N or 1)."""
    point, sample = np.argwhere(mask)[0]
    coordinates = assembler.dofs.quadratures[INTERIOR].columns
    axes = assembler.problem.domain.axes if len(mask) > 1 else ()
    values = {axis: coordinates[axis][point, 0] for axis in axes}
    values |= {name: each[sample % len(each)] for name, each in assembler.numbers.items()}
    listed = ", ".join(f"{name} = {value:.4g}" for name, value in values.items())
    return f" where {listed}" if listed else ""


def _evaluate_vector(problem: Problem, vector: Vector, evaluate: Evaluator) -> np.ndarray:
    """Return a vector's values at a boundary's points, (points, N or 1, axes)."""
    at_points = evaluate(normal(problem.domain.axes[0]))
    _, *components = np.broadcast_arrays(at_points, *map(evaluate, vector))
    return np.stack(components, axis=-1)


def _check_needs_no_condition(
    problem: Problem, form: FluxForm, name: str, evaluate: Evaluator
) -> None:
    """Refuse a piece of boundary with no condition, if the field diffuses or flows in there."""
    axes = problem.domain.axes
    if _evaluate_vector(problem, conormal_vector(form, axes), evaluate).any():
        raise InputError(
            f"boundary.{name} has no condition for {form.field}, which diffuses there. For an "
            f"insulated boundary or an outflow, write dn({form.field}) = 0."
        )
    if problem.domain.steady:
        return
    unknown = problem.field_function(form.field)
    drift = tuple(
        partial_derivative(form.source, derivative) + partial_derivative(flux, unknown)
        for derivative, flux in zip(problem.gradient(form.field), form.advective_flux, strict=True)
    )
    inflow = evaluate(dot(drift, tuple(map(normal, axes))) / form.capacity)
    if np.any(inflow > 1e-9 * np.abs(_evaluate_vector(problem, drift, evaluate)).max()):
        raise InputError(
            f"boundary.{name} has no condition, and {form.field} flows in there. Give its value."
        )


def _check_flux_condition(
    problem: Problem, form: FluxForm, name: str, condition: FluxBC, evaluate: Evaluator
) -> None:
    """Refuse a flux condition that the weak form's boundary term cannot impose."""
    axes = problem.domain.axes
    symbolic = conormal_vector(form, axes)
    conormal = _evaluate_vector(problem, symbolic, evaluate)
    names = names_in(sympy.Tuple(*symbolic))
    varies_only_in_space = bool(names & set(axes)) and not names & {"t", *problem.fields}
    insulating = ~conormal.any(axis=-1)
    if varies_only_in_space and np.any(insulating & (evaluate(condition.remainder) != 0)):
        raise InputError(
            f"boundary.{name} gives {form.field} a normal derivative where its conductivity is "
            f"zero. No flux can cross there, so write dn({form.field}) = 0."
        )
    direction = _evaluate_vector(problem, condition.direction, evaluate)
    lengths = np.linalg.norm(direction, axis=-1) * np.linalg.norm(conormal, axis=-1)
    if (np.abs(np.sum(direction * conormal, axis=-1)) < (1 - 1e-6) * lengths).any():
        raise ObliqueBoundaryError(
            f"boundary.{name} must give the flux of {form.field} across the boundary. Its "
            "derivative is along another direction than that of the flux."
        )
