"""The network beside each classical solver, with that solver coarsened to the same error."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from kacflow.defaults import estimators as defaults
from kacflow.inputs.batch import Inputs
from kacflow.inputs.length_scales import find_feature_scales
from kacflow.models.decoder import LatentDecoder
from kacflow.models.operator import Operator
from kacflow.problem.problem import Problem
from kacflow.solvers import default_scheme
from kacflow.solvers.refine import refine, starting_resolution
from kacflow.solvers.scheme import Scheme
from kacflow.solvers.solver import Resolution, Solver
from kacflow.spaces.field import Field, Space
from kacflow.spaces.grid import Shape, max_shape
from kacflow.spaces.norms import variation
from kacflow.spaces.points import Points
from kacflow.stochastic import monte_carlo

_SNAPSHOTS = 10

BenchmarkResult = dict[str, Any]


@dataclass(frozen=True, eq=False)
class SolverBenchmark:
    """Times an operator and the classical solvers on the same job, at the same error.

    Each goes from inputs at the model's points to ten snapshots at the same points. A result has
    the relative error as `error_share`, and the milliseconds for each input as `single_ms` and
    `batch_ms`.
    """

    problem: Problem
    operator: Operator
    expected_rtol: float  # about the network's relative error; it sets the reference's accuracy

    @cached_property
    def samples(self) -> Inputs:
        """Fresh inputs from the problem's family, as values at the model's points."""
        is_1d = len(self.problem.domain.axes) == 1
        count = defaults.BENCHMARK_SAMPLES_1D if is_1d else defaults.BENCHMARK_SAMPLES
        rng = np.random.default_rng([self.problem.settings.seed, *b"compare"])
        inputs = Inputs.sample(self.problem, self.operator.shape, count, rng)
        return inputs.with_channels(inputs.channels(self.operator.shape))

    @cached_property
    def times(self) -> np.ndarray:
        """The evenly spaced times of the snapshots. A steady problem has one."""
        domain = self.problem.domain
        count = 1 if domain.steady else _SNAPSHOTS
        return np.linspace(domain.time.low, domain.time.high, count + 1)[1:]

    @cached_property
    def _solver(self) -> Solver:
        features = find_feature_scales(self.samples)
        return Solver(default_scheme(self.problem), self.problem, features, self.expected_rtol)

    @cached_property
    def _fine_solution(self) -> Field:
        """The reference solution, on a level at least as fine as the model's."""
        start = starting_resolution(self._solver, self.samples, self.times, 1)
        model_shape = self._solver.discretisation.fit_shape(self.operator.shape)
        initial = self.samples.initial_field(self.operator.shape)
        rtol = self.expected_rtol * defaults.BENCHMARK_REFERENCE_FRACTION
        return refine(
            self._solver,
            self.samples,
            self.times,
            replace(start, shape=max_shape(start.shape, model_shape)),
            lambda solution: rtol * variation(solution, initial)[:, None],
            defaults.BENCHMARK_REFERENCE_SECONDS / self.samples.count,
        ).solution

    @cached_property
    def _truth(self) -> Field:
        return self._fine_solution.sample(self.operator.shape)

    @cached_property
    def _variations(self) -> np.ndarray:
        return variation(self._fine_solution, self.samples.initial_field(self.operator.shape))

    def relative_error(self, solution: Field) -> float:
        """Return the mean of ‖error‖ / variation over the samples, snapshots and fields."""
        truth, variations = self._truth, self._variations[:, None]
        with np.errstate(all="ignore"):
            return float(np.mean(solution.sample(truth.shape).distance(truth) / variations))

    @cached_property
    def network_result(self) -> BenchmarkResult:
        """The network's error and timings."""
        operator, discretisation = self.operator, self._solver.discretisation
        shape = operator.shape
        decoder = LatentDecoder(operator, discretisation)
        write = decoder.point_writer(discretisation.points(shape), 10**6)

        def answer(inputs: Inputs) -> Field:
            values = np.empty((inputs.count, len(self.times), len(self.problem.fields), *shape))
            channels, parameters = inputs.channels(shape), operator.scales.parameter_matrix(inputs)
            write(operator.predict_latent(channels, parameters, self.times), values)
            return Field(Space(discretisation, shape), values)

        return {"error_share": self.relative_error(answer(self.samples)), **self._timings(answer)}

    @property
    def _network_error(self) -> float:
        return float(self.network_result["error_share"])

    @cached_property
    def batch_size(self) -> int:
        """The number of inputs that are timed at once: what the solver can soon do, 16 to 256."""
        solver, shape = self._solver, self.operator.shape
        cost = solver.cost(Resolution(shape, solver.min_steps(self.times)), self.times)
        return int(2 ** np.clip(np.floor(np.log2(defaults.BENCHMARK_BATCH_SECONDS / cost)), 4, 8))

    def run_scheme(self, scheme: Scheme, max_cost: float) -> BenchmarkResult | None:
        """Time a scheme at its cheapest resolution that has the network's error.

        Returns None if that would cost more than `max_cost` nominal seconds for each input.
        """
        solver = replace(self._solver, scheme=scheme, rtol=None)
        best = None
        for shape in self._candidate_shapes():
            if solver.cost(Resolution(shape, _SNAPSHOTS), self.times) > max_cost:
                break
            if found := self._min_steps(solver, shape, max_cost):
                best = found
                max_cost = 0.95 * solver.cost(found[0], self.times)
        if best is None:
            return None
        resolution, error = best

        def answer(inputs: Inputs) -> Field:
            return solver.march(inputs, self.times, resolution).solution.sample(self.operator.shape)

        settings = {"grid": list(resolution.shape), "steps": resolution.steps, "cost": max_cost}
        return {"error_share": error, **self._timings(answer), **settings}

    def _candidate_shapes(self) -> Iterator[Shape]:
        """Yield shapes from the coarsest, without those too coarse even to hold the solutions."""
        discretisation, finest = self._solver.discretisation, self._fine_solution.shape
        factors = [defaults.BENCHMARK_GRID_RATIO**-power for power in range(1, 26)]
        shapes = {
            discretisation.fit_shape(tuple(math.ceil(n * factor) for n in finest))
            for factor in factors
        }
        for shape in sorted(shapes - {finest}):
            if self.relative_error(self._fine_solution.resize(shape)) <= 2 * self._network_error:
                yield shape

    def _min_steps(
        self, solver: Solver, shape: Shape, max_cost: float
    ) -> tuple[Resolution, float] | None:
        """Return the resolution with the fewest steps that matches the network, and its error."""
        steps, previous = 1, math.inf  # steps between snapshots
        while True:
            resolution = Resolution(shape, steps * _SNAPSHOTS)
            if solver.cost(resolution, self.times) > max_cost:
                return None
            error = self.relative_error(solver.march(self.samples, self.times, resolution).solution)
            if error <= self._network_error:
                return resolution, error
            if 0.9 * previous < error < 0.5 or steps > 2**12:  # more steps no longer help
                return None
            steps, previous = max(steps + 1, steps * 3 // 2), error

    def run_particles(self) -> BenchmarkResult:
        """Estimate the particle solver's timings at the network's error.

        They are scaled up from a few points and particles, since the error falls as 1/√particles.
        """
        particles, steps = 256, 16
        nodes = self._solver.discretisation.points(self.operator.shape).to_array()
        chosen = np.random.default_rng(0).permutation(nodes)[:16]
        points = Points.from_array(self.problem.domain, chosen)

        def pilot(inputs: Inputs) -> monte_carlo.MonteCarloEstimate:
            return monte_carlo.estimate(inputs, self.times, points, particles, steps, 0)

        error = float(np.mean(pilot(self.samples[:1]).rms_standard_error / self._variations[0]))
        multiple = max(1 / particles, (error / self._network_error) ** 2)
        factor = multiple * len(nodes) / points.shape[0]
        return {
            "error_share": self._network_error,
            **{key: factor * ms for key, ms in self._timings(pilot).items()},
            "walkers": round(multiple * particles),
            "estimated": True,
        }

    def _timings(self, answer: Callable[[Inputs], object]) -> dict[str, float]:
        """Return the best milliseconds for each input, once all is compiled and assembled."""

        def quickest(count: int) -> float:
            inputs = self.samples[np.arange(count) % self.samples.count]
            return quickest_ms(lambda: answer(inputs)) / count

        single = quickest(1)
        return {"single_ms": single, "batch_ms": min(single, quickest(self.batch_size))}


def quickest_ms(call: Callable[[], object]) -> float:
    """Return the milliseconds of the quickest of several calls. The first may compile."""
    seconds = list[float]()
    while len(seconds) < 2 or sum(seconds[1:]) < defaults.BENCHMARK_TIMING_SECONDS:
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return 1e3 * min(seconds)
