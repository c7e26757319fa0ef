"""How often the intervals of `fit` hold the truth, over many simulated data sets.

    python benchmarks/fit.py [--sets 200] [--draws 1000] [--runs FOLDER] [SCENARIO ...]

Each data set has its own inputs from the family and its own noise. The readings come from a closed
form or from the classical solver, and never from the surrogate. For each input and output this
prints the share of the 95% intervals that hold the truth, over the nodes of a function.
In brackets is the truth's root mean square distance from an interval's middle, in deviations.
"""

import argparse
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np

import kacflow


def uniform(low, high):
    return {"random": "uniform", "low": low, "high": high}


# A network, trained briefly so that its error matters.
WAVE = {
    "fields": ["u"],
    "equations": ["u_t + c*u_x = kappa*u_xx"],
    "domain": {"x": [0, 1], "t": [0, 1], "periodic": ["x"]},
    "parameters": {"c": uniform(0.1, 0.6), "kappa": uniform(0.005, 0.03), "A": uniform(0.5, 2)},
    "initial": {"u": "A*sin(2*pi*x) + 0.5*cos(4*pi*x)"},
}
# A small network, whose error looks much like a change in k.
DECAY = {
    "fields": ["u"],
    "equations": ["u_t = k*u_xx - c*u"],
    "domain": {"x": [0, 1], "t": [0, 1]},
    "parameters": {
        "k": uniform(0.05, 0.2),
        "a": uniform(1, 2),
        "c": {"random": "normal", "mean": 1, "std": 0.2},
    },
    "boundary": {"rest": "u = 0"},
    "initial": {"u": "a*sin(pi*x) + sin(3*pi*x)"},
    "training": {"width": 8, "modes": 8, "grid": 32},
}
# Only h/k and q/k matter, so the posterior is a thin, curved ridge.
FIN = {
    "fields": ["T"],
    "equations": ["k*T_xx = h*T"],
    "domain": {"x": [0, 1]},
    "parameters": {"k": uniform(0.5, 2), "h": uniform(1, 6), "q": uniform(1, 4)},
    "boundary": {"x_min": "k*dn(T) = q", "x_max": "dn(T) = 0"},
    "outputs": {"root": "at(T, x=0)"},
}
WALL = {
    "fields": ["T"],
    "equations": ["T_t = T_xx"],
    "domain": {"x": [0, 1], "t": [0, 2]},
    "parameters": {
        "q": {"random": "gaussian", "of": ["t"], "mean": 2, "std": 1, "length": 0.4},
        "h": uniform(0.5, 3),
    },
    "boundary": {"x_min": "dn(T) = q", "x_max": "dn(T) = -h*T"},
    "initial": {"T": 0},
}


def wave_readings(inputs, count):
    x, t = (each.ravel() for each in np.meshgrid([0.1, 0.35, 0.7], np.linspace(0.05, 1, 20)))
    c, kappa, height = (inputs[name][:, None] for name in ("c", "kappa", "A"))
    phase, decay = 2 * np.pi * (x - c * t), np.exp(-4 * np.pi**2 * kappa * t)
    u = height * decay * np.sin(phase) + 0.5 * decay**4 * np.cos(2 * phase)
    return {"x": x, "t": t}, u, {}


def decay_readings(inputs, count):
    x, t = (each.ravel() for each in np.meshgrid([0.2, 0.5, 0.7], np.linspace(0.05, 1, 20)))
    k, a, c = (inputs[name][:, None] for name in "kac")
    decay = np.exp(-(np.pi**2) * k * t)
    u = a * decay * np.sin(np.pi * x) + decay**9 * np.sin(3 * np.pi * x)
    return {"x": x, "t": t}, u * np.exp(-c * t), {}


def fin_readings(inputs, count):
    x = np.linspace(0.1, 1, 6)
    k, h, q = (inputs[name][:, None] for name in "khq")
    m = np.sqrt(h / k)
    scale = q / (k * m * np.sinh(m))
    return {"x": x}, scale * np.cosh(m * (1 - x)), {"root": (scale * np.cosh(m))[:, 0]}


def wall_readings(inputs, count):
    x, t = np.array([0.2, 0.8]), np.linspace(0.1, 2, 20)
    solved = kacflow.simulate(kacflow.Problem(**WALL), inputs, times=t, at={"x": x})
    return {"x": np.tile(x, len(t)), "t": np.repeat(t, len(x))}, solved["T"].reshape(count, -1), {}


# The problem, its readings, their noise, and whether `fit` is told it.
PROBLEMS = {
    "wave": (WAVE, wave_readings),
    "decay": (DECAY, decay_readings),
    "fin": (FIN, fin_readings),
    "wall": (WALL, wall_readings),
}
SCENARIOS = {
    "wave": ("wave", 0.02, True),
    "wave-tiny-noise": ("wave", 1e-6, True),
    "wave-unknown-noise": ("wave", 0.02, False),
    "decay": ("decay", 1e-4, True),
    "fin": ("fin", 0.002, True),
    "fin-unknown-noise": ("fin", 0.002, False),
    "wall": ("wall", 0.005, True),
}


def trained(name, folder):
    if not (folder / name).exists():
        options = {"wave": {"steps": 600}, "decay": {"steps": 1500, "seed": 0}}.get(name, {})
        kacflow.train(kacflow.Problem(**PROBLEMS[name][0]), folder / name, **{"seed": 1} | options)
    return kacflow.load(folder / name)


def measure(scenario, count, draws, folder):
    name, noise, is_told = SCENARIOS[scenario]
    model, rng = trained(name, folder), np.random.default_rng(2)
    inputs = dict(kacflow.sample(model.problem, count, seed=1))
    inputs.pop("x", None)
    places, exact, outputs = PROBLEMS[name][1](inputs, count)
    (field,), failures = model.problem.fields, 0
    held, misses = defaultdict(list), defaultdict(list)
    for index, values in enumerate(exact):
        readings = places | {field: values + noise * rng.standard_normal(len(values))}
        study = kacflow.fit(
            model, readings, noise=noise if is_told else None, draws=draws, seed=index
        )
        failures += "failure" in study
        for key, fit in (study["unknowns"] | study["outputs"]).items():
            truth = (inputs | outputs)[key][index]
            low, high = np.array(fit["low"]), np.array(fit["high"])
            held[key].append(np.mean((low <= truth) & (truth <= high)))
            misses[key].append(np.mean(((2 * truth - low - high) / (high - low)) ** 2))
    shares = ", ".join(
        f"{key} {np.mean(each):.1%} ({1.96 * np.mean(misses[key]) ** 0.5:.2f})"
        for key, each in held.items()
    )
    print(
        f"{scenario}: noise {noise:g}, surrogate's error {model.result['error'][field]:.2g}; "
        f"{shares}; {failures} of {count} called unexplained",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scenarios", nargs="*", default=list(SCENARIOS))
    parser.add_argument("--sets", type=int, default=200)
    parser.add_argument("--draws", type=int, default=1000)
    parser.add_argument("--runs", type=Path, help="A folder in which to keep the trained runs.")
    options = parser.parse_args()
    warnings.simplefilter("ignore", kacflow.FailureWarning)
    with tempfile.TemporaryDirectory() as scratch:
        for scenario in options.scenarios:
            measure(scenario, options.sets, options.draws, options.runs or Path(scratch))


if __name__ == "__main__":
    main()
