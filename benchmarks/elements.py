"""Time the element solver on one level of a problem, and print its peak memory.

usage: elements.py PROBLEM NODES SAMPLES [STEPS]

NODES is a count for a mesh, such as 40000, or a box's shape, such as 101,101,101.
"""

import resource
import sys
import time

import numpy as np

from kacflow import Problem
from kacflow.inputs.batch import Inputs
from kacflow.inputs.length_scales import find_feature_scales
from kacflow.solvers import FEM
from kacflow.solvers.solver import Resolution, Solver
from kacflow.spaces.choice import discretise


def main(path: str, nodes: str, samples: str, steps: str = "1") -> None:
    """Solve the samples once, with the assembly of the level."""
    problem = Problem.load(path)
    shape = discretise(problem).fit_shape(tuple(map(int, nodes.split(","))))
    inputs = Inputs.sample(problem, shape, int(samples), np.random.default_rng(0))
    solver = Solver(FEM, problem, find_feature_scales(inputs), 1e-4)
    times, resolution = np.array([problem.domain.time.high]), Resolution(shape, int(steps))
    start, cpu = time.perf_counter(), time.process_time()
    solver.march(inputs, times, resolution)
    print(
        f"{shape} nodes: {time.perf_counter() - start:.2f} s, {time.process_time() - cpu:.2f} s of "
        f"CPU, {inputs.count * solver.cost(resolution, times):.2f} s nominal, "
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
