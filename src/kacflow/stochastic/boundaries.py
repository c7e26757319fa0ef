"""What a boundary does to particles: it absorbs them, reflects them, or wraps them around.

A condition (`Absorb`, `Reflect`, `Robin`) says what holds on a piece of boundary. A rule finds the
steps that meet it: `BrownianBridge` for any shape, and `MirrorImage` for one step in a box.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from kacflow.defaults import particles as defaults
from kacflow.stochastic.distance import BoxDistance, SignedDistance
from kacflow.stochastic.noise import NormalSource, bridge_penetration, independent_normals
from kacflow.stochastic.particles import ParticleState, Step

# The factor and the term in u(before the contact) = term + factor·u(after it).
Substitution = tuple[ArrayLike, ArrayLike]


class Absorb(NamedTuple):
    """The Dirichlet condition u = value."""

    value: ArrayLike = 0.0

    def on_contact(self, local_time: Array) -> Substitution:
        """End the path on the prescribed value."""
        return 0.0, self.value

    def on_mirroring(self, depth: Array) -> Substitution:
        """Continue u - value oddly, which cancels the paths that touch the side and return."""
        return -1.0, 2 * self.value


class Reflect(NamedTuple):
    """The Neumann condition ∂u/∂n = flux, where n points outward."""

    flux: ArrayLike = 0.0

    def on_contact(self, local_time: Array) -> Substitution:
        """Accumulate the flux over the local time, which is a length."""
        return 1.0, self.flux * local_time

    def on_mirroring(self, depth: Array) -> Substitution:
        """Continue u evenly, plus the flux over the distance from the image."""
        return 1.0, 2 * depth * self.flux


class Robin(NamedTuple):
    """The Robin condition ∂u/∂n = flux - rate·u, where n points outward."""

    flux: ArrayLike
    rate: ArrayLike

    def on_contact(self, local_time: Array) -> Substitution:
        """Let the weight decay at the rate while it accumulates the flux over the local time."""
        decay = self.rate * local_time
        mean_weight = jnp.where(decay == 0, 1, -jnp.expm1(-decay) / decay)
        return jnp.exp(-decay), self.flux * local_time * mean_weight

    def on_mirroring(self, depth: Array) -> Substitution:
        """Take u on the side as the mean of the point and its image, which no rate makes unstable.

        A rate that feeds u is explicit instead, since the mean would have a pole.
        """
        divisor = 1 + depth * jnp.maximum(self.rate, 0)
        return 1 - 2 * depth * self.rate / divisor, 2 * depth * self.flux / divisor


class Either(NamedTuple):
    """One of two conditions, for a boundary along which they alternate."""

    holds: ArrayLike  # where the first does
    first: "MirrorCondition"
    second: "MirrorCondition"

    def on_mirroring(self, depth: Array) -> Substitution:
        """Return that of whichever holds."""
        pairs = zip(self.first.on_mirroring(depth), self.second.on_mirroring(depth), strict=True)
        factor, term = (jnp.where(self.holds, first, second) for first, second in pairs)
        return factor, term


class Contact(NamedTuple):
    """Where each of M particles is nearest to the boundary in a step."""

    time: Array  # (M,)
    point: Array  # (M, axes), on the boundary
    inward_normal: Array  # (M, axes)
    piece: Array  # (M,): an index into the signed distance's pieces


Condition = Absorb | Reflect | Robin
MirrorCondition = Condition | Either
# Each condition, with the contacts (M,) at which it holds. A later one overrides an earlier one.
Conditions = Callable[[Contact], Iterable[tuple[ArrayLike, Condition]]]


@dataclass(frozen=True, eq=False)
class BrownianBridge:
    """The rule for any boundary, which also finds the contacts in the middle of a step.

    Between two steps a path is a Brownian bridge, so its deepest penetration of a plane can be
    sampled exactly. That depth is the reflected path's local time. So one number absorbs, reflects
    or partly absorbs the particle, and the step keeps its weak order of one.
    """

    distance: SignedDistance
    conditions: Conditions
    max_contacts: int = defaults.MAX_CONTACTS

    def apply(self, step: Step, state: ParticleState, key: Array) -> ParticleState:
        """Meet the nearest pieces in turn, as many as can form a corner."""
        count = min(step.start.shape[1], len(self.distance.names), self.max_contacts)
        normals: list[Array] = []
        for contact_key in jax.random.split(key, count):
            contact, depth, normal = self._nearest_contact(
                step, state.position, normals, contact_key
            )
            normals.append(normal)
            state = self._meet(step, state, contact, depth)
        return state

    def _nearest_contact(
        self, step: Step, end: Array, earlier_normals: list[Array], key: Array
    ) -> tuple[Contact, Array, Array]:
        """Find the piece that is likeliest to be met, among those not yet tried.

        Returns:
            The contact, the path's depth beyond the piece, and the piece's normal. The last two
            are zero where no piece is left.
        """
        radius = defaults.STEP_RADIUS_SIGMAS * jnp.sqrt(step.variance.sum(axis=-1))
        possible = self.distance.can_meet(step.start, end, radius)
        for normal in earlier_normals:
            possible &= self.distance.normal_components(end, normal) < defaults.SAME_PIECE_COSINE
        before = jnp.maximum(self.distance.distances(step.start), 0)
        after = self.distance.distances(end)
        # The margin ranks the pieces that a particle starts on.
        remoteness = jnp.where(after < 0, after, (before + 1e-9 * radius[..., None]) * after)
        piece = jnp.argmin(jnp.where(possible, remoteness, jnp.inf), axis=1)
        possible, before, after = (
            a[jnp.arange(len(end)), piece] for a in (possible, before, after)
        )
        normal = self.distance.inward_normal(end, piece)
        depth = bridge_penetration(before, after, step.variance_along(normal), key)
        contact = Contact(step.time, end - after[:, None] * normal, normal, piece)
        return contact, jnp.where(possible, depth, 0), normal * possible[:, None]

    def _meet(
        self, step: Step, state: ParticleState, contact: Contact, depth: Array
    ) -> ParticleState:
        """Apply the conditions, and push the survivors back along the conormal by `depth`."""
        factor, term = jnp.ones_like(depth), jnp.zeros_like(depth)
        for holds, condition in self.conditions(contact):
            new_factor, new_term = condition.on_contact(depth)
            factor = jnp.where((depth > 0) & holds, new_factor, factor)
            term = jnp.where((depth > 0) & holds, new_term, term)
        normal = contact.inward_normal
        variance = step.variance_along(normal)[:, None]
        conormal = jnp.where(variance > 0, step.covariance_times(normal) / variance, normal)
        pushed = state.position + depth[:, None] * conormal
        position = jnp.where(factor[:, None] == 0, contact.point, pushed)
        return state.substitute(position, factor, term)


@dataclass(frozen=True, eq=False)
class MirrorImage:
    """The method of images on a box: a particle that ends outside moves to its mirror image.

    It samples nothing, and reads each side's data once for all the particles from a point. Weights
    become negative and never zero, so it suits one step and not a long path.
    """

    distance: BoxDistance
    conditions: tuple[MirrorCondition, ...]  # of each side
    hidden_axes: int = 0  # those of `RadialSymmetry`, which curve the first axis's sides

    def apply(self, step: Step, state: ParticleState, key: Array) -> ParticleState:
        """Mirror in each side in turn. A position that is not finite is left alone."""
        box, units = self.distance, np.eye(state.position.shape[-1], dtype=np.float32)
        sides = zip(box.axes, box.signs.tolist(), box.coordinates.tolist(), strict=True)
        for (axis, sign, coordinate), condition in zip(sides, self.conditions, strict=True):
            depth = sign * (coordinate - state.position[..., axis])
            is_curved = self.hidden_axes and axis == 0 and coordinate != 0
            curvature = sign * self.hidden_axes / coordinate if is_curved else None
            state = mirrored(state, condition, depth, sign * units[axis], curvature)
        return state


def mirrored(
    state: ParticleState,
    condition: MirrorCondition,
    depth: Array,
    inward: ArrayLike,
    curvature: ArrayLike | None = None,
) -> ParticleState:
    """Move the particles that are a positive `depth` outside to their images, along `inward`.

    A side's `curvature` c is positive around a hole. The image of the depth d then lies at
    d + c·d² under a prescribed value, as in Kelvin's inversion, and at d + c·d²/3 under a flux.
    That cancels the leading error of continuing a solution of the heat equation across it.
    """
    outside = (depth > 0) & (depth < jnp.inf)
    depth = jnp.where(outside, depth, 0)
    if curvature is not None:
        share = (2 - jnp.asarray(condition.on_mirroring(depth)[0])) / 3
        depth *= 1 + share * jnp.clip(curvature * depth, -0.5, 1) / 2
    factor, term = condition.on_mirroring(depth)
    image = state.position + 2 * depth[..., None] * inward
    return state.substitute(image, jnp.where(outside, factor, 1), jnp.where(outside, term, 0))


@dataclass(frozen=True, eq=False)
class Periodic:
    """The rule that wraps particles around the periodic axes of a box."""

    bounds: np.ndarray  # (axes, 2)
    is_periodic: np.ndarray  # (axes,)

    def apply(self, step: Step, state: ParticleState, key: Array) -> ParticleState:
        """Move each particle by whole periods into the box."""
        return state._replace(position=self.wrap(state.position))

    def wrap(self, points: Array) -> Array:
        """Return the images of points (..., axes) in the box."""
        low, high = self.bounds.T
        wrapped = points - (high - low) * jnp.floor((points - low) / (high - low))
        return jnp.where(self.is_periodic, wrapped, points)


@dataclass(frozen=True)
class RadialSymmetry:
    """The rule for a first axis that is a radius: the step is in the full space."""

    hidden_axes: int  # 1 for a cylinder, and 2 for a sphere
    normals: NormalSource = independent_normals

    def apply(self, step: Step, state: ParticleState, key: Array) -> ParticleState:
        """Add the motion along the hidden axes, and keep only the radius."""
        sideways = self.normals(key, (*state.position.shape[:-1], self.hidden_axes))
        squared = state.position[..., 0] ** 2 + step.variance[..., 0] * jnp.sum(sideways**2, -1)
        return state._replace(position=state.position.at[..., 0].set(jnp.sqrt(squared)))
