"""Train each formulation of one solution, and print its error against an independent answer."""

import argparse

import numpy as np
from numpy import cos, cosh, exp, pi, sin

import kacflow
from kacflow.spaces.sampling import sample_boundary, sample_interior

RATE = 20 - np.sqrt(400 + 4 * pi**2)


def burgers(x, t, nu=0.01 / pi):
    """Cole and Hopf's."""
    nodes, weights = np.polynomial.hermite.hermgauss(200)
    y = x[:, None] - np.sqrt(4 * nu * t)[:, None] * nodes
    exponents = -cos(pi * y) / (2 * pi * nu) + np.log(weights)
    shares = exp(exponents - exponents.max(axis=1, keepdims=True))
    return -np.sum(shares * sin(pi * y), axis=1) / shares.sum(axis=1)


def string(x, t):
    """The lowest mode of a string of stiffness (1 + x)²."""
    k = pi / np.log(2)
    return sin(k * np.log(1 + x)) / np.sqrt(1 + x) * cos(np.sqrt(k**2 + 1 / 4) * t)


def coupled(**places):
    x = np.array(list(places.values()))
    return np.sum(x[:-1] * x[1:], axis=0) / 10 + sin(x.sum(axis=0) / 10)


EXACT = {
    "reaction-diffusion": lambda x: 1 - cosh(10 * x - 5) / cosh(5),
    "poisson": lambda x, y: exp(x) * sin(pi * y),
    "inclusion": lambda x, y: x * (1 - 9 / 44 / np.maximum(x**2 + y**2, 0.25)),
    "burgers-shock": burgers,
    "kovasznay": lambda x, y: 1 - exp(RATE * x) * cos(2 * pi * y),
    "helmholtz": lambda x, y: sin(pi * x) * sin(4 * pi * y),
    "helmholtz-3d": lambda x, y, z: sin(pi * x) * sin(2 * pi * y) * sin(2 * pi * z),
    "poisson-100d": coupled,
    "continuation": lambda x, y: sin(2 * x) * exp(y),
    "wave-speed": string,
}
ROWS = {
    "ritz": ("l-shape", {"method": "ritz"}),
    "variational": ("l-shape", {"method": "variational"}),
    "galerkin": ("reaction-diffusion", {"method": "galerkin"}),
    "adversarial": ("poisson", {"method": "adversarial"}),
    "xpinn-space": ("inclusion", {"method": "xpinn"}),
    "xpinn-time": ("burgers-shock", {"method": "xpinn"}),
    "exact": ("pierced-polygon", {}),
    "soft": ("pierced-polygon", {"conditions": "soft"}),
    "divergence-free": ("kovasznay", {"network": "divergence-free"}),
    "plain-flow": ("kovasznay", {}),
    "separable": ("helmholtz-3d", {"network": "separable"}),
    "plain-3d": ("helmholtz-3d", {}),
    "dimensions": ("poisson-100d", {"method": "sampled-dimensions"}),
    "penalty": ("poisson", {"conditions": "soft"}),
    "augmented-lagrangian": ("poisson", {"conditions": "augmented-lagrangian"}),
    "plain": ("burgers-shock", {}),
    "sobolev": ("burgers-shock", {"derivative_weight": 0.001}),
    "adaptive": ("burgers-shock", {"activation": "adaptive"}),
    "learnt-sum": ("burgers-shock", {"activation": "tanh + sine + swish"}),
    "plain-poisson": ("poisson", {}),
    "tanh": ("poisson", {"activation": "tanh"}),
    "swish": ("poisson", {"activation": "swish"}),
    "relu": ("poisson", {"activation": "relu", "method": "variational"}),
    "plain-variational": ("poisson", {"method": "variational"}),
    "exact-robin": ("poisson", {"conditions": "exact"}),
    "coefficient-network": ("wave-speed", {"parameters.p.representation": "network"}),
    "coefficient-spline": ("wave-speed", {}),
    "regularised": ("continuation", {"regularisation": 1e-4}),
    "plain-continuation": ("continuation", {}),
}


def measure(name, settings, budget):
    """The first field's error, against a closed form or else finite elements."""
    changes = {key if "." in key else f"training.{key}": v for key, v in settings.items()}
    problem = kacflow.Problem.load(name, changes)
    model = kacflow.train(problem, **budget)
    rng = np.random.default_rng(1)
    places = sample_interior(problem.domain, 20_000, rng)
    truth = (
        EXACT[name](**places)
        if name in EXACT
        else kacflow.simulate(problem, at=places, tolerance=1e-5)["u"][0]
    )
    gap, size = (np.sqrt(np.mean(v**2)) for v in (model.predict(places)["u"] - truth, truth))
    cells = [
        f"{gap / size:.1e}",
        f"{model.result['error']['u'] / gap:.1f}",
        f"{model.result['seconds']:.0f}",
    ]
    if name == "pierced-polygon":
        walls = sample_boundary(problem.domain, 4000, rng)
        x, y = walls["x"], walls["y"]
        held = np.where(np.hypot(x - 1.05, y - 0.85) < 0.4, 1, sin(x) * cos(y))
        cells.append(
            f"{np.abs(model.predict({'x': x, 'y': y})['u'] - held).max():.0e} on the walls"
        )
    if name == "wave-speed":
        fit = model.result["unknowns"]["p"]
        stiffness = (1 + np.array(fit["at"]["x"])) ** 2
        covered = np.mean((fit["low"] <= stiffness) & (stiffness <= fit["high"]))
        gap = np.sqrt(np.mean((fit["value"] / stiffness - 1) ** 2))
        cells.append(f"{gap:.1e} in p, and {covered:.0%} of it in the band")
    return cells


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seconds", type=float)
    parser.add_argument("rows", nargs="*", default=list(ROWS), help=", ".join(ROWS))
    parser.add_argument("--steps", action="store_true", help="the number counts steps instead")
    arguments = parser.parse_args()
    budget = (
        {"steps": int(arguments.seconds)} if arguments.steps else {"seconds": arguments.seconds}
    )
    for row in arguments.rows:
        cells = measure(*ROWS[row], budget)
        print(f"| {row} | {ROWS[row][0]} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
