"""Small problems with point and line sources, and the Green's functions that solve them."""

import numpy as np

from kacflow import Problem

LINE = {"x": [0, 1]}
SQUARE = LINE | {"y": [0, 1]}
CUBE = SQUARE | {"z": [0, 1]}
DISC = {"outline": {"center": [0, 0], "radius": 1}}
HELD = {"outline": "u = 0"}
INSULATED = {"outline": "dn(u) = 0"}


def stated(equation, domain, boundary=HELD, outputs=None, **keys):
    keys |= {"domain": domain, "boundary": boundary, "outputs": outputs or {}}
    return Problem(fields=["u"], equations=[equation], **keys)


def ball_of(domain):
    return domain | {"symmetry": "spherical"}


def in_square(x, y, a, b, decay=0.0):
    """Green's function of decay - Δ on the unit square with zero on its sides, as a sine series."""
    n = np.arange(1, 600) * np.pi
    m, low, high = np.sqrt(n**2 + decay), min(y, b), max(y, b)
    ends = np.expm1(-2 * m * low) * np.expm1(-2 * m * (1 - high)) / -np.expm1(-2 * m)
    return np.sum(np.sin(n * x) * np.sin(n * a) * np.exp(-m * (high - low)) * ends / m)


def in_cube(point, source):
    return sum(
        2 * np.sin(n * point[2]) * np.sin(n * source[2]) * in_square(*point[:2], *source[:2], n**2)
        for n in np.arange(1, 40) * np.pi
    )


# A unit force in a plane body whose Lamé constants are 1, with Kelvin's solution on its rim.
KELVIN = Problem(
    fields=["u", "v"],
    equations=["div(stress) + [0, 1]*delta(x)*delta(y) = 0"],
    domain=DISC,
    parameters={"d": "[u, v]", "stress": "2*sym(grad(d)) + div(d)*eye"},
    boundary={"outline": "d = [x*y, y^2]/(6*pi)"},
    outputs={"along": "at(v, x=0.3, y=0.4)", "peak": "maximum(norm(stress))"},
)
