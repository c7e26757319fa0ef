"""Time `kacflow optimize` on a run of heat-sink-design, and check it against a brute-force search.

usage: optimize.py RUN [--brute-force]

The search solves a grid of the shapes that weigh exactly 40 g, by finite elements alone.
"""

import json
import subprocess
import sys
import tempfile
import time

import numpy as np

import kacflow
from kacflow.inputs.batch import Inputs
from kacflow.inputs.length_scales import find_feature_scales
from kacflow.outputs.compute import evaluate_outputs
from kacflow.solvers import default_scheme
from kacflow.solvers.refine import starting_resolution
from kacflow.solvers.solver import Resolution, Solver

SETTINGS = {"P": 15, "h": 20, "emissivity": 0.8}
SET = [word for pair in SETTINGS.items() for word in ("--set", "{}={}".format(*pair))]
COOLEST = ["--minimize", "T_chip", "--subject-to", "grams <= 40"]
STUDIES = {
    "coolest": [*COOLEST, *SET],
    "coolest, with nothing set": COOLEST,
    "lightest": ["--minimize", "grams", "--subject-to", "T_chip <= 340", *SET],
    "infeasible": [*COOLEST, "--subject-to", "T_chip <= 330", *SET],
    "front": ["--minimize", "T_chip", "--minimize", "grams", *SET],
}


def timed(run, words):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "kacflow", "optimize", run, *words, "--json"]
        start = time.perf_counter()
        output = subprocess.run([*command, "-o", f"{folder}/page.html"], capture_output=True).stdout
        return json.loads(output), time.perf_counter() - start


def brute_force(run, optimum):
    """Return T_chip at the optimum, and the least on the grid, by quadratic elements."""
    grid = np.meshgrid(np.linspace(0.002, 0.006, 9), [0.02, 0.03, 0.036, 0.039, 0.04])
    base, height = (each.ravel() for each in grid)
    width = (40 / 2.7e6 - 0.04**2 * base) / (5 * 0.04 * height)
    shapes = np.array([base, height, width])[:, (width >= 0.0008) & (width <= 0.003)]
    inputs = {name: np.full(1 + shapes.shape[1], value) for name, value in optimum.items()}
    for name, values in zip(("base_height", "fin_height", "fin_width"), shapes, strict=True):
        inputs[name][1:] = values
    problem, times = kacflow.load(run).problem, np.ones(1)
    batch, scheme = Inputs(problem, len(inputs["P"]), inputs), default_scheme(problem)
    solver = Solver(scheme, problem, find_feature_scales(batch))
    # Shapes are compared on one level, since their differences are less than its error.
    level = starting_resolution(solver, batch, times, 0.01)
    while solver.discretisation.elements(level.shape).order < 2:
        level = Resolution(solver.discretisation.finer_shape(level.shape), level.steps)
    solution = solver.march(batch, times, level).solution
    solved = evaluate_outputs(batch, solution, times, [problem.outputs["T_chip"]]).coefficients
    return solved[0].item(), solved[1:].min(), len(solved) - 1


if __name__ == "__main__":
    for name, words in STUDIES.items():
        study, seconds = timed(sys.argv[1], words)
        print(f"{name}: {seconds:.1f} s, {study['classical_solves']} solves, {study['verified']}")
        if "--brute-force" in sys.argv and name.startswith("coolest"):
            own, least, count = brute_force(sys.argv[1], study["inputs"])
            print(f"  T_chip is {own:.4f} there, and at best {least:.4f} on {count} other shapes")
