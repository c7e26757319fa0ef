"""A weak residual against some test functions, measured in the norm that is dual to theirs."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from kacflow.methods.collocation.rows import Rows
from kacflow.methods.collocation.squares import NetworkSquares
from kacflow.methods.weak.balance import Balance, Rule, places_of
from kacflow.problem.symbolic import partial
from kacflow.space.elements import Quadrature

STIFFNESS = 30.0  # of a held wall. The tests vanish there, so any stiffness is consistent.


def tested_rows(balance: Balance, rule: Rule) -> list[Rows]:
    """The sink and the flux inside, each wall's loss, and last the held values."""
    sets = [
        Rows(
            (balance.sink, *balance.flux), [places_of(rule.interior)], rule.interior.weights.ravel()
        )
    ]
    sets += [
        Rows((balance.losses[name],), [places_of(part)], part.weights.ravel())
        for name, part in open_walls(balance, rule).items()
    ]
    return sets + balance.penalties(rule, STIFFNESS)


def open_walls(balance: Balance, rule: Rule) -> dict[str, Quadrature]:
    return {name: part for name, part in rule.walls.items() if name in balance.losses}


def norm_weights(balance: Balance, rule: Rule) -> np.ndarray:
    """For a test's value and gradient inside, in the order of the rows."""
    places, weights = places_of(rule.interior), rule.interior.weights.ravel()
    along = [np.abs(balance.at_a_level(k, places)) for k in balance.conductivity.diagonal()]
    reaction = np.abs(balance.at_a_level(partial(balance.sink, balance.unknown), places))
    mass = reaction + np.mean(along, axis=0) / max(balance.problem.domain.lengths) ** 2
    return np.concatenate([weights * k for k in (mass, *along)]) * balance.energy


@dataclass(frozen=True, eq=False)
class Tested:
    rows: NetworkSquares
    tests: Any  # (tests, rows): their values and gradients, dense or sparse
    whitening: np.ndarray  # to combinations of them that are orthonormal

    @property
    def bounds(self) -> np.ndarray:
        return self.rows.bounds

    def _mixed(self, rows: np.ndarray) -> np.ndarray:
        weak, held = np.split(rows, [self.tests.shape[1]])
        return np.concatenate([self.whitening @ (self.tests @ weak), held])

    def residuals(self, weights: np.ndarray) -> np.ndarray:
        return self._mixed(self.rows.residuals(weights))

    def jacobian(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, jacobian = self.rows.jacobian(weights)
        return self._mixed(values), self._mixed(jacobian)
