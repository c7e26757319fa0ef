"""Several simulated devices, and two real processes on loopback."""

import os
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

import kacflow

CHANGES = {"initial.u.modes": 2, "training.grid": 16}
TRAIN = [
    "train",
    "diffusion",
    *(f"--set={key}={value}" for key, value in CHANGES.items()),
    "-o",
    "run",
]


def started(folder, *words, devices=1):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}
    command = [sys.executable, "-m", "kacflow", *map(str, words)]
    return subprocess.Popen(
        command,
        cwd=folder,
        env=environment,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )


def pair(folder, *words, devices=1):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        place = f"--coordinator=127.0.0.1:{probe.getsockname()[1]}"
    return [
        started(folder, *words, place, "--processes=2", f"--process={index}", devices=devices)
        for index in (0, 1)
    ]


def finished(processes, status=0):
    outputs = [process.communicate(timeout=200) for process in processes]
    assert [process.returncode for process in processes] == [status] * len(processes), outputs
    return [output for output, _ in outputs]


@pytest.mark.slow
def test_two_processes_of_two_devices_match_one_device(tmp_path):
    alone = kacflow.train(kacflow.Problem.load("diffusion", CHANGES), steps=3)
    first, second = finished(
        pair(tmp_path, *TRAIN, "--steps=3", devices=2), status=3
    )  # too few to fit
    assert ("Trained" in first, "Trained" in second) == (True, False)
    inputs = kacflow.sample(alone.problem, 4200)
    inputs.save(tmp_path / "in.npz")
    finished(
        pair(tmp_path, "predict", "run", "in.npz", "-o", "out.npz", "--times=1", "--no-fallback")
    )
    expected = alone.predict(inputs, times=1, fallback=False)
    with np.load(tmp_path / "out.npz") as out:
        np.testing.assert_allclose(out["u"], expected["u"], atol=1e-4)
        np.testing.assert_allclose(out["u_error"], expected["u_error"], rtol=1e-2)


@pytest.mark.slow
def test_when_one_dies_the_other_stops_and_the_run_resumes(tmp_path):
    first, second = pair(tmp_path, *TRAIN, "--seconds=300")
    while not (tmp_path / "run/unfinished.safetensors").exists() and first.poll() is None:
        time.sleep(0.1)
    second.kill()
    second.communicate()
    assert "--resume" in first.communicate(timeout=100)[1]
    assert first.returncode == 3
    result = kacflow.train(
        kacflow.Problem.load("diffusion", CHANGES), tmp_path / "run", steps=1, resume=True
    ).result
    assert result["resumed_from_step"] > 0


@pytest.mark.slow
def test_two_processes_resume_from_the_store_and_solve_together_what_it_lacks(tmp_path):
    kacflow.train(kacflow.Problem.load("diffusion", CHANGES), tmp_path / "run", steps=1)
    written = {path: path.stat().st_mtime_ns for path in tmp_path.glob("run/solved-*")}
    (calibration,) = tmp_path.glob("run/solved-calibration-*")
    calibration.unlink()
    finished(pair(tmp_path, *TRAIN, "--steps=2", "--resume"), status=3)  # too few to fit
    assert [path for path, at in written.items() if path.stat().st_mtime_ns != at] == [calibration]
