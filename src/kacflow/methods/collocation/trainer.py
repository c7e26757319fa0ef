"""Training window by window, on points that follow the residual."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from kacflow.defaults import collocation as defaults
from kacflow.methods.collocation.evidence import Hyperparameters, Readings, SolutionFit
from kacflow.methods.collocation.least_squares import NetworkLeastSquares, normalise_rows
from kacflow.methods.collocation.problem import INTERIOR, CollocationProblem, PreviousJets
from kacflow.methods.collocation.resampling import CollocationPoints, mini_batch, resample_points
from kacflow.methods.collocation.residuals import CollocationSystem, ResidualRows
from kacflow.methods.collocation.trial.windows import TimeWindow
from kacflow.models.solution import TrialEvaluator
from kacflow.networks.mlp import JetNetwork
from kacflow.spaces.sampling import PointSet
from kacflow.training.block_jacobian import BlockJacobian
from kacflow.training.least_squares import Minimiser
from kacflow.training.trainer import HostTrainer


class CollocationState(NamedTuple):
    """All that changes in training.

    A phase is a time window. Where the conditions do not settle the solution, there is one window
    and a second phase, which fits it again from other weights and to perturbed readings.
    """

    vectors: np.ndarray  # (phases, weights + latent values)
    phase: np.ndarray
    phase_start: np.ndarray  # the progress at which the phase began; NaN until its first step
    steps: np.ndarray  # within the phase
    opt_state: Any
    points: CollocationPoints | None
    scaling_unknowns: np.ndarray  # the latent values when the points were sampled
    hyperparameters: Hyperparameters
    residual: np.ndarray  # the relative root mean square, on fresh points
    reopened: bool = False  # whether every phase has been trained before


@dataclass(frozen=True, eq=False)
class CollocationSetup:
    """All that stays fixed in training."""

    formulation: CollocationProblem
    windows: list[TimeWindow]  # for each phase
    network: JetNetwork
    minimiser: Minimiser
    num_points: int  # in the interior
    initial_weights: np.ndarray  # (phases, weights)
    cache: dict[str, Any] = field(default_factory=dict)  # the latest points, and their rows


class CollocationTrainer(HostTrainer):
    """Minimises the squared residuals of one phase after another, with equal time for each."""

    setup: CollocationSetup

    def init(self) -> CollocationState:
        """Return the state before the first phase, with every unknown at its guess."""
        setup = self.setup
        latent = np.zeros(setup.formulation.context.latents.size)
        vectors = np.pad(setup.initial_weights, [(0, 0), (0, len(latent))])
        return CollocationState(
            vectors=vectors,
            phase=np.array(0),
            phase_start=np.array(0.0),
            steps=np.array(0),
            opt_state=setup.minimiser.init(vectors[0]),
            points=None,
            scaling_unknowns=latent,
            hyperparameters=Hyperparameters.initial(setup.formulation),
            residual=np.array(np.inf),
        )

    def result(self, state: CollocationState) -> SolutionFit:
        """Return the fit. Windows that are yet to train carry on from the last that has."""
        vectors = state.vectors.copy()
        for phase in () if state.reopened else range(state.phase + 1, len(vectors)):
            vectors[phase] = self._warm_start(vectors, phase)
        return SolutionFit(vectors, state.hyperparameters, {})

    def converged(self, state: CollocationState) -> bool:
        """Return whether the last phase's residual is down to about the rounding error."""
        is_last = state.phase == len(state.vectors) - 1
        return bool(is_last and state.residual < defaults.CONVERGED_RESIDUAL)

    def step(self, state: CollocationState, key: Any, progress: Any) -> CollocationState:
        """Take one step of the minimiser, after moving to a new phase or new points if it is time.

        `key` is a NumPy generator.
        """
        phases_left, minimiser = len(state.vectors) - state.phase, self.setup.minimiser
        if np.isnan(state.phase_start):
            state = state._replace(phase_start=np.array(progress))
        elapsed = progress - state.phase_start
        phase_progress = elapsed * phases_left / max(1 - state.phase_start, 1e-9)
        is_over = phase_progress >= 1 or state.residual < defaults.CONVERGED_RESIDUAL
        if phases_left > 1 and is_over:
            vectors, phase = state.vectors.copy(), state.phase + 1
            if not state.reopened:
                vectors[phase] = self._warm_start(vectors, phase)
            state = self._start_phase(state._replace(vectors=vectors), phase, progress)
            phase_progress = 0.0
        batches = self.setup.formulation.problem.settings.batches
        if state.steps == 0 or (state.steps % minimiser.resample_period == 0 and not batches):
            state = self._renew(state, key, phase_progress)
        assert state.points is not None
        points, vectors = state.points, state.vectors.copy()
        if batches:
            points = mini_batch(self.setup.windows[state.phase], points, int(state.steps), key)
        objective = self.least_squares(state._replace(points=points))
        vectors[state.phase], opt_state = minimiser.step(
            vectors[state.phase], state.opt_state, objective, phase_progress
        )
        return state._replace(vectors=vectors, opt_state=opt_state, steps=state.steps + 1)

    def resume_state(self, state: CollocationState) -> CollocationState:
        """Go back to the first of several phases, and keep the weights of each."""
        if len(state.vectors) == 1:
            return state
        return self._start_phase(state, 0, np.nan)._replace(reopened=True)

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
        """Return a vector that starts as the previous window ended, and goes on more slowly."""
        if not self.setup.formulation.determined:
            return np.asarray(vectors[phase])
        vector = vectors[phase - 1].copy()
        # The first feature is the time, from -1 to 1 in each window, and the last row is the bias.
        first_layer = self.setup.network.unflatten(vector)[0]
        first_layer[-1] += (1 + defaults.WARM_START_RATE) * first_layer[0]
        first_layer[0] *= defaults.WARM_START_RATE
        return np.asarray(vector)

    def _previous_jets(self, state: CollocationState) -> PreviousJets | None:
        setup = self.setup
        if state.phase == 0 or not setup.formulation.determined:
            return None
        trial, orders = setup.windows[state.phase - 1].trial, setup.formulation.context.orders
        weights = state.vectors[state.phase - 1, : setup.network.num_weights]
        return lambda points: TrialEvaluator(trial, setup.network, points, orders).jets(weights)

    def _build_least_squares(
        self, state: CollocationState, blocks: list[ResidualRows], prior: np.ndarray | None = None
    ) -> NetworkLeastSquares:
        """Put the current phase's trial function under these rows."""
        setup, context = self.setup, self.setup.formulation.context
        system, trial = CollocationSystem(context, blocks), setup.windows[state.phase].trial
        network = setup.network.for_training(defaults.KINK_WIDTH)
        evaluator = TrialEvaluator(trial, network, system.points, context.orders)
        unbounded = np.tile([[-np.inf], [np.inf]], setup.network.num_weights)
        bounds = np.hstack([unbounded, context.latents.bounds(context.problem)])
        prior = np.zeros((0, bounds.shape[1])) if prior is None else prior
        return NetworkLeastSquares(system, evaluator, prior, bounds)

    def _evaluate(self, state: CollocationState, blocks: list[ResidualRows]) -> list[np.ndarray]:
        """Return each block's current values, (terms, points)."""
        objective = self._build_least_squares(state, blocks)
        return list(objective.system.split(objective.residuals(state.vectors[state.phase])))

    def _physics_rows(
        self, state: CollocationState, point_sets: list[PointSet], weights: list[Any]
    ) -> list[ResidualRows]:
        """Return a normalised block for each residual term, with these quadrature weights."""
        formulation, window = self.setup.formulation, self.setup.windows[state.phase]
        blocks = []
        for term, points, weight in zip(window.residual_terms, point_sets, weights, strict=True):
            penalty = 1 if term.kind == INTERIOR else defaults.CONDITION_PENALTY
            scale = np.sqrt(np.outer(term.weights, weight)) * math.sqrt(penalty)
            rows = formulation.rows(term, points, self._previous_jets(state))
            blocks.append(replace(rows, scale=scale))
        latent = state.scaling_unknowns
        return normalise_rows(formulation.scales, blocks, latent, window.steep_features)

    def least_squares(self, state: CollocationState) -> NetworkLeastSquares:
        """Return the objective on the state's points. It is built once for each set of them."""
        formulation, cache = self.setup.formulation, self.setup.cache
        assert state.points is not None
        if cache.get("points") is state.points:
            return cache["objective"]
        is_second_fit = state.phase > 0 and not formulation.determined
        jitter = np.random.default_rng(0) if is_second_fit else None
        observed = state.hyperparameters.data_rows(formulation, jitter)
        prior = state.hyperparameters.prior_rows(formulation, self.setup.network.num_weights)
        physics = self._physics_rows(state, state.points.point_sets, state.points.weights)
        for index, multipliers in enumerate(state.points.multipliers, 1):
            physics[index] = replace(physics[index], target=physics[index].target - multipliers)
        objective = self._build_least_squares(state, physics + observed, prior)
        if formulation.problem.unknowns:
            d_log_scales = self._log_scale_jacobian(state, physics, observed)
            objective = replace(objective, rescaling=(d_log_scales, state.scaling_unknowns))
        cache.update(points=state.points, objective=objective)
        return objective

    def _log_scale_jacobian(
        self, state: CollocationState, physics: list[ResidualRows], observed: list[ResidualRows]
    ) -> np.ndarray:
        """Differentiate the logarithm of each row's scale by each unknown number, numerically."""
        assert state.points is not None
        latents = self.setup.formulation.context.latents
        count = sum(math.prod(block.shape) for block in physics + observed)
        jacobian = np.zeros((count, latents.size))
        before = np.concatenate([np.ravel(block.scale) for block in physics])
        for offset in (u.offset for u in latents.by_name.values() if not u.coordinates):
            latent = state.scaling_unknowns + 1e-4 * (np.arange(latents.size) == offset)
            moved = self._physics_rows(
                state._replace(scaling_unknowns=latent),
                state.points.point_sets,
                state.points.weights,
            )
            after = np.concatenate([np.ravel(block.scale) for block in moved])
            jacobian[: len(before), offset] = 1e4 * np.log((after + 1e-300) / (before + 1e-300))
        return jacobian

    def resample(self, state: CollocationState, rng: np.random.Generator) -> CollocationState:
        """Renew all that stays fixed between resamplings: points, row scales and multipliers."""
        setup, problem = self.setup, self.setup.formulation.problem
        latent = state.vectors[state.phase, setup.network.num_weights :]
        state = state._replace(scaling_unknowns=latent)

        def residual_norms(point_sets: list[PointSet]) -> list[np.ndarray]:
            blocks = self._physics_rows(state, point_sets, [1.0] * len(point_sets))
            return [np.linalg.norm(values, axis=0) for values in self._evaluate(state, blocks)]

        points, rms = resample_points(
            setup.windows[state.phase], state.points, setup.num_points, residual_norms, rng
        )
        if state.points and problem.settings.conditions == "augmented-lagrangian":
            points = self._update_multipliers(state, state.points, points)
        return state._replace(points=points, residual=np.array(rms))

    def _update_multipliers(
        self, state: CollocationState, old: CollocationPoints, new: CollocationPoints
    ) -> CollocationPoints:
        """Add each condition's violation to its multiplier. The conditions keep their points."""
        blocks = self._physics_rows(state, old.point_sets, old.weights)
        violations = self._evaluate(state, [replace(block, scale=1.0) for block in blocks])[1:]
        return new._replace(
            point_sets=[new.point_sets[0], *old.point_sets[1:]],
            weights=[new.weights[0], *old.weights[1:]],
            multipliers=tuple(map(np.add, violations, old.multipliers or [0.0] * len(violations))),
        )

    def misfits(self, state: CollocationState) -> list[np.ndarray]:
        """Return the network less the readings, for each series."""
        formulation = self.setup.formulation
        blocks = list(map(formulation.observation_rows, formulation.problem.observations))
        return self._evaluate(state, blocks) if blocks else []

    def _renew(
        self, state: CollocationState, rng: np.random.Generator, phase_progress: float
    ) -> CollocationState:
        """Move to new points, and weigh any observations again."""
        formulation = self.setup.formulation
        if not formulation.problem.observations:
            return self.resample(state, rng)
        readings = Readings.of([formulation])
        state = self.resample(self._update_hyperparameters(state, readings), rng)
        loss = float(state.residual**2) if formulation.problem.unknowns else 0.0
        weighted = state.hyperparameters.update_weight(readings, phase_progress, loss)
        # A small residual says nothing of the fit to observations, so it must not end training.
        return state._replace(hyperparameters=weighted, residual=np.array(np.inf))

    def _update_hyperparameters(
        self, state: CollocationState, readings: Readings
    ) -> CollocationState:
        """Estimate the observations' noise and the unknown functions' smoothing again."""
        formulation, hyperparameters = self.setup.formulation, state.hyperparameters
        problem, vector = formulation.problem, state.vectors[state.phase]
        if state.phase > 0:  # a second fit keeps the noise and the smoothing of the first
            noises = zip(problem.observations, hyperparameters.noise, strict=True)
            misfits = [np.full(len(series.values), noise) for series, noise in noises]
        else:
            misfits = self.misfits(state)
            if state.points and any(unknown.axes for unknown in problem.unknowns.values()):
                layout, rows = formulation.context.latents, self.least_squares(state)
                jacobian = BlockJacobian.dense(rows.jacobian(vector)[1], layout.size)
                latent = vector[self.setup.network.num_weights :]
                hyperparameters = hyperparameters.update_smoothing(layout, jacobian, latent)
        return state._replace(hyperparameters=hyperparameters.update_noise(readings, misfits))
