import numpy as np
import pytest
from scipy import sparse
from scipy.interpolate import BSpline

from kacflow.numerics.banded import banded_least_squares
from kacflow.numerics.bsplines import BSplineBasis
from kacflow.numerics.pod import pod_modes, truncation_errors
from kacflow.numerics.strata import Strata


@pytest.mark.parametrize("shape", [(8, 30), (30, 8)])
def test_pod_agrees_with_the_singular_value_decomposition(shape):
    snapshots = np.random.default_rng(0).standard_normal(shape)
    _, singular, directions = np.linalg.svd(snapshots, full_matrices=False)
    modes, sizes = pod_modes(snapshots, 5)
    np.testing.assert_allclose(np.abs(modes @ directions[:5].T), np.eye(5), atol=1e-10)
    np.testing.assert_allclose(sizes, singular[:5] / np.sqrt(shape[0]))
    tails = [np.linalg.norm(singular[rank:]) / np.sqrt(shape[0]) for rank in range(1, 6)]
    np.testing.assert_allclose(truncation_errors(snapshots, modes), tails)


@pytest.mark.parametrize("degree", [1, 3, 5])
@pytest.mark.parametrize("order", [0, 1])
def test_clamped_splines_agree_with_scipy(degree, order):
    breakpoints, x = np.array([0, 0.1, 0.45, 0.5, 1, 2]), np.linspace(0.01, 1.99, 40)
    basis = BSplineBasis(breakpoints, degree)
    scipy = BSpline(np.pad(breakpoints, degree, "edge"), np.eye(basis.count), degree)
    np.testing.assert_allclose(basis.design_matrix(x, order), scipy(x, order), atol=1e-11)


def test_periodic_cubic_splines_approximate_at_fourth_order():
    x = np.linspace(0, 1, 1001)
    wave, errors = np.sin(2 * np.pi * x + 1), []
    for cells in (16, 32):
        matrix = BSplineBasis(np.linspace(0, 1, cells + 1), 3, periodic=True).design_matrix(x)
        np.testing.assert_allclose(matrix[0], matrix[-1], atol=1e-14)
        errors.append(np.std(matrix @ np.linalg.lstsq(matrix, wave)[0] - wave))
    assert np.log2(errors[0] / errors[1]) == pytest.approx(4, abs=0.1)
    assert errors[1] < 2e-6


def test_banded_least_squares_agrees_with_numpy():
    rng = np.random.default_rng(0)
    dense = [np.triu(np.tril(rng.standard_normal((40, 40)), 2), -2) for _ in range(2)]
    rhs = rng.standard_normal((80, 3))
    solution = banded_least_squares(list(map(sparse.csr_array, dense)), rhs, polish=False)
    np.testing.assert_allclose(solution, np.linalg.lstsq(np.vstack(dense), rhs)[0], atol=1e-9)


def test_polishing_wins_back_a_mode_that_the_normal_equations_lose():
    size = 50
    resonance = 2 - 2 * np.cos(np.pi / (size + 1))
    diagonals = [-1, 2 - resonance + 1e-8, -1]
    matrix = sparse.diags_array(diagonals, offsets=[-1, 0, 1], shape=(size, size)).tocsr()
    exact = np.random.default_rng(0).random((size, 1))
    plain, polished = (
        np.abs(banded_least_squares([matrix], matrix @ exact, polish) - exact).max()
        for polish in (False, True)
    )
    assert polished < 1e-5 < 0.1 < plain


@pytest.mark.parametrize("entry", [0.0, np.nan])
def test_a_matrix_with_no_factor_gives_nan(entry):
    matrix = sparse.csr_array(entry * np.eye(3))
    assert np.isnan(banded_least_squares([matrix], np.ones((3, 1)), polish=True)).all()


def test_strata_tile_the_box_with_equal_masses():
    rng = np.random.default_rng(0)
    points = rng.random((20_000, 2))
    strata = Strata.from_masses(points, points[:, 0], 25)
    (left, bottom), (right, top) = strata.low.T, strata.high.T
    inside = ((strata.low <= points[:, None]) & (points[:, None] < strata.high)).all(axis=-1)
    assert (inside.sum(axis=1) == 1).all()
    np.testing.assert_allclose(
        (right**2 - left**2) * (top - bottom), np.full(25, 1 / 25), rtol=0.15
    )
    samples, volumes = strata.sample(400, rng)
    assert volumes @ samples.prod(axis=1) == pytest.approx(1 / 4, rel=0.01)
