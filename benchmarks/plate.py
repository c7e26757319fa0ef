"""Time a run of the `plate` case beside the suite's expert solvers, at the case's own points.

Run it under `taskset -c 0`, since those solvers use one core. Times are milliseconds for one input.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import kacflow
from kacflow.inputs.length_scales import find_feature_scales
from kacflow.inputs.user_arrays import resample_inputs
from kacflow.models.decoder import LatentDecoder
from kacflow.solvers import FEM
from kacflow.solvers.solver import Resolution, Solver

FEW, MANY = 1000, 5000


def quickest(work, repeats=5):
    spent = []
    for _ in range(repeats):
        began = time.perf_counter()
        result = work()
        spent.append(1e3 * (time.perf_counter() - began))
    return min(spent), result


def relative_error(values, truth):
    gaps = np.linalg.norm(values.reshape(truth.shape) - truth, axis=-1)
    return np.mean(gaps / np.linalg.norm(truth, axis=-1))


def network(model, given, times):
    """From inputs on the model's mesh to answers at the case's points, in batches of 128."""
    inputs = given.inputs[np.arange(128) % given.inputs.count]
    shape = model.operator.shape
    write = LatentDecoder(model.operator, inputs.discretisation).point_writer(
        given.points, snapshots=10**6
    )
    values = np.empty((128, len(times), 1, *given.points.shape))

    def answer():
        write(
            model.operator.predict_latent(
                inputs.channels(shape), inputs.scalar_parameters(), times
            ),
            values,
        )

    return quickest(answer, 20)[0] / 128, values[: given.inputs.count]


def elements(given, times):
    inputs, discretisation = given.inputs, given.inputs.discretisation
    solver = Solver(FEM, inputs.problem, find_feature_scales(inputs))
    for shape in sorted({discretisation.fit_shape((nodes,)) for nodes in range(200, 3000, 100)}):
        for each in (1, 2):

            def answer(resolution=Resolution(shape, each * len(times))):  # noqa: B008
                return discretisation.interpolate(
                    solver.march(inputs, times, resolution).solution.coefficients, given.points
                )

            spent, values = quickest(answer, 3)
            yield f"{shape[0]} nodes, {each} steps a frame", spent / inputs.count, values


def further_input(run, arrays, times):
    """What the whole command takes for each input more, with its files and its error."""
    spent = []
    with tempfile.TemporaryDirectory() as folder:
        for count in (FEW, MANY):
            rows = np.arange(count) % len(arrays["T"])
            np.savez(
                f"{folder}/in.npz", **{n: v if n in "xy" else v[rows] for n, v in arrays.items()}
            )
            words = [sys.executable, "-m", "kacflow", "predict", run, f"{folder}/in.npz"]
            words += ["-o", f"{folder}/out.npz", "--times", ",".join(map(str, times))]
            spent.append(quickest(lambda w=words: subprocess.check_output(w), 3)[0])
    return (spent[1] - spent[0]) / (MANY - FEW)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", type=Path)
    parser.add_argument("run", type=Path)
    arguments = parser.parse_args()
    case, model = arguments.suite / "cases/plate", kacflow.load(arguments.run)
    arrays = dict(np.load(case / "input.npz"))
    reference = np.load(case / "reference.npz")
    given = resample_inputs(model.problem, arrays, model.operator.shape)
    times = reference["t"]

    def row(name, milliseconds, error):
        print(f"| {name} | {100 * error:.2g}% | {milliseconds:.3g} |", flush=True)

    spent, values = network(model, given, times)
    row("network", spent, error := relative_error(values, reference["T"]))
    row("each further input to predict", further_input(arguments.run, arrays, times), error)
    for setting, spent, values in elements(given, times):
        row(f"fem: {setting}", spent, relative_error(values, reference["T"]))
    output = subprocess.check_output([sys.executable, arguments.suite / "peers/plate_peer.py"])
    for peer in map(json.loads, output.splitlines()):
        row(f"{peer['peer']}: {peer['setting']}", peer["ms"], peer["error"])


if __name__ == "__main__":
    main()
