"""What each table of a problem file refuses, and the words in which it does."""

import pytest

from kacflow import InputError, Problem
from kacflow.problem.documents import apply_changes, read_assignments
from kacflow.problem.settings import Tolerance, read_tolerance

HEAT = {
    "fields": ["u"],
    "equations": ["u_t = k*u_xx"],
    "domain": {"x": [0, 1], "t": [0, 1]},
    "parameters": {"k": 1},
    "boundary": {"rest": "u = 0"},
    "initial": {"u": "x"},
}
DISC = {"center": [0, 0], "radius": 1}
HOLE = {"center": [0.5, 0.5], "radius": 0.1}
SINES = {"random": "sines", "modes": 2}
GAUSSIAN = {"random": "gaussian", "std": 1, "length": 1}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"fields": []}, "must name from 1"),
        ({"fields": [1]}, "must be a list of texts"),
        ({"fields": ["trusted"]}, "output needs"),
        ({"fields": ["2u"]}, "is not a name"),
        ({"fields": ["u", "v"]}, "has 1 for 2"),
        ({"domain": 3}, "domain must be a table"),
        ({"domain": {"t": [0, 1]}}, "at least one axis"),
        ({"domain.x": 1}, "must be a range"),
        ({"domain.x": [0, 1, 2]}, "one value for each of: low, high"),
        ({"domain.x": [0, True]}, "must be a finite number"),
        ({"domain.x": [0, "t"]}, "must be a constant"),
        ({"domain.dimensions": 5, "domain.y": [0, 1]}, "cannot be used with dimensions"),
        ({"domain.periodic": ["y"]}, "not an axis"),
        ({"domain.periodic": ["x"]}, "every axis is periodic"),
        ({"domain.outline": DISC, "domain.z": [0, 1]}, "cannot have z"),
        ({"domain.outline": DISC, "domain.periodic": ["x"]}, "needs a box"),
        ({"domain.outline": DISC}, "does not hold the domain's shape"),
        ({"domain.outline": DISC, "domain.mesh": "a.msh"}, "cannot be used with a mesh"),
        ({"domain.outline": DISC | {"center": 0}}, "must be a point"),
        ({"domain.outline.polygon": 3}, "must list points"),
        ({"domain.holes.a": HOLE}, "need a domain in x and y"),
        ({"domain.y": [0, 1], "domain.holes.x_min": HOLE}, "already uses"),
        ({"domain.symmetry": 2}, "must be text"),
        ({"domain.symmetry": "spherical", "domain.x": [-1, 1]}, "cannot be negative"),
        ({"domain.symmetry": "spherical", "domain.y": [0, 1]}, "no other axis"),
        ({"domain.parts.rest": "x < 1"}, "already uses"),
        ({"domain.parts.late": "t > 1"}, "position alone, and uses 't'"),
        ({"boundary.x_mn": "u = 0"}, "Did you mean 'x_min'"),
        ({"domain": {"x": [0, 1]}, "equations": ["u_xx = k"]}, "domain.t is missing"),
        ({"equations": ["u_ttt = u_xx"]}, "above second order"),
        ({"initial.u_t": 0}, "would do nothing"),
        ({"initial.u": "u + 1"}, "uses the field 'u'"),
        ({"parameters.x": 1}, "already names a coordinate"),
        ({"parameters.k": {"randm": "normal"}}, "Did you mean 'random'"),
        ({"parameters.k": {"random": "normal", "of": ["x"]}}, "needs a family of functions"),
        ({"parameters.k": {"random": "uniform", "low": 2, "high": 1}}, "must be above low = 2"),
        ({"parameters.k": {"random": "log_uniform", "low": 0, "high": 1}}, "must be positive"),
        ({"parameters.k": SINES | {"of": ["x", "t"]}}, "of t alone"),
        ({"parameters.k": SINES | {"of": ["y"]}}, "some of the domain's axes"),
        ({"parameters.k": GAUSSIAN | {"smoothness": 0.1}}, "0.5 or more"),
        ({"parameters.k": SINES | {"of": ["t"]}, "initial.u": "k"}, "initial value cannot use"),
        ({"parameters.k": SINES, "equations": ["u_t = k(u)"]}, "called only in an initial"),
        ({"parameters.k": {"unknown": 1}}, r"no \[observations\]"),
        ({"parameters.spare": {"unknown": 1}}, "appears in no equation"),
        ({"parameters.k": {"unknown": 1, "low": 2, "high": 2}}, "must be above low"),
        ({"parameters.k": {"unknown": 1, "low": 2}}, "outside its bounds"),
        ({"parameters.k": {"unknown": 1, "of": ["y"]}}, "up to two of the coordinates"),
        ({"parameters.k": {"file": "a.csv", "values": {}}}, "one or the other"),
        ({"parameters.k.values": 1}, "'k' is not a table"),
        ({"parameters.k": {"values": {"x": ["a"]}}}, "a list of numbers"),
        ({"parameters.k": {"values": {"k": [1, 2]}}}, "must list what"),
        ({"parameters.k": {"values": {"x": [0, 1], "k": [1, 2, 3]}}}, r"has shape \(3,\)"),
        ({"parameters.k": {"values": {"x": [0, 0], "k": [1, 1]}}}, "at least two points"),
        ({"outputs.u_error": "mean(u)"}, "already in use"),
        ({"observations.values": {"x": [0], "t": [0], "k": [1]}}, "observes no field"),
        ({"observations.values": {"x": [0], "u": [1]}}, "has no t"),
        ({"training": {"seconds": 1, "steps": 1}}, "not both"),
        ({"training.cuts": ["u = 0"]}, "coordinates alone"),
        ({"training.tolerance": "v=1"}, "not a field"),
        ({"training.tolerance": "tight"}, "one positive relative error"),
        ({"training.tolerance": "1%, 2%"}, "one positive relative error"),
    ],
)
def test_a_bad_entry_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        Problem(**apply_changes(HEAT, changes))


def test_a_tolerance_may_mix_relative_and_absolute_errors():
    assert read_tolerance("2%, T=0.5", ("T", "c")) == Tolerance(0.02, {"T": 0.5})


def test_an_assignment_is_toml_or_else_an_expression():
    assert read_assignments(["a.b = [1, 2]", "c=x == 1"]) == {"a.b": [1, 2], "c": "x == 1"}
    with pytest.raises(InputError, match="KEY=VALUE"):
        read_assignments(["a"])
