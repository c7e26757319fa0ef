"""Train on `heat-sink-history` with nonlinear terms, and measure against finer elements.

usage: nonlinear_sink.py SUITE VARIANT [SECONDS]

VARIANT is radiation, conductivity or capacity. Each adds its term to those before it.
"""

import sys
import time

import numpy as np

import kacflow
from kacflow.inputs.batch import Inputs
from kacflow.inputs.length_scales import find_feature_scales
from kacflow.solvers import FEM
from kacflow.solvers.solver import Resolution, Solver
from kacflow.spaces.choice import discretise
from kacflow.spaces.norms import rms
from kacflow.spaces.points import read_points

RADIATION = {"boundary.wetted": "k*dn(T) = h*(25 - T) + 4.8e-8*(298.15^4 - (T + 273.15)^4)"}
METAL, SILICON = "200 - 0.1*(T - 25)", "148*(300/(T + 273.15))^1.3"
CONDUCTIVITY = {"parameters.k": {"regions": {"sink": METAL, "paste": 3, "rest": SILICON}}}
CAPACITIES = {"sink": "2.43e6*(1 + 0.0006*(T - 25))", "paste": 2.0e6, "rest": 1.63e6}
VARIANTS = {
    "radiation": RADIATION,
    "conductivity": RADIATION | CONDUCTIVITY,
    "capacity": RADIATION | CONDUCTIVITY | {"parameters.capacity": {"regions": CAPACITIES}},
}
TIMES = np.array([6.0, 30, 75, 150, 225, 300])
NODES, STEPS, SAMPLES = 40_000, 156, 4  # order 3


def main(suite: str, variant: str, seconds: str = "120") -> None:
    """Print the error of the rise over 25 °C at the case's points, and how the stated one holds."""
    case, start = f"{suite}/cases/heat-sink-history", time.perf_counter()
    problem = kacflow.Problem.load(f"{case}/problem.toml").with_changes(VARIANTS[variant])
    model = kacflow.train(problem, seconds=float(seconds))
    elapsed = time.perf_counter() - start

    shape = discretise(problem).fit_shape((NODES,))
    inputs = Inputs.sample(problem, shape, SAMPLES, np.random.default_rng(77))
    solver = Solver(FEM, problem, find_feature_scales(inputs), 2e-5)
    solved = solver.march(inputs, TIMES, Resolution(shape, STEPS)).solution
    at, knots = dict(np.load(f"{case}/input-points.npz")), np.linspace(0, 300, 601)
    truth = solved.at(read_points(at, problem.domain, scattered=True))[:, :, 0]
    given = {"h": inputs.values["h"], "t": knots} | inputs.at_times(knots)
    answer = model.predict(given, times=TIMES, at=at, fallback=False)
    errors, stated = rms(answer["T"] - truth, axis=-1), answer["T_error"]
    print(
        f"{variant}: {np.mean(errors / rms(truth - 25, axis=-1)):.3%} in {elapsed:.0f} s, on "
        f"{model.result['grid']} nodes; covered {np.mean(stated >= errors):.0%}, slack "
        f"{np.median(stated / errors):.1f}, {model.result['calibration']['draws']} draws"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
