"""Reading the table of a fit, in the forms that `[observations]` takes and a few more."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import kacflow
from kacflow.studies.fit.readings import read_readings

PROBLEM = kacflow.Problem(
    fields=["T"],
    equations=["T_t = k*T_xx"],
    domain={"x": [0, 1], "t": [0, 120]},
    parameters={
        "k": {"random": "uniform", "low": 1, "high": 2},
        "q": {"random": "gaussian", "of": ["t"], "std": 1, "length": 30},
    },
    boundary={"x_min": "dn(T) = q", "x_max": "T = 0"},
    initial={"T": 0},
    outputs={"peak": "maximum(T)", "stored": "integral(T)"},
)
SENSORS = {"a": {"field": "T", "x": 0.2}, "b": {"field": "T", "x": 0.7}}
EXPECTED = [[0.2, 0, 1], [0.2, 60, 2], [0.7, 60, 4]]  # x, t and T


def read(source, noise=None, columns=None, **hints):
    if isinstance(source, str):
        Path("readings.csv").write_text(source, "utf-8")
        source = "readings.csv"
    return read_readings(source, PROBLEM, noise, columns, kacflow.Hints(**hints))


def rows(readings):
    return np.c_[readings.along(("x", "t")), readings.values]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.mark.filterwarnings("ignore::kacflow.InputWarning")
@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("x,t,T\n0.2,0,1\n0.2,60,2\n0.7,0,\n0.7,60,4\n", {}),
        ("input,x,t,T,T_error\n0,0.2,0,1,0\n0,0.2,60,2,0\n0,0.7,60,4,0\n", {}),
        ("t,T(x=0.2),T(x=0.7)\n0,1,\n60,2,4\n", {}),
        ("t;T(x=0,2);T(x=0,7)\n0;1;\n60;2;4\n", {}),
        ("t,T(x = 0.1 + 0.1),T(x=7e-1) [K]\n0,1,\n60,2,4\n", {}),
        ('x,"T(t=0)","T(t=60, x=0.2)",T(x=0.7 t=60)\n0.2,1,2,4\n', {}),
        ("t,T(X=0.2),T（x=0.7）\n0,1,\n60,2,4\n", {}),
        ('t,"at(T, x=0.2)","at(T, x=0.7)"\n0,1,\n60,2,4\n', {}),
        ("Time (min);a;b\n0;1,0;\n1;2,0;4,0\n", {"columns": SENSORS, "scale": {"t": 60}}),
        ("Timestamp,a,b\n2024-03-01 12:00,1,NaN\n2024-03-01 12:01,2,4\n", {"columns": SENSORS}),
        ("x,t,F\n0.2,0,33.8\n0.2,60,35.6\n0.7,60,39.2\n", {"columns": {"F": "1.8*T + 32"}}),
        ("x,t,probe\n0.2,0,1\n0.2,60,2\n0.7,60,4\n", {"names": {"T": "probe"}}),
        ({"x": [0.2, 0.2, 0.7], "t": [0, 60, 60], "T": [1, 2, 4]}, {}),
        (
            pd.DataFrame(
                {"a": [1, 2], "b": [None, 4]}, pd.date_range("2024-03-01", periods=2, freq="min")
            ),
            {"columns": SENSORS},
        ),
    ],
)
def test_every_form_gives_the_same_readings(source, options):
    np.testing.assert_allclose(rows(read(source, **options)), EXPECTED)


@pytest.mark.filterwarnings("error")
def test_a_place_in_a_heading_is_not_taken_for_a_unit():
    assert rows(read("t,T(x=0.2)\n0,1\n")).tolist() == EXPECTED[:1]


def test_a_toml_file_describes_the_sensors_and_is_spared_with_its_table():
    Path("log.csv").write_text("t,a,b\n0,1,\n60,2,4\n")
    Path("rig.toml").write_text(
        '[observations]\nfile = "log.csv"\nnoise = 0.1\n'
        'columns.a = { field = "T", x = 0.2 }\ncolumns.b = { field = "T", x = 0.7, noise = 0.3 }\n'
    )
    readings = read(Path("rig.toml"))
    np.testing.assert_allclose(rows(readings), EXPECTED)
    assert readings.given_noise.tolist() == [0.1, 0.1, 0.3]
    assert [path.name for path in readings.files] == ["rig.toml", "log.csv"]


def test_noise_is_by_quantity_and_is_estimated_together_only_for_one_unit():
    table = "x,t,T,peak,stored\n0.2,60,1,2,3\n"
    np.testing.assert_equal(read(table, {"T": 0.1, "stored": 2}).given_noise, [0.1, np.nan, 2])
    assert read(table).groups.tolist() == [0, 0, 1]


def test_a_column_of_an_input_gives_its_known_values():
    readings = read("t,k,q,peak\n0,1.5,1,0\n60,1.2,,2\n120,1.2,3,\n")
    assert readings.values.tolist() == [0, 2]
    assert readings.along(readings.settings).tolist() == [[1.5], [1.2]]
    assert {n: v.tolist() for n, v in readings.histories.items()} == {"t": [0, 120], "q": [1, 3]}


@pytest.mark.parametrize(
    ("source", "noise", "message"),
    [
        ("x,t,Temp\n0.2,0,1\n", None, "'Temp' .* matches nothing.* under --columns"),
        ("t,T\n0,1\n", None, "has no x.* under --columns"),
        ("x,t,T_x\n0.2,0,1\n", None, r"add it to \[outputs\]"),
        ("t,T(x=0.5 cm)\n0,1\n", None, "0.5 cm"),
        ("t;T(x=1,000)\n0;1\n", None, "1,000"),
        ("t,q\n0,1\n120,1\n", None, "has no readings of T"),
        ("x,t,T\n0.2,0,1\n", -1, "above 0"),
        ("x,t,T\n0.2,0,1\n", {"peak": 1}, "A noise is given for 'peak'"),
        ([1, 2], None, "a DataFrame, or arrays by name"),
    ],
)
def test_what_cannot_be_used_is_refused_with_its_cause(source, noise, message):
    with pytest.raises(kacflow.InputError, match=message):
        read(source, noise)
