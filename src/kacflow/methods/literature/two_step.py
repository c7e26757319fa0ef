"""A DeepONet in two steps (Lee and Shin, 2024): the trunk, made orthonormal, then the branch."""

from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.defaults import literature as defaults
from kacflow.devices import shard_batch
from kacflow.methods.literature.physics_informed import check_trunk, preview
from kacflow.methods.operators.backbones import build_deeponet
from kacflow.methods.operators.fit_snapshots import SnapshotData
from kacflow.methods.operators.method import OperatorMethod, OperatorPlan, OperatorTask
from kacflow.methods.operators.regression import shared_time_data
from kacflow.models.deeponet import DeepOnetBackbone
from kacflow.models.operator import Operator
from kacflow.networks.deeponet import DeepOnet, ResidualMlp, Trunk
from kacflow.networks.layers import Weights
from kacflow.training.trainer import GradientTrainer, StepRange, Trainer


class _TrunkLoss(eqx.Module):
    """The first step's loss, in which each solution has free coefficients on the trunk."""

    backbone: DeepOnetBackbone
    snapshots: SnapshotData

    def loss(self, trunk: Trunk, key: Array) -> Array:
        """Return the relative error of the least-squares fit to a batch, at random points."""
        backbone = replace(self.backbone, network=replace(self.backbone.network, trunk=trunk))
        data = self.snapshots
        batch_size, num_points = defaults.TWO_STEP_BATCH_SIZE, defaults.TRUNK_POINTS
        num_samples, num_snapshots = data.times.shape
        keys = jax.random.split(key, 3)
        sample = jax.random.randint(keys[0], (batch_size,), 0, num_samples)
        snapshot = jax.random.randint(keys[1], (num_points,), 0, num_snapshots)
        point = jax.random.randint(keys[2], (num_points,), 0, len(backbone.points))
        weights = 1 / data.norms[:, snapshot].mean(axis=0)[:, None, None]
        coordinates = jnp.column_stack([backbone.points[point], data.times[0, snapshot]])
        basis = weights * backbone.trunk(coordinates)
        basis = basis.reshape(num_points * backbone.num_fields, -1)
        flat = data.values.reshape(*data.values.shape[:3], -1)
        values = flat[sample[:, None], snapshot, :, point]
        truth = (weights[..., 0] * values).reshape(batch_size, -1).T
        gram = basis.T @ basis
        ridge = defaults.TRUNK_RIDGE * jnp.trace(gram) * jnp.eye(len(gram), dtype=gram.dtype)
        coefficients = jax.lax.stop_gradient(jnp.linalg.solve(gram + ridge, basis.T @ truth))
        return jnp.sqrt(jnp.mean((basis @ coefficients - truth) ** 2) / jnp.mean(truth**2))


class _BranchLoss(eqx.Module):
    """The second step's loss, against each solution's coefficients on the orthonormal trunk."""

    backbone: DeepOnetBackbone
    snapshots: SnapshotData
    branch_targets: Weights

    def loss(self, network: DeepOnet, key: Array) -> Array:
        """Return a batch's mean distance from its targets."""
        shape = (defaults.TWO_STEP_BATCH_SIZE,)
        sample = shard_batch(jax.random.randint(key, shape, 0, len(self.branch_targets)))
        predicted = replace(self.backbone, network=network).coefficients(
            self.snapshots.channels[sample], self.snapshots.numbers[sample]
        )
        squared = jnp.sum((predicted - self.branch_targets[sample]) ** 2, axis=1)
        return jnp.mean(jnp.sqrt(squared + 1e-12))


class TwoStepState(NamedTuple):
    """The state of two-step training.

    Attributes:
        inner: The state of the current step's gradient trainer.
        trunk: The orthonormal trunk, or None during the first step.
        branch_targets: Each solution's coefficients on it, (solutions, modes), or None likewise.
    """

    inner: Any
    trunk: Trunk | None
    branch_targets: Weights | None


