"""Small problems and closed forms that the tests share."""

import numpy as np

import kacflow
from kacflow import Problem

TAU = 2 * np.pi


def periodic(equation, initial="sin(2*pi*x)", axes="x", horizon=1, **keys):
    domain = {axis: [0, 1] for axis in axes} | {"t": [0, horizon], "periodic": list(axes)}
    return Problem(
        fields=["u"], equations=[equation], domain=domain, initial={"u": initial}, **keys
    )


def even(size):
    return np.arange(size) / size


def rms(values, axis=None):
    return np.sqrt(np.mean(np.square(values), axis=axis))


def decaying_sines(heights, x, times, kappa=0.01):
    """(N, times, x): the heat equation's answer, from sine series with these heights."""
    k = TAU * np.arange(1, heights.shape[1] + 1)
    decay = np.exp(-kappa * np.outer(times, k**2))
    return np.einsum("nk,tk,kx->ntx", heights, decay, np.sin(np.outer(k, x)))


def viscous_wave(x, t, nu):
    """A solution of Burgers' equation, by the Cole-Hopf transform of 2 + a decaying cosine."""
    decay = np.exp(-nu * TAU**2 * t)
    return 2 * nu * TAU * decay * np.sin(TAU * x) / (2 + decay * np.cos(TAU * x))


def walled(equation, boundary, initial=None, domain=None, **keys):
    """On the unit interval unless a domain is given. It is steady if it has no initial value."""
    domain = domain or {"x": [0, 1]}
    if initial is not None:
        domain, keys["initial"] = {"t": [0, 1]} | domain, {"u": initial}
    boundary = {"rest": boundary} if isinstance(boundary, str) else boundary
    return Problem(fields=["u"], equations=[equation], domain=domain, boundary=boundary, **keys)


def in_space(equation, dimensions, x=(-1, 1), horizon=1, **keys):
    """In all of a space of many dimensions."""
    domain = {"dimensions": dimensions, "x": list(x), "t": [0, horizon], "unbounded": ["x"]}
    return Problem(fields=["u"], equations=[equation], domain=domain, **keys)


def uniform(low, high):
    return {"random": "uniform", "low": low, "high": high}


def circle(radius, x=0, y=0):
    return {"center": [x, y], "radius": radius}


SQUARE = {"x": [0, 1], "y": [0, 1]}
RING = {"outline": circle(2), "holes": {"bore": circle(1)}}
L_SHAPE = [[0, 0], [2, 0], [2, 1], [1, 1], [1, 2], [0, 2]]


def holds(problem, exact, inputs=None, within=1e-3, **options):
    """The output `o` at the end is right, and its stated error covers the gap."""
    times = None if problem.domain.steady else problem.domain.time.high
    solution = kacflow.simulate(problem, inputs, times=times, **options)
    gaps, stated = np.abs(solution["o"].ravel() - exact), solution["o_error"].ravel()
    assert (gaps <= stated).all()
    assert (gaps <= within * np.abs(exact)).all()
