"""Minimisers of a sum of squares within bounds, in float64."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import jax
import numpy as np
import optax

from kacflow.defaults import training as defaults
from kacflow.training.bfgs import bfgs
from kacflow.training.block_jacobian import BlockJacobian
from kacflow.training.schedules import SCHEDULES, Schedule
from kacflow.training.soap import soap


class LeastSquares(Protocol):
    """The problem of minimising ‖r(weights)‖²."""

    @property
    def bounds(self) -> np.ndarray:
        """The lower and upper bounds on the weights, (2, weights)."""

    def residuals(self, weights: np.ndarray) -> np.ndarray:
        """Return r, (residuals,)."""

    def jacobian(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray | BlockJacobian]:
        """Return r and its Jacobian J (residuals, weights), which the caller may overwrite."""


class LeastSquaresWithGradient(LeastSquares, Protocol):
    """A least-squares problem that can give its gradient without forming the Jacobian."""

    def gradient(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return r and Jᵀr."""


class Minimiser(Protocol):
    """An iterative method for a least-squares problem, which may change between its steps."""

    @property
    def resample_period(self) -> int:
        """The number of steps that it should take on one set of points."""

    def init(self, weights: np.ndarray) -> Any:
        """Return the state from which to start."""

    def step(
        self, weights: np.ndarray, state: Any, problem: LeastSquaresWithGradient, progress: float
    ) -> tuple[np.ndarray, Any]:
        """Return the weights and state after one step, at this `progress` through the budget."""


def _sum_of_squares(residuals: np.ndarray) -> float:
    """Return ‖r‖², or a huge value if it is not finite."""
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(residuals @ residuals, nan=np.inf))


@dataclass(frozen=True)
class LevenbergMarquardt:
    """Levenberg-Marquardt with geodesic acceleration (Transtrum and Sethna, 2012).

    A step is v + a/2, where r″ is the second derivative of r along v, by a finite difference:

        (JᵀJ + λI)·v = -Jᵀr,    (JᵀJ + λI)·a = -Jᵀr″

    Its state is the damping λ, which rises until a step lowers the loss. Weights that press against
    a bound are frozen for the step. It factorises a dense matrix for each block of J, so it suits
    a few thousand weights in each.
    """

    resample_period = defaults.LEVENBERG_MARQUARDT_RESAMPLE_PERIOD

    def init(self, weights: np.ndarray) -> np.ndarray:
        """Return the initial damping."""
        return np.array(defaults.INITIAL_DAMPING)

    def step(
        self, weights: np.ndarray, state: np.ndarray, problem: LeastSquares, progress: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Lower the loss, or else keep the weights. They become NaN if r is not finite."""
        residuals, matrix = problem.jacobian(weights)
        jacobian = matrix if isinstance(matrix, BlockJacobian) else BlockJacobian.dense(matrix)
        if not np.isfinite(residuals).all():
            return weights * np.nan, state
        low, high = problem.bounds
        downhill = jacobian.apply_transpose(-residuals)
        active = ((weights <= low) & (downhill < 0)) | ((weights >= high) & (downhill > 0))
        if active.any():
            jacobian.freeze(active)
            downhill[active] = 0
        damping, min_damping = float(state), 1e-17 * jacobian.scale
        loss = _sum_of_squares(residuals)
        for attempt in range(defaults.MAX_DAMPING_ATTEMPTS):
            damping = float(np.clip(damping, min_damping, 1e8))
            if solve := jacobian.damped_solver(damping):
                velocity = solve(downhill)
                h = defaults.GEODESIC_DIFFERENCE_STEP
                probed = problem.residuals(weights + h * velocity)
                with np.errstate(all="ignore"):
                    curvature = 2 / h * ((probed - residuals) / h - jacobian.apply(velocity))
                    acceleration = solve(jacobian.apply_transpose(-curvature))
                limit = 2 * defaults.MAX_ACCELERATION_RATIO * np.linalg.norm(velocity)
                is_gentle = np.linalg.norm(acceleration) <= limit
                trial = np.clip(weights + velocity + acceleration / 2, low, high)
                if is_gentle and _sum_of_squares(problem.residuals(trial)) < loss:
                    if attempt:
                        return trial, np.array(damping / defaults.DAMPING_DECREASE_AFTER_RETRY)
                    return trial, np.array(damping / defaults.DAMPING_DECREASE)
            damping *= defaults.DAMPING_INCREASE
        return weights, np.array(damping)


@dataclass(frozen=True)
class OptaxMinimiser:
    """Descent along the directions that an Optax transformation makes of Jᵀr.

    With no learning rate, it backtracks: the step is halved until the loss falls.
    """

    transform: optax.GradientTransformation
    learning_rate: float | None
    shapes: tuple[tuple[int, int], ...]  # of the matrices that the weights make up
    schedule: Schedule = SCHEDULES["linear"]
    resample_period = defaults.FIRST_ORDER_RESAMPLE_PERIOD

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
        """Return the transformation's state, and a step count of zero."""
        with jax.enable_x64(True):
            return self.transform.init(self._unflatten(weights)), np.array(0)

    def step(
        self, weights: np.ndarray, state: Any, problem: LeastSquaresWithGradient, progress: float
    ) -> tuple[np.ndarray, Any]:
        """Step within the bounds. If backtracking fails, keep the weights and start afresh."""
        opt_state, count = state
        residuals, gradient = problem.gradient(weights)
        with jax.enable_x64(True), jax.default_matmul_precision("highest"):
            gradients, matrices = self._unflatten(gradient), self._unflatten(weights)
            parts, opt_state = self._update(gradients, opt_state, matrices)
        direction = np.concatenate([np.ravel(part) for part in jax.device_get(parts)])
        if self.learning_rate is not None:
            rate = self.learning_rate * float(self.schedule(count + 1, progress))
            return np.clip(weights - rate * direction, *problem.bounds), (opt_state, count + 1)
        for halvings in range(defaults.MAX_HALVINGS):
            trial = np.clip(weights - direction / 2**halvings, *problem.bounds)
            if _sum_of_squares(problem.residuals(trial)) < _sum_of_squares(residuals):
                return trial, (opt_state, count + 1)
        return weights, self.init(weights)


def _clipped_momentum() -> optax.GradientTransformation:
    clip = optax.clip_by_global_norm(defaults.SGD_MAX_GRADIENT_NORM)
    return optax.chain(clip, optax.trace(defaults.SGD_MOMENTUM))


Shapes = tuple[tuple[int, int], ...]
MINIMISERS: dict[str, Callable[[Shapes], Minimiser]] = {
    "levenberg-marquardt": lambda shapes: LevenbergMarquardt(),
    "l-bfgs": lambda shapes: OptaxMinimiser(
        optax.scale_by_lbfgs(defaults.LBFGS_MEMORY), None, shapes
    ),
    "bfgs": lambda shapes: OptaxMinimiser(bfgs(), None, shapes),
    "sgd": lambda shapes: OptaxMinimiser(_clipped_momentum(), defaults.SGD_LEARNING_RATE, shapes),
    "adam": lambda shapes: OptaxMinimiser(
        optax.scale_by_adam(), defaults.ADAPTIVE_LEARNING_RATE, shapes
    ),
    "soap": lambda shapes: OptaxMinimiser(soap(), defaults.ADAPTIVE_LEARNING_RATE, shapes),
}
