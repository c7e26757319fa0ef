"""Answers beside the truth, at any points."""

from typing import Any

import numpy as np


class Scores:
    def __init__(self, names: tuple[str, ...]) -> None:
        self.names = names
        self.frames: list[np.ndarray] = []  # (4, N, times, fields)

    def add(
        self, answers: np.ndarray, truth: np.ndarray, stated: np.ndarray, weights: np.ndarray
    ) -> None:
        """Values are (N, times, fields, *points), and the points' weights sum to one."""

        def mean(values: np.ndarray) -> np.ndarray:
            return np.asarray(values.reshape(*truth.shape[:3], -1) @ weights.ravel())

        centre = mean(truth).mean(axis=1, keepdims=True)[(..., *[None] * (truth.ndim - 3))]
        sizes = [np.sqrt(mean(part**2)) for part in (answers - truth, truth, truth - centre)]
        self.frames.append(np.array([*sizes, stated]))

    def by_name(self) -> dict[str, dict[str, Any]]:
        result = {}
        for name, figures in zip(
            self.names, np.moveaxis(np.concatenate(self.frames, 1), -1, 0), strict=False
        ):
            error, size, spread, stated = figures
            known = np.isfinite(stated)
            result[name] = {
                "error": _rms(error),
                "error_share": _rms(error) / (_rms(spread) or _rms(size) or 1),
                "relative_l2": float(np.mean(error[size > 0] / size[size > 0]))
                if size.any()
                else 0.0,
                "stated": _rms(stated[known]) if known.any() else None,
                "covered": float(np.mean((error <= stated)[known])) if known.any() else None,
            }
        return result


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(values**2)))
