"""Format 2: components, their versions, and what is refused."""

import dataclasses
import hashlib
import json
import shutil

import numpy as np
import pytest
from released_runs import RUNS

import kacflow
from kacflow import InputError
from kacflow.runs.components import Component, NewerVersionError
from kacflow.runs.encoding import decode, encode
from kacflow.runs.schema import CHECKPOINT_COMPONENTS


@dataclasses.dataclass
class Disc:
    radius: float
    centre: np.ndarray


def halve(state):
    return {"r": state["diameter"] / 2}


def centred(state):
    return state | {"centre": np.zeros(2)}


DISC = Component("disc", 3, Disc, ("r", "centre"), {"r": "radius"}, {1: halve, 2: centred})


def test_a_renamed_attribute_keeps_its_key():
    arrays = {}
    tree = json.loads(json.dumps(encode([Disc(2.0, np.ones(2))], "discs", arrays, [DISC])))
    state = {"r": 2.0, "centre": {"array": "discs.0.centre"}}
    assert tree == {"list": [{"component": "disc", "version": 3, "state": state}]}
    (disc,) = decode(tree, arrays, [DISC])
    assert (disc.radius, disc.centre.tolist()) == (2.0, [1, 1])


@pytest.mark.parametrize(("version", "state"), [(1, {"diameter": 3}), (2, {"r": 1.5})])
def test_an_old_state_passes_through_each_later_upgrade(version, state):
    disc = decode({"component": "disc", "version": version, "state": state}, {}, [DISC])
    assert (disc.radius, disc.centre.tolist()) == (1.5, [0, 0])


def test_a_newer_state_and_an_unlisted_class_are_refused():
    with pytest.raises(NewerVersionError, match="version 4 of the component disc"):
        DISC.from_state({}, 4)
    with pytest.raises(TypeError, match="Disc has no entry"):
        encode(Disc(1, np.zeros(2)), "", {}, [])


@pytest.mark.parametrize("component", CHECKPOINT_COMPONENTS, ids=lambda c: c.name)
def test_a_component_stores_every_field_of_its_class_and_can_read_every_version(component):
    kind = component.kind
    is_tuple = issubclass(kind, tuple)
    fields = kind._fields if is_tuple else [f.name for f in dataclasses.fields(kind) if f.init]
    assert sorted(component.attributes.get(key, key) for key in component.keys) == sorted(fields)
    assert set(component.upgrades) == set(range(1, component.version))


def test_no_two_components_share_a_name_or_a_class():
    names, kinds = zip(*((c.name, c.kind) for c in CHECKPOINT_COMPONENTS), strict=True)
    assert len(set(names)) == len(set(kinds)) == len(CHECKPOINT_COMPONENTS)


@pytest.fixture
def run(tmp_path):
    kacflow.load(RUNS / "1-solution").save(tmp_path / "run")
    return tmp_path / "run"


def rewrite(run, name, old, new):
    """As a release that wrote `new` would have, checksum and all."""
    text = (run / name).read_text()
    assert old in text
    (run / name).write_text(text.replace(old, new, 1))
    manifest = json.loads((run / "run.json").read_text())
    if name in manifest["sha256"]:
        manifest["sha256"][name] = hashlib.sha256((run / name).read_bytes()).hexdigest()
        (run / "run.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("model.json", '"version": 1', '"version": 99', "version 99 of the component.*Upgrade"),
        ("run.json", '"format_version": 2', '"format_version": 3', "format version 3.*Upgrade"),
        ("model.json", '"component": "mlp"', '"component": "other"', "is damaged"),
    ],
)
def test_a_run_of_a_later_release_is_refused(run, name, old, new, message):
    rewrite(run, name, old, new)
    with pytest.raises(InputError, match=message):
        kacflow.load(run)


def test_a_missing_file_a_link_out_and_a_missing_checkpoint_are_named(run, tmp_path):
    with pytest.raises(InputError, match=r"has no checkpoint\.safetensors"):
        kacflow.train(run / "problem.toml", run, resume=True)
    moved = shutil.move(run / "model.json", tmp_path)
    with pytest.raises(InputError, match=r"model\.json is missing"):
        kacflow.load(run)
    (run / "model.json").symlink_to(moved)
    with pytest.raises(InputError, match="link to a file outside"):
        kacflow.load(run)


def test_a_run_replaces_no_folder_of_the_users(run, tmp_path, monkeypatch):
    model = kacflow.load(RUNS / "1-solution")
    with pytest.raises(InputError, match="already holds a run"):
        model.save(run)
    with pytest.raises(InputError, match="is not a run"):
        model.save(tmp_path, overwrite=True)
    monkeypatch.chdir(run)
    with pytest.raises(InputError, match="a folder of its own"):
        model.save(".", overwrite=True)
