"""Many dimensions: errors against closed forms, and how time and memory grow."""

import argparse
import resource
import subprocess
import sys
import time

import numpy as np
from scipy.special import erf
from scipy.stats import norm

import kacflow


def uniform(low, high):
    return {"random": "uniform", "low": low, "high": high}


def problem(equation, dimensions, x=(-1, 1), **keys):
    """In all of space unless it has a boundary, and steady unless it has data in time."""
    domain = {"dimensions": dimensions, "x": list(x)}
    domain |= {"t": [0, 1]} if keys.keys() & {"initial", "final"} else {}
    domain |= {} if "boundary" in keys else {"unbounded": ["x"]}
    return kacflow.Problem(fields=["u"], equations=[equation], domain=domain, **keys)


def best_of(x, t, K, s):
    """The integral, over levels above the strike, of the chance that some share ends above it."""
    levels = K + 900 * np.linspace(0, 1, 1500) ** 2
    moves = np.log(levels / x[..., None]) - (0.05 - s**2 / 2) * (1 - t)
    below = norm.cdf(moves / (s * np.sqrt(1 - t))).prod(axis=1)
    return np.exp(-0.05 * (1 - t)) * np.trapezoid(1 - below, levels)


def survival(x, t, k):
    images, width = np.arange(-6, 7)[:, None, None], np.sqrt(4 * k * t)
    terms = erf((x + 1 + 2 * images) / width) - erf((x - 1 + 2 * images) / width)
    return np.sum((-1.0) ** images * terms / 2, axis=0).prod(axis=1)


def exit_time(x, t, k):
    times = np.geomspace(1e-9, 2, 200)
    return np.trapezoid([each * survival(x, each, 1) for each in times], np.log(times), axis=0) / k


def oscillator(x, t, c):
    rate = np.sqrt(2 * c)
    return np.cosh(rate * t) ** -10 * np.exp(-rate / 2 * np.tanh(rate * t) * np.sum(x**2, axis=1))


# Each is a problem, and its solution at points x and one time t.
EQUATIONS = {
    "best-of": (
        lambda: problem(
            "u_t + s^2/2*sum(x^2*u_xx) + 0.05*sum(x*u_x) = 0.05*u",
            10,
            (80, 120),
            parameters={"K": uniform(90, 120), "s": uniform(0.1, 0.4)},
            final={"u": "max(max(x) - K, 0)"},
        ),
        best_of,
    ),
    "jump": (
        lambda: problem(
            "u_t = k*laplace(u)", 50, parameters={"k": uniform(0.1, 1)}, initial={"u": "sum(x) > 1"}
        ),
        lambda x, t, k: norm.cdf((x.sum(axis=1) - 1) / np.sqrt(100 * k * t)),
    ),
    "drift": (
        lambda: problem(
            "u_t = laplace(u) - k*dot(x, grad(u))",
            30,
            parameters={"k": uniform(0.5, 3)},
            initial={"u": "sum(cos(2*x))"},
        ),
        lambda x, t, k: (
            np.cos(2 * x * np.exp(-k * t)).sum(1) * np.exp(2 * np.expm1(-2 * k * t) / k)
        ),
    ),
    "potential": (
        lambda: problem(
            "u_t = laplace(u)/2 - c*sum(x^2)*u",
            20,
            parameters={"c": uniform(0.02, 0.2)},
            initial={"u": 1},
        ),
        oscillator,
    ),
    "front": (
        lambda: problem(
            "u_t = laplace(u) + 6*u*(1 - u)",
            100,
            parameters={"a": uniform(0, 4)},
            initial={"u": "(1 + exp(a + sum(x)/10))^-2"},
        ),
        lambda x, t, a: (1 + np.exp(a + x.sum(axis=1) / 10 - 5 * t)) ** -2,
    ),
    "survival": (
        lambda: problem(
            "u_t = k*laplace(u)",
            10,
            parameters={"k": uniform(0.01, 0.05)},
            initial={"u": 1},
            boundary={"outline": "u = 0"},
        ),
        survival,
    ),
    "exit-time": (
        lambda: problem(
            "k*laplace(u) = -1", 20, parameters={"k": uniform(1, 2)}, boundary={"outline": "u = 0"}
        ),
        exit_time,
    ),
}


def score(name, seconds):
    """Print the error at uniform points, how often the stated one held, and its median slack."""
    make, exact = EQUATIONS[name]
    model = kacflow.train(make(), seconds=seconds)
    domain, inputs = model.problem.domain, dict(kacflow.sample(model.problem, 40, seed=1))
    x = np.random.default_rng(1).uniform(*domain.side, (50, len(domain.axes)))
    times = None if domain.steady else [0.05, 0.35, 0.65, 0.95]
    found = model.predict(inputs, times=times, at={"x": x})
    truth = np.array(
        [[exact(x, t, *row) for t in times or [0]] for row in zip(*inputs.values(), strict=True)]
    )
    gaps = np.sqrt(np.mean((found["u"].reshape(truth.shape) - truth) ** 2, axis=-1)).ravel()
    stated, error = found["u_error"].ravel(), np.sqrt(np.mean(gaps**2) / np.mean(truth**2))
    suffice = "yes" if model.result["features_suffice"] else "no"
    print(
        f"| {name} | {len(domain.axes)} | {suffice} | {100 * error:.2g}% | "
        f"{np.mean(gaps <= stated):.0%} | {np.median(stated / gaps):.1f} |",
        flush=True,
    )


def cost(name, dimensions):
    """Print the time of a step, that of all 1000 with the calibration, and the peak memory."""
    began, seen = time.perf_counter(), []
    changes = {"domain.dimensions": dimensions}
    if name == "basket":
        changes["final.V"] = f"max(K - exp(sum(log(x))/{dimensions}), 0)"
    result = kacflow.train(
        kacflow.Problem.load(name, changes),
        steps=1000,
        progress=lambda now: seen.append((now.steps, time.perf_counter())),
    ).result
    (first, start), *_, (last, end) = [each for each in seen if each[0] > 1][:-1]
    print(
        f"| {name} | {dimensions} | {1e3 * (end - start) / (last - first):.1f} | "
        f"{time.perf_counter() - began:.0f} | "
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} | "
        f"{100 * max(result['relative_l2'].values()):.2g}% |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "rows", nargs="+", help=f"`cost`, `equations`, or some of {', '.join(EQUATIONS)}"
    )
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument(
        "--dimensions", type=int, help="with `basket` or `control`: one row of `cost`"
    )
    arguments = parser.parse_args()
    for row in arguments.rows:
        if row == "cost":  # each in a process of its own, for its memory
            for name in ("basket", "control"):
                for dimensions in (10, 50, 250):
                    subprocess.run(
                        [sys.executable, __file__, name, f"--dimensions={dimensions}"], check=True
                    )
        elif arguments.dimensions:
            cost(row, arguments.dimensions)
        else:
            for name in EQUATIONS if row == "equations" else [row]:
                score(name, arguments.seconds)


if __name__ == "__main__":
    main()
