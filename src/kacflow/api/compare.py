"""Timing a surrogate against the classical solvers, at the same error."""

import math
from pathlib import Path
from typing import Any

from kacflow.api.check import solver_rejections
from kacflow.api.load import load
from kacflow.api.many_dimensions import PathModel
from kacflow.api.model import Model
from kacflow.defaults import comparison
from kacflow.defaults import prediction as defaults
from kacflow.defaults.estimators import FAILURE_THRESHOLD
from kacflow.errors import InputError
from kacflow.estimators.operators.comparison import SolverBenchmark
from kacflow.estimators.paths.comparison import compare_with_paths
from kacflow.problem.forms.lowering import lowered
from kacflow.problem.problem import Problem
from kacflow.solvers import SCHEMES
from kacflow.solvers.fem import projectable
from kacflow.stochastic import monte_carlo


def compare(run: Model | str | Path) -> dict[str, Any]:
    """Measure whether a surrogate pays: time it, and each solver when coarsened to its error.

    Args:
        run: A trained operator, or the folder of its run.

    Returns:
        The error and the milliseconds for each input of the `network` and of each of the
        `solvers`, among which is a reduced basis where the equations project. It also has the size
        of the `batch`, the `points` of an answer, and the `training_seconds`. `speedup` is over the
        `fastest_solver`. `pays_after` is the number of solves, in batches, after which training
        has paid for itself. It is None where that solver is as quick as the network, and should be
        used instead.

    Raises:
        InputError: If the run is one solution, and not an operator.
    """
    model = load(run) if isinstance(run, str | Path) else run
    if not isinstance(model, Model):
        raise InputError(
            "compare is for operators. For one solution, `kacflow simulate` is quicker wherever "
            "it applies."
        )
    if isinstance(model, PathModel):
        error = model.result["error"][model.problem.fields[0]]
        network, paths, batch = compare_with_paths(model.stated, error, model.relative_error)
        solvers = rivals = {monte_carlo.NAME: paths}
        points = 1
    else:
        rtol = min(defaults.MAX_COMPARED_RTOL, model.relative_error)
        benchmark = SolverBenchmark(lowered(model.problem), model.operator, rtol)
        solvers = _time_solvers(benchmark, benchmark.problem)
        network, batch = benchmark.network_result, benchmark.batch_size
        rivals = {
            name: entry
            for name, entry in solvers.items()
            if entry and name != monte_carlo.NAME and "is_surrogate" not in entry
        }
        points = math.prod(benchmark.points.shape)
    training_seconds = model.result["seconds"]
    summary = {
        "network": network,
        "solvers": solvers,
        "batch": batch,
        "points": points,
        "training_seconds": training_seconds,
    }
    timings = {n: entry["batch_ms"] for n, entry in rivals.items()}
    if not timings:
        return summary | {"fastest_solver": None, "speedup": None, "pays_after": None}
    fastest = min(timings, key=timings.__getitem__)
    speedup, pays_after = timings[fastest] / network["batch_ms"], None
    if speedup > defaults.MIN_SPEEDUP and network["error_share"] < FAILURE_THRESHOLD:
        pays_after = math.ceil(1e3 * training_seconds / (timings[fastest] - network["batch_ms"]))
    return summary | {"fastest_solver": fastest, "speedup": speedup, "pays_after": pays_after}


def _time_solvers(benchmark: SolverBenchmark, problem: Problem) -> dict[str, Any]:
    """Run each solver that applies. One that would cost far more than another is cut short."""
    solvers, max_cost = dict[str, Any](), defaults.MAX_COMPARED_SECONDS
    max_cost = comparison.MAX_RIVAL_SECONDS if benchmark.is_dear else max_cost
    for name, rejection in solver_rejections(problem).items():
        if rejection:
            continue
        if name == monte_carlo.NAME:
            solvers[name] = benchmark.run_particles()
        else:
            solvers[name] = benchmark.run_scheme(SCHEMES[name], max_cost)
        if solvers[name] and "cost" in solvers[name]:
            max_cost = min(max_cost, defaults.MAX_COMPARED_COST_RATIO * solvers[name].pop("cost"))
    if projectable.is_projectable(problem):
        solvers[projectable.METHOD] = benchmark.run_reduced_basis()
    return solvers
