"""Training one solution in many dimensions, and checking it with walkers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from kacflow.accuracy.walkers import WalkerJudge
from kacflow.accuracy.yardsticks import Yardsticks
from kacflow.api.setup import Finished, Setup, by_name
from kacflow.methods.sampled_dimensions import Hypercube, stage_for
from kacflow.report.solution_picture import at_scattered_points
from kacflow.space.measures import is_within


class HypercubeJob:
    earlier = None

    def __init__(self, setup: Setup, announce: Callable[[str], None]) -> None:
        announce("walking to the walls, for a check")
        self.cube = Hypercube.of(setup.problem, setup.random("scales"))
        self.stage = stage_for(self.cube, setup.random("method"))
        self.judge = WalkerJudge.of(self.cube, setup.random("reference"))
        # The judge's paths choose the model, so their estimate of its error would read low.
        self.checker = WalkerJudge.of(self.cube, setup.random("calibration"))

    def finish(self, trained: Any) -> Finished:
        cube = self.cube
        problem = self.cube.problem
        values = self.checker.values(trained)
        each, size = self.checker.errors(trained)
        errors = cube.amplitude * each
        error = np.array([cube.amplitude * size])
        amplitude = np.array([cube.amplitude])
        truth, weights = (values + errors)[:, None], np.full(len(values), 1 / len(values))
        yardsticks = Yardsticks.of_fields(truth, None, weights, error, amplitude)
        result = {
            "error": by_name(problem, error),
            "error_share": by_name(problem, error / yardsticks.variations),
            "largest_error": by_name(problem, [np.abs(errors).max()]),
            "relative_l2": by_name(problem, error / yardsticks.magnitudes),
            "tolerance_met": is_within(problem, error, yardsticks.scales)
            if problem.settings.tolerance
            else None,
            "check": f"walkers from {len(values)} random points, by the Feynman-Kac formula",
            "network": "mlp",
            "weights": cube.network.count,
            "optimiser": "soap",
        }
        return (
            {"solution": cube.solution(trained)},
            result,
            partial(at_scattered_points, problem.fields[0], values, errors, str(result["check"])),
        )
