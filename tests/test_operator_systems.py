"""Operators in three dimensions, with several fields, and for flow, against outside answers."""

import numpy as np
import pytest
from problems import TAU, decaying_sines, even, periodic, rms, walled
from scipy.integrate import solve_ivp

import kacflow
from kacflow import Problem
from kacflow.defaults import regression

TIMES = np.array([0.3, 1])


def uniform(low, high):
    return {"random": "uniform", "low": low, "high": high}


def check(solution, field, exact, rtol):
    """`exact` is (N, times, *grid)."""
    space = tuple(range(2, exact.ndim))
    errors = rms(solution[field] - exact, space)
    assert solution["trusted"].all()
    assert np.mean(errors / rms(exact, space)) < rtol
    assert np.mean(errors <= solution[f"{field}_error"]) >= 0.9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("network", "steps", "rtol"),
    [("reduced", 200, 2e-3), ("fno", 400, 2e-3)],
)
def test_advection_and_diffusion_in_a_periodic_cube(network, steps, rtol, monkeypatch):
    monkeypatch.setattr(regression, "SOLVE_FRACTION", 0.03)  # two parameters need few samples
    problem = periodic(
        "u_t + 0.1*u_z = 0.01*laplace(u)",
        "a*sin(2*pi*x)*cos(2*pi*y) + b*sin(2*pi*z)",
        "xyz",
        parameters={"a": uniform(0.5, 1), "b": uniform(0.5, 1)},
        training={"grid": 6, "network": network},
    )
    a, b = np.random.default_rng(0).uniform(0.5, 1, (2, 30))
    grid = {"x": even(7), "y": even(8), "z": even(9)}
    solution = kacflow.train(problem, steps=steps).predict(grid | {"a": a, "b": b}, times=TIMES)
    t, x, y, z = np.ix_(TIMES, *grid.values())
    decay = np.exp(-0.01 * TAU**2 * t)
    modes = decay**2 * np.sin(TAU * x) * np.cos(TAU * y), decay * np.sin(TAU * (z - 0.1 * t))
    check(solution, "u", np.multiply.outer(a, modes[0]) + np.multiply.outer(b, modes[1]), rtol)


@pytest.mark.slow
def test_a_steady_cube_with_a_boundary():
    problem = walled(
        "-laplace(u) = 20*b",
        "u = a",
        domain={axis: [0, 1] for axis in "xyz"},
        parameters={"a": uniform(0.5, 1), "b": uniform(0.5, 1)},
    )
    a, b = np.random.default_rng(0).uniform(0.5, 1, (2, 30))
    grid = dict.fromkeys("xyz", np.linspace(0, 1, 8))
    solution = dict(kacflow.train(problem, steps=600).predict(grid | {"a": a, "b": b}))
    k = np.pi * np.arange(1, 100, 2)
    sines = 4 / k * np.sin(np.outer(grid["x"], k))  # the series of 1
    eigenvalues = sum(np.ix_(k**2, k**2, k**2))
    series = np.einsum("ijk,xi,yj,zk->xyz", 1 / eigenvalues, sines, sines, sines, optimize=True)
    exact = a[:, None, None, None] + np.multiply.outer(20 * b, series)
    solution |= {name: solution[name][:, None] for name in ("u", "u_error")}
    check(solution, "u", exact[:, None], 0.01)


@pytest.mark.parametrize(
    ("network", "rtol"), [("reduced", 1e-3), pytest.param("fno", 0.01, marks=pytest.mark.slow)]
)
@pytest.mark.slow
def test_two_fields_of_unlike_sizes_that_turn_into_each_other(network, rtol):
    sines = {"random": "sines", "modes": 2}
    problem = Problem(
        fields=["u", "v"],
        equations=["u_t = 0.01*u_xx - v/100", "v_t = 0.01*v_xx + 100*u"],
        domain={"x": [0, 1], "t": [0, 1], "periodic": ["x"]},
        parameters={"a": uniform(50, 100)},
        initial={"u": sines, "v": "a*sin(2*pi*x)"},
        training={"grid": 16, "network": network},
    )
    rng = np.random.default_rng(0)
    heights, a = rng.uniform(0.05, 0.95, (50, 2)), rng.uniform(50, 100, 50)
    # u + iv/100 diffuses, and turns at a unit rate.
    complex_heights = heights + 1j * np.outer(a / 100, [1, 0])
    exact = decaying_sines(complex_heights, even(16), TIMES) * np.exp(1j * TIMES)[:, None]
    inputs = {"x": even(16), "u": decaying_sines(heights, even(16), [0])[:, 0], "a": a}
    solution = kacflow.train(problem, steps=250).predict(inputs, times=TIMES)
    check(solution, "u", exact.real, rtol)
    check(solution, "v", 100 * exact.imag, rtol)


def vorticity(start, viscosity, advects=True):
    """(N, times, x, y), by a plain pseudo-spectral method and SciPy's Runge-Kutta."""
    size = start.shape[-1]
    kx, ky = np.ix_(TAU * np.fft.fftfreq(size, 1 / size), TAU * np.arange(size // 2 + 1))
    squares = kx**2 + ky**2

    def rate(t, flat):
        w = np.fft.rfft2(flat.reshape(start.shape))
        psi = w / np.where(squares, squares, np.inf)
        parts = 1j * ky * psi, -1j * kx * psi, 1j * kx * w, 1j * ky * w, -squares * w
        u, v, w_x, w_y, laplacian = map(np.fft.irfft2, parts)
        return (viscosity * laplacian - advects * (u * w_x + v * w_y)).ravel()

    solved = solve_ivp(rate, (0, 1), start.ravel(), t_eval=TIMES, rtol=1e-6, atol=1e-8)
    return np.moveaxis(solved.y.reshape(*start.shape, -1), -1, 1)


@pytest.mark.slow
@pytest.mark.parametrize(("network", "steps"), [("reduced", 300), ("fno", 600)])
def test_navier_stokes_where_advection_matters(network, steps):
    problem = Problem(
        fields=["w"],
        equations=["w_t + psi_y*w_x - psi_x*w_y = 0.005*laplace(w)"],
        domain={"x": [0, 1], "y": [0, 1], "t": [0, 1], "periodic": ["x", "y"]},
        parameters={"psi": "-inv_laplace(w)", "a": uniform(0.5, 1), "b": uniform(0.5, 1)},
        initial={"w": "a*sin(2*pi*x) + b*cos(4*pi*y)"},
        training={"grid": 16, "network": network, "width": 16},
    )
    (a, b), x = np.random.default_rng(0).uniform(0.5, 1, (2, 20)), even(24)
    start = np.outer(a, np.sin(TAU * x))[:, :, None] + np.outer(b, np.cos(2 * TAU * x))[:, None]
    exact = vorticity(start, 0.005)
    assert rms(exact - vorticity(start, 0.005, advects=False)) > 0.2 * rms(exact)
    model = kacflow.train(problem, steps=steps)
    check(model.predict({"x": x, "y": x, "a": a, "b": b}, times=TIMES), "w", exact, 0.01)
