import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from problems import TAU, even

from kacflow.networks.spectral import spectral_conv, spectral_resample
from kacflow.training.soap import soap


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


def test_between_walls_the_sines_have_weights_of_their_own():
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


def test_soap_beats_adam_where_ill_conditioning_is_rotated():
    rng = np.random.default_rng(0)
    rotation = np.linalg.qr(rng.standard_normal((12, 12)))[0]
    stretch = jnp.array(np.geomspace(1, 1e-2, 12)[:, None] * rotation)
    answer = jnp.array(rng.standard_normal((12, 12)))
    start = jnp.zeros((12, 12))

    def error_left_by(optimiser):
        def step(state, rate):
            weights, moments = state
            direction, moments = optimiser.update(stretch.T @ stretch @ (weights - answer), moments)
            return (weights - rate * direction, moments), None

        (weights, _), _ = jax.lax.scan(
            step, (start, optimiser.init(start)), jnp.linspace(0.05, 0, 2000)
        )
        return jnp.linalg.norm(weights - answer)

    assert error_left_by(soap()) < error_left_by(optax.scale_by_adam()) / 5
