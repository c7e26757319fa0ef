"""Training window by window, on points that follow the residual."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from kacflow.methods.collocation.evidence import Evidence, Fitted
from kacflow.methods.collocation.points import Drawn, mini_batch, redrawn
from kacflow.methods.collocation.rows import Collocation, Rows
from kacflow.methods.collocation.squares import NetworkSquares, normalised
from kacflow.methods.collocation.statement import INSIDE, Before, Statement
from kacflow.methods.collocation.windows import Window
from kacflow.model.patchwork import Probe
from kacflow.networks.mlp import Network
from kacflow.space.places import Places
from kacflow.training.squares import Minimiser
from kacflow.training.stage import HostStage

_CONDITION_WEIGHT = 5.0
_CONVERGED = 2e-10  # the residual, as a share of the terms' size


class State(NamedTuple):
    """A phase is a window; or, where the conditions do not settle the solution, a second try."""

    vectors: np.ndarray  # (phases, weights + latent values)
    phase: np.ndarray
    began: np.ndarray  # the progress at which the phase did
    steps: np.ndarray  # within the phase
    memory: Any
    drawn: Drawn | None
    scaled_with: np.ndarray  # the latent values when the points were drawn
    evidence: Evidence
    residual: np.ndarray  # on fresh points
    again: bool = False  # whether every phase has been trained before


@dataclass(frozen=True, eq=False)
class Layout:
    statement: Statement
    windows: list[Window]  # for each phase
    network: Network
    minimiser: Minimiser
    points: int
    first: np.ndarray  # (phases, weights)
    kept: dict[str, Any] = field(default_factory=dict)  # only to save making it again


class Collocating(HostStage):
    layout: Layout

    def init(self) -> State:
        layout, statement = self.layout, self.layout.statement
        latent = np.zeros(statement.language.latents.count)
        vectors = np.pad(layout.first, [(0, 0), (0, len(latent))])
        memory, zero = layout.minimiser.init(vectors[0]), np.array(0)
        return State(
            vectors,
            zero,
            np.array(0.0),
            zero,
            memory,
            None,
            latent,
            Evidence.first(statement),
            np.array(np.inf),
        )

    def result(self, state: State) -> Fitted:
        """Windows that are yet to train carry on from the last that has."""
        vectors = state.vectors.copy()
        for phase in () if state.again else range(state.phase + 1, len(vectors)):
            vectors[phase] = self._handed_on(vectors, phase)
        return Fitted(vectors, state.evidence, {})

    def finished(self, state: State) -> bool:
        return bool(state.residual < _CONVERGED and state.phase == len(state.vectors) - 1)

    def step(self, state: State, key: Any, progress: Any) -> State:
        left, minimiser = len(state.vectors) - state.phase, self.layout.minimiser
        if np.isnan(state.began):
            state = state._replace(began=np.array(progress))
        within = (progress - state.began) * left / max(1 - state.began, 1e-9)
        if left > 1 and (within >= 1 or state.residual < _CONVERGED):
            vectors, phase = state.vectors.copy(), state.phase + 1
            vectors[phase] = vectors[phase] if state.again else self._handed_on(vectors, phase)
            state = self._begun(state._replace(vectors=vectors), phase, progress)
            within = 0.0
        batches = self.layout.statement.problem.settings.batches
        if state.steps == 0 or (state.steps % minimiser.patience == 0 and not batches):
            state = self._redrawn(state, key, within)
        assert state.drawn is not None
        window, vectors = self.layout.windows[state.phase], state.vectors.copy()
        drawn = mini_batch(window, state.drawn, int(state.steps), key) if batches else state.drawn
        vectors[state.phase], memory = minimiser.step(
            vectors[state.phase], state.memory, self._squares(state._replace(drawn=drawn)), within
        )
        return state._replace(vectors=vectors, memory=memory, steps=state.steps + 1)

    def reopened(self, state: State) -> State:
        return (
            self._begun(state, 0, np.nan)._replace(again=True) if len(state.vectors) > 1 else state
        )

    def _begun(self, state: State, phase: Any, progress: float) -> State:
        return state._replace(
            phase=np.array(phase),
            began=np.array(progress),
            steps=np.array(0),
            memory=self.layout.minimiser.init(state.vectors[phase]),
            drawn=None,
            residual=np.array(np.inf),
        )

    def _handed_on(self, vectors: np.ndarray, phase: Any) -> np.ndarray:
        """A window starts as the last one ended, and goes on slowly in the same way."""
        if not self.layout.statement.determined:
            return np.asarray(vectors[phase])
        vector = vectors[phase - 1].copy()
        first = self.layout.network.matrices(vector)[0]
        first[-1] += 1.3 * first[0]
        first[0] *= 0.3
        return np.asarray(vector)

    def _before(self, state: State) -> Before | None:
        layout = self.layout
        if state.phase == 0 or not layout.statement.determined:
            return None
        trial = layout.windows[state.phase - 1].trial
        weights = state.vectors[state.phase - 1, : layout.network.count]
        return lambda places: Probe(
            trial, layout.network, places, layout.statement.language.orders
        ).jets(weights)

    def _made(
        self, state: State, sets: list[Rows], prior: np.ndarray | None = None
    ) -> NetworkSquares:
        layout, language = self.layout, self.layout.statement.language
        collocation = Collocation(language, sets)
        probe = Probe(
            layout.windows[state.phase].trial, layout.network, collocation.places, language.orders
        )
        free = np.tile([[-np.inf], [np.inf]], layout.network.count)
        bounds = np.hstack([free, language.latents.bounds(language.problem)])
        return NetworkSquares(
            collocation, probe, np.zeros((0, bounds.shape[1])) if prior is None else prior, bounds
        )

    def _physics(self, state: State, places: list[Places], weights: list[Any]) -> list[Rows]:
        statement, window = self.layout.statement, self.layout.windows[state.phase]
        sets = [
            replace(
                statement.rows(demand, own, self._before(state)),
                scale=np.sqrt(np.outer(demand.weights, weight))
                * (1 if demand.kind == INSIDE else _CONDITION_WEIGHT),
            )
            for demand, own, weight in zip(window.demands, places, weights, strict=True)
        ]
        return normalised(statement.sizes, sets, state.scaled_with, window.steep)

    def _squares(self, state: State) -> NetworkSquares:
        layout, kept = self.layout, self.layout.kept
        assert state.drawn is not None
        if kept.get("drawn") is not state.drawn:
            again = state.phase > 0 and not layout.statement.determined
            observed = state.evidence.rows(
                layout.statement, np.random.default_rng(0) if again else None
            )
            prior = state.evidence.prior(layout.statement, layout.network.count)
            physics = self._physics(state, state.drawn.places, state.drawn.weights)
            for index, multipliers in enumerate(state.drawn.multipliers, 1):
                physics[index] = replace(physics[index], target=physics[index].target - multipliers)
            squares = self._made(state, physics + observed, prior)
            if layout.statement.problem.unknowns:
                squares = replace(
                    squares,
                    rescaling=(self._rescaling(state, physics, observed), state.scaled_with),
                )
            kept.update(drawn=state.drawn, squares=squares)
        return kept["squares"]

    def _rescaling(self, state: State, physics: list[Rows], observed: list[Rows]) -> np.ndarray:
        """By finite differences, for each unknown number."""
        assert state.drawn is not None
        latents = self.layout.statement.language.latents
        count = sum(math.prod(rows.shape) for rows in physics + observed)
        slopes = np.zeros((count, latents.count))
        before = np.concatenate([np.ravel(rows.scale) for rows in physics])
        for first in (latent.first for latent in latents.each.values() if not latent.of):
            moved = state._replace(
                scaled_with=state.scaled_with + 1e-4 * (np.arange(latents.count) == first)
            )
            after = np.concatenate(
                [np.ravel(rows.scale) for rows in self._physics(moved, *state.drawn[:2])]
            )
            slopes[: len(before), first] = 1e4 * np.log((after + 1e-300) / (before + 1e-300))
        return slopes

    def _redrawn(self, state: State, rng: np.random.Generator, within: float) -> State:
        layout, vector = self.layout, state.vectors[state.phase]
        state = self._reweighed(state, within)._replace(scaled_with=vector[layout.network.count :])

        def residuals(places: list[Places]) -> list[np.ndarray]:
            squares = self._made(state, self._physics(state, places, [1.0] * len(places)))
            return [
                np.linalg.norm(part, axis=0)
                for part in squares.collocation.split(squares.residuals(vector))
            ]

        drawn, size = redrawn(
            layout.windows[state.phase], state.drawn, layout.points, residuals, rng
        )
        if state.drawn and layout.statement.problem.settings.conditions == "augmented-lagrangian":
            drawn = self._with_multipliers(state, state.drawn, drawn)
        return state._replace(
            drawn=drawn,
            residual=np.array(np.inf if layout.statement.problem.observations else size),
        )

    def _with_multipliers(self, state: State, old: Drawn, new: Drawn) -> Drawn:
        """The conditions keep their points, and each multiplier grows by what is violated there."""
        sets = [replace(rows, scale=1.0) for rows in self._physics(state, old.places, old.weights)]
        squares = self._made(state, sets)
        violations = squares.collocation.split(squares.residuals(state.vectors[state.phase]))[1:]
        return new._replace(
            places=[new.places[0], *old.places[1:]],
            weights=[new.weights[0], *old.weights[1:]],
            multipliers=tuple(map(np.add, violations, old.multipliers or [0.0] * len(violations))),
        )

    def _reweighed(self, state: State, within: float) -> State:
        statement = self.layout.statement
        vector = state.vectors[state.phase]
        evidence = state.evidence
        if not statement.problem.observations:
            return state
        latent = vector[self.layout.network.count :]
        if state.phase > 0:  # a second try keeps the noise and the smoothing of the first
            misfits = [
                np.full(len(s.values), n)
                for s, n in zip(statement.problem.observations, evidence.noise, strict=True)
            ]
        else:
            squares = self._made(
                state, list(map(statement.observed, statement.problem.observations))
            )
            misfits = squares.collocation.split(squares.residuals(vector))
            if state.drawn and any(unknown.of for unknown in statement.problem.unknowns.values()):
                evidence = evidence.smoothed(
                    statement, self._squares(state).jacobian(vector)[1], latent
                )
        return state._replace(evidence=evidence.weighed(statement, misfits, within))
