"""The network beside each classical solver, with that solver coarsened to the same error."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from kacflow.inputs.batch import Inputs
from kacflow.inputs.length_scales import find_feature_scales
from kacflow.models.operator import Operator
from kacflow.models.readout import LatentDecoder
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
_REFERENCE_SECONDS = 10.0  # nominal, for the finest solve of all the members
_TIMING_SECONDS = 0.4
_BATCH_SECONDS = 4.0  # nominal

BenchmarkResult = dict[str, Any]


@dataclass(frozen=True, eq=False)
class SolverBenchmark:
    """Each side goes from inputs at the model's points, to ten frames at the same points."""

    problem: Problem
    operator: Operator
    expected_rtol: float

    @cached_property
    def samples(self) -> Inputs:
        count = 16 if len(self.problem.domain.axes) == 1 else 4
        rng = np.random.default_rng([self.problem.settings.seed, *b"compare"])
        drawn = Inputs.sample(self.problem, self.operator.shape, count, rng)
        return drawn.with_channels(drawn.channels(self.operator.shape))

    @cached_property
    def times(self) -> np.ndarray:
        domain = self.problem.domain
        return np.linspace(
            domain.time.low, domain.time.high, 2 if domain.steady else _SNAPSHOTS + 1
        )[1:]

    @cached_property
    def _solver(self) -> Solver:
        features = find_feature_scales(self.samples)
        return Solver(default_scheme(self.problem), self.problem, features, self.expected_rtol)

    @cached_property
    def _fine_solution(self) -> Field:
        discretisation = self._solver.discretisation
        start = starting_resolution(self._solver, self.samples, self.times, 1)
        initial = self.samples.initial_field(self.operator.shape)
        return refine(
            self._solver,
            self.samples,
            self.times,
            replace(
                start, shape=max_shape(start.shape, discretisation.fit_shape(self.operator.shape))
            ),
            lambda solution: self.expected_rtol / 4 * variation(solution, initial)[:, None],
            _REFERENCE_SECONDS / self.samples.count,
        ).solution

    @cached_property
    def _truth(self) -> tuple[Field, np.ndarray]:
        """At the model's points; and how each member varies."""
        fine, shape = self._fine_solution, self.operator.shape
        return fine.sample(shape), variation(fine, self.samples.initial_field(shape))

    def relative_error(self, solution: Field) -> float:
        """The error, as a share of how the fields vary."""
        truth, varies = self._truth
        with np.errstate(all="ignore"):
            return float(np.mean(solution.sample(truth.shape).distance(truth) / varies[:, None]))

    @cached_property
    def network_result(self) -> BenchmarkResult:
        shape, discretisation = self.operator.shape, self._solver.discretisation
        write = LatentDecoder(self.operator, discretisation).point_writer(
            discretisation.points(shape), frames=10**6
        )

        def answer(inputs: Inputs) -> Field:
            values = np.empty((inputs.count, len(self.times), len(self.problem.fields), *shape))
            write(
                self.operator.predict_latent(
                    inputs.channels(shape),
                    self.operator.scales.parameter_matrix(inputs),
                    self.times,
                ),
                values,
            )
            return Field(Space(discretisation, shape), values)

        return {"error_share": self.relative_error(answer(self.samples)), **self._timings(answer)}

    @cached_property
    def batch_size(self) -> int:
        """How many inputs each side is timed on at once: as many as the solver can soon do."""
        solver, shape = self._solver, self.operator.shape
        cost = solver.cost(Resolution(shape, solver.min_steps(self.times)), self.times)
        return int(2 ** np.clip(np.floor(np.log2(_BATCH_SECONDS / cost)), 4, 8))

    def run_scheme(self, scheme: Scheme, most_cost: float) -> BenchmarkResult | None:
        """At its cheapest resolution with the network's error, if one costs less than this."""
        solver, best = replace(self._solver, scheme=scheme, rtol=None), None
        for shape in self._candidate_shapes():
            if solver.cost(Resolution(shape, _SNAPSHOTS), self.times) > most_cost:
                break
            if found := self._fewest_steps(solver, shape, most_cost):
                best, most_cost = found, 0.95 * solver.cost(found[0], self.times)
        if best is None:
            return None
        resolution, share = best

        def answer(inputs: Inputs) -> Field:
            return solver.march(inputs, self.times, resolution).solution.sample(self.operator.shape)

        settings = {"grid": list(resolution.shape), "steps": resolution.steps, "cost": most_cost}
        return {
            "error_share": share,
            **self._timings(answer),
            **settings,
        }

    def _candidate_shapes(self) -> Iterator[Shape]:
        """From the coarsest, without those that could not even hold the solutions well enough."""
        discretisation = self._solver.discretisation
        finest = self._fine_solution.shape
        shapes = {
            discretisation.fit_shape(tuple(math.ceil(n * 1.2**-power) for n in finest))
            for power in range(1, 26)
        }
        for shape in sorted(shapes - {finest}):
            if (
                self.relative_error(self._fine_solution.resize(shape))
                <= 2 * self.network_result["error_share"]
            ):
                yield shape

    def _fewest_steps(
        self, solver: Solver, shape: Shape, most_cost: float
    ) -> tuple[Resolution, float] | None:
        each, before = 1, math.inf
        while (
            solver.cost(resolution := Resolution(shape, each * _SNAPSHOTS), self.times) <= most_cost
        ):
            share = self.relative_error(solver.march(self.samples, self.times, resolution).solution)
            if share <= self.network_result["error_share"]:
                return resolution, share
            if 0.9 * before < share < 0.5 or each > 2**12:  # more steps no longer help
                break
            each, before = max(each + 1, each * 3 // 2), share
        return None

    def run_particles(self) -> BenchmarkResult:
        """Scaled up from a few points, since the error falls as the root of the work."""
        discretisation, walkers, steps = self._solver.discretisation, 256, 16
        listed = discretisation.points(self.operator.shape).to_array()
        few = Points.from_array(
            self.problem.domain, np.random.default_rng(0).permutation(listed)[:16]
        )

        def pilot(inputs: Inputs) -> monte_carlo.MonteCarloEstimate:
            return monte_carlo.estimate(inputs, self.times, few, walkers, steps, 0)

        share = float(np.mean(pilot(self.samples[:1]).rms_standard_error / self._truth[1][0]))
        more = max(1 / walkers, (share / self.network_result["error_share"]) ** 2)
        timings = self._timings(pilot)
        scaled = {key: ms * more * len(listed) / few.shape[0] for key, ms in timings.items()}
        return {
            "error_share": self.network_result["error_share"],
            **scaled,
            "walkers": round(more * walkers),
            "estimated": True,
        }

    def _timings(self, answer: Callable[[Inputs], object]) -> dict[str, float]:
        """Milliseconds for each input, at best, once everything is compiled and assembled."""

        def quickest(count: int) -> float:
            inputs = self.samples[np.arange(count) % self.samples.count]
            spent = list[float]()
            while len(spent) < 2 or sum(spent[1:]) < _TIMING_SECONDS:
                began = time.perf_counter()
                answer(inputs)
                spent.append(time.perf_counter() - began)
            return 1e3 * min(spent) / count

        single = quickest(1)
        return {"single_ms": single, "batch_ms": min(single, quickest(self.batch_size))}
