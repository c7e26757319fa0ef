"""Answers beside the truth, at any points."""

from typing import Any

import numpy as np

from kacflow.spaces.norms import to_relative_errors


class MetricAccumulator:
    """For the `fields` first of the `names`, and then for outputs."""

    def __init__(self, names: tuple[str, ...], fields: int) -> None:
        self.names, self.fields = names, fields
        self.batches: list[np.ndarray] = []  # (6, N, times, names)

    def add(
        self,
        answers: np.ndarray,
        truth: np.ndarray,
        stated: np.ndarray,
        weights: np.ndarray,
        start: np.ndarray | None,
    ) -> None:
        """Values are (N, times, names, *points), and the points' weights sum to one.

        `start` (N, 1, names, *points) has the initial values, unless the problem is steady.
        """

        def mean(values: np.ndarray) -> np.ndarray:
            return np.asarray(values.reshape(*truth.shape[:3], -1) @ weights.ravel())

        levels = np.broadcast_to(mean(truth).mean(axis=1, keepdims=True), stated.shape)
        spread = truth - levels[(..., *[None] * (truth.ndim - 3))]
        parts = answers - truth, truth, spread, spread if start is None else truth - start
        self.batches.append(np.array([*(np.sqrt(mean(part**2)) for part in parts), levels, stated]))

    def variations(self) -> np.ndarray:
        """(names,): the deviation, or the change from the start where that is less and not zero.

        For what is one number in each solution, it is the deviation between the solutions.
        """
        _, size, spread, change, levels, _ = np.concatenate(self.batches, 1)
        rounding, spread, change = 1e-9 * _rms(size, (0, 1)), _rms(spread, 1), _rms(change, 1)
        within = _rms(np.where(change > rounding, np.minimum(spread, change), spread), 0)
        return np.where(within > rounding, within, levels.std(axis=(0, 1)))

    def by_name(self) -> dict[str, dict[str, Any]]:
        """A share is None where its denominator is zero or rounding."""
        error, size, *_, stated = np.concatenate(self.batches, 1)
        errors, sizes = _rms(error, (0, 1)), _rms(size, (0, 1))
        zero = ((sizes <= 1e-9 * sizes[: self.fields].max()) & (sizes <= 10 * errors))[
            : self.fields
        ]
        shares = to_relative_errors(errors, self.variations(), sizes, zero)
        relative = to_relative_errors(errors, sizes, sizes, zero)
        result = {}
        for index, name in enumerate(self.names):
            own, own_size, own_stated = (part[..., index] for part in (error, size, stated))
            known, seen = np.isfinite(own_stated), own_size > 1e-9 * sizes[index]
            if index < self.fields and np.isfinite(relative[index]):
                relative[index] = np.mean(own[seen] / own_size[seen])
            result[name] = {
                "error": float(errors[index]),
                "error_share": _finite_or_none(shares[index]),
                "relative_l2": _finite_or_none(relative[index]),
                "stated": float(_rms(own_stated[known], 0)) if known.any() else None,
                "covered": float(np.mean((own <= own_stated)[known])) if known.any() else None,
            }
        return result


def _rms(values: np.ndarray, axis: int | tuple[int, ...]) -> np.ndarray:
    return np.asarray(np.sqrt(np.mean(values**2, axis=axis)))


def _finite_or_none(share: float) -> float | None:
    return float(share) if np.isfinite(share) else None
