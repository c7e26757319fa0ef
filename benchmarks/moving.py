"""Train a neural field on a problem in which something moves, and print kacflow's own error.

usage: moving.py plume|block [SECONDS] [NETWORK]
"""

import sys

import numpy as np

import kacflow


def uniform(low, high):
    return {"random": "uniform", "low": low, "high": high}


def plume():
    """An outfall at a random place, in a meandering stream round a pier that a table gives."""
    x, y = np.linspace(0, 200, 101), np.linspace(-40, 40, 41)
    along, across = np.meshgrid(x, y, indexing="ij")
    offset = along - 80 + 1j * across + 1e-9
    potential = 1 - 100 / (offset / np.abs(offset) * np.maximum(np.abs(offset), 9)) ** 2
    u = potential.real + 0.25 * np.cos(np.pi * across / 40) * np.sin(along / 25)
    v = -potential.imag - 0.4 / np.pi * np.sin(np.pi * across / 40) * np.cos(along / 25)
    v += 0.15 * np.sin(along / 20) * np.cos(np.pi * across / 80)
    source = "exp(-((x - x0)^2 + (y - y0)^2)/9)"
    pier = {"center": [80, 0], "radius": 10}
    return kacflow.Problem(
        fields=["c"],
        equations=[f"c_t + speed*(u*c_x + v*c_y) = D*laplace(c) + {source}"],
        domain={"x": [0, 200], "y": [-40, 40], "t": [0, 120], "holes": {"pier": pier}},
        parameters={
            "u": {"values": {"x": x, "y": y, "u": u}},
            "v": {"values": {"x": x, "y": y, "v": v}},
            "speed": uniform(0.6, 1.2),
            "D": {"random": "log_uniform", "low": 0.2, "high": 0.6},
            "x0": uniform(15, 50),
            "y0": uniform(-25, 25),
        },
        boundary={"x_min": "c = 0", "rest": "dn(c) = 0"},
        initial={"c": 0},
    )


def block():
    """Half of a steel block, along whose top a laser runs."""
    beam = "2*P/(pi*0.002^2)*exp(-2*((x - 0.005 - speed*t)^2 + y^2)/0.002^2)"
    return kacflow.Problem(
        fields=["T"],
        equations=["3.9e6*T_t = k*laplace(T)"],
        domain={"x": [0, 0.03], "y": [0, 0.008], "z": [0, 0.005], "t": [0, 2]},
        parameters={"k": uniform(15, 30), "P": uniform(50, 150), "speed": uniform(0.005, 0.01)},
        boundary={"z_max": f"k*dn(T) = {beam}", "rest": "dn(T) = 0"},
        initial={"T": 20},
        outputs={"hottest": "maximum(T)"},
    )


if __name__ == "__main__":
    name, *rest = sys.argv[1:]
    seconds, network = float(rest[0]) if rest else 180, rest[1] if rest[1:] else None
    problem = {"plume": plume, "block": block}[name]()
    result = kacflow.train(problem, seconds=seconds, network=network).result
    print({key: result[key] for key in ("network", "grid", "targets", "error_share", "seconds")})
