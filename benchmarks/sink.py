"""Time a run of the `heat-sink` case beside a reduced basis in NumPy, and beside our own elements.

Every rival answers the case's inputs at its points. Errors are of the rise above 25 °C. Times are
microseconds for one input: on the clock, and then summed over the cores.
"""

import argparse
import time
from pathlib import Path

import numpy as np

import kacflow
from kacflow.cores import serial_blas
from kacflow.inputs.batch import Inputs
from kacflow.inputs.length_scales import find_feature_scales
from kacflow.problem.evaluate import Evaluator
from kacflow.solvers import FEM
from kacflow.solvers.fem.dofs import dof_map_of
from kacflow.solvers.solver import Resolution, Solver
from kacflow.spaces.points import read_points

AMBIENT = 25
SOLVED = 4  # inputs that the elements are timed on


def timed(work, *arguments):
    began = np.array([time.perf_counter(), time.process_time()])
    result = work(*arguments)
    return [time.perf_counter(), time.process_time()] - began, result


def fresh_batches(model, given, count, repeats):
    """Each starts with the case's inputs. The rest are new draws, so that nothing is remembered."""
    rng = np.random.default_rng(0)
    for _ in range(repeats):
        drawn = Inputs.sample(model.problem, (1,), count - given.count, rng).values
        yield {name: np.append(given.values[name], drawn[name]) for name in drawn}


def reduced_basis(model, given, points, size):
    """Galerkin's equations on POD modes of the rise, with one dense solve for each input."""
    shape, discretisation = model.operator.shape, given.discretisation
    rises = model.predict(given.values, at=model.coordinates, fallback=False)["T"] - AMBIENT
    modes = np.linalg.svd(rises, full_matrices=False)[2][:size]
    dofs, shapes = dof_map_of(model.problem, shape), discretisation.interpolate(modes, points)
    matrices = {w: dofs.pattern.matrix(m[None]) for w, m in dofs.fixed_matrices[0].items()}
    loads = {weight: modes @ load for weight, load in dofs.fixed_loads.items()}
    for weight, matrix in matrices.items():
        loads[weight] = loads.get(weight, 0) + AMBIENT * modes @ matrix.sum(axis=1)
    stiffness = np.array([modes @ (matrix @ modes.T) for matrix in matrices.values()])
    sides = -np.array(list(loads.values()))

    def answer(values):
        def table(weights):
            return np.column_stack(np.broadcast_arrays(*map(Evaluator(values), weights)))

        systems = np.tensordot(table(matrices), stiffness, 1)
        return np.linalg.solve(systems, (table(loads) @ sides)[..., None])[..., 0] @ shapes

    return answer


def elements(given, points):
    inputs, discretisation = given[:SOLVED], given.discretisation
    solver, shape = Solver(FEM, given.problem, find_feature_scales(inputs)), None
    for order in (1, 2, 3):
        shape = discretisation.finer_shape(shape) if shape else discretisation.coarsest_shape

        def answer(some, resolution=Resolution(shape, 1)):  # noqa: B008
            return solver.march(some, np.ones(1), resolution).solution.at(points)[:, 0, 0]

        answer(inputs[:1])  # the mesh's own matrices are assembled only once
        seconds, values = timed(answer, inputs)
        yield f"order {order}, {shape[0]} unknowns", seconds / SOLVED, values - AMBIENT


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", type=Path)
    parser.add_argument("run", type=Path)
    parser.add_argument("--inputs", type=int, default=20_000)
    parser.add_argument("--repeats", type=int, default=8)
    arguments = parser.parse_args()
    case, model = arguments.suite / "cases/heat-sink", kacflow.load(arguments.run)
    at, truth = dict(np.load(case / "input-points.npz")), np.load(case / "reference.npz")["T"]
    given = Inputs(model.problem, len(truth), dict(np.load(case / "input.npz")))
    points = read_points(at, model.problem.domain, scattered=True)
    batches = list(fresh_batches(model, given, arguments.inputs, 1 + arguments.repeats))

    def row(name, seconds, rises):
        rises, exact = rises[: len(truth)], truth[: len(rises)] - AMBIENT
        error = np.linalg.norm(rises - exact) / np.linalg.norm(exact)
        clock, processor = 1e6 * seconds
        print(f"| {name} | {100 * error:.2g}% | {clock:.3g} | {processor:.3g} |", flush=True)

    def time_batches(answer):
        """Return the seconds for one input in the first batch and the median one, and an answer."""
        first, result = timed(answer, batches[0])
        later = np.median([timed(answer, batch)[0] for batch in batches[1:]], axis=0)
        return first / arguments.inputs, later / arguments.inputs, result

    first, later, solution = time_batches(lambda batch: model.predict(batch, at=at))
    row("`predict`, with outputs, errors and `trusted`", later, solution["T"] - AMBIENT)
    row("the same, in the first call of a process", first, solution["T"] - AMBIENT)
    for size in (9, 12, 16):
        answer = reduced_basis(model, given, points, size)
        with serial_blas():  # its idle threads would only spin
            row(f"reduced basis in NumPy, {size} modes, fields only", *time_batches(answer)[1:])
    for setting, seconds, rises in elements(given, points):
        row(f"elements, {setting}", seconds, rises)


if __name__ == "__main__":
    main()
