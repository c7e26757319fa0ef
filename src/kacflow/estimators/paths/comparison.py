"""A network in many dimensions beside plain Monte Carlo, at the same error."""

import math
from typing import Any

import numpy as np

from kacflow.defaults import paths as defaults
from kacflow.estimators.operators.comparison import quickest_ms
from kacflow.estimators.paths.measurement import Measurement
from kacflow.estimators.paths.prediction import StatedSolution
from kacflow.estimators.paths.samples import sample_paths
from kacflow.models.point_outputs import field_alone
from kacflow.spaces.queries import every_combination, sample_parameters
from kacflow.stochastic.analysis import family_diffusion


def compare_with_paths(
    stated: StatedSolution, error: float, relative_error: float
) -> tuple[dict[str, Any], dict[str, Any], int]:
    """Time the network and plain Monte Carlo for each input, at ten times and 64 points.

    The paths come in antithetic pairs. Their time is scaled up from a few, since the error falls
    as 1/√paths. It is a lower bound: it leaves out any shortening of the step, and a nonlinear
    equation's paths are given its linearisation about the network, which they could not know.

    Returns:
        The network's entry and the paths' entry for `compare`, and the inputs in a batch.
    """
    problem = stated.outputs.problem
    domain, diffusion = problem.domain, family_diffusion(problem)
    count, times, places = defaults.COMPARED_SHAPE
    rng = np.random.default_rng([problem.settings.seed, *b"compare"])
    parameters = sample_parameters(problem, 2 * count, rng)[::2]
    elapsed = np.ones(1) if domain.steady else np.linspace(0, domain.time.length, times + 1)[1:]
    points = rng.uniform(*domain.side, (places, len(domain.axes)))
    guide = None if diffusion.form.is_linear else stated.solution

    def timings(answer: Any) -> dict[str, float]:
        single = quickest_ms(lambda: answer(parameters[:1]))
        return {
            "single_ms": single,
            "batch_ms": min(single, quickest_ms(lambda: answer(parameters)) / count),
        }

    def follow(rows: np.ndarray) -> object:
        queries = every_combination(rows, elapsed, points.repeat(defaults.COMPARED_PATHS, axis=0))
        return sample_paths(diffusion, guide, [queries], 1, rng)

    pilot = Measurement(
        diffusion, field_alone(problem), guide, every_combination(parameters, elapsed, points[:8])
    )
    pilot.add(defaults.COMPARED_PATHS, rng)
    needed = max(1, math.ceil(pilot.paths * (float(pilot.plain.noise) / error) ** 2))
    network = timings(lambda rows: stated.on_grid(rows, elapsed, points))
    paths = {key: ms * needed / defaults.COMPARED_PATHS for key, ms in timings(follow).items()}
    shared = {"error_share": relative_error}
    return shared | network, shared | paths | {"walkers": needed, "estimated": True}, count
