"""Reproduce the tables of the MCNP paper (Zhang et al., arXiv 2302.05104), as Markdown rows.

The error is the paper's: the relative L2 error of each snapshot, averaged over inputs and times.
Decay inflates it, so the error in the norm of space and time stands beside it. The reference is the
closed form where there is one, and otherwise `simulate`. Rows that can share a run do.
"""

import argparse
import itertools
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

import kacflow
from kacflow.inputs.user_arrays import resample_inputs
from kacflow.spaces.points import Points
from kacflow.stochastic import monte_carlo

SNAPSHOTS = 10
# Plain particles are dear, so they answer a few inputs, at every few points.
PARTICLES, PARTICLE_INPUTS, PARTICLE_POINTS = 10_000, 4, 32
PLAIN = "plain particles"
MCNP, PINO, LABELS = (
    "--method mcnp --network fno",
    "--method pino",
    "--method supervised --network fno",
)
INDEPENDENT = f"{MCNP} --set training.sampling=independent"


@dataclass(frozen=True)
class Case:
    """An example with some changes, its budget for training, and how many inputs test it."""

    name: str
    example: str
    changes: tuple[tuple[str, object], ...]
    seconds: float
    inputs: int

    def problem(self):
        return kacflow.Problem.load(self.example).with_changes(dict(self.changes))


@dataclass(frozen=True)
class Row:
    """One figure. `points` and `uneven` give another grid, on which the network itself runs."""

    case: Case
    options: str
    published: float | str = ""  # in percent
    points: int | None = None
    uneven: bool = False

    @property
    def labels(self):
        grid = f", {self.points} {'uneven ' * self.uneven}points" if self.points else ""
        return self.case.name + grid, PLAIN if self.options == PLAIN else f"`{self.options}`"


def diffusion(kappa=0.01, modes=12):
    changes = ("parameters.kappa", kappa), ("initial.u.modes", modes)
    return Case(f"diffusion, kappa {kappa}, {modes} modes", "diffusion", changes, 30, 200)


def fractional(alpha):
    return Case(f"fractional, alpha {alpha}", "fractional", (("parameters.alpha", alpha),), 30, 200)


def ring(condition):
    """As in the paper, the particles move in the plane."""
    changes = ("equations", ("u_t = 0.001*laplace(u)",)), ("domain.symmetry", "cylindrical")
    return Case(f"ring, {condition}", f"ring-{condition.lower()}", changes, 60, 50)


def flow(nu=1e-4, horizon=10):
    changes = ("parameters.nu", nu), ("domain.t", (0, horizon))
    return Case(f"flow, nu {nu:.0e}, T {horizon}", "navier-stokes", changes, 300, 10)


def grid_of(methods, published):
    """Return a row for each case and method, from each case's figures in the methods' order."""
    return [
        Row(case, *pair)
        for case, figures in published.items()
        for pair in zip(methods, figures, strict=True)
    ]


