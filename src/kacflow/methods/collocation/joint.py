"""Training a network for each experiment, as one least-squares problem with shared unknowns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from kacflow.methods.collocation.evidence import Hyperparameters, Readings, SolutionFit
from kacflow.methods.collocation.least_squares import NetworkLeastSquares
from kacflow.methods.collocation.problem import CollocationProblem
from kacflow.methods.collocation.trainer import CollocationState, CollocationTrainer
from kacflow.models.unknowns import UnknownsLayout
from kacflow.problem.entries import Table
from kacflow.problem.experiments import joint_name
from kacflow.problem.problem import Problem
from kacflow.training.block_jacobian import BlockJacobian
from kacflow.training.least_squares import LevenbergMarquardt
from kacflow.training.trainer import HostTrainer

JointState = tuple[CollocationState, ...]


@dataclass(frozen=True, eq=False)
class JointProblem:
    """The experiments' residuals, and the one latent vector of which each has a part.

    Attributes:
        problem: The one with the experiments.
        formulations: That of each experiment, in order.
        layout: Of all the unknowns.
        names: For each experiment, the name in `layout` of each of its unknowns.
    """

    problem: Problem
    formulations: list[CollocationProblem]
    layout: UnknownsLayout
    names: list[dict[str, str]]

    @classmethod
    def create(
        cls, problem: Problem, formulations: Mapping[str, CollocationProblem]
    ) -> "JointProblem":
        """Lay out the unknowns, and put that layout in place of each formulation's own."""
        root, names, scales = Table(problem.document), [], dict[str, float]()
        for experiment, formulation in formulations.items():
            own = formulation.problem
            names.append({n: joint_name(root, experiment, n, u) for n, u in own.unknowns.items()})
            for name in own.unknowns.keys() & own.used_names:
                scale, key = formulation.context.latents.by_name[name].scale, names[-1][name]
                scales[key] = min(scales.get(key, np.inf), scale)
        layout = UnknownsLayout.from_problem(problem, scales)
        for formulation, own_names in zip(formulations.values(), names, strict=True):
            context = replace(formulation.context, latents=layout.select(own_names)[0])
            formulation.scales = replace(formulation.scales, context=context)
        return cls(problem, list(formulations.values()), layout, names)

    @cached_property
    def readings(self) -> Readings:
        """All the experiments' series."""
        return Readings.of(self.formulations)

    @cached_property
    def indices(self) -> list[np.ndarray]:
        """For each experiment, where its latent values are in the joint vector."""
        return [self.layout.select(names)[1] for names in self.names]

    @cached_property
    def _members(self) -> list[np.ndarray]:
        """For each experiment, the positions of its unknowns among them all."""
        order = list(self.layout.by_name)
        return [np.array(list(map(order.index, names.values())), int) for names in self.names]

    def join_latents(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        """Return the joint latent vector, from each experiment's."""
        latent = np.zeros(self.layout.size)
        latent[np.concatenate(self.indices)] = np.concatenate(parts)
        return latent

    def join_hyperparameters(self, parts: Sequence[Hyperparameters]) -> Hyperparameters:
        """Undo `split_hyperparameters`."""
        noise, smoothing, weights = zip(*parts, strict=True)
        total = np.bincount(np.concatenate(self._members), np.concatenate(smoothing))
        return Hyperparameters(np.concatenate(noise), total, weights[0])

    def split_hyperparameters(self, joint: Hyperparameters) -> list[Hyperparameters]:
        """Give each experiment its noise and a share of the smoothing, which so counts once."""
        shares = joint.smoothing / np.bincount(np.concatenate(self._members))
        return [
            joint._replace(noise=joint.noise[self.readings.owners == owner], smoothing=shares[own])
            for owner, own in enumerate(self._members)
        ]


@dataclass(frozen=True, eq=False)
class JointLeastSquares:
    """Every experiment's rows, as a function of each network's weights and then the latent values.

    `columns` has the indices in that vector of each part's own vector.
    """

    parts: list[NetworkLeastSquares]
    columns: list[np.ndarray]
    size: int
    num_latents: int

    def join(self, vectors: Sequence[np.ndarray]) -> np.ndarray:
        """Return one array (..., vector), from an array (..., own vector) for each part."""
        result = np.empty((*vectors[0].shape[:-1], self.size))
        result[..., np.concatenate(self.columns)] = np.concatenate(vectors, axis=-1)
        return result

    @property
    def bounds(self) -> np.ndarray:
        """The lower and upper bounds, (2, vector)."""
        return self.join([part.bounds for part in self.parts])

    def residuals(self, weights: np.ndarray) -> np.ndarray:
        """Return the parts' residuals in turn."""
        pairs = zip(self.parts, self.columns, strict=True)
        return np.concatenate([part.residuals(weights[own]) for part, own in pairs])

    def jacobian(self, weights: np.ndarray) -> tuple[np.ndarray, BlockJacobian]:
        """Return the residuals, and their Jacobian with a block for each part."""
        pairs = zip(self.parts, self.columns, strict=True)
        residuals, blocks = zip(*(part.jacobian(weights[own]) for part, own in pairs), strict=True)
        matrix = BlockJacobian(list(blocks), self.columns, self.size, self.num_latents)
        return np.concatenate(residuals), matrix


class JointTrainer(HostTrainer):
    """Takes each step of Levenberg-Marquardt for all the experiments at once.

    Its state has each experiment's, with a copy of what they share. Each has one phase.
    """

    joint: JointProblem
    trainers: list[CollocationTrainer]

    def init(self) -> JointState:
        """Return the experiments' first states, with one prior among them."""
        states = [trainer.init() for trainer in self.trainers]
        return self._with_hyperparameters(
            states, Hyperparameters.from_scales(self.joint.readings.scales, self.joint.problem)
        )

    def result(self, state: JointState) -> tuple[SolutionFit, ...]:
        """Return each experiment's fit."""
        return tuple(t.result(own) for t, own in zip(self.trainers, state, strict=True))

    def step(self, state: JointState, key: Any, progress: Any) -> JointState:
        """Take one step, after moving to new points if it is time. `key` is a NumPy generator."""
        minimiser = LevenbergMarquardt()
        if state[0].steps % minimiser.resample_period == 0:
            state = self._renew(state, key, progress)
        objective, vector = self._least_squares(state)
        vector, damping = minimiser.step(vector, state[0].opt_state, objective, progress)
        return tuple(
            own._replace(vectors=vector[None, columns], opt_state=damping, steps=own.steps + 1)
            for own, columns in zip(state, objective.columns, strict=True)
        )

    def _least_squares(self, state: JointState) -> tuple[JointLeastSquares, np.ndarray]:
        """Return the objective on the states' points, and the vector that they are at."""
        ends = np.cumsum([0, *(trainer.setup.network.num_weights for trainer in self.trainers)])
        columns = [
            np.append(np.arange(start, stop), ends[-1] + indices)
            for start, stop, indices in zip(ends, ends[1:], self.joint.indices, strict=False)
        ]
        parts = [t.least_squares(own) for t, own in zip(self.trainers, state, strict=True)]
        latents = self.joint.layout.size
        objective = JointLeastSquares(parts, columns, int(ends[-1]) + latents, latents)
        return objective, objective.join([own.vectors[0] for own in state])

    def _renew(self, state: JointState, rng: np.random.Generator, progress: float) -> JointState:
        """Move to new points, and estimate the hyperparameters again from all the experiments."""
        joint, layout = self.joint, self.joint.layout
        estimates = joint.join_hyperparameters([own.hyperparameters for own in state])
        if state[0].points and any(unknown.coordinates for unknown in layout.by_name.values()):
            objective, vector = self._least_squares(state)
            jacobian = objective.jacobian(vector)[1]
            estimates = estimates.update_smoothing(layout, jacobian, vector[-layout.size :])
        misfits = [m for t, own in zip(self.trainers, state, strict=True) for m in t.misfits(own)]
        state = tuple(t.resample(own, rng) for t, own in zip(self.trainers, state, strict=True))
        loss = float(np.mean([own.residual**2 for own in state]))
        estimates = estimates.update_noise(joint.readings, misfits)
        estimates = estimates.update_weight(joint.readings, progress, loss)
        return self._with_hyperparameters(state, estimates)

    def _with_hyperparameters(
        self, state: Sequence[CollocationState], estimates: Hyperparameters
    ) -> JointState:
        parts = zip(state, self.joint.split_hyperparameters(estimates), strict=True)
        return tuple(own._replace(hyperparameters=part) for own, part in parts)
