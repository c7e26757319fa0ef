"""A DeepONet in two steps (Lee and Shin, 2024): the trunk, made orthonormal, then the branch."""

from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.devices import divided
from kacflow.methods.cores import deeponet_core
from kacflow.methods.fit_frames import Frames
from kacflow.methods.method import OperatorMethod, Plan, Task
from kacflow.methods.physics_informed import check_trunk, preview
from kacflow.methods.supervised import targets
from kacflow.model.operator import Operator
from kacflow.model.sensed import Sensed
from kacflow.networks.deeponet import DeepOnet, Dense
from kacflow.networks.layers import Weights
from kacflow.training.stage import Descent, Stage, Stretch

_TRUNK_SHARE = 0.5
_LEARNING_RATE = 2e-3
_MEMBERS, _POINTS = 64, 768


class _TrunkLoss(eqx.Module):
    """What is left once each solution's free coefficients are fitted, by least squares."""

    core: Sensed
    frames: Frames

    def loss(self, trunk: Dense, key: Array) -> Array:
        core = replace(self.core, network=replace(self.core.network, trunk=trunk))
        data = self.frames
        keys = jax.random.split(key, 3)
        member, frame, point = (
            jax.random.randint(k, (n,), 0, most)
            for k, n, most in zip(
                keys,
                (_MEMBERS, _POINTS, _POINTS),
                (*data.times.shape, len(core.places)),
                strict=True,
            )
        )
        weights = 1 / data.sizes[:, frame].mean(axis=0)[:, None, None]
        basis = (
            weights * core.trunk(jnp.column_stack([core.places[point], data.times[0, frame]]))
        ).reshape(_POINTS * core.fields, -1)
        values = data.values.reshape(*data.values.shape[:3], -1)[member[:, None], frame, :, point]
        truth = (weights[..., 0] * values).reshape(_MEMBERS, -1).T
        gram = basis.T @ basis
        free = jax.lax.stop_gradient(
            jnp.linalg.solve(
                gram + 1e-6 * jnp.trace(gram) * jnp.eye(len(gram), dtype=gram.dtype),
                basis.T @ truth,
            )
        )
        return jnp.sqrt(jnp.mean((basis @ free - truth) ** 2) / jnp.mean(truth**2))


class _BranchLoss(eqx.Module):
    core: Sensed
    frames: Frames
    wanted: Weights

    def loss(self, network: DeepOnet, key: Array) -> Array:
        member = divided(jax.random.randint(key, (_MEMBERS,), 0, len(self.wanted)))
        guess = replace(self.core, network=network).coefficients(
            self.frames.channels[member], self.frames.numbers[member]
        )
        return jnp.mean(jnp.sqrt(jnp.sum((guess - self.wanted[member]) ** 2, axis=1) + 1e-12))


class TwoStepState(NamedTuple):
    inner: Any
    trunk: Dense | None  # this and the branch's targets come with the second step
    wanted: Weights | None


class _TwoSteps(Stage):
    core: Sensed
    frames: Frames

    def _descent(self, state: TwoStepState) -> Descent:
        if state.trunk is None:
            return Descent(
                self.core.network.trunk, _TrunkLoss(self.core, self.frames), _LEARNING_RATE
            )
        return Descent(
            replace(self.core.network, trunk=None),
            _BranchLoss(self.core, self.frames, state.wanted),
            _LEARNING_RATE,
        )

    def init(self) -> TwoStepState:
        return TwoStepState(self._descent(TwoStepState(None, None, None)).init(), None, None)

    def step(self, state: TwoStepState, key: Array, progress: Array) -> TwoStepState:
        return state._replace(inner=self._descent(state).step(state.inner, key, progress))

    def result(self, state: TwoStepState) -> DeepOnet:
        trained = self._descent(state).result(state.inner)
        return (
            replace(self.core.network, trunk=trained)
            if state.trunk is None
            else replace(trained, trunk=state.trunk)
        )

    def advance(self, state: TwoStepState, stretch: Stretch) -> TwoStepState:
        step, progress, slope = stretch.line
        steps = range(stretch.first, stretch.last)
        turn = next((i for i in steps if stretch.progress_at(i) >= _TRUNK_SHARE), None)
        if state.trunk is None and turn is not None:
            state = self.advance(state, replace(stretch, last=turn))
            state = self._orthonormalised(self.result(state))
            stretch = replace(stretch, first=turn)
            state = state._replace(inner=self._descent(state).init())
        start, share = (
            (0, _TRUNK_SHARE) if state.trunk is None else (_TRUNK_SHARE, 1 - _TRUNK_SHARE)
        )
        own = replace(stretch, line=(step, (progress - start) / share, slope / share))
        return state._replace(inner=self._descent(state).advance(state.inner, own))

    def _orthonormalised(self, network: DeepOnet) -> TwoStepState:
        """By a truncated SVD, since a trunk seldom has full rank."""
        core, data = replace(self.core, network=network), self.frames
        weights = np.mean(data.sizes) / np.mean(np.asarray(data.sizes), axis=0)[:, None, None]
        basis = (
            np.asarray(core.trunk(core.at_times(data.times[0])), float).swapaxes(1, 2)
            * weights[..., None]
        )
        left, sizes, right = np.linalg.svd(basis.reshape(-1, basis.shape[-1]), full_matrices=False)
        kept, values = sizes > 1e-5 * sizes[0], np.asarray(data.values)
        wanted = (values.reshape(*values.shape[:3], -1) * weights.astype("f4")).reshape(
            len(values), -1
        ) @ (left * kept).astype("f4")
        scale = np.sqrt(np.mean(np.sum(wanted**2, axis=1)))
        assert network.trunk is not None
        *hidden, last = network.trunk.matrices
        mixed = np.reshape(last, (len(last), core.fields, -1)) @ (
            scale * right.T * kept / (sizes + 1e-300)
        )
        return TwoStepState(
            None,
            Dense((*hidden, mixed.reshape(last.shape).astype("f4"))),
            jnp.asarray(wanted / scale),
        )


def _plan(task: Task) -> Plan:
    solved, (core, choices) = targets(task), deeponet_core(task)
    data = solved.at_shared_times()
    stage = jax.device_put(_TwoSteps(core, Frames.of(data, task)))
    return Plan(
        Operator(stage.core, task.scales, task.survey.shape),
        stage,
        preview(task) | choices | solved.origin(data),
    )


TWO_STEP = OperatorMethod(
    "two-step",
    ("deeponet",),
    ("modes", "branch", "trunk", "inputs", "solutions"),
    0.01,
    check_trunk,
    preview,
    _plan,
)
