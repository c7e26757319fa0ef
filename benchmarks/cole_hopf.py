"""Score a run of the example `burgers-benchmark` against the Cole-Hopf solution."""

import sys

import numpy as np

import kacflow

VISCOSITY, POINTS, FINE, COUNT = 0.001, 640, 8192, 100


def exact(start, x, t):
    """As a weighted mean of (x - y)/t. Shifting the exponents keeps them within float64."""
    y = np.arange(-4 * FINE, 5 * FINE) / FINE
    values = np.tile(start, 9)
    potential = (np.cumsum(values) - values / 2) / FINE + (x[:, None] - y) ** 2 / (2 * t)
    weights = np.exp((potential.min(axis=1, keepdims=True) - potential) / (2 * VISCOSITY))
    return (x - weights @ y / weights.sum(axis=1)) / t


def main(run):
    model, x = kacflow.load(run), np.arange(POINTS) / POINTS
    drawn = kacflow.sample(model.problem, COUNT, seed=1)
    spectra = np.fft.rfft(drawn["f"], norm="forward")[:, :12]
    called = np.sin(np.pi * np.arange(FINE) / FINE) ** 2
    waves = np.exp(2j * np.pi * np.outer(np.arange(12), called))
    starts = 2 * (spectra @ waves).real - spectra[:, :1].real
    answers = model.predict(drawn, times=1, at={"x": x}, fallback=False)["u"][:, 0]
    truths = np.array([exact(start, x, 1) for start in starts])
    errors = np.linalg.norm(answers - truths, axis=1) / np.linalg.norm(truths, axis=1)
    print(f"Mean relative L2 error at t = 1, over {COUNT} inputs: {errors.mean():.2%}")


if __name__ == "__main__":
    main(sys.argv[1])
