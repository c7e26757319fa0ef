"""The error of one solution's outputs, from that of its fields and from their quadrature."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from sympy import Expr

from kacflow.methods.collocation.rows import Collocation, Language, Rows
from kacflow.methods.collocation.statement import rule_of
from kacflow.model.patchwork import Patchwork
from kacflow.problem.symbolic import Maximum, Piecewise, levels_in, names_in, reductions_in
from kacflow.space.places import Places


@dataclass(frozen=True, eq=False)
class Output:
    """An output at some places. Its reductions are on a mesh of about so many `nodes`."""

    language: Language
    expression: Expr
    model: Patchwork
    places: Places
    nodes: int

    @cached_property
    def rows(self) -> Collocation:
        language = replace(self.language, rule=rule_of(self.language.problem, self.nodes))
        return Collocation(language, [Rows((self.expression,), [self.places])])

    @cached_property
    def jets(self) -> np.ndarray:
        return self.model.jets(self.rows.places, self.language.orders)

    @cached_property
    def values(self) -> np.ndarray:
        """(places,)."""
        return self.rows.values(self.jets, self.model.fitted)

    def moved(self, change: np.ndarray) -> np.ndarray:
        """(places,): how far it moves if the fields' jets at `rows.places` change by this."""
        return np.asarray(self.rows.values(self.jets + change, self.model.fitted) - self.values)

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
        if not any(names_in(level) & fields for level in levels_in(self.expression)):
            return 0.0
        flips = rms(self.moved(gain * change) - gain * self.moved(change))
        return float(flips / (gain if reductions_in(self.expression) else np.sqrt(gain)))


def rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values))))
