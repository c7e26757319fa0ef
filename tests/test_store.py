"""The solves that a run keeps: resuming repeats none, and never trains on wrong ones."""

import errno
import shutil
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
from problems import RING, SQUARE, periodic, walled
from released_runs import RUNS

import kacflow
from kacflow import InputError, SolveError
from kacflow.api.setup import TrainingSetup
from kacflow.runs import folder
from kacflow.runs.store import FolderStore
from kacflow.solvers.solver import Solver
from kacflow.spaces.choice import discretise
from kacflow.spaces.field import Field, Space

# No few steps meet this tolerance, which is there so that a validation set is solved.
TRAINING = {"grid": 16, "tolerance": "0.001%"}
HEAT = periodic("u_t = 0.01*u_xx", {"random": "sines", "modes": 2}, training=TRAINING)
NAMES = {"pilot", "calibration", "validation", "training", "symmetries", "amplification"}


class KilledError(BaseException):
    pass


def stored(run):
    return {path.name.split("-")[1]: path for path in run.glob("solved-*")}


def weights(run):
    return (run / "weights.safetensors").read_bytes()


def kill():
    raise KilledError


def kill_at(activity):
    return lambda now: now.activity == activity and kill()


@pytest.fixture
def forbid_solves(monkeypatch):
    return lambda: monkeypatch.setattr(Solver, "march", lambda *_: pytest.fail("It solved."))


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    kacflow.train(HEAT, path := tmp_path_factory.mktemp("store") / "run", steps=2)
    return path


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def test_training_further_solves_nothing_and_writes_no_set_again(run, forbid_solves):
    before = {path: path.stat().st_mtime_ns for path in stored(run).values()}
    assert set(stored(run)) == NAMES
    forbid_solves()
    assert kacflow.train(HEAT, run, steps=3, resume=True).result["resumed_from_step"] == 2
    assert {path: path.stat().st_mtime_ns for path in stored(run).values()} == before


@pytest.mark.slow
def test_a_kill_before_the_first_checkpoint_keeps_the_solves(finished, tmp_path, forbid_solves):
    with pytest.raises(KilledError):
        kacflow.train(HEAT, run := tmp_path / "run", steps=2, progress=kill_at("compiling"))
    forbid_solves()
    kacflow.train(HEAT, run, steps=2, resume=True)
    assert weights(run) == weights(finished)


def test_a_damaged_training_set_is_solved_again_as_it_was(run):
    def arrays():
        return safetensors.numpy.load_file(stored(run)["training"])

    sound, content = arrays(), bytearray(stored(run)["training"].read_bytes())
    content[-1000] ^= 1
    stored(run)["training"].write_bytes(content)
    with pytest.raises(KilledError):
        kacflow.train(HEAT, run, steps=3, resume=True, progress=kill_at("compiling"))
    np.testing.assert_equal(arrays(), sound)


def test_a_run_opens_without_its_solves_and_a_copy_has_none(run, tmp_path):
    model = kacflow.load(run)
    model.save(tmp_path / "copy")
    assert not stored(tmp_path / "copy")
    for path in stored(run).values():
        path.write_bytes(b"")
    assert kacflow.load(run).result == model.result


def test_no_output_may_replace_a_stored_set(run, tmp_path):
    (tmp_path / "out.npz").symlink_to(stored(run)["training"])
    with pytest.raises(InputError, match="is also an input"):
        kacflow.sample(kacflow.load(run).problem, 1).save(tmp_path / "out.npz")


def test_one_solution_keeps_its_classical_solve_and_overwriting_removes_the_rest(
    run, forbid_solves
):
    rod = walled("u_xx = -2", "u = 0", training={"width": 4, "depth": 2, "points": 64})
    (run / "solved-notes.txt").write_text("The user's own.")
    with pytest.raises(KilledError):
        kacflow.train(rod, run, steps=1, overwrite=True, progress=kill_at("compiling"))
    assert set(stored(run)) == {*NAMES, "classical", "notes.txt"}
    first = kacflow.train(rod, run, steps=1, overwrite=True).result
    assert len(list(run.glob("solved-*"))) == 2
    assert set(stored(run)) == {"classical", "notes.txt"}
    forbid_solves()
    assert kacflow.train(rod, run, steps=1, resume=True).result["error"] == first["error"]


def test_a_classical_check_that_ran_out_of_time_is_tried_again(tmp_path, monkeypatch):
    rod = walled("u_xx = -exp(x)", "u = 0", training={"width": 4, "depth": 2, "points": 64})
    with monkeypatch.context() as patch:
        patch.setattr("kacflow.estimators.solutions.validator.solve_classically", lambda *_: None)
        kacflow.train(rod, tmp_path / "run", steps=1)
    assert "fem" in kacflow.train(rod, tmp_path / "run", steps=1, resume=True).result["check"]


@pytest.mark.slow
def test_a_run_of_format_1_solves_again_and_then_keeps_its_solves(tmp_path, forbid_solves):
    run = shutil.copytree(RUNS / "1-operator", tmp_path / "run")
    steps = kacflow.load(run).result["steps"]
    result = kacflow.train(run / "problem.toml", run, steps=steps + 1, resume=True).result
    assert (result["resumed_from_step"], result["steps"]) == (steps, steps + 1)
    forbid_solves()
    with pytest.raises(KilledError):
        kacflow.train(run / "problem.toml", run, resume=True, progress=kill_at("compiling"))


