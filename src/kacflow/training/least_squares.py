"""Minimising a sum of squares in float64: by Levenberg-Marquardt, or along a direction."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import jax
import numpy as np
import optax
import scipy.linalg

from kacflow.cores import WORKERS, thread_map
from kacflow.training.bfgs import bfgs
from kacflow.training.schedules import SCHEDULES, Schedule
from kacflow.training.soap import soap

_DIFFERENCE_STEP = 0.1  # of a step, for its second derivative
_MAX_ACCELERATION_RATIO = 0.75
_MAX_ATTEMPTS = 8


class LeastSquares(Protocol):
    @property
    def bounds(self) -> np.ndarray:
        """(2, weights)."""

    def residuals(self, weights: np.ndarray) -> np.ndarray: ...

    def jacobian(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The residuals r, and J."""


class LeastSquaresWithGradient(LeastSquares, Protocol):
    def gradient(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """r, and Jᵀr."""


class Minimiser(Protocol):
    @property
    def resample_period(self) -> int:
        """How many steps it should have on one set of points."""

    def init(self, weights: np.ndarray) -> Any: ...

    def step(
        self, weights: np.ndarray, memory: Any, squares: LeastSquaresWithGradient, progress: float
    ) -> tuple[np.ndarray, Any]: ...


def _sum_of_squares(residuals: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(residuals @ residuals, nan=np.inf))


@dataclass(frozen=True)
class LevenbergMarquardt:
    """With geodesic acceleration (Transtrum and Sethna, 2012). Its memory is the damping."""

    resample_period = 8

    def init(self, weights: np.ndarray) -> np.ndarray:
        return np.array(1e-2)

    def step(
        self, weights: np.ndarray, memory: np.ndarray, squares: LeastSquares, progress: float
    ) -> tuple[np.ndarray, np.ndarray]:
        residuals, jacobian = squares.jacobian(weights)
        if not np.isfinite(residuals).all():
            return weights * np.nan, memory
        low, high = squares.bounds
        downhill = -residuals @ jacobian
        if (
            held := ((weights <= low) & (downhill < 0)) | ((weights >= high) & (downhill > 0))
        ).any():
            jacobian[:, held], downhill[held] = 0, 0
        gram, damping = gram_matrix(jacobian), float(memory)
        least = 1e-17 * np.trace(gram)
        for attempt in range(_MAX_ATTEMPTS):
            damping = float(np.clip(damping, least, 1e8))
            if solve := _damped_solver(gram, damping):
                velocity = solve(downhill)
                probed = squares.residuals(weights + _DIFFERENCE_STEP * velocity)
                with np.errstate(all="ignore"):
                    bend = solve(
                        -2
                        / _DIFFERENCE_STEP
                        * ((probed - residuals) / _DIFFERENCE_STEP - jacobian @ velocity)
                        @ jacobian
                    )
                gentle = np.linalg.norm(bend) <= 2 * _MAX_ACCELERATION_RATIO * np.linalg.norm(
                    velocity
                )
                trial = np.clip(weights + velocity + bend / 2, low, high)
                if gentle and _sum_of_squares(squares.residuals(trial)) < _sum_of_squares(
                    residuals
                ):
                    return trial, np.array(damping / (1.3 if attempt else 2.5))
            damping *= 3
        return weights, np.array(damping)


def gram_matrix(jacobian: np.ndarray) -> np.ndarray:
    return np.asarray(
        sum(thread_map(lambda part: part.T @ part, np.array_split(jacobian, WORKERS)))
    )


def _damped_solver(gram: np.ndarray, damping: float) -> Callable[[np.ndarray], np.ndarray] | None:
    damped = gram.copy().T
    damped[np.diag_indices(len(gram))] += damping
    root, failed = scipy.linalg.lapack.dpotrf(damped, lower=1, clean=0, overwrite_a=1)
    return None if failed else lambda right: scipy.linalg.lapack.dpotrs(root, right, lower=1)[0]


@dataclass(frozen=True)
class OptaxMinimiser:
    """A direction from Optax. With no learning rate, the step is halved until it helps."""

    transform: optax.GradientTransformation
    learning_rate: float | None
    shapes: tuple[tuple[int, int], ...]  # of the matrices that the weights make up
    schedule: Schedule = SCHEDULES["linear"]
    resample_period = 200

    def _unflatten(self, vector: Any) -> list[Any]:
        ends = np.cumsum([rows * columns for rows, columns in self.shapes])
        return [
            vector[end - a * b : end].reshape(a, b)
            for end, (a, b) in zip(ends, self.shapes, strict=True)
        ]

    @cached_property
    def _update(self) -> Any:
        return jax.jit(self.transform.update)

    def init(self, weights: np.ndarray) -> tuple[Any, np.ndarray]:
        with jax.enable_x64(True):
            return self.transform.init(self._unflatten(weights)), np.array(0)

    def step(
        self, weights: np.ndarray, memory: Any, squares: LeastSquaresWithGradient, progress: float
    ) -> tuple[np.ndarray, Any]:
        (state, count), (residuals, gradient) = memory, squares.gradient(weights)
        with jax.enable_x64(True), jax.default_matmul_precision("highest"):
            parts, state = self._update(self._unflatten(gradient), state, self._unflatten(weights))
        direction = np.concatenate([np.ravel(part) for part in jax.device_get(parts)])
        if self.learning_rate is not None:
            rate = self.learning_rate * float(self.schedule(count + 1, progress))
            return np.clip(weights - rate * direction, *squares.bounds), (state, count + 1)
        for halvings in range(20):
            trial = np.clip(weights - direction / 2**halvings, *squares.bounds)
            if _sum_of_squares(squares.residuals(trial)) < _sum_of_squares(residuals):
                return trial, (state, count + 1)
        return weights, self.init(weights)


Shapes = tuple[tuple[int, int], ...]
MINIMISERS: dict[str, Callable[[Shapes], Minimiser]] = {
    "levenberg-marquardt": lambda shapes: LevenbergMarquardt(),
    "l-bfgs": lambda shapes: OptaxMinimiser(optax.scale_by_lbfgs(50), None, shapes),
    "bfgs": lambda shapes: OptaxMinimiser(bfgs(), None, shapes),
    "sgd": lambda shapes: OptaxMinimiser(
        optax.chain(optax.clip_by_global_norm(1.0), optax.trace(0.9)), 1e-2, shapes
    ),
    "adam": lambda shapes: OptaxMinimiser(optax.scale_by_adam(), 5e-3, shapes),
    "soap": lambda shapes: OptaxMinimiser(soap(), 5e-3, shapes),
}
