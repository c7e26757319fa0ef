"""Taylor-mode differentiation: a value and its derivatives, carried through arithmetic together.

A jet is a list with one entry ∂^α u for each multi-index α of a `MultiIndexSet`. Entries are plain
derivatives, not divided by α!, in NumPy or JAX arrays. None stands for zero.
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
    """The derivatives that a jet carries, by increasing total order. The first is the value."""

    indices: tuple[MultiIndex, ...]

    @classmethod
    def closure(cls, required: Iterable[MultiIndex]) -> "MultiIndexSet":
        """Return the smallest set with these derivatives, and every lower one that they need."""
        lower = {i for index in required for i in itertools.product(*(range(n + 1) for n in index))}
        return cls(tuple(sorted(lower, key=lambda index: (sum(index), index))))

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def degree(self) -> int:
        """The highest total order."""
        return sum(self.indices[-1])

    @cached_property
    def _leibniz_terms(self) -> list[list[tuple[int, int, int]]]:
        """For each derivative of a product: the factors' two indices, and the coefficient."""
        return [
            [
                (i, self.indices.index(rest), math.prod(map(math.comb, index, part)))
                for i, part in enumerate(self.indices)
                if min(rest := tuple(a - b for a, b in zip(index, part, strict=True))) >= 0
            ]
            for index in self.indices
        ]

    def product(self, first: Jet, second: Jet) -> list[Any]:
        """Return the jet of a product, by Leibniz's rule ∂^α(uv) = Σ C(α, β)·∂^β u·∂^(α-β) v."""
        return [
            _sum_or_none(
                count * first[i] * second[j]
                for i, j, count in terms
                if first[i] is not None and second[j] is not None
            )
            for terms in self._leibniz_terms
        ]

    def compose(self, derivatives: Sequence[Any], inner: Jet) -> list[Any]:
        """Return the jet of f(u), as that of Σₖ f⁽ᵏ⁾(u₀)·(u - u₀)ᵏ/k! (Faà di Bruno's formula).

        `inner` is the jet of u, and `derivatives` holds f, f′, ... at its value u₀, up to `degree`.
        """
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
    """Return the jet of a sum."""
    return [
        _sum_or_none(part for part in parts if part is not None)
        for parts in zip(*jets, strict=True)
    ]


def _sum_or_none(terms: Iterable[Any]) -> Any:
    listed = list(terms)
    return sum(listed[1:], listed[0]) if listed else None
