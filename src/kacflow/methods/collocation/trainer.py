"""Training window by window, on points that follow the residual."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from kacflow.methods.collocation.evidence import Hyperparameters, SolutionFit
from kacflow.methods.collocation.least_squares import NetworkLeastSquares, normalise_rows
from kacflow.methods.collocation.problem import INTERIOR, CollocationProblem, PreviousJets
from kacflow.methods.collocation.resampling import CollocationPoints, mini_batch, resample_points
from kacflow.methods.collocation.residuals import CollocationSystem, ResidualRows
from kacflow.methods.collocation.trial.windows import TimeWindow
from kacflow.models.solution import TrialEvaluator
from kacflow.networks.mlp import JetNetwork
from kacflow.spaces.sampling import PointSet
from kacflow.training.least_squares import Minimiser
from kacflow.training.trainer import HostTrainer

_CONDITION_WEIGHT = 5.0
_RESIDUAL_RTOL = 2e-10  # the residual, as a share of the terms' size


class CollocationState(NamedTuple):
    """A phase is a window; or, where the conditions do not settle the solution, a second try."""

    vectors: np.ndarray  # (phases, weights + latent values)
    phase: np.ndarray
    phase_start: np.ndarray  # the progress at which the phase did
    steps: np.ndarray  # within the phase
    opt_state: Any
    points: CollocationPoints | None
    scaling_unknowns: np.ndarray  # the latent values when the points were drawn
    hyperparameters: Hyperparameters
    residual: np.ndarray  # on fresh points
    reopened: bool = False  # whether every phase has been trained before


@dataclass(frozen=True, eq=False)
class CollocationSetup:
    formulation: CollocationProblem
    windows: list[TimeWindow]  # for each phase
    network: JetNetwork
    minimiser: Minimiser
    num_points: int
    initial_weights: np.ndarray  # (phases, weights)
    cache: dict[str, Any] = field(default_factory=dict)  # only to save making it again


class CollocationTrainer(HostTrainer):
    setup: CollocationSetup

    def init(self) -> CollocationState:
        layout, statement = self.setup, self.setup.formulation
        latent = np.zeros(statement.context.latents.size)
        vectors = np.pad(layout.initial_weights, [(0, 0), (0, len(latent))])
        memory, zero = layout.minimiser.init(vectors[0]), np.array(0)
        return CollocationState(
            vectors,
            zero,
            np.array(0.0),
            zero,
            memory,
            None,
            latent,
            Hyperparameters.initial(statement),
            np.array(np.inf),
        )

    def result(self, state: CollocationState) -> SolutionFit:
        """Windows that are yet to train carry on from the last that has."""
        vectors = state.vectors.copy()
        for phase in () if state.reopened else range(state.phase + 1, len(vectors)):
            vectors[phase] = self._warm_start(vectors, phase)
        return SolutionFit(vectors, state.hyperparameters, {})

    def converged(self, state: CollocationState) -> bool:
        return bool(state.residual < _RESIDUAL_RTOL and state.phase == len(state.vectors) - 1)

    def step(self, state: CollocationState, key: Any, progress: Any) -> CollocationState:
        left, minimiser = len(state.vectors) - state.phase, self.setup.minimiser
        if np.isnan(state.phase_start):
            state = state._replace(phase_start=np.array(progress))
        within = (progress - state.phase_start) * left / max(1 - state.phase_start, 1e-9)
        if left > 1 and (within >= 1 or state.residual < _RESIDUAL_RTOL):
            vectors, phase = state.vectors.copy(), state.phase + 1
            vectors[phase] = vectors[phase] if state.reopened else self._warm_start(vectors, phase)
            state = self._start_phase(state._replace(vectors=vectors), phase, progress)
            within = 0.0
        batches = self.setup.formulation.problem.settings.batches
        if state.steps == 0 or (state.steps % minimiser.resample_period == 0 and not batches):
            state = self._resample(state, key, within)
        assert state.points is not None
        window, vectors = self.setup.windows[state.phase], state.vectors.copy()
        drawn = mini_batch(window, state.points, int(state.steps), key) if batches else state.points
        vectors[state.phase], memory = minimiser.step(
            vectors[state.phase],
            state.opt_state,
            self._least_squares(state._replace(points=drawn)),
            within,
        )
        return state._replace(vectors=vectors, opt_state=memory, steps=state.steps + 1)

    def resume_state(self, state: CollocationState) -> CollocationState:
        return (
            self._start_phase(state, 0, np.nan)._replace(reopened=True)
            if len(state.vectors) > 1
            else state
        )

    def _start_phase(
        self, state: CollocationState, phase: Any, progress: float
    ) -> CollocationState:
        return state._replace(
            phase=np.array(phase),
            phase_start=np.array(progress),
            steps=np.array(0),
            opt_state=self.setup.minimiser.init(state.vectors[phase]),
            points=None,
            residual=np.array(np.inf),
        )

    def _warm_start(self, vectors: np.ndarray, phase: Any) -> np.ndarray:
        """A window starts as the last one ended, and goes on slowly in the same way."""
        if not self.setup.formulation.determined:
            return np.asarray(vectors[phase])
        vector = vectors[phase - 1].copy()
        first = self.setup.network.unflatten(vector)[0]
        first[-1] += 1.3 * first[0]
        first[0] *= 0.3
        return np.asarray(vector)

    def _previous_jets(self, state: CollocationState) -> PreviousJets | None:
        layout = self.setup
        if state.phase == 0 or not layout.formulation.determined:
            return None
        trial = layout.windows[state.phase - 1].trial
        weights = state.vectors[state.phase - 1, : layout.network.num_weights]
        return lambda places: TrialEvaluator(
            trial, layout.network, places, layout.formulation.context.orders
        ).jets(weights)

    def _build_least_squares(
        self, state: CollocationState, sets: list[ResidualRows], prior: np.ndarray | None = None
    ) -> NetworkLeastSquares:
        layout, language = self.setup, self.setup.formulation.context
        collocation = CollocationSystem(language, sets)
        probe = TrialEvaluator(
            layout.windows[state.phase].trial, layout.network, collocation.points, language.orders
        )
        free = np.tile([[-np.inf], [np.inf]], layout.network.num_weights)
        bounds = np.hstack([free, language.latents.bounds(language.problem)])
        return NetworkLeastSquares(
            collocation, probe, np.zeros((0, bounds.shape[1])) if prior is None else prior, bounds
        )

    def _physics_rows(
        self, state: CollocationState, places: list[PointSet], weights: list[Any]
    ) -> list[ResidualRows]:
        statement, window = self.setup.formulation, self.setup.windows[state.phase]
        sets = [
            replace(
                statement.rows(demand, own, self._previous_jets(state)),
                scale=np.sqrt(np.outer(demand.weights, weight))
                * (1 if demand.kind == INTERIOR else _CONDITION_WEIGHT),
            )
            for demand, own, weight in zip(window.residual_terms, places, weights, strict=True)
        ]
        return normalise_rows(statement.scales, sets, state.scaling_unknowns, window.steep_features)

    def _least_squares(self, state: CollocationState) -> NetworkLeastSquares:
        layout, kept = self.setup, self.setup.cache
        assert state.points is not None
        if kept.get("drawn") is not state.points:
            again = state.phase > 0 and not layout.formulation.determined
            observed = state.hyperparameters.data_rows(
                layout.formulation, np.random.default_rng(0) if again else None
            )
            prior = state.hyperparameters.prior_rows(layout.formulation, layout.network.num_weights)
            physics = self._physics_rows(state, state.points.point_sets, state.points.weights)
            for index, multipliers in enumerate(state.points.multipliers, 1):
                physics[index] = replace(physics[index], target=physics[index].target - multipliers)
            squares = self._build_least_squares(state, physics + observed, prior)
            if layout.formulation.problem.unknowns:
                squares = replace(
                    squares,
                    rescaling=(
                        self._log_scale_jacobian(state, physics, observed),
                        state.scaling_unknowns,
                    ),
                )
            kept.update(drawn=state.points, squares=squares)
        return kept["squares"]

    def _log_scale_jacobian(
        self, state: CollocationState, physics: list[ResidualRows], observed: list[ResidualRows]
    ) -> np.ndarray:
        """By finite differences, for each unknown number."""
        assert state.points is not None
        latents = self.setup.formulation.context.latents
        count = sum(math.prod(rows.shape) for rows in physics + observed)
        slopes = np.zeros((count, latents.size))
        before = np.concatenate([np.ravel(rows.scale) for rows in physics])
        for first in (
            latent.offset for latent in latents.by_name.values() if not latent.coordinates
        ):
            moved = state._replace(
                scaling_unknowns=state.scaling_unknowns + 1e-4 * (np.arange(latents.size) == first)
            )
            after = np.concatenate(
                [np.ravel(rows.scale) for rows in self._physics_rows(moved, *state.points[:2])]
            )
            slopes[: len(before), first] = 1e4 * np.log((after + 1e-300) / (before + 1e-300))
        return slopes

    def _resample(
        self, state: CollocationState, rng: np.random.Generator, within: float
    ) -> CollocationState:
        layout, vector = self.setup, state.vectors[state.phase]
        state = self._update_hyperparameters(state, within)._replace(
            scaling_unknowns=vector[layout.network.num_weights :]
        )

        def residuals(places: list[PointSet]) -> list[np.ndarray]:
            squares = self._build_least_squares(
                state, self._physics_rows(state, places, [1.0] * len(places))
            )
            return [
                np.linalg.norm(part, axis=0)
                for part in squares.system.split(squares.residuals(vector))
            ]

        drawn, size = resample_points(
            layout.windows[state.phase], state.points, layout.num_points, residuals, rng
        )
        if (
            state.points
            and layout.formulation.problem.settings.conditions == "augmented-lagrangian"
        ):
            drawn = self._update_multipliers(state, state.points, drawn)
        return state._replace(
            points=drawn,
            residual=np.array(np.inf if layout.formulation.problem.observations else size),
        )

    def _update_multipliers(
        self, state: CollocationState, old: CollocationPoints, new: CollocationPoints
    ) -> CollocationPoints:
        """The conditions keep their points, and each multiplier grows by what is violated there."""
        sets = [
            replace(rows, scale=1.0)
            for rows in self._physics_rows(state, old.point_sets, old.weights)
        ]
        squares = self._build_least_squares(state, sets)
        violations = squares.system.split(squares.residuals(state.vectors[state.phase]))[1:]
        return new._replace(
            point_sets=[new.point_sets[0], *old.point_sets[1:]],
            weights=[new.weights[0], *old.weights[1:]],
            multipliers=tuple(map(np.add, violations, old.multipliers or [0.0] * len(violations))),
        )

    def _update_hyperparameters(self, state: CollocationState, within: float) -> CollocationState:
        statement = self.setup.formulation
        vector = state.vectors[state.phase]
        evidence = state.hyperparameters
        if not statement.problem.observations:
            return state
        latent = vector[self.setup.network.num_weights :]
        if state.phase > 0:  # a second try keeps the noise and the smoothing of the first
            misfits = [
                np.full(len(s.values), n)
                for s, n in zip(statement.problem.observations, evidence.noise, strict=True)
            ]
        else:
            squares = self._build_least_squares(
                state, list(map(statement.observation_rows, statement.problem.observations))
            )
            misfits = squares.system.split(squares.residuals(vector))
            if state.points and any(
                unknown.axes for unknown in statement.problem.unknowns.values()
            ):
                evidence = evidence.update_smoothing(
                    statement, self._least_squares(state).jacobian(vector)[1], latent
                )
        return state._replace(hyperparameters=evidence.update_noise(statement, misfits, within))
