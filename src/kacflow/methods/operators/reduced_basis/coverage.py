"""Choosing which candidates to solve, so that the solves reach every state that the family does.

A nonlinear term may act only on the hottest few inputs, as latent heat does. So the candidates
include the corners of the ranges, and are judged by the projected equations' own answers.
"""

from dataclasses import dataclass

import numpy as np

from kacflow.methods.operators.reduced_basis.task import Basis, BasisTask


def far_apart(task: BasisTask, count: int) -> list[int]:
    """Return the central candidate, and then each as far as it can be from those before it."""
    candidates = task.candidates
    numbers = [values for values in candidates.values.values() if values.ndim == 1]
    ranks = np.transpose([np.searchsorted(np.sort(each), each) for each in numbers])
    positions = ranks if numbers else np.arange(candidates.count)[:, None]
    chosen = [int(np.linalg.norm(positions - positions.mean(axis=0), axis=1).argmin())]
    while len(chosen) < count:
        chosen.append(_farthest(positions, chosen))
    return chosen


@dataclass(frozen=True, eq=False)
class Answers:
    """The projected equations' answers to the candidates, as modes (rank, times, candidates)."""

    basis: Basis
    modes: np.ndarray

    @property
    def is_finite(self) -> np.ndarray:
        """Whether each candidate was answered, (candidates,)."""
        return np.asarray(np.isfinite(self.modes).all(axis=(0, 1)))

    def missing(self, tried: list[int]) -> np.ndarray:
        """Return the unanswered candidates, unless one is `tried`, so that solving is no cure."""
        return np.flatnonzero(~self.is_finite & self.is_finite[tried].all())

    def change_from(self, task: BasisTask, before: "Answers", tried: list[int]) -> float:
        """Return the most that an answer has moved. It is infinite if any is `missing`."""
        earlier = np.tensordot(self.basis.coefficients(task, before.basis.modes), before.modes, 1)
        changes = _sizes(self.modes - earlier) / leniency(self.modes, task.corner_count)
        changes = np.nan_to_num(changes[self.is_finite], nan=np.inf, posinf=np.inf)
        return np.inf if len(self.missing(tried)) or not changes.size else float(changes.max())

    def least_covered(self, tried: list[int], count: int, floor: float) -> list[int]:
        """Return the candidates whose answers are farthest from those of the `tried` ones.

        Every other one is judged with each mode on the scale that it has in those, down to `floor`.
        That finds new shapes and not only large ones. A missing answer then comes first.
        """
        modes, chosen = np.where(self.is_finite, self.modes, 0), list(tried)
        scales = np.sqrt(np.mean(modes[..., tried] ** 2, axis=(1, 2), keepdims=True)) + floor
        plain, scaled = (each.reshape(-1, modes.shape[-1]).T for each in (modes, modes / scales))
        for turn in range(count):
            missing = np.setdiff1d(self.missing(tried), chosen)
            if turn % 2 and len(missing):
                chosen.append(int(missing[0]))
            else:
                chosen.append(_farthest(scaled if turn % 2 else plain, chosen))
        return chosen[len(tried) :]


def leniency(states: np.ndarray, extreme_count: int) -> np.ndarray:
    """Return (N,): how many times larger each state is than any of the ordinary ones, or else 1.

    The states are (R, times, N), and the first `extreme_count` may be far larger than the others.
    """
    sizes = np.nan_to_num(_sizes(states), posinf=0)
    return np.asarray(np.maximum(1, sizes / max(sizes[extreme_count:].max(), 1)))


def _sizes(states: np.ndarray) -> np.ndarray:
    return np.asarray(np.sqrt(np.mean(np.sum(states**2, axis=0), axis=0)))


def _farthest(positions: np.ndarray, chosen: list[int]) -> int:
    distances = np.min([np.linalg.norm(positions - positions[i], axis=1) for i in chosen], axis=0)
    distances[chosen] = -1
    return int(distances.argmax())
