"""Runs that are stopped, killed or short of disk."""

import errno
import subprocess
import sys
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from problems import periodic, walled

import kacflow
from kacflow import InputError
from kacflow.solvers.solver import Solver
from kacflow.training import loop

HEAT = periodic("u_t = 0.01*u_xx", {"random": "sines", "modes": 2}, training={"grid": 16})
ONE = walled(
    "u_t = 0.1*u_xx", "u = 0", "sin(pi*x)", training={"windows": 2, "width": 6, "depth": 2}
)
SMALL = {"training.width": 8, "training.modes": 4}


class KilledError(BaseException):
    pass


def weights(run):
    return (run / "weights.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("problem", "method"),
    [
        (HEAT, "feynman-kac"),
        pytest.param(HEAT.with_changes(SMALL), "two-step", marks=pytest.mark.slow),
        (ONE, "pinn"),
    ],
    ids=["feynman-kac", "two-step", "pinn"],
)
def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(
    problem, method, tmp_path, monkeypatch
):
    def die(progress):
        if progress.steps > 20:
            raise KilledError

    kacflow.train(problem, tmp_path / "whole", steps=30, method=method)
    monkeypatch.setattr(loop, "_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(loop, "_CHECKPOINT_FRACTION", 1e9)
    with pytest.raises(KilledError):
        kacflow.train(problem, tmp_path / "run", steps=30, method=method, progress=die)
    with pytest.raises(InputError, match="--resume"):
        kacflow.load(tmp_path / "run")
    monkeypatch.setattr(Solver, "march", lambda *_: pytest.fail("A resumed run solved again."))
    result = kacflow.train(problem, tmp_path / "run", resume=True).result
    assert (result["resumed_from_step"] > 15, result["steps"]) == (True, 30)
    assert weights(tmp_path / "run") == weights(tmp_path / "whole")
    further = kacflow.train(problem, tmp_path / "run", steps=120, resume=True).result
    assert further["resumed_from_step"] == 30
    assert further["error"]["u"] < result["error"]["u"]
    with pytest.raises(InputError, match=r"different training\.seed"):
        kacflow.train(problem, tmp_path / "run", seed=1, resume=True)


@pytest.fixture(scope="module")
def models():
    return [kacflow.train(HEAT, steps=steps) for steps in (1, 2)]


@pytest.mark.parametrize(
    "fault", [KilledError(), OSError(errno.ENOSPC, "No space left on device")], ids=["kill", "disk"]
)
def test_a_save_that_stops_at_any_point_leaves_the_old_run_or_the_new(
    models, fault, tmp_path, monkeypatch
):
    seen, replace = set(), Path.replace
    for allowed in range(10):
        models[0].save(run := tmp_path / str(allowed))

        def failing(*paths, calls=count(), allowed=allowed):  # noqa: B008
            if next(calls) >= allowed:
                raise fault
            return replace(*paths)

        with monkeypatch.context() as patch, pytest.raises((KilledError, InputError)):
            patch.setattr(Path, "replace", failing)
            models[1].save(run, overwrite=True)
            raise KilledError
        seen.add(kacflow.load(run).result["steps"])
        models[1].save(run, overwrite=True)
        assert kacflow.load(run).result["steps"] == 2
    assert seen == {1, 2}


@pytest.mark.slow
def test_a_second_writer_is_refused_until_the_first_dies(models, tmp_path):
    code = "import sys, filelock\nwith filelock.FileLock(sys.argv[1]): print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", code, tmp_path / "run/.lock"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as holder:
        holder.stdout.readline()
        with pytest.raises(InputError, match="Another command is writing"):
            kacflow.train(HEAT, tmp_path / "run", resume=True)
        holder.kill()
    assert (
        kacflow.train(HEAT, tmp_path / "run", steps=1, resume=True).result["resumed_from_step"] == 0
    )


@pytest.mark.slow
def test_an_overwrite_that_is_stopped_leaves_the_old_run_resumable(tmp_path):
    def die(progress):
        if progress.activity == "measuring the error":
            raise KilledError

    kacflow.train(ONE, run := tmp_path / "run", steps=4)
    with pytest.raises(KilledError):
        kacflow.train(ONE, run, steps=2, seed=1, overwrite=True, progress=die)
    assert kacflow.train(ONE, run, steps=5, seed=0, resume=True).result["resumed_from_step"] == 4
    x, t = np.linspace(0, 1, 5), np.linspace(0, 1, 3)
    kacflow.load(run).predict({"x": x, "t": t}).save(tmp_path / "grid.nc")
    assert kacflow.evaluate(run, tmp_path / "grid.nc")["fields"]["u"]["error"] == 0
