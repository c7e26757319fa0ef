"""The network beside each classical solver, with that solver coarsened to the same error."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from kacflow.model.operator import Operator
from kacflow.model.readout import Readout
from kacflow.problem.problem import Problem
from kacflow.solvers import default_scheme, particles
from kacflow.solvers.march import Resolution, Solver
from kacflow.solvers.refine import refine, starting_resolution
from kacflow.solvers.scheme import Scheme
from kacflow.space.features import find_features
from kacflow.space.grid import Shape, largest
from kacflow.space.inputs import Inputs
from kacflow.space.measures import variation
from kacflow.space.points import Points

_TIMES = 10
_REFERENCE_SECONDS = 10.0  # nominal, for the finest solve of all the members
_TIMING_SECONDS = 0.4
_BATCH_SECONDS = 4.0  # nominal

Entry = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Contest:
    """Each side goes from inputs at the model's points, to ten frames at the same points."""

    problem: Problem
    operator: Operator
    expected_share: float

    @cached_property
    def members(self) -> Inputs:
        count = 16 if len(self.problem.domain.axes) == 1 else 4
        rng = np.random.default_rng([self.problem.settings.seed, *b"compare"])
        drawn = Inputs.draw(self.problem, self.operator.shape, count, rng)
        return drawn.with_channels(drawn.channels(self.operator.shape))

    @cached_property
    def times(self) -> np.ndarray:
        domain = self.problem.domain
        return np.linspace(domain.time.low, domain.time.high, 2 if domain.steady else _TIMES + 1)[
            1:
        ]

    @cached_property
    def _solver(self) -> Solver:
        features = find_features(self.members)
        return Solver(default_scheme(self.problem), self.problem, features, self.expected_share)

    @cached_property
    def _finest(self) -> np.ndarray:
        space = self._solver.space
        start = starting_resolution(self._solver, self.members, self.times, 1)
        initial = self.members.initial(self.operator.shape)
        return refine(
            self._solver,
            self.members,
            self.times,
            replace(start, shape=largest(start.shape, space.fit(self.operator.shape))),
            lambda values: self.expected_share / 4 * variation(space, values, initial)[:, None],
            _REFERENCE_SECONDS / self.members.count,
        ).values

    @cached_property
    def _truth(self) -> tuple[np.ndarray, np.ndarray]:
        """At the model's points; and how each member varies."""
        space, shape = self._solver.space, self.operator.shape
        return space.sample(self._finest, shape), variation(
            space, self._finest, self.members.initial(shape)
        )

    def share(self, values: np.ndarray) -> float:
        """The error, as a share of how the fields vary."""
        space, (truth, varies) = self._solver.space, self._truth
        with np.errstate(all="ignore"):
            return float(
                np.mean(
                    space.rms(space.sample(values, self.operator.shape) - truth) / varies[:, None]
                )
            )

    @cached_property
    def network(self) -> Entry:
        shape, space = self.operator.shape, self._solver.space
        write = Readout(self.operator, space).at(space.points(shape), frames=10**6)

        def answer(inputs: Inputs) -> np.ndarray:
            values = np.empty((inputs.count, len(self.times), len(self.problem.fields), *shape))
            write(
                self.operator.on_host(
                    inputs.channels(shape), self.operator.scales.numbers_of(inputs), self.times
                ),
                values,
            )
            return values

        return {"error_share": self.share(answer(self.members)), **self._timings(answer)}

    @cached_property
    def batch(self) -> int:
        """How many inputs each side is timed on at once: as many as the solver can soon do."""
        solver, shape = self._solver, self.operator.shape
        cost = solver.cost(Resolution(shape, solver.fewest_steps(self.times)), self.times)
        return int(2 ** np.clip(np.floor(np.log2(_BATCH_SECONDS / cost)), 4, 8))

    def stepper(self, scheme: Scheme, most_cost: float) -> Entry | None:
        """At its cheapest resolution with the network's error, if one costs less than this."""
        solver, best = replace(self._solver, scheme=scheme, rtol=None), None
        for shape in self._promising_shapes():
            if solver.cost(Resolution(shape, _TIMES), self.times) > most_cost:
                break
            if found := self._fewest_steps(solver, shape, most_cost):
                best, most_cost = found, 0.95 * solver.cost(found[0], self.times)
        if best is None:
            return None
        resolution, share = best

        def answer(inputs: Inputs) -> np.ndarray:
            return solver.space.sample(
                solver.march(inputs, self.times, resolution).values, self.operator.shape
            )

        settings = {"grid": list(resolution.shape), "steps": resolution.steps, "cost": most_cost}
        return {
            "error_share": share,
            **self._timings(answer),
            **settings,
        }

    def _promising_shapes(self) -> Iterator[Shape]:
        """From the coarsest, without those that could not even hold the solutions well enough."""
        space = self._solver.space
        finest = space.shape_of(self._finest)
        shapes = {
            space.fit(tuple(math.ceil(n * 1.2**-power) for n in finest)) for power in range(1, 26)
        }
        for shape in sorted(shapes - {finest}):
            if self.share(space.resize(self._finest, shape)) <= 2 * self.network["error_share"]:
                yield shape

    def _fewest_steps(
        self, solver: Solver, shape: Shape, most_cost: float
    ) -> tuple[Resolution, float] | None:
        each, before = 1, math.inf
        while solver.cost(resolution := Resolution(shape, each * _TIMES), self.times) <= most_cost:
            share = self.share(solver.march(self.members, self.times, resolution).values)
            if share <= self.network["error_share"]:
                return resolution, share
            if 0.9 * before < share < 0.5 or each > 2**12:  # more steps no longer help
                break
            each, before = max(each + 1, each * 3 // 2), share
        return None

    def particles(self) -> Entry:
        """Scaled up from a few points, since the error falls as the root of the work."""
        space, walkers, steps = self._solver.space, 256, 16
        listed = space.points(self.operator.shape).listed()
        few = Points.from_list(
            self.problem.domain, np.random.default_rng(0).permutation(listed)[:16]
        )

        def pilot(inputs: Inputs) -> particles.Estimate:
            return particles.estimate(inputs, self.times, few, walkers, steps, 0)

        share = float(np.mean(pilot(self.members[:1]).noise / self._truth[1][0]))
        more = max(1 / walkers, (share / self.network["error_share"]) ** 2)
        timings = self._timings(pilot)
        scaled = {key: ms * more * len(listed) / few.shape[0] for key, ms in timings.items()}
        return {
            "error_share": self.network["error_share"],
            **scaled,
            "walkers": round(more * walkers),
            "estimated": True,
        }

    def _timings(self, answer: Callable[[Inputs], object]) -> dict[str, float]:
        """Milliseconds for each input, at best, once everything is compiled and assembled."""

        def quickest(count: int) -> float:
            inputs = self.members[np.arange(count) % self.members.count]
            spent = list[float]()
            while len(spent) < 2 or sum(spent[1:]) < _TIMING_SECONDS:
                began = time.perf_counter()
                answer(inputs)
                spent.append(time.perf_counter() - began)
            return 1e3 * min(spent) / count

        single = quickest(1)
        return {"single_ms": single, "batch_ms": min(single, quickest(self.batch))}