ROUGH = {"random": "gaussian", "std": 0.3, "length": 0.4}
SMALL = {"width": 4, "modes": 4}


@pytest.mark.slow
@pytest.mark.parametrize(
    "problem",
    [
        walled("u_t = 0.1*laplace(u)", "u = 1", ROUGH | {"length": 2}, RING, training=SMALL),
        walled("-div(exp(g)*grad(u)) = 1", "u = 0", None, SQUARE, parameters={"g": ROUGH}),
        walled("u_t = u_xx", "u = air", 0, parameters={"air": ROUGH | {"of": ["t"]}}),
        periodic("u_t + u*u_x = 0.05*u_xx", ROUGH, training=SMALL | {"network": "fno"}),
        periodic("u_t + u*u_x = 0.05*u_xx", ROUGH, training={"network": "hopf-lax"}),
    ],
    ids=["triangles", "symmetries", "history", "fno", "hopf-lax"],
)
def test_each_kind_of_dataset_trains_alike_from_the_store(problem, tmp_path, forbid_solves):
    kacflow.train(problem, tmp_path / "whole", steps=5)
    (tmp_path / "run").mkdir()
    for path in stored(tmp_path / "whole").values():
        shutil.copy(path, tmp_path / "run")
    forbid_solves()
    kacflow.train(problem.with_changes({}), tmp_path / "run", steps=5, resume=True)
    assert weights(tmp_path / "run") == weights(tmp_path / "whole")


def fetch(path, value, problem=HEAT, name="set"):
    """What a resumed job gets, if solving would give this value."""
    with FolderStore(path, TrainingSetup.of(problem, 0), None, resume=True) as store:
        return store.fetch(name, lambda: value)


def test_arrays_come_back_with_their_values_types_and_order_in_memory(tmp_path):
    values = np.random.default_rng(0).random((3, 4, 5))
    arrays = [values, values.transpose(1, 2, 0), values[::2, ::-1], values > 0.5, np.zeros((2, 0))]
    arrays += [values.astype("f4"), np.broadcast_to(values[0], (2, 4, 5)), np.array(2.0)]
    fetch(tmp_path, arrays)
    found = fetch(tmp_path, None)
    np.testing.assert_equal(found, arrays)
    assert [array.dtype for array in found] == [array.dtype for array in arrays]
    assert found[1].strides == arrays[1].strides


def test_no_changed_byte_or_lost_end_gives_wrong_data(tmp_path):
    fetch(tmp_path, (np.arange(4.0), 7))
    path = stored(tmp_path)["set"]
    sound, setup = path.read_bytes(), TrainingSetup.of(HEAT, 0)
    flipped = [sound[:i] + bytes([sound[i] ^ 1]) + sound[i + 1 :] for i in range(len(sound))]
    store = FolderStore(tmp_path, setup, None, resume=True)
    for content in [*flipped, b"", sound[:20], sound[:-1]]:
        path.write_bytes(content)
        with pytest.raises(KilledError):
            store.fetch("set", kill)


@pytest.mark.parametrize("changes", [{"training.seed": 1}, {"training.seconds": 5}, {}])
def test_a_file_is_used_only_for_its_own_problem_budget_and_name(changes, tmp_path):
    fetch(tmp_path / "a", "old", name="set" if changes else "other")
    fetch(tmp_path / "b", "new", problem := HEAT.with_changes(changes))
    shutil.copy(*stored(tmp_path / "a").values(), stored(tmp_path / "b")["set"])
    assert fetch(tmp_path / "b", "solved again", problem) == "solved again"


def test_a_field_on_another_mesh_of_the_same_size_is_not_used(tmp_path):
    def rod():
        return walled("u_t = u_xx", "u = 0", {"random": "sines", "modes": 2})

    first, remeshed = rod(), rod()
    shape = discretise(first).fit_shape((9,))
    fetch(tmp_path, Field(Space(discretise(first), shape), np.ones(shape)), first)
    assert fetch(tmp_path, None, rod()).mean() == pytest.approx(1)
    discretise(remeshed).restore_layout(tuple(e**2 for e in discretise(first).layout(shape)))
    assert fetch(tmp_path, None, remeshed) is None


def test_a_new_pilot_study_discards_what_was_made_for_the_old_one(tmp_path):
    fetch(tmp_path, "stale")
    setup = TrainingSetup.of(HEAT, 0)
    with FolderStore(tmp_path, setup, None, resume=True) as store:
        assert replace(setup, store=store).pilot.shape == (16,)
        assert store.fetch("set", lambda: "fresh") == "fresh"


def test_a_full_disk_loses_only_the_store(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(safetensors.numpy, "save_file", full)
    with FolderStore(tmp_path, TrainingSetup.of(HEAT, 0), None, resume=False) as store:
        assert store.fetch("set", lambda: 1) == 1
        store.retain()
    assert not list(tmp_path.iterdir())


def test_a_job_that_fails_before_it_trains_leaves_no_folder(tmp_path):
    def fail(now):
        if now.activity == "solving references":
            raise SolveError("No.")

    with pytest.raises(SolveError):
        kacflow.train(HEAT, tmp_path / "run", steps=1, progress=fail)
    assert not list(tmp_path.iterdir())


def test_solves_that_a_kill_left_do_not_make_the_folder_a_run(tmp_path):
    fetch(tmp_path, 1)
    folder.check_destination(tmp_path, overwrite=False)