TABLES = {
    "diffusion": grid_of(
        (MCNP, INDEPENDENT, PINO, LABELS, "--method physics-informed", PLAIN),
        {
            diffusion(0.01, 6): (1.056, 1.056, 1.075, 1.125, 16.2, 5.57),
            diffusion(0.01, 12): (1.511, 1.511, 3.563, 5.930, 113, 12.6),
            diffusion(0.02, 6): (3.727, 3.727, 5.275, 3.662, 113, 30.0),
            diffusion(0.02, 12): (6.575, 6.575, 26.7, 23.9, "failed", 83.4),
        },
    ),
    "resolution": [
        Row(diffusion(0.01, modes), MCNP, published, points)
        for modes, figures in {
            6: (1.056, 1.096, 1.109, 1.115, 1.118),
            12: (1.511, 1.543, 1.559, 1.567, 1.571),
        }.items()
        for points, published in zip((64, 128, 256, 512, 1024), figures, strict=True)
    ],
    "backbones": grid_of(
        (MCNP, MCNP.replace("fno", "multiwavelet"), MCNP.replace("fno", "unet")),
        {diffusion(0.01, 6): (1.056, 2.103, 5.148), diffusion(0.01, 12): (1.511, 4.810, 13.248)},
    ),
    "fractional": grid_of(
        (MCNP, PLAIN), {fractional(0.5): (0.410, 0.540), fractional(1): (0.617, 1.821)}
    ),
    "uneven": [
        Row(fractional(alpha), options, published, 128, uneven=True)
        for alpha, figures in {0.5: (0.644, 0.540), 1: (1.095, 1.942)}.items()
        for options, published in zip((MCNP, PLAIN), figures, strict=True)
    ],
    "rings": grid_of(
        (MCNP, PLAIN), {ring("Dirichlet"): (1.222, 1.294), ring("Neumann"): (1.211, 0.694)}
    ),
    "flows": grid_of(
        (MCNP, PINO, LABELS),
        {
            flow(1e-3, 10): (1.773, 1.192, 1.421),
            flow(1e-4, 10): (4.440, 5.730, 5.155),
            flow(1e-5, 10): (6.539, 8.952, 7.594),
            flow(1e-3, 15): (2.195, 2.161, 1.391),
            flow(1e-4, 15): (6.553, 19.7, 5.407),
            flow(1e-5, 15): (8.677, 24.2, 8.429),
        },
    ),
    "ablations": [
        Row(flow(), f"{INDEPENDENT} --set training.hops=2", 4.440),
        Row(flow(), f"{INDEPENDENT} --set training.hops=1"),
        Row(flow(), f"{INDEPENDENT} --set training.hops=2 --set training.upsampling=1"),
    ],
    "methods": [
        Row(diffusion(), "--method feynman-kac"),
        Row(diffusion(), "--method feynman-kac --network fno"),
        Row(diffusion(), LABELS, 5.930),
        Row(diffusion(), MCNP, 1.511),
        Row(diffusion(), PINO, 3.563),
        Row(diffusion(), "--method physics-informed", 113),
        Row(diffusion(), "--method two-step"),
        Row(diffusion(), "--method supervised --network deeponet"),
        Row(
            diffusion(),
            "--method supervised --network deeponet --set training.derivative_weight=0.3",
        ),
    ],
}
THEOREM = "theorem"


def times_of(problem):
    return np.linspace(0, problem.domain.time.high, SNAPSHOTS + 1)[1:]


@cache
def test_set(case, points=None, uneven=False):
    """Return inputs by name, and their solutions (inputs, times, *grid)."""
    problem, rng = case.problem(), np.random.default_rng(0)
    times, (field,) = times_of(problem), problem.fields
    if case.example not in ("diffusion", "fractional"):
        inputs = dict(kacflow.sample(problem, case.inputs, seed=1))
        return inputs, kacflow.simulate(problem, inputs, times=times)[field]
    size, parameters = points or problem.settings.grid[0], problem.document["parameters"]
    x = np.arange(size) / size
    x = 1 - 2 / np.pi * np.arccos(x) if uneven else x
    waves = 2 * np.pi * np.arange(1, problem.document["initial"][field]["modes"] + 1)
    heights, sines = rng.random((case.inputs, len(waves))), np.sin(np.outer(waves, x))
    decay = np.exp(-parameters["kappa"] * np.outer(times, waves ** parameters.get("alpha", 2)))
    return {"x": x, field: heights @ sines}, np.einsum("nk,tk,kx->ntx", heights, decay, sines)


@cache
def train(case, options, scale, folder):
    """Return a model from the command line, so that its seconds include starting and compiling."""
    run = tempfile.mkdtemp(dir=folder)
    words = [sys.executable, "-m", "kacflow", "train", case.example, "-o", run, *options.split()]
    for key, value in case.changes:
        words += ["--set", f"{key}={list(value) if isinstance(value, tuple) else value}"]
    words += ["--seconds", str(scale * case.seconds)]
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    if not Path(run, "result.json").exists():  # a fit that failed is saved, and is scored too
        raise RuntimeError(" ".join(done.stderr.split())[-200:])
    return kacflow.load(run)


