"""A steady scalar equation in weak form: ∫ flux·∇v + sink·v + ∮ loss·v = 0, for every test v."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import sympy
from sympy import Expr

from kacflow.errors import InputError
from kacflow.inputs.batch import Inputs
from kacflow.inputs.length_scales import find_feature_scales
from kacflow.methods.collocation import plan as collocation
from kacflow.methods.collocation.least_squares import NetworkLeastSquares
from kacflow.methods.collocation.problem import CollocationProblem, collocation_problem
from kacflow.methods.collocation.residuals import CollocationSystem, ResidualContext, ResidualRows
from kacflow.models.solution import TrialEvaluator, TrialFunction
from kacflow.networks.mlp import JetNetwork
from kacflow.problem.forms.conditions import DirichletBC, FluxBC, boundary_conditions
from kacflow.problem.forms.flux import flux_forms
from kacflow.problem.forms.properties import needs_flux_form
from kacflow.problem.language.symbolic import normal
from kacflow.problem.problem import Problem
from kacflow.solvers.well_posed import check_family
from kacflow.spaces.boundary import condition_masks
from kacflow.spaces.choice import discretise
from kacflow.spaces.elements import FiniteElements, Quadrature
from kacflow.spaces.evaluate import Evaluator, key_of
from kacflow.spaces.grid import max_shape
from kacflow.spaces.sampling import PointSet


def check_weak_form(problem: Problem) -> None:
    collocation.check(problem)
    domain = problem.domain
    for wrong, what in (
        (not domain.steady, "a steady problem"),
        (len(problem.fields) > 1, "one field"),
        (problem.observations, "a problem with no observations"),
        (not needs_flux_form(problem), "a domain with a wall"),
    ):
        if wrong:
            raise InputError(f"A weak form here needs {what}. Use --method pinn.")
    if problem.settings.conditions == "augmented-lagrangian":
        raise InputError("An augmented Lagrangian needs fixed points. Use --method pinn.")
    try:
        check_family(problem)
    except InputError as fault:
        raise InputError(
            f"It has no weak form of second order. {fault} Use --method pinn."
        ) from None
    WeakForm(collocation_problem(problem)).elements(
        1
    )  # no mesh may be fine enough for its features


@dataclass(frozen=True, eq=False)
class WeakQuadrature:
    """Quadrature inside, and on the walls under each key of `[boundary]`."""

    interior: Quadrature
    boundary: dict[str, Quadrature]
    non_boundary_facets: Quadrature  # the facets that are no wall

    @classmethod
    def of(cls, problem: Problem, interior: Quadrature, boundary: Quadrature) -> "WeakQuadrature":
        walled, named = condition_masks(problem, boundary.centres())
        return cls(
            interior,
            {name: boundary[on] for name, on in named.items() if on.any()},
            boundary[~walled],
        )


def quadrature_points(part: Quadrature) -> PointSet:
    return {name: values.ravel() for name, values in part.points.items()}


@dataclass(frozen=True, eq=False)
class WeakForm:
    formulation: CollocationProblem

    @property
    def problem(self) -> Problem:
        return self.formulation.problem

    @property
    def unknown(self) -> Expr:
        return self.problem.field_function(self.problem.fields[0])

    @property
    def gradient(self) -> tuple[Expr, ...]:
        return self.problem.gradient(self.problem.fields[0])

    @cached_property
    def context(self) -> ResidualContext:
        """With no derivative above the first."""
        whole = self.formulation.context
        return ResidualContext.of(self.problem, whole.latents, (), whole.quadrature)

    def evaluate_at_offset(
        self, expression: Expr, places: PointSet, offset: float = 0.0
    ) -> np.ndarray:
        """For a field that is this many amplitudes above its shift, and about as steep."""
        sizes = self.formulation.scales
        values: dict[object, float] = {
            key_of(self.unknown): sizes.shifts[0] + offset * sizes.amplitudes[0]
        }
        values |= {
            slope: offset * sizes.amplitudes[0] * (1 + i) / self.length_scale
            for i, slope in enumerate(self.gradient)
        }
        return np.asarray(
            Evaluator({**values, **places})(expression) + 0 * places[self.problem.domain.axes[0]]
        )

    @cached_property
    def _signed_conductivity(self) -> float:
        trace = sympy.Matrix(flux_forms(self.problem)[0].conductivity).trace()
        return float(np.median(self.evaluate_at_offset(trace, self.formulation.interior))) / len(
            self.gradient
        )

    @cached_property
    def conductivity(self) -> sympy.Matrix:
        """Everything is divided by its typical size, so that this is about 1."""
        return sympy.Matrix(flux_forms(self.problem)[0].conductivity) / self._signed_conductivity

    @cached_property
    def advective_flux(self) -> sympy.Matrix:
        return sympy.Matrix(flux_forms(self.problem)[0].advective_flux) / self._signed_conductivity

    @property
    def flux(self) -> tuple[Expr, ...]:
        return tuple(self.conductivity @ sympy.Matrix(self.gradient) + self.advective_flux)

    @property
    def sink(self) -> Expr:
        return -flux_forms(self.problem)[0].source / self._signed_conductivity

    @cached_property
    def dirichlet(self) -> dict[str, Expr]:
        own = {
            name: boundary_conditions(self.problem)[name][0] for name in self.formulation.boundary
        }
        return {
            name: condition.value
            for name, condition in own.items()
            if isinstance(condition, DirichletBC)
        }

    @cached_property
    def boundary_fluxes(self) -> dict[str, Expr]:
        axes = self.problem.domain.axes
        outward = sympy.Matrix(list(map(normal, axes)))
        return {
            name: -outward.dot(self.conductivity @ outward) * condition.normal_derivative(axes)
            - outward.dot(self.advective_flux)
            for name in self.formulation.boundary
            if isinstance(condition := boundary_conditions(self.problem)[name][0], FluxBC)
        }

    @property
    def length_scale(self) -> float:
        return float(1 / np.linalg.norm(self.formulation.scales.wavenumbers))

    @cached_property
    def energy_scale(self) -> float:
        """Its typical size."""
        volume = self.elements(100).interior.weights.sum()
        return float(volume * (self.formulation.scales.amplitudes[0] / self.length_scale) ** 2)

    def dimensional_norm(self, norm: float) -> float:
        """An energy norm, from a share of the typical one."""
        return norm * (self.energy_scale * abs(self._signed_conductivity)) ** 0.5

    def elements(self, nodes: float) -> FiniteElements:
        """With about so many nodes, or more if the problem's features need them."""
        discretisation, domain = discretise(self.problem), self.problem.domain
        sides = np.clip(
            np.array(domain.lengths) / np.exp(np.mean(np.log(domain.lengths))), 0.4, 2.5
        )
        wanted = (
            np.array([nodes])
            if discretisation.ndim < len(sides)
            else nodes ** (1 / len(sides)) * sides
        )
        noticing = find_feature_scales(Inputs(self.problem, 1, {})).shape
        return discretisation.elements(
            discretisation.fit_shape(
                max_shape(tuple(np.ceil(wanted).astype(int).tolist()), noticing)
            )
        )

    def penalty_rows(self, rule: WeakQuadrature, stiffness: float) -> list[ResidualRows]:
        """A held value, as a wall that conducts this many times better than the inside."""
        scale = stiffness / self.length_scale / self.energy_scale
        return [
            ResidualRows(
                (self.unknown - value,),
                [quadrature_points(part)],
                np.sqrt(scale * part.weights.ravel()),
            )
            for name, value in self.dirichlet.items()
            if (part := rule.boundary.get(name))
        ]

    def least_squares(
        self, sets: list[ResidualRows], trial: TrialFunction, network: JetNetwork
    ) -> NetworkLeastSquares:
        rows = CollocationSystem(self.context, sets)
        probe = TrialEvaluator(trial, network, rows.points, self.context.orders)
        free = np.full(network.num_weights, np.inf)
        return NetworkLeastSquares(
            rows, probe, np.zeros((0, network.num_weights)), np.array([-free, free])
        )
