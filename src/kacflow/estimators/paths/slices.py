"""A solution in many dimensions along a few lines and a plane, and how much it varies."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from kacflow.defaults import paths as defaults
from kacflow.estimators.paths.measurement import Measurement, in_chunks, local_values
from kacflow.estimators.scores import MetricAccumulator
from kacflow.methods.paths.method import UntrainedSolution
from kacflow.models.feature_solution import Approximation
from kacflow.models.point_outputs import PointOutputs, point_outputs
from kacflow.spaces.queries import Queries, every_combination

_LINE_POINTS = 65
_CHECK_EVERY = 8  # of the points on a line
_PLANE_POINTS = 32
_TIME_FRACTIONS = (0.1, 0.4, 1.0)


def evaluate_results(
    outputs: PointOutputs, approximation: Approximation, queries: Queries
) -> np.ndarray:
    """Return the field and the outputs, (B, results), in float64."""
    primaries, _ = in_chunks(partial(local_values, outputs, approximation), queries)
    with np.errstate(all="ignore"):
        return np.asarray(outputs.combine(primaries, queries, np))


def variations(
    outputs: PointOutputs, approximation: Approximation, parameters: np.ndarray
) -> np.ndarray:
    """Return how each result varies, (results,), as the manual defines it for every surrogate."""
    domain, rows = outputs.problem.domain, parameters[: 16 if parameters.shape[1] else 1 : 2]
    elapsed = np.ones(1) if domain.steady else domain.time.length * np.array([0, 1, 3, 5]) / 6
    count = 1024 // (len(rows) * len(elapsed))
    points = np.random.default_rng(0).uniform(*domain.side, (count, len(domain.axes)))
    values = evaluate_results(outputs, approximation, every_combination(rows, elapsed, points))
    values = np.nan_to_num(values).reshape(len(rows), len(elapsed), count, -1).swapaxes(2, 3)
    scores = MetricAccumulator(outputs.problem.result_names[: values.shape[2]], 1)
    start, later = (None, values) if domain.steady else (values[:, :1], values[:, 1:])
    scores.add(later, later, later[..., 0], np.full(count, 1 / count), start)
    return scores.variations()


@dataclass(frozen=True, eq=False)
class Slices:
    """What the report shows, for the median parameters. The last axis of values is the results.

    Attributes:
        along: The coordinate (n,) along two lines: the diagonal, and x[0] through the centre.
        lines: The network on them, (times, 2, n, results).
        checks: What paths give at each of the points `checked`, (times, 2, checked, results).
        plane: The network over x[0] and x[1] at the last time, (m, m, results). None on one axis.
        queries, errors, stated: The calibration's queries, and their errors (P, results).
    """

    parameters: np.ndarray
    elapsed: np.ndarray
    along: np.ndarray
    lines: np.ndarray
    checked: np.ndarray
    checks: np.ndarray
    plane: np.ndarray | None
    queries: Any = None
    errors: Any = None
    stated: Any = None

    @classmethod
    def measure(
        cls, untrained: UntrainedSolution, approximation: Approximation, rng: np.random.Generator
    ) -> "Slices":
        """Evaluate the network, and follow a few paths from the lines."""
        form = untrained.diffusion.form
        domain, outputs = form.domain, point_outputs(form.problem)
        parameters = np.median(untrained.parameters[::2], axis=0)[None]
        elapsed = np.ones(1) if domain.steady else domain.time.length * np.array(_TIME_FRACTIONS)
        (low, high), margin = domain.side, 1e-3 * domain.lengths[0]
        along = np.linspace(low + margin, high - margin, _LINE_POINTS)
        points = np.full((2, _LINE_POINTS, form.dimensions), (low + high) / 2)
        points[0], points[1, :, 0] = along[:, None], along

        def on_lines(every: int) -> Queries:
            return every_combination(
                parameters, elapsed, points[:, ::every].reshape(-1, form.dimensions)
            )

        shape = len(elapsed), 2, -1, len(outputs.results)
        lines = evaluate_results(outputs, approximation, on_lines(1)).reshape(shape)
        paths = Measurement(untrained.diffusion, outputs, approximation, on_lines(_CHECK_EVERY))
        paths.add(defaults.PATHS_PER_ROUND, rng)
        with np.errstate(all="ignore"):
            checks = outputs.combine(paths.primaries + paths.errors.mean.T, paths.queries, np)
        plane = None
        if form.dimensions > 1:
            grid = np.full((_PLANE_POINTS, _PLANE_POINTS, form.dimensions), (low + high) / 2)
            centres = low + (high - low) * (np.arange(_PLANE_POINTS) + 0.5) / _PLANE_POINTS
            grid[..., 0], grid[..., 1] = np.ix_(centres, centres)
            queries = every_combination(parameters, elapsed[-1:], grid.reshape(-1, form.dimensions))
            plane = evaluate_results(outputs, approximation, queries).reshape(*grid.shape[:2], -1)
        checked = along[::_CHECK_EVERY]
        return cls(parameters[0], elapsed, along, lines, checked, checks.reshape(shape), plane)
