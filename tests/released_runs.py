"""Small runs that between them hold every stored class, and what each answered when it was saved.

With a new format version or a new class, `python tests/released_runs.py NAME...` saves those runs
in `tests/runs`. It never replaces a run, or its answers. A run is not needed if the others of its
version hold all of its classes.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from problems import (
    L_SHAPE,
    SQUARE,
    circle,
    decaying_sines,
    even,
    in_space,
    periodic,
    uniform,
    walled,
)

import kacflow
from kacflow import Problem
from kacflow.runs.folder import FORMAT_VERSION, stored_solves
from kacflow.spaces.sampling import sample_interior

RUNS = Path(__file__).parent / "runs"
GOLDEN = "golden.npz"

SINES = {"random": "sines", "modes": 2}
ON_A_MESH = {"width": 4, "modes": 4, "steps": 60}
TINY = ON_A_MESH | {"grid": 16}
PROJECTED = {"method": "reduced-basis", "steps": 1, "tolerance": "1%"}
SMALL = {"width": 5, "depth": 2, "points": 120, "steps": 8}


def burgers(**training):
    parameters = {"nu": {"random": "log_uniform", "low": 0.05, "high": 0.1}}
    equation = "u_t + u*u_x = nu*u_xx"
    return periodic(equation, SINES, horizon=0.3, parameters=parameters, training=TINY | training)


def heat(**training):
    return periodic("u_t = 0.01*u_xx", SINES, training=TINY | training)


def rod(**training):
    boundary = {"x_min": "u = 1", "x_max": "dn(u) + u = 2*exp(1)"}
    return walled("-diff((1 + x)*u_x, x) + 2*u = -x*exp(x)", boundary, training=SMALL | training)


def problems(folder):
    examples = decaying_sines(np.random.default_rng(0).random((12, 2)), even(16), np.zeros(1))
    np.savez(folder / "examples.npz", x=even(16), u=examples[:, 0])
    rough = {"random": "gaussian", "std": 0.3, "length": 0.4}
    x = np.linspace(0.05, 0.95, 20)
    return {
        "fno": burgers(network="fno", hops=2),
        "hopf-lax": burgers(network="hopf-lax", hops=2),
        "fno-flow": Problem.load("navier-stokes").with_changes(
            {"domain.t": [0, 1], "training": TINY | {"network": "fno", "grid": {"x": 12, "y": 12}}}
        ),
        "fno-walls": walled(
            "u_t + u*u_x = 0.2*u_xx",
            {"x_min": "u = 0", "x_max": "dn(u) = 0"},
            "a*sin(pi*x/2)",
            parameters={"a": uniform(0.5, 1)},
            outputs={"level": "mean(u)", "slope": "u_x"},
            training=TINY | {"network": "fno"},
        ),
        "mcnp-unet": heat(method="mcnp", network="unet", hops=2, time_step=0.25, width=2),
        "pino-multiwavelet": heat(method="pino", network="multiwavelet", time_step=0.25, width=2),
        "deeponet": burgers(network="deeponet", branch="fno", trunk="pod"),
        "two-step": heat(method="two-step"),
        "mesh": walled(
            "u_t = k*laplace(u)",
            {"outline": "u = 1", "bore": "dn(u) = -u"},
            rough | {"mean": 1, "length": 2},
            {"outline": circle(1), "holes": {"bore": circle(0.4)}},
            parameters={"k": uniform(0.1, 0.2)},
            outputs={"loss": "integral(u, bore)"},
            training=ON_A_MESH,
        ),
        "history": walled(
            "u_t = 0.5*u_xx",
            {"x_min": "u = 20 + air", "x_max": "dn(u) = 0"},
            20,
            parameters={"air": rough | {"of": ["t"]}},
            outputs={"far": "at(u, x=1)"},
            training=TINY,
        ),
        "steady": walled(
            "-div(exp(g)*grad(u)) = 1",
            "u = 0",
            domain=SQUARE,
            parameters={"g": rough},
            training=TINY | {"grid": {"x": 9, "y": 9}},
        ),
        "files": Problem.load("bracket").with_changes({"training": ON_A_MESH}),
        "samples": periodic(
            "u_t = 0.01*u_xx - k*u",
            {"random": "samples", "file": str(folder / "examples.npz")},
            parameters={"k": {"values": {"t": [0, 0.5, 1], "k": [1, 0, 2]}, "of": ["t"]}},
            training=TINY,
        ),
        "layers": Problem.load("two-layers").with_changes({"training": SMALL}),
        "windows": walled(
            "u_t = 0.1*u_xx + where(t > 0.5, 1, 0)", "u = 0", 1, training=SMALL | {"windows": 2}
        ),
        "unknown-function": walled(
            "u_xx = q*sin(pi*x) + f",
            "u = 0",
            parameters={"q": {"unknown": -5, "high": 0}, "f": {"unknown": 0, "of": ["x"]}},
            observations={"values": {"x": x, "u": np.sin(np.pi * x)}, "noise": 0.01},
            training=SMALL,
        ),
        "unknown-network": walled(
            "u_xx = f",
            "u = 0",
            parameters={"f": {"unknown": 0, "of": ["x"], "representation": "network"}},
            observations={"values": {"x": x, "u": np.sin(np.pi * x)}, "noise": 0.01},
            training=SMALL,
        ),
        "exact": rod(conditions="exact", activation="tanh + swish"),
        "corners": walled(
            "laplace(u) = -1",
            "u = 0",
            domain={"outline": {"polygon": L_SHAPE}, "holes": {"bore": circle(0.2, 0.5, 0.5)}},
            outputs={"total": "integral(u)"},
            training=SMALL | {"conditions": "exact"},
        ),
        "divergence-free": Problem(
            fields=["p", "u", "v"],
            equations=["p_x = laplace(u)", "p_y = laplace(v)", "u_x + v_y = 0"],
            domain=SQUARE,
            boundary={"rest": ["u = y*(1 - y)", "v = 0"]},
            training=SMALL | {"network": "divergence-free"},
        ),
        "separable": walled(
            "u_t = 0.1*u_xx",
            "dn(u) = 0",
            "cos(pi*x)",
            training={"network": "separable", "width": 4, "points": 100, "steps": 40},
        ),
        "hypercube": walled(
            "laplace(u) = 8",
            "u = sum(x^2)",
            domain={"dimensions": 4, "x": [0, 1]},
            training={"width": 4, "steps": 40, "method": "sampled-dimensions"},
        ),
        "projected-part": walled(
            "div(k*grad(u)) + q = 0",
            {"x_min": "k*dn(u) = 3e-8*(300^4 - u^4)", "rest": "dn(u) = 0"},
            domain={
                "solids": {
                    "a": {"box": [[0, 0, 0], [1, 1, 1]]},
                    "b": {"box": [[1, 0, 0], [2, 1, 1]]},
                },
                "mesh_size": 1,
            },
            parameters={
                "P": uniform(100, 300),
                "of_u": {"values": {"u": [200, 9000], "of_u": [4, 44]}},
                "k": {"regions": {"a": "of_u", "b": 20}},
                "q": {"regions": {"b": "P/integral(1, b)", "rest": 0}},
            },
            contacts={"joint": {"between": ["a", "b"], "resistance": {"u": 0.1}}},
            outputs={"level": "mean(u, b)", "hottest": "maximum(u)"},
            training=PROJECTED,
        ),
        "projected-history": walled(
            "u_t = k*u_xx",
            {"x_min": "k*dn(u) = q", "x_max": "dn(u) = 0"},
            3,
            parameters={"k": uniform(0.1, 1), "q": rough | {"of": ["t"]}},
            training=PROJECTED,
        ),
        "projected-drift": walled(
            "u_t + v*u_x = 0.5*u_xx",
            {"x_min": "u = t", "x_max": "dn(u) = 0"},
            0,
            parameters={"v": uniform(0.5, 1)},
            training=PROJECTED,
        ),
        "projected-wave": Problem(
            fields=["u"],
            equations=["u_tt = k*u_xx"],
            domain={"x": [0, 1], "t": [0, 1]},
            parameters={"k": uniform(0.5, 1)},
            boundary={"x_min": "u = t^3", "x_max": "u_t + dn(u) = 0"},
            initial={"u": 0, "u_t": 0},
            training=PROJECTED,
        ),
        "moving-flow": Problem(
            fields=["u", "v", "p"],
            equations=["div(stress) = 0", "div(w) = 0"],
            domain=SQUARE | {"holes": {"post": circle("r", 0.5, 0.5)}},
            parameters={"r": uniform(0.2, 0.25), "w": "[u, v]", "stress": "grad(w) - p*eye"},
            boundary={"post": "w = 0", "x_max": "dot(stress, normal) = 0", "rest": "w = [1, 0]"},
            outputs={"drag": "-integral(dot(stress, normal)[0], post)", "speed": "norm(w)"},
            training={"steps": 1, "tolerance": "5%"},
        ),
        "lattice-unet": burgers(method="mcnp", network="unet"),
        "modulated-multiwavelet": burgers(method="pino", network="multiwavelet"),
        "physics-informed": burgers(method="physics-informed"),
        "paths": in_space(
            "u_t + k*sum(x^2*u_xx) = 0",
            8,
            (1, 2),
            parameters={"k": uniform(0.02, 0.1)},
            final={"u": "max(max(x[1:]) - prod(x)^0.125, 0) + (x[0] > 1.5)"},
            outputs={"delta": "u_x[0]"},
            training={"width": 4, "depth": 1, "steps": 40},
        ),
        **{name: rod(method=name) for name in ("xpinn", "ritz", "galerkin", "adversarial")},
        **{name: rod(optimiser=name) for name in ("bfgs", "l-bfgs", "sgd", "adam")},
        "lagrangian": rod(conditions="augmented-lagrangian", activation="adaptive"),
    }


def questions(model):
    """Points; or samples of the family on other points than the model's, and one far outside it."""
    problem = model.problem
    points = sample_interior(problem.domain, 16, np.random.default_rng(0))
    if isinstance(model, kacflow.OneSolution):
        return points
    inputs = dict(kacflow.sample(problem.with_changes({"training": {}}), 4, seed=1))
    for name in problem.random:
        inputs[name] = np.array(inputs[name])
        inputs[name][-1] *= 9
    return inputs | {f"at.{axis}": points[axis] for axis in problem.domain.axes}


