"""The weak form of a problem's equations, in SymPy alone, with no mesh.

Multiply a flux form by a test function v that vanishes on the Dirichlet boundary, and integrate
by parts. With K the conductivity and c the advective flux, each field u then satisfies

    ∫ (capacity·u_t + sink)·v + (K∇u + c)·∇v dx + Σ ∫ outflow·v ds = 0,

where the sum runs over the pieces of boundary that have no Dirichlet condition. A contact of
resistance R adds ∫ [u]·[v]/R ds, of the jumps across it. In cylindrical or spherical symmetry,
dx and ds carry the weight x^`domain.radial_power`. A term of the sink or the outflow that has a
factor `delta` is an integral over a region of its own.

The finite element solver and the neural weak methods both start from this form.
"""

from dataclasses import dataclass, replace
from functools import lru_cache

import sympy
from sympy import Expr

from kacflow.errors import InputError
from kacflow.problem.forms.conditions import DirichletBC, FluxBC, boundary_conditions
from kacflow.problem.forms.coupled_conditions import coupled_conditions
from kacflow.problem.forms.flux import FluxForm, Vector, flux_forms, is_coupled, multipliers
from kacflow.problem.forms.stated_conditions import Tie
from kacflow.problem.language.symbolic import derivative_order, names_in, normal
from kacflow.problem.problem import Problem
from kacflow.problem.sources import Support, strengths, without_sources

# The region of an integral over the domain. Any other is a key of `[boundary]`, or a contact's.
INTERIOR = ""

# A field with no resistance at a contact gets this fraction of the whole domain's, so that its jump
# is negligible. A smaller one would cost digits in the factorisation.
_NEGLIGIBLE_RESISTANCE = 1e-8


def contact_region(name: str) -> str:
    """Return a contact's region, on which a field's value stands for its jump."""
    return f"contact {name}"


@dataclass(frozen=True)
class Integrand:
    """One term of a weak form: the integral of `value` times a test function over a region.

    Attributes:
        region: `INTERIOR`, or a key of `[boundary]`.
        field: The index of the field whose test function it is.
        test: 0 for the test function itself, or 1, 2, 3 for its derivative along that axis.
        value: What multiplies the test function.
    """

    region: str
    field: int
    test: int
    value: Expr


@dataclass(frozen=True, eq=False)
class WeakForm:
    """One field's weak form, in the terms of the module's equation.

    Attributes:
        field: The field's index in `problem.fields`.
        gradient: The components of ∇u.
        capacity: The factor on u_t, which is zero in a steady problem.
        conductivity: The rows of K.
        advective_flux: The rest c of the flux. It has no gradient, unless the problem `is_coupled`.
        sink: Minus the source. It may use every field's gradient.
        outflow: -(K∇u + c)·n on each piece of boundary with no Dirichlet condition, where n is
            the outward normal. The piece's flux condition stands in for ∇u. On a contact it is the
            flux across it.
        dirichlet: The prescribed value on each of the other pieces.
        ties: On each piece, the conditions that tie this field's value to others', as slip does.
            The test functions satisfy them too, with a value of zero.
        sources: What multiplies the deltas in the sink or an outflow, by their `Support.region`.
    """

    field: int
    gradient: Vector
    capacity: Expr
    conductivity: tuple[Vector, ...]
    advective_flux: Vector
    sink: Expr
    outflow: dict[str, Expr]
    dirichlet: dict[str, Expr]
    ties: dict[str, tuple[Tie, ...]]
    sources: dict[str, Expr]

    @property
    def flux(self) -> Vector:
        """Return K∇u + c, which multiplies the test function's gradient."""
        return tuple(
            dot(row, self.gradient) + advected
            for row, advected in zip(self.conductivity, self.advective_flux, strict=True)
        )

    def integrands(self, storage: Expr) -> list[Integrand]:
        """Return the terms that are not zero, with `storage` in the place of capacity·u_t.

        The caller supplies that term, since it depends on how time is discretised.
        """
        interior = enumerate((storage + self.sink, *self.flux))
        terms = [Integrand(INTERIOR, self.field, test, value) for test, value in interior]
        elsewhere = self.outflow | self.sources
        terms += [Integrand(name, self.field, 0, value) for name, value in elsewhere.items()]
        return [term for term in terms if term.value != 0]

    def divided_by(self, divisor: float) -> "WeakForm":
        """Return the form with every integrand divided by a constant. It has the same solution."""
        return replace(
            self,
            capacity=self.capacity / divisor,
            conductivity=tuple(tuple(k / divisor for k in row) for row in self.conductivity),
            advective_flux=tuple(component / divisor for component in self.advective_flux),
            sink=self.sink / divisor,
            outflow={name: value / divisor for name, value in self.outflow.items()},
            sources={name: value / divisor for name, value in self.sources.items()},
        )


