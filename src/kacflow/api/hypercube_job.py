"""Training one solution in many dimensions, and checking it with walkers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from kacflow.api.setup import JobResult, TrainingSetup, by_name
from kacflow.estimators.monte_carlo import FeynmanKacValidator
from kacflow.estimators.solutions.normalisation import Normalisation
from kacflow.methods.solutions.sampled_dimensions import HypercubeProblem, hypercube_trainer
from kacflow.report.solution_picture import scatter_figures
from kacflow.spaces.norms import is_within_tolerance


class HypercubeJob:
    saved_plan = None

    def __init__(self, setup: TrainingSetup, announce: Callable[[str], None]) -> None:
        announce("walking to the walls, for a check")
        self.cube = HypercubeProblem.from_problem(setup.problem, setup.rng("scales"))
        self.trainer = hypercube_trainer(self.cube, setup.rng("method"))
        self.validator = FeynmanKacValidator.create(self.cube, setup.rng("reference"))
        # The judge's paths choose the model, so their estimate of its error would read low.
        self.test_validator = FeynmanKacValidator.create(self.cube, setup.rng("calibration"))

    def finish(self, trained: Any) -> JobResult:
        cube = self.cube
        problem = self.cube.problem
        values = self.test_validator.values(trained)
        each, size = self.test_validator.errors(trained)
        errors = cube.amplitude * each
        error = np.array([cube.amplitude * size])
        amplitude = np.array([cube.amplitude])
        truth, weights = (values + errors)[:, None], np.full(len(values), 1 / len(values))
        yardsticks = Normalisation.from_fields(truth, None, weights, error, amplitude)
        result = {
            "error": by_name(problem, error),
            "error_share": by_name(problem, error / yardsticks.variations),
            "largest_error": by_name(problem, [np.abs(errors).max()]),
            "relative_l2": by_name(problem, error / yardsticks.magnitudes),
            "tolerance_met": is_within_tolerance(problem, error, yardsticks.scales)
            if problem.settings.tolerance
            else None,
            "check": f"walkers from {len(values)} random points, by the Feynman-Kac formula",
            "network": "mlp",
            "weights": cube.network.num_weights,
            "optimiser": "soap",
        }
        return (
            {"solution": cube.solution(trained)},
            result,
            partial(scatter_figures, problem.fields[0], values, errors, str(result["check"])),
        )
