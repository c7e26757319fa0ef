"""The error of one solution's outputs, from that of its fields and from their quadrature."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from sympy import Expr

from kacflow.methods.collocation.problem import reduction_rule
from kacflow.methods.collocation.residuals import CollocationSystem, ResidualContext, ResidualRows
from kacflow.models.solution import TimeWindowedSolution
from kacflow.problem.language.symbolic import (
    Maximum,
    Piecewise,
    level_sets_in,
    names_in,
    reductions_in,
)
from kacflow.spaces.sampling import PointSet


@dataclass(frozen=True, eq=False)
class OutputEvaluator:
    """An output at some places. Its reductions are on a mesh of about so many `nodes`."""

    language: ResidualContext
    expression: Expr
    model: TimeWindowedSolution
    points: PointSet
    nodes: int

    @cached_property
    def rows(self) -> CollocationSystem:
        language = replace(
            self.language, quadrature=reduction_rule(self.language.problem, self.nodes)
        )
        return CollocationSystem(language, [ResidualRows((self.expression,), [self.points])])

    @cached_property
    def jets(self) -> np.ndarray:
        return self.model.jets(self.rows.points, self.language.orders)

    @cached_property
    def values(self) -> np.ndarray:
        """(places,)."""
        return self.rows.values(self.jets, self.model.unknown_values)

    def response(self, change: np.ndarray) -> np.ndarray:
        """(places,): how far it moves if the fields' jets at `rows.places` change by this."""
        return np.asarray(
            self.rows.values(self.jets + change, self.model.unknown_values) - self.values
        )

    def quadrature_error(self) -> float:
        """Across a jump or at a maximum, one other rule could agree by chance."""
        if not reductions_in(self.expression):
            return 0.0
        shares = (0.33, 0.23, 0.57) if self.expression.has(Piecewise, Maximum) else (0.33,)
        others = (replace(self, nodes=round(share * self.nodes)) for share in shares)
        return max(rms(other.values - self.values) for other in others)

    def switching_error(self, change: np.ndarray, gain: float) -> float:
        """What a `where` adds to the effect of this change in the jets.

        A small change flips the switch at none of the points, so it is magnified by the `gain`.
        The measure of the places that flip grows in proportion.
        """
        fields = set(self.language.problem.fields)
        if not any(names_in(level) & fields for level in level_sets_in(self.expression)):
            return 0.0
        flips = rms(self.response(gain * change) - gain * self.response(change))
        return float(flips / (gain if reductions_in(self.expression) else np.sqrt(gain)))


def rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values))))
