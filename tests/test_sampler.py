"""The sampler's parts against closed forms, with no problem text."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import L_SHAPE, RING, walled
from scipy import stats
from scipy.special import erf

from kacflow.geometry.box import Box
from kacflow.stochastic.boundaries import (
    Absorb,
    BrownianBridge,
    MirrorImage,
    Periodic,
    RadialSymmetry,
    Reflect,
)
from kacflow.stochastic.distance import BoxDistance, box_distance, signed_distance
from kacflow.stochastic.noise import bridge_penetration
from kacflow.stochastic.particles import ParticleState
from kacflow.stochastic.process import Coefficients, ConstantProcess
from kacflow.stochastic.sampler import Sampler

KEY = jax.random.key(0)
BROWNIAN = ConstantProcess(Coefficients(diffusivity=0.5))  # unit variance in unit time


def box(dimensions, low=0.0, high=1.0):
    return Box(tuple(f"x{i}" for i in range(dimensions)), np.tile([low, high], (dimensions, 1)))


def one_step(sampler, start, dt, count=40_000):
    def step(points):
        return sampler.step(ParticleState.at(points), jnp.zeros(()), jnp.asarray(dt), KEY)

    return jax.device_get(jax.jit(step)(np.tile(np.float32(start), (count, 1))))


def assert_mean(samples, exact, bias=0.0):
    assert abs(samples.mean() - exact) < 4 * samples.std() / np.sqrt(samples.size) + bias


def test_without_noise_the_reaction_is_exact_and_the_source_has_second_order():
    process = ConstantProcess(Coefficients(drift=np.array([1.0, -2.0]), reaction=-1.0, source=3.0))
    run = jax.jit(Sampler(process).run_backward)
    coarse, fine = (
        run(np.zeros((1, 2)), np.ones(1), np.full(1, 1 / n), n, np.zeros(0), KEY) for n in (4, 8)
    )
    np.testing.assert_allclose(fine.position, [[1, -2]], rtol=1e-6)
    assert fine.weight.item() == pytest.approx(np.exp(-1), rel=1e-6)
    errors = [end.accumulated.item() - 3 * (1 - np.exp(-1)) for end in (coarse, fine)]
    assert np.log2(errors[0] / errors[1]) == pytest.approx(2, abs=0.02)
    assert abs(errors[1]) < 3e-3


def test_the_source_of_normals_can_be_replaced_and_a_periodic_axis_wraps():
    rule = Periodic(np.array([[1.0, 3.0], [1.0, 3.0]]), np.array([True, False]))
    sampler = Sampler(BROWNIAN, (rule,), lambda key, shape: jnp.full(shape, -2.25))
    np.testing.assert_allclose(one_step(sampler, [2, 2], 4.0, 1).position, [[1.5, -2.5]])


def test_a_bridge_reaches_each_depth_with_the_probability_of_the_reflection_principle():
    before, after = np.full(40_000, 0.3, "f4"), np.full(40_000, 0.5, "f4")
    depths = np.asarray(jax.jit(bridge_penetration)(before, after, 0.8, KEY))
    for level in (0, 0.2, 0.6):
        assert_mean(depths > level, np.exp(-2 * (0.3 + level) * (0.5 + level) / 0.8))


def test_one_step_near_a_corner_is_absorbed_by_one_side_and_reflected_by_the_other():
    def conditions(contact):
        return [(True, Reflect()), (contact.piece == 0, Absorb(7.0))]

    bridge = BrownianBridge(box_distance(box(2, high=100.0)), conditions)
    end = one_step(Sampler(BROWNIAN, (bridge,)), [0.5, 0.3], 1.0)
    absorbed = end.weight == 0
    assert_mean(~absorbed, erf(0.5 / np.sqrt(2)))
    assert (end.accumulated == 7 * absorbed).all()
    np.testing.assert_allclose(end.position[absorbed, 0], 0, atol=1e-6)
    assert stats.kstest(end.position[~absorbed, 1], stats.foldnorm(0.3).cdf).pvalue > 1e-3


def test_mirror_images_keep_a_steady_linear_profile_steady():
    """u = 2 + 3x is 2 at x = 0, and has the outward derivative 3 at x = 1."""
    mirror = MirrorImage(box_distance(box(1)), (Absorb(2.0), Reflect(3.0)))
    sampler = Sampler(BROWNIAN, (mirror,), lambda key, shape: jnp.array([[-0.8], [0.1], [0.9]]))
    end = one_step(sampler, [0.5], 1.0, 3)
    np.testing.assert_allclose(end.position[:, 0], [0.3, 0.6, 0.6], rtol=1e-6)
    values = end.accumulated + end.weight * (2 + 3 * end.position[:, 0])
    np.testing.assert_allclose(values, 2 + 3 * np.array([-0.3, 0.6, 1.4]), rtol=1e-6)


def test_a_radius_from_the_centre_of_a_sphere_has_maxwells_law():
    end = one_step(Sampler(BROWNIAN, (RadialSymmetry(2),)), [0.0], 1.0, 4000)
    assert stats.kstest(end.position[:, 0], stats.maxwell.cdf).pvalue > 1e-3


def test_a_step_in_a_box_holds_no_array_of_the_dimensions_squared():
    distance = signed_distance(box(200), 1.0)
    assert isinstance(distance, BoxDistance)
    sampler = Sampler(BROWNIAN, (BrownianBridge(distance, lambda contact: [(True, Reflect())]),))
    state, times = ParticleState.at(np.full((2, 200), 0.5, "f4")), np.ones(2)
    equations = jax.make_jaxpr(sampler.step)(state, times, times, KEY).eqns
    assert max(out.aval.size for eq in equations for out in eq.outvars) <= 2 * 400
    assert len(equations) < 1000


@pytest.mark.parametrize(
    ("domain", "point", "distance", "normal"),
    [
        (RING, [0, 1.2], 0.2, [0, 1]),
        (RING, [-1.9, 0], 0.1, [1, 0]),
        # The line of the nearer edge passes by, but the edge itself ends at (1, 1).
        ({"outline": {"polygon": L_SHAPE}}, [0.2, 0.99], 0.2, [1, 0]),
    ],
)
def test_the_distance_and_the_normal_of_the_nearest_piece(domain, point, distance, normal):
    boundary = signed_distance(walled("laplace(u) = 0", "u = 0", None, domain).domain.geometry, 2)

    @jax.jit
    def nearest(points):
        possible = boundary.can_meet(points, points, jnp.zeros(1))
        distances = jnp.where(possible, boundary.distances(points), jnp.inf)
        return distances.min(), boundary.inward_normal(points, distances.argmin(axis=1))[0]

    found, direction = nearest(np.array([point], float))
    assert (found, *direction) == pytest.approx((distance, *normal), abs=1e-5)