@lru_cache(maxsize=32)
def weak_forms(problem: Problem) -> tuple[WeakForm, ...]:
    """Return each field's weak form, in the fields' order.

    The caller must refuse what this form cannot express: a fractional Laplacian, a flux condition
    whose derivative is not along the conormal, and a piece of boundary that conducts but has no
    condition.

    Raises:
        InputError: If an equation has no flux form, or a boundary condition is not recognised.
    """
    return tuple(_weak_form(index, form, problem) for index, form in enumerate(flux_forms(problem)))


def _weak_form(index: int, form: FluxForm, problem: Problem) -> WeakForm:
    axes = problem.domain.axes
    outward = tuple(map(normal, axes))
    normal_conductivity = dot(conormal_vector(form, axes), outward)
    outflow, dirichlet, ties, coupled = {}, {}, {}, is_coupled(problem)
    for name, piece in coupled_conditions(problem).items() if coupled else ():
        if index in piece.dirichlet:
            dirichlet[name] = piece.dirichlet[index]
        else:
            outflow[name] = -piece.inflow[index]
        if own := tuple(tie for tie in piece.ties if tie.weights[index] != 0):
            ties[name] = own
    for name, conditions in () if coupled else boundary_conditions(problem).items():
        condition = conditions[index]
        if isinstance(condition, DirichletBC):
            dirichlet[name] = condition.value
            continue
        inflow = dot(form.advective_flux, outward)
        if isinstance(condition, FluxBC):
            inflow += normal_conductivity * condition.normal_derivative(axes)
        outflow[name] = -inflow
    for name, contact in problem.contacts.items():
        resistance = contact.resistance.get(form.field)
        if resistance is None and coupled and not any(form.flux(problem)):
            continue
        if resistance is None:
            if names_in(normal_conductivity) & set(problem.fields) or normal_conductivity == 0:
                raise InputError(
                    f"contacts.{name} needs a resistance for {form.field}. A very small one keeps "
                    "it continuous."
                )
            resistance = _NEGLIGIBLE_RESISTANCE * max(problem.domain.lengths) / normal_conductivity
        outflow[contact_region(name)] = problem.field_function(form.field) / resistance
    return WeakForm(
        field=index,
        gradient=problem.gradient(form.field),
        capacity=form.capacity,
        conductivity=form.conductivity,
        advective_flux=form.advective_flux,
        sink=without_sources(-form.source),
        outflow={name: without_sources(value) for name, value in outflow.items()},
        dirichlet=dirichlet,
        ties=ties,
        sources=_sources(index, {INTERIOR: -form.source} | outflow, problem),
    )


def _sources(index: int, terms: dict[str, Expr], problem: Problem) -> dict[str, Expr]:
    """Return the strengths in a field's terms by region, or refuse those that have no solution."""
    found, field = {}, problem.fields[index]
    for piece, term in terms.items() if problem.sources else ():
        for levels, strength in strengths(term).items():
            support, used = Support(levels, piece), names_in(strength) & set(problem.fields)
            if field in used and support.codimension(problem.domain) > 1:
                raise InputError(
                    f"The strength of {support} depends on {field}, which is infinite there. Cut "
                    "a small hole, and give its wall that condition."
                )
            if used and not support.is_fixed(problem.domain):
                raise InputError(
                    f"The strength of {support} depends on {min(used)}, so its position and the "
                    "domain's shape must be fixed. Or spread it out as a narrow Gaussian."
                )
            if index in multipliers(problem):
                raise InputError(
                    f"{support} is in a constraint, where it would make the flow's energy "
                    "infinite. Cut a small hole, and give the flow through its wall."
                )
            if not piece and _makes_a_jump(flux_forms(problem)[index], support, problem):
                raise InputError(
                    f"{support} is in an equation with no second derivative in space, so a field "
                    "would jump there, which finite elements cannot. Add diffusion, write a wave "
                    "with u_tt, or spread the source out as a narrow Gaussian."
                )
            found[support.region] = strength
    return found


def _makes_a_jump(form: FluxForm, support: Support, problem: Problem) -> bool:
    """Return whether only a field of first order can balance a source in this equation."""

    def with_gradient(*parts: Expr) -> set[str]:
        axes = problem.domain.axes
        return {f for f in problem.fields if any(derivative_order(p, {f}, axes) > 0 for p in parts)}

    flux = form.flux(problem)
    if form.fractional_terms or with_gradient(*flux):
        return False
    carried = {name for part in flux for name in names_in(part)} & set(problem.fields)
    balancing = carried | with_gradient(form.source)
    if not balancing and form.capacity != 0 and support.is_fixed(problem.domain):
        balancing = {form.field}
    smooth = with_gradient(*(part for each in flux_forms(problem) for part in each.flux(problem)))
    return bool(balancing - smooth)


def conormal_vector(form: FluxForm, axes: tuple[str, ...]) -> Vector:
    """Return Kᵀn, whose product with ∇u is the diffusive flux through the boundary."""
    outward = tuple(map(normal, axes))
    return tuple(dot(column, outward) for column in zip(*form.conductivity, strict=True))


def dot(left: Vector, right: Vector) -> Expr:
    """Return the scalar product of two symbolic vectors."""
    return sympy.Add(*map(sympy.Mul, left, right))
