"""Jets: a function's value and derivatives at a point, carried through arithmetic together.

A jet is a list with one entry for each order of derivative. None stands for zero.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

MultiIndex = tuple[int, ...]  # how many derivatives along each coordinate
Jet = Sequence[Any]


@dataclass(frozen=True)
class MultiIndexSet:
    """The derivatives that are carried. The first is the value itself."""

    indices: tuple[MultiIndex, ...]

    @classmethod
    def closure(cls, wanted: Iterable[MultiIndex]) -> "MultiIndexSet":
        lower = {i for index in wanted for i in itertools.product(*(range(n + 1) for n in index))}
        return cls(tuple(sorted(lower, key=lambda index: (sum(index), index))))

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def degree(self) -> int:
        return sum(self.indices[-1])

    @cached_property
    def _leibniz_terms(self) -> list[list[tuple[int, int, int]]]:
        """For each derivative of a product: which two derivatives meet, and how often."""
        return [
            [
                (i, self.indices.index(rest), math.prod(map(math.comb, whole, part)))
                for i, part in enumerate(self.indices)
                if min(rest := tuple(a - b for a, b in zip(whole, part, strict=True))) >= 0
            ]
            for whole in self.indices
        ]

    def product(self, first: Jet, second: Jet) -> list[Any]:
        return [
            _sum_or_none(
                count * first[i] * second[j]
                for i, j, count in terms
                if first[i] is not None and second[j] is not None
            )
            for terms in self._leibniz_terms
        ]

    def compose(self, derivatives: Sequence[Any], inner: Jet) -> list[Any]:
        """f(inner), from f and its derivatives at the inner value."""
        powers = [[None, *inner[1:]]]
        while len(powers) < self.degree:
            powers.append(self.product(powers[-1], powers[0]))
        return [derivatives[0]] + [
            _sum_or_none(
                derivatives[k] / math.factorial(k) * power[i]
                for k, power in enumerate(powers, 1)
                if power[i] is not None
            )
            for i in range(1, len(self))
        ]


def add_jets(*jets: Jet) -> list[Any]:
    return [
        _sum_or_none(part for part in parts if part is not None)
        for parts in zip(*jets, strict=True)
    ]


def _sum_or_none(terms: Iterable[Any]) -> Any:
    listed = list(terms)
    return sum(listed[1:], listed[0]) if listed else None
