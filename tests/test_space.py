import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from problems import TAU, even, periodic, rms
from scipy import signal, stats

import kacflow
from kacflow.inputs.user_arrays import resample_inputs
from kacflow.spaces.fourier import interpolation

sizes = st.integers(4, 70)


@given(sizes, sizes)
def test_resizing_agrees_with_scipy(old, new):
    values = np.random.default_rng(old).standard_normal(old)
    np.testing.assert_allclose(
        interpolation.resize(values, (new,)), signal.resample(values, new), atol=1e-12
    )


@given(sizes, sizes)
def test_sampling_keeps_every_mode_up_to_nyquist(old, new):
    def wave(x):
        return np.cos(TAU * (old // 2) * x) + np.sin(TAU * x)

    np.testing.assert_allclose(
        interpolation.sample(wave(even(old)), (new,)), wave(even(new)), atol=1e-11
    )
    between = interpolation.interpolation_matrix(old, even(new) ** 2) @ wave(even(old))
    np.testing.assert_allclose(between, wave(even(new) ** 2), atol=1e-11)


def samples(family, count=4000):
    return kacflow.sample(periodic("u_t = u_xx", family, training={"grid": 256}), count)["u"]


@pytest.mark.parametrize(
    ("family", "law"),
    [
        ({"random": "uniform", "low": 2, "high": 5}, stats.uniform(2, 3)),
        ({"random": "log_uniform", "low": 0.1, "high": 10}, stats.loguniform(0.1, 10)),
        ({"random": "normal", "mean": 3, "std": 2}, stats.norm(3, 2)),
        ({"random": "log_normal", "median": 3, "sigma": 0.5}, stats.lognorm(0.5, scale=3)),
    ],
)
def test_random_numbers_follow_their_law(family, law):
    assert stats.kstest(samples(family), law.cdf).pvalue > 1e-3


@pytest.mark.parametrize(
    ("extra", "correlation"),
    [
        ({}, lambda d: np.exp(-(d**2) / 2)),
        ({"smoothness": 1.5}, lambda d: (1 + 3**0.5 * d) * np.exp(-(3**0.5) * d)),
    ],
)
def test_gaussian_fields_have_their_covariance(extra, correlation):
    values = samples({"random": "gaussian", "mean": 3, "std": 2, "length": 0.05} | extra) - 3
    measured = [np.mean(values * np.roll(values, lag, axis=1)) for lag in range(40)]
    np.testing.assert_allclose(measured, 4 * correlation(even(256)[:40] / 0.05), atol=0.08)


def test_laplacian_fields_have_their_spectrum():
    values = samples({"random": "laplacian", "sigma": 5, "tau": 3, "alpha": 2})
    for n in (1, 2, 7):
        coefficient = values @ (2**0.5 * np.cos(TAU * n * even(256))) / 256
        assert coefficient.std() == pytest.approx(5 / ((TAU * n) ** 2 + 9), rel=0.04)
    assert np.abs(values.mean(axis=1)).max() < 1e-12


def test_samples_like_examples_keep_their_mean_and_spread(tmp_path):
    heights = np.random.default_rng(0).uniform(1, 2, (200, 1))
    examples = heights * np.sin(TAU * even(50))
    np.savez(tmp_path / "mine.npz", x=even(50), u=examples)
    sampled = samples({"random": "samples", "file": str(tmp_path / "mine.npz")})[:, 64]
    assert (sampled.mean(), sampled.std()) == pytest.approx(
        (heights.mean(), heights.std()), rel=0.04
    )


@pytest.mark.parametrize(
    "x",
    [
        np.linspace(0, 1, 65),
        even(63) + 0.5 / 63,
        even(64)[::-1],
        1 - 2 / np.pi * np.arccos(even(128)),
    ],
    ids=["end repeated", "cell centres", "descending", "uneven with a gap"],
)
def test_inputs_on_any_grid_are_the_same_function(x):
    def series(x):
        return np.sin(TAU * np.outer(x, np.arange(1, 13))) @ np.linspace(0.1, 1, 12)

    read = resample_inputs(kacflow.Problem.load("diffusion"), {"x": x, "u": series(x)})
    assert rms(read.inputs.channel("u", (64,))[0] - series(even(64))) < 1e-6
