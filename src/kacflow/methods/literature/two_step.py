"""A DeepONet in two steps (Lee and Shin, 2024): the trunk, made orthonormal, then the branch."""

from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.devices import shard_batch
from kacflow.methods.literature.physics_informed import check_trunk, preview
from kacflow.methods.method import OperatorMethod, OperatorPlan, OperatorTask
from kacflow.methods.operators.backbones import build_deeponet
from kacflow.methods.operators.fit_snapshots import SnapshotData
from kacflow.methods.operators.supervised import supervised_planner
from kacflow.models.deeponet import DeepOnetBackbone
from kacflow.models.operator import Operator
from kacflow.networks.deeponet import DeepOnet, ResidualMlp
from kacflow.networks.layers import Weights
from kacflow.training.trainer import GradientTrainer, StepRange, Trainer

_TRUNK_FRACTION = 0.5
_LEARNING_RATE = 2e-3
_BATCH_SIZE, _POINTS = 64, 768


class _TrunkLoss(eqx.Module):
    """What is left once each solution's free coefficients are fitted, by least squares."""

    backbone: DeepOnetBackbone
    snapshots: SnapshotData

    def loss(self, trunk: ResidualMlp, key: Array) -> Array:
        core = replace(self.backbone, network=replace(self.backbone.network, trunk=trunk))
        data = self.snapshots
        keys = jax.random.split(key, 3)
        member, frame, point = (
            jax.random.randint(k, (n,), 0, most)
            for k, n, most in zip(
                keys,
                (_BATCH_SIZE, _POINTS, _POINTS),
                (*data.times.shape, len(core.points)),
                strict=True,
            )
        )
        weights = 1 / data.norms[:, frame].mean(axis=0)[:, None, None]
        basis = (
            weights * core.trunk(jnp.column_stack([core.points[point], data.times[0, frame]]))
        ).reshape(_POINTS * core.num_fields, -1)
        values = data.values.reshape(*data.values.shape[:3], -1)[member[:, None], frame, :, point]
        truth = (weights[..., 0] * values).reshape(_BATCH_SIZE, -1).T
        gram = basis.T @ basis
        free = jax.lax.stop_gradient(
            jnp.linalg.solve(
                gram + 1e-6 * jnp.trace(gram) * jnp.eye(len(gram), dtype=gram.dtype),
                basis.T @ truth,
            )
        )
        return jnp.sqrt(jnp.mean((basis @ free - truth) ** 2) / jnp.mean(truth**2))


class _BranchLoss(eqx.Module):
    backbone: DeepOnetBackbone
    snapshots: SnapshotData
    branch_targets: Weights

    def loss(self, network: DeepOnet, key: Array) -> Array:
        member = shard_batch(jax.random.randint(key, (_BATCH_SIZE,), 0, len(self.branch_targets)))
        guess = replace(self.backbone, network=network).coefficients(
            self.snapshots.channels[member], self.snapshots.numbers[member]
        )
        return jnp.mean(
            jnp.sqrt(jnp.sum((guess - self.branch_targets[member]) ** 2, axis=1) + 1e-12)
        )


class TwoStepState(NamedTuple):
    inner: Any
    trunk: ResidualMlp | None  # this and the branch's targets come with the second step
    branch_targets: Weights | None


class _TwoStepTrainer(Trainer):
    backbone: DeepOnetBackbone
    snapshots: SnapshotData

    def _inner_trainer(self, state: TwoStepState) -> GradientTrainer:
        if state.trunk is None:
            return GradientTrainer(
                self.backbone.network.trunk,
                _TrunkLoss(self.backbone, self.snapshots),
                _LEARNING_RATE,
            )
        return GradientTrainer(
            replace(self.backbone.network, trunk=None),
            _BranchLoss(self.backbone, self.snapshots, state.branch_targets),
            _LEARNING_RATE,
        )

    def init(self) -> TwoStepState:
        return TwoStepState(self._inner_trainer(TwoStepState(None, None, None)).init(), None, None)

    def step(self, state: TwoStepState, key: Array, progress: Array) -> TwoStepState:
        return state._replace(inner=self._inner_trainer(state).step(state.inner, key, progress))

    def result(self, state: TwoStepState) -> DeepOnet:
        trained = self._inner_trainer(state).result(state.inner)
        return (
            replace(self.backbone.network, trunk=trained)
            if state.trunk is None
            else replace(trained, trunk=state.trunk)
        )

    def advance(self, state: TwoStepState, stretch: StepRange) -> TwoStepState:
        step, progress, slope = stretch.progress_line
        steps = range(stretch.start, stretch.stop)
        turn = next((i for i in steps if stretch.progress_at(i) >= _TRUNK_FRACTION), None)
        if state.trunk is None and turn is not None:
            state = self.advance(state, replace(stretch, stop=turn))
            state = self._orthonormalise_trunk(self.result(state))
            stretch = replace(stretch, start=turn)
            state = state._replace(inner=self._inner_trainer(state).init())
        start, share = (
            (0, _TRUNK_FRACTION) if state.trunk is None else (_TRUNK_FRACTION, 1 - _TRUNK_FRACTION)
        )
        own = replace(stretch, progress_line=(step, (progress - start) / share, slope / share))
        return state._replace(inner=self._inner_trainer(state).advance(state.inner, own))

    def _orthonormalise_trunk(self, network: DeepOnet) -> TwoStepState:
        """By a truncated SVD, since a trunk seldom has full rank."""
        core, data = replace(self.backbone, network=network), self.snapshots
        weights = np.mean(data.norms) / np.mean(np.asarray(data.norms), axis=0)[:, None, None]
        basis = (
            np.asarray(core.trunk(core.space_time_points(data.times[0])), float).swapaxes(1, 2)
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
        mixed = np.reshape(last, (len(last), core.num_fields, -1)) @ (
            scale * right.T * kept / (sizes + 1e-300)
        )
        return TwoStepState(
            None,
            ResidualMlp((*hidden, mixed.reshape(last.shape).astype("f4"))),
            jnp.asarray(wanted / scale),
        )


def _plan(task: OperatorTask) -> OperatorPlan:
    solved, (core, choices) = supervised_planner(task), build_deeponet(task)
    data = solved.solve_at_shared_times()
    stage = jax.device_put(_TwoStepTrainer(core, SnapshotData.from_training_set(data, task)))
    return OperatorPlan(
        Operator(stage.backbone, task.scales, task.pilot.shape),
        stage,
        preview(task) | choices | solved.data_summary(data),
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