def plain_particles(problem, inputs, truth):
    """Return the mean over particles, and the truth at the same inputs and points.

    A step is exact on a periodic axis. Between walls there are 20, as in the paper.
    """
    rows, every = np.arange(PARTICLE_INPUTS), slice(None, None, len(inputs["x"]) // PARTICLE_POINTS)
    some = resample_inputs(problem, inputs, rows=rows).inputs
    points = Points(problem.domain, {"x": np.asarray(inputs["x"])[every]}, scattered=True)
    steps = 1 if problem.domain.periodic else 20
    mean = monte_carlo.estimate(some, times_of(problem), points, PARTICLES, steps, seed=0)
    return mean.values, truth[rows][..., every]


def measure(row, scale, folder):
    """Return the paper's relative error, and that in the norm of space and time."""
    problem = row.case.problem()
    inputs, truth = test_set(row.case, row.points, row.uneven)
    if row.options == PLAIN:
        answer, truth = plain_particles(problem, inputs, truth)
    else:
        model, native = train(row.case, row.options, scale, folder), bool(row.points)
        solution = model.predict(inputs, times=times_of(problem), fallback=False, native=native)
        answer = solution[problem.fields[0]]
    gaps, sizes = (
        np.linalg.norm(values.reshape(*truth.shape[:2], -1), axis=-1)
        for values in (answer - truth, truth)
    )
    overall = np.linalg.norm(gaps, axis=1) / np.linalg.norm(sizes, axis=1)
    return np.mean(gaps / sizes), np.mean(overall)


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def percent(fraction):
    return f"{float(f'{100 * fraction:.2g}'):g}%"


def print_table(rows, scale, folder, dry_run):
    print_row("Problem", "Method", "Seconds", "Error", "In space and time", "The paper's")
    print("|---" * 6 + "|")
    for row in rows:
        try:
            errors = ["", ""] if dry_run else map(percent, measure(row, scale, folder))
        except RuntimeError as fault:
            errors = [f"failed: {fault}", ""]
        seconds = "" if row.options == PLAIN else f"{scale * row.case.seconds:g}"
        published = row.published if isinstance(row.published, str) else f"{row.published:g}%"
        print_row(*row.labels, seconds, *errors, published)


def main():
    names = [*TABLES, THEOREM]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"of {', '.join(names)}; by default, all")
    parser.add_argument("--rows", default="", help="a regular expression for 'PROBLEM METHOD'")
    parser.add_argument("--scale", type=float, default=1, help="a factor on every row's seconds")
    parser.add_argument("--list", action="store_true", help="show the rows, and run nothing")
    arguments = parser.parse_args()
    if unknown := set(arguments.tables) - set(names):
        parser.error(f"there is no table {min(unknown)}")
    chosen = {
        name: [r for r in TABLES.get(name, ()) if re.search(arguments.rows, " ".join(r.labels))]
        for name in arguments.tables or names
    }
    runs = {(r.case, r.options) for r in itertools.chain(*chosen.values()) if r.options != PLAIN}
    minutes = arguments.scale * sum(case.seconds for case, _ in runs) / 60
    print(f"{len(runs)} runs, with {minutes:.1f} minutes of training", file=sys.stderr)
    with tempfile.TemporaryDirectory() as folder:
        for name, rows in chosen.items():
            if rows or name == THEOREM:
                print(f"\n## {name}\n", flush=True)
            if rows:
                print_table(rows, arguments.scale, folder, arguments.list)
            elif name == THEOREM and not arguments.list:
                import theorem

                theorem.main()


if __name__ == "__main__":
    main()
