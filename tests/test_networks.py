"""The operator networks and their layers, against closed forms and their defining properties."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
import scipy.ndimage
from numpy.polynomial import Legendre
from problems import TAU, even

from kacflow.models.history import HistoryEncoder
from kacflow.models.reflection import crop_extension, periodic_extension
from kacflow.models.rollout import AutoregressiveRollout, AuxiliaryInputs
from kacflow.networks.fno import Fno
from kacflow.networks.hopf_lax import HopfLax
from kacflow.networks.layers import Embedding
from kacflow.networks.multiwavelet import wavelet_filters
from kacflow.networks.reduced import ReducedNetwork
from kacflow.networks.spectral import spectral_conv, spectral_resample
from kacflow.networks.stencil import linear_resize, stencil_conv


@pytest.mark.parametrize("shape", [(63,), (64,), (65,), (48, 81)])
def test_filtering_by_matrices_is_a_fourier_multiplier(shape):
    rng, modes = np.random.default_rng(0), [5] * len(shape)
    values = rng.standard_normal(shape)
    weights = rng.standard_normal((2 ** len(shape), *modes))
    numbers = np.meshgrid(
        *(np.fft.fftfreq(n, 1 / n).round().astype(int) for n in shape), indexing="ij"
    )
    turns = [1]
    for number in numbers:
        turns += [turn * 1j * np.sign(number) for turn in turns]
    lookup = tuple(np.minimum(np.abs(number), 4) for number in numbers)
    multiplier = sum(turn * weight[lookup] for turn, weight in zip(turns, weights, strict=True))
    expected = np.fft.ifftn(
        np.fft.fftn(values) * multiplier * (np.abs(numbers) < 5).all(axis=0)
    ).real
    result = spectral_conv(
        jnp.array(values)[..., None, None], jnp.array(weights)[..., None], (False,) * len(shape)
    )
    np.testing.assert_allclose(result[..., 0, 0], expected, atol=1e-5)


def test_on_a_bounded_axis_the_sines_have_weights_of_their_own():
    x, decay = np.linspace(0, 1, 33), np.exp(-0.1 * np.arange(8) ** 2)
    weights = np.array([[*0 * decay, *2 * decay], np.zeros(16)])
    result = spectral_conv(jnp.sin(3 * np.pi * x)[:, None, None], weights[..., None], (True,))
    np.testing.assert_allclose(result[:, 0, 0], decay[3] * np.sin(3 * np.pi * x), atol=1e-6)


def test_regridding_keeps_a_smooth_function():
    def wave(nx, ny):
        return np.sin(TAU * (3 * even(nx)[:, None] - 2 * even(ny)) + 1)[..., None, None]

    np.testing.assert_allclose(
        spectral_resample(jnp.array(wave(48, 81)), (15, 8)), wave(15, 8), atol=1e-5
    )


@pytest.mark.parametrize(("nonperiodic", "mode"), [(False, "wrap"), (True, "nearest")])
def test_the_stencil_convolution_is_scipys(nonperiodic, mode):
    values = np.random.default_rng(0).standard_normal((5, 6))
    weights = np.arange(1.0, 6)[:, None]
    found = jax.jit(stencil_conv, static_argnums=2)(
        values[..., None, None], weights, (nonperiodic,) * 2
    )
    expected = scipy.ndimage.correlate(values, [[0, 2, 0], [4, 1, 5], [0, 3, 0]], mode=mode)
    np.testing.assert_allclose(found[..., 0, 0], expected, atol=1e-5)


@pytest.mark.parametrize("nonperiodic", [False, True])
def test_refining_a_grid_interpolates_linearly(nonperiodic):
    old, new = (np.linspace(0, 1, size, endpoint=nonperiodic) for size in (5, 12))
    values = np.random.default_rng(0).standard_normal(5)
    expected = np.interp(new, old, values, period=None if nonperiodic else 1)
    found = linear_resize(values[:, None, None], (12,), (nonperiodic,))
    np.testing.assert_allclose(found.ravel(), expected, atol=1e-6)


def test_the_wavelets_are_orthogonal_and_a_cubic_has_no_detail():
    def coefficients(low, high):
        series = Legendre([1, -2, 3, 0.5]).convert(domain=[low, high]).coef
        return series / np.sqrt(np.arange(4) + 0.5) * np.sqrt((high - low) / 2)

    filters = wavelet_filters(4)
    np.testing.assert_allclose(filters @ filters.T, np.eye(8), atol=1e-6)
    both = np.append(coefficients(-1, 0), coefficients(0, 1)) @ filters
    np.testing.assert_allclose(both, np.append(coefficients(-1, 1), np.zeros(4)), atol=1e-6)


def test_a_moving_switch_gives_the_features_of_a_fixed_one_at_its_time():
    rng, times, conditions = np.random.default_rng(0), np.array([0.2, 0.9]), np.full((2, 1), 0.5)
    fixed = Embedding.create(rng, 1, 2, 0, switches=(0.4,))
    moving = Embedding.create(rng, 1, 2, 0, moving=((0.3, 0.2),))
    assert fixed.num_conditions == moving.num_conditions == 1
    expected, found = jax.jit(lambda: (fixed(times, conditions), moving(times, conditions)))()
    assert found.shape == (2, moving.size)
    np.testing.assert_allclose(found[:, :7], expected[:, :7], atol=1e-6)
    np.testing.assert_allclose(found[:, 4], [0, 2 * (0.9 - 0.4)], atol=1e-6)


@pytest.mark.parametrize("linear", [False, True])
def test_a_periodic_fno_commutes_with_shifts_and_is_linear_only_if_asked(linear):
    rng = np.random.default_rng(0)
    network = Fno.create(
        rng, (1, 1, 1), Embedding.create(rng, 0, 2, 1), (4,), (3,), linear, (False,)
    )
    u, v = rng.standard_normal((2, 8))
    batch = np.stack([u, v, u + 2 * v, np.roll(u, 3)], axis=1)[..., None]
    outputs, _ = jax.jit(Fno.__call__)(network, batch, np.full(4, 0.3), np.zeros((4, 0)))
    of_u, of_v, of_sum, of_shifted = np.asarray(outputs)[..., 0].T
    np.testing.assert_allclose(of_shifted, np.roll(of_u, 3), atol=1e-7)
    assert np.allclose(of_sum, of_u + 2 * of_v, 0, 1e-7) == linear


def test_a_reduced_network_starts_near_the_linear_map_that_it_is_given():
    rng = np.random.default_rng(0)
    matrix = rng.standard_normal((5, 3))
    network = ReducedNetwork.create(rng, (5, 3), Embedding.create(rng, 0, 4, 1), 8, 2, True)
    found = jax.jit(ReducedNetwork.__call__)(
        network.init_from_linear(matrix), np.eye(5), np.full(5, 0.5), np.zeros((5, 0))
    )
    assert np.linalg.norm(found - matrix) < 0.03 * np.linalg.norm(matrix)


@pytest.mark.parametrize("gradient", [4.0, -4.0])
@pytest.mark.slow
def test_an_untrained_hopf_lax_layer_gives_the_cole_hopf_solution(gradient):
    """It solves u_t + (speed + gradient·u)·u_x = |gradient|·u_xx, in cells and steps."""
    cells, radius, speed, nu = 32, 24, 2.5, abs(gradient)

    def cell_averages(t):
        k, faces = TAU / cells, np.arange(cells + 1) - speed * t
        integral = -2 * nu * np.log(1.2 + np.exp(-nu * k**2 * t) * np.cos(k * faces))
        return np.diff(integral) / gradient

    embedding = Embedding.create(np.random.default_rng(0), 0, 2, 0)
    layer = HopfLax.create(embedding, None, radius, speed, gradient)
    padded = np.tile(np.pad(cell_averages(0), radius, "wrap"), (2, 1))
    found = jax.jit(HopfLax.advect)(layer, padded, np.array([0.4, 1]), np.zeros((2, 0)))
    np.testing.assert_allclose(found, [cell_averages(0.4), cell_averages(1)], atol=2e-5)


def test_the_odd_and_even_extensions_of_half_waves_are_whole_waves():
    def wave(x, y):
        return np.sin(3 * np.pi * x)[:, None] * np.cos(np.pi * y)

    x, y = np.linspace(0, 1, 9), np.linspace(0, 1, 5)
    line = (2 - 3 * x)[:, None] + 0 * y
    extended, removed = jax.jit(periodic_extension, static_argnums=1)(wave(x, y) + line, (-1, 1))
    np.testing.assert_allclose(extended, wave(2 * even(16), 2 * even(8)), atol=1e-6)
    np.testing.assert_allclose(removed, line, atol=1e-6)
    assert crop_extension(np.asarray(extended), (9, 5)).shape == (9, 5)


@pytest.mark.slow
def test_a_rollout_with_constant_outputs_solves_advection_diffusion():
    """The time derivative is checked at the ends of steps too, where a clip would halve it."""
    size, steps, shift, rng = 32, 2, 0.1, np.random.default_rng(0)
    fno = Fno.create(rng, (2, 2, 2), Embedding.create(rng, 1, 2, 0), (2,), (2,), True, (False,))
    fno = jax.tree.map(np.zeros_like, fno)
    fno = replace(fno, lift=np.eye(2, dtype="f4"), head=np.array([[0, 0], [1, 0]], "f4"))
    ones = AuxiliaryInputs((), np.zeros((2, 0, 17), "f4"), np.ones((1, size), "f4"), 0)
    rollout = AutoregressiveRollout(fno, ones, ((shift,),), ((0,),), steps, (size,))
    initial, times = np.float32([[np.sin(TAU * even(size))]]), np.array([0.2, 0.5, 0.8, 1])

    @jax.jit
    def with_derivative(times):
        return jax.jvp(lambda t: rollout(initial, np.zeros((1, 0)), t), (times,), (times**0,))

    values, derivative = with_derivative(times)
    k = 2 / size  # as a fraction of the Nyquist mode
    rate = steps * (1j * TAU * shift - 2 * np.exp(-2) * (k**2 + k**8))
    exact = np.exp(1j * TAU * even(size) + rate * times[:, None])
    np.testing.assert_allclose(values[0, :, 0], exact.imag, atol=2e-5)
    np.testing.assert_allclose(derivative[0, :, 0], (rate * exact).imag, atol=1e-3)


def test_a_historys_features_are_its_present_value_and_the_moments_of_its_past():
    def history(t):
        return 1 + t - 2 * t**3

    def integrand(s, order):
        return 2 * history(0.6 - s**2) * np.cos(order * np.arccos(2 * s - 1))

    encoder, knots = HistoryEncoder(21, 3, np.eye(4)), np.linspace(0, 1, 21)
    with_another_future = np.where(knots > 0.66, 99, history(knots))
    found = encoder(np.stack([history(knots), with_another_future]), np.array([0.6]), np)
    moments = [scipy.integrate.quad(integrand, 0, 0.6**0.5, (order,))[0] for order in range(3)]
    np.testing.assert_allclose(found[:, 0], [[history(0.6), *moments]] * 2, atol=1e-9)
