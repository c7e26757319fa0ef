"""How time and memory grow: with the inputs to `predict`, and with the points of a grid."""

import argparse
import os
import subprocess
import sys
import tempfile
import time

import jax
import numpy as np

import kacflow
from kacflow.api.setup import TrainingSetup
from kacflow.methods.collocation.problem import CollocationProblem
from kacflow.methods.operators.method import OperatorTask
from kacflow.methods.solutions import separable
from kacflow.networks.jets import MultiIndexSet
from kacflow.networks.mlp import Mlp
from kacflow.training import trainer


def command(*words):
    """Its seconds, and its peak memory in GiB."""
    began = time.perf_counter()
    child = subprocess.Popen(
        [sys.executable, "-m", "kacflow", *map(str, words)], stdout=subprocess.DEVNULL
    )
    _, child.returncode, usage = os.wait4(child.pid, 0)
    assert child.returncode == 0
    return f"{time.perf_counter() - began:.2f} s | {usage.ru_maxrss / 2**20:.2f} GiB"


def inputs(run):
    with tempfile.TemporaryDirectory() as folder:
        given, out = f"{folder}/in.npz", f"{folder}/out.npz"
        print("| --help |", command("--help"), "|")
        for count in (1, 10_000, 100_000):
            command("sample", f"{run}/problem.toml", "-n", count, "-o", given)
            for more in [[], ["--summary"]][: 1 + (count > 1)]:
                print(
                    f"| {count} {' '.join(more)} |",
                    command("predict", run, given, "-o", out, *more),
                    "|",
                )


def quickest(work):
    spent = []
    for _ in range(5):
        began = time.perf_counter()
        jax.block_until_ready(work())
        spent.append(1e3 * (time.perf_counter() - began))
    return min(spent)


def step_of(own, count=64):
    """Its milliseconds; its operations; and its working memory in MiB."""
    state = own.init()
    spent = quickest(lambda: own.advance(state, trainer.StepRange(0, 0, count, (0, 0, 0)))) / count
    step = jax.jit(type(own).step).lower(own, state, jax.random.key(0), 0.0).compile()
    return spent, step.cost_analysis()["flops"], step.memory_analysis().temp_size_in_bytes / 2**20


def planned(name, seconds, changes):
    problem = kacflow.Problem.load(name, {"training.seconds": seconds} | changes)
    setup = TrainingSetup.of(problem, -1e9)  # with its time spent, it makes the fewest targets
    return setup.method.plan(OperatorTask(setup.pilot, setup.budget, setup.rng("method")))


def points(_):
    for side in (32, 64, 128):
        changes = {"training.grid": side, "training.network": "fno", "domain.t": [0, 1]}
        plan = planned("navier-stokes", 60, changes)
        spent, _, memory = step_of(plan.trainer, 8)
        field = np.ones((1, 1, side, side))
        answer = quickest(
            lambda p=plan, f=field: p.operator.predict_latent(f, np.zeros((1, 0)), np.ones(1))
        )
        print(f"| {side}² | {spent:.1f} ms | {memory:.1f} MiB | {answer:.2f} ms |")


def rate(_):
    matrix = jax.numpy.ones((2048, 2048))
    peak = 2 * 2048**3 / quickest(lambda: matrix @ matrix)
    print(f"| A large product | {peak / 1e6:.0f} GFLOP/s |")
    for name in ("burgers", "navier-stokes"):
        spent, operations, _ = step_of(planned(name, 60, {}).trainer)
        print(f"| {name} | {spent:.2f} ms | {operations / spent / peak:.0%} |")


class Plain(separable.SeparableLoss):
    """The same loss on the same grid, with a dense network of the same width and depth."""

    def derivatives(self, matrices, lines, wanted):
        orders = MultiIndexSet.closure(wanted)
        grid = jax.numpy.stack(jax.numpy.meshgrid(*lines.values(), indexing="ij"), -1)
        jets = [grid, *(0 * grid + np.array(i, "f4") * (sum(i) == 1) for i in orders.indices[1:])]
        outputs = DENSE.jets(matrices, jax.numpy.stack(jets), orders, jax.numpy)
        return [outputs[orders.indices.index(index), ..., 0][None] for index in wanted]


DENSE = Mlp((3, 32, 32, 1), True)


def separable_network(_):
    own = separable.plan(
        CollocationProblem(kacflow.Problem.load("helmholtz-3d")), np.random.default_rng(0)
    ).trainer
    first = DENSE.unflatten(0.1 * np.random.default_rng(0).standard_normal(DENSE.num_weights, "f4"))
    plain = trainer.GradientTrainer(first, Plain(**vars(own.objective)), 1e-3)
    print(f"| separable | {step_of(own)[0]:.2f} ms |\n| plain | {step_of(plain, 8)[0]:.1f} ms |")


if __name__ == "__main__":
    tables = {table.__name__: table for table in (inputs, points, rate)}
    tables["separable"] = separable_network
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    parser.add_argument("run", nargs="?", help="for the inputs")
    arguments = parser.parse_args()
    tables[arguments.table](arguments.run)