class _TwoStepTrainer(Trainer):
    """Trains the trunk for the first part of the budget, and the branch for the rest."""

    backbone: DeepOnetBackbone
    snapshots: SnapshotData

    def _inner_trainer(self, state: TwoStepState) -> GradientTrainer:
        network, rate = self.backbone.network, defaults.TWO_STEP_LEARNING_RATE
        if state.trunk is None:
            return GradientTrainer(network.trunk, _TrunkLoss(self.backbone, self.snapshots), rate)
        loss = _BranchLoss(self.backbone, self.snapshots, state.branch_targets)
        return GradientTrainer(replace(network, trunk=None), loss, rate)

    def init(self) -> TwoStepState:
        """Start on the trunk."""
        return TwoStepState(self._inner_trainer(TwoStepState(None, None, None)).init(), None, None)

    def step(self, state: TwoStepState, key: Array, progress: Array) -> TwoStepState:
        """Take one gradient step on the trunk or the branch. Only `advance` changes over."""
        return state._replace(inner=self._inner_trainer(state).step(state.inner, key, progress))

    def result(self, state: TwoStepState) -> DeepOnet:
        """Return the whole network. During the first step its branch is untrained."""
        trained = self._inner_trainer(state).result(state.inner)
        if state.trunk is None:
            return replace(self.backbone.network, trunk=trained)
        return replace(trained, trunk=state.trunk)

    def advance(self, state: TwoStepState, steps: StepRange) -> TwoStepState:
        """Take some steps, changing over to the branch when it is due.

        The trunk and the branch each see progress run from 0 to 1, and so get a full schedule.
        """
        split = defaults.TRUNK_FRACTION
        indices = range(steps.start, steps.stop)
        changeover = next((i for i in indices if steps.progress_at(i) >= split), None)
        if state.trunk is None and changeover is not None:
            state = self.advance(state, replace(steps, stop=changeover))
            state = self._orthonormalise_trunk(self.result(state))
            state = state._replace(inner=self._inner_trainer(state).init())
            steps = replace(steps, start=changeover)
        start, fraction = (0, split) if state.trunk is None else (split, 1 - split)
        step, progress, per_step = steps.progress_line
        line = (step, (progress - start) / fraction, per_step / fraction)
        inner = self._inner_trainer(state).advance(state.inner, replace(steps, progress_line=line))
        return state._replace(inner=inner)

    def _orthonormalise_trunk(self, network: DeepOnet) -> TwoStepState:
        """Return the orthonormal trunk and the branch's targets, with no inner state yet.

        It uses a truncated SVD, since a trunk seldom has full rank. Both are scaled so that the
        targets have a root mean square norm of 1.
        """
        backbone, data = replace(self.backbone, network=network), self.snapshots
        weights = np.mean(data.norms) / np.mean(np.asarray(data.norms), axis=0)[:, None, None]
        trunk_values = np.asarray(backbone.trunk(backbone.space_time_points(data.times[0])), float)
        basis = trunk_values.swapaxes(1, 2) * weights[..., None]
        left, singular_values, right = np.linalg.svd(
            basis.reshape(-1, basis.shape[-1]), full_matrices=False
        )
        kept = singular_values > defaults.TRUNK_RANK_RTOL * singular_values[0]
        values = np.asarray(data.values)
        weighted = values.reshape(*values.shape[:3], -1) * weights.astype("f4")
        targets = weighted.reshape(len(values), -1) @ (left * kept).astype("f4")
        scale = np.sqrt(np.mean(np.sum(targets**2, axis=1)))
        assert network.trunk is not None
        last = _last_matrix(network.trunk)
        change_of_basis = scale * right.T * kept / (singular_values + 1e-300)
        new_last = np.reshape(last, (len(last), backbone.num_fields, -1)) @ change_of_basis
        trunk = eqx.tree_at(_last_matrix, network.trunk, new_last.reshape(last.shape).astype("f4"))
        return TwoStepState(None, trunk, jnp.asarray(targets / scale))


def _last_matrix(trunk: Trunk) -> Weights:
    return trunk.matrices[-1] if isinstance(trunk, ResidualMlp) else trunk.head


def _plan(task: OperatorTask) -> OperatorPlan:
    backbone, choices = build_deeponet(task)
    data, summary = shared_time_data(task)
    trainer = jax.device_put(_TwoStepTrainer(backbone, SnapshotData.from_training_set(data, task)))
    return OperatorPlan(
        Operator(trainer.backbone, task.scales, task.pilot.shape),
        trainer,
        preview(task) | choices | summary,
    )


TWO_STEP = OperatorMethod(
    name="two-step",
    networks=("deeponet",),
    settings=("modes", "branch", "trunk", "inputs", "solutions"),
    step_seconds=defaults.TWO_STEP_STEP_SECONDS,
    check=check_trunk,
    preview=preview,
    plan=_plan,
)
