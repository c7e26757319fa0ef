"""The method `paths`: what it applies to, and its plan."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jax
import numpy as np

from kacflow.defaults import paths as defaults
from kacflow.errors import InputError
from kacflow.methods.context import SavedPlan, TrainingContext
from kacflow.methods.method import Method, Plan
from kacflow.methods.paths.initialise import initialise
from kacflow.methods.paths.loss import PathLoss
from kacflow.methods.paths.smoothing import can_be_smoothed
from kacflow.models.point_outputs import point_outputs
from kacflow.problem.forms.parabolic import parabolic_form
from kacflow.problem.problem import Problem
from kacflow.spaces.queries import (
    sample_parameters,
)
from kacflow.stochastic.analysis import family_diffusion
from kacflow.stochastic.diffusion import Diffusion
from kacflow.training.trainer import GradientTrainer


@dataclass(frozen=True, eq=False)
class UntrainedSolution:
    """A solution less its weights, with the equation and the rows of parameters that it is for."""

    diffusion: Diffusion
    parameters: np.ndarray
    solution: Any

    def approximation(self, matrices: list[Any]) -> Any:
        """Return the `Approximation` that these weights give."""
        return replace(self.solution, matrices=list(matrices))

    def components(self, matrices: list[Any]) -> dict[str, Any]:
        """Return it as a run stores it."""
        return {"solution": self.approximation(jax.device_get(matrices))}


def plan_paths(
    diffusion: Diffusion,
    parameters: np.ndarray,
    rng: np.random.Generator,
    saved: SavedPlan | None = None,
) -> Plan[UntrainedSolution]:
    """Build the network and its trainer, for these rows of parameters.

    Raises:
        InputError: If the data are not finite along the paths, or cannot be smoothed.
    """
    _check(diffusion.form.problem)
    saved, scale = initialise(diffusion, parameters, rng, saved)
    solution = saved.backbone
    loss = jax.device_put(PathLoss(solution, parameters.astype("f4"), scale, diffusion))
    trainer = GradientTrainer(solution.matrices, loss, defaults.LEARNING_RATE)
    return Plan(trainer, UntrainedSolution(diffusion, parameters, solution), saved.choices, saved)


def can_smooth_data(problem: Problem) -> bool:
    """Return whether the initial and the boundary value can be built into a network."""
    form = parabolic_form(problem)
    return all(can_be_smoothed(data) for data in (form.initial, form.boundary) if data is not None)


def check_paths(problem: Problem) -> None:
    """Raise `InputError` if paths cannot give the problem's field or its outputs."""
    family_diffusion(problem)
    point_outputs(problem)


def _check(problem: Problem) -> None:
    check_paths(problem)
    if not can_smooth_data(problem):
        raise InputError(
            "With domain.dimensions, an initial, final or boundary value must be a formula, with "
            "no table and no atan2 in it."
        )


@dataclass(frozen=True)
class PathMethod(Method):
    """Learns one solution, or a family with random parameters, from paths alone."""

    estimator: ClassVar[str] = "paths"

    def make_plan(self, context: TrainingContext) -> Plan[UntrainedSolution]:
        """Find the features, and build the network."""
        problem = context.problem
        parameters = sample_parameters(problem, defaults.PARAMETER_ROWS, context.rng("parameters"))
        diffusion = family_diffusion(problem)
        return plan_paths(diffusion, parameters, context.rng("method"), context.saved_plan)


PATHS = PathMethod("paths", ("mlp",), ("depth",), 0.002, _check)