def answers(model, asked):
    if isinstance(model, kacflow.OneSolution):
        return dict(model.predict(asked))
    span, steady = model.problem.domain.time, model.problem.domain.steady
    times = None if steady else [span.low + part * span.length for part in (0.3, 1)]
    at = {axis: asked[f"at.{axis}"] for axis in model.problem.domain.axes}
    inputs = {name: values for name, values in asked.items() if not name.startswith("at.")}
    return dict(model.predict(inputs, times=times, at=at, fallback=False))


def read_golden(run):
    """What was asked, and what was answered."""
    with np.load(run / GOLDEN) as file:
        return tuple(
            {key.partition("/")[2]: file[key] for key in file if key.startswith(kind)}
            for kind in ("asked/", "answered/")
        )


if __name__ == "__main__":
    scratch = tempfile.TemporaryDirectory()
    for name, problem in problems(Path(scratch.name)).items():
        if name in sys.argv[1:] and not (run := RUNS / f"{FORMAT_VERSION}-{name}").exists():
            kacflow.train(problem, run)
            for solves in stored_solves(run):
                solves.unlink()
            for unused in ("picture.png", "report.html", ".lock"):
                (run / unused).unlink()
    for run in RUNS.glob(f"{FORMAT_VERSION}-*"):
        if not (run / GOLDEN).exists():
            model = kacflow.load(run)
            asked = questions(model)
            arrays = {f"asked/{key}": values for key, values in asked.items()}
            arrays |= {f"answered/{key}": values for key, values in answers(model, asked).items()}
            np.savez_compressed(run / GOLDEN, **arrays)
