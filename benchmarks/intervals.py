"""Count how many 95% intervals hold the true diffusivity, over 20 draws of the noise."""

import numpy as np

import kacflow

TRUTH, NOISE, DRAWS = 0.1, 0.02, 20


def fit(seed):
    x, t = (line.ravel() for line in np.meshgrid([0.25, 0.5], np.linspace(0.05, 1, 20)))
    noise = NOISE * np.random.default_rng(seed).standard_normal(len(x))
    readings = np.sin(np.pi * x) * np.exp(-TRUTH * np.pi**2 * t) + noise
    problem = kacflow.Problem(
        fields=["u"],
        equations=["u_t = k*u_xx"],
        domain={"x": [0, 1], "t": [0, 1]},
        parameters={"k": {"unknown": 1, "low": 1e-3}},
        boundary={"outline": "u = 0"},
        initial={"u": "sin(pi*x)"},
        observations={"values": {"x": x, "t": t, "u": readings}},
    )
    return kacflow.train(problem, steps=50).result["unknowns"]["k"]


if __name__ == "__main__":
    fits = [fit(seed) for seed in range(DRAWS)]
    held = sum(one["low"] <= TRUTH <= one["high"] for one in fits)
    width = np.median([one["high"] - one["low"] for one in fits]) / TRUTH
    print(f"{held} of {DRAWS} intervals hold the truth. Their median width is {width:.1%} of it.")
