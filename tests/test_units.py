"""The units that files state, the factors that users give, and timestamps."""

import dataclasses
import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray
from problems import even, periodic, walled
from released_runs import RUNS

import kacflow
from kacflow import Hints, InputError, InputWarning
from kacflow.inputs.reader import SampleReader, open_columns
from kacflow.runs import checkpoint, folder

pytestmark = pytest.mark.filterwarnings("ignore::kacflow.InputWarning")
HISTORY = {"random": "gaussian", "std": 1, "length": 1000, "of": ["t"]}
HEATED = periodic("u_t = q", "0", horizon=7200, parameters={"q": HISTORY})


@pytest.fixture(autouse=True)
def in_an_empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def observed(text, keys=(), **entry):
    Path("seen.csv").write_text(text, "utf-8")
    domain, entry = {"x": [0, 1], "t": [0, 7200]}, {"file": "seen.csv"} | entry
    return walled("u_t = u_xx", "u = 0", "0", domain, observations=entry, **dict(keys))


def times_of(problem):
    return problem.observations[0].coordinates["t"].tolist()


@pytest.mark.parametrize(
    ("text", "unit"),
    [
        ("t (min),x,u\n0,0.5,1\n120,0.5,2", "t in min"),
        ("t,x,u\nh,,\n0,0.5,1\n2,0.5,2", "t in h"),
        ("t [ms],x,u\n0,0.5,1\n7.2e6,0.5,2", "t in ms"),
        ("% Length unit: mm\n% x  u @ t=60\n250 1\n500 2", "x in mm"),
        ("% Length unit,mm\n% x,u @ t=60\n250,1\n500,2", "x in mm"),
    ],
)
def test_a_range_that_does_not_fit_is_refused_with_its_unit(text, unit):
    with pytest.raises(InputError, match=rf"gives {unit}, .*observations\.scale\.{unit[0]} ="):
        observed(text)


def test_a_factor_brings_a_file_to_the_problems_units():
    text = "t (min),x (mm),probe (mK)\n0,500,1000\n120,250,2000"
    scale = {"t": 60, "x": "1/1000", "u": 1e-3}
    (series,) = observed(text, scale=scale, columns={"probe": "u"}).observations
    found = [series.coordinates["t"], series.coordinates["x"], series.values]
    assert np.array(found).tolist() == [[0, 7200], [0.5, 0.25], [1, 2]]
    with pytest.raises(InputError, match="names 'tt', which is not read"):
        observed(text, scale={"tt": 60}, columns={"probe": "u"})


def test_a_table_in_millimetres_is_not_used_for_its_first_millimetre():
    Path("k.csv").write_text("x (mm),k\n0,1\n1000,2\n")
    with pytest.raises(InputError, match="gives x in mm, from 0 to 1000"):
        walled("u_xx = k", "u = 0", parameters={"k": {"file": "k.csv"}})
    entry = {"file": "k.csv", "scale": {"x": 1e-3}}
    (table,) = walled("u_xx = k", "u = 0", parameters={"k": entry}).tables
    assert table.lookup.coordinates["x"].tolist() == [0, 1]


def test_what_was_assumed_is_said_once(command):
    with pytest.warns(InputWarning, match="t in min, u in °C. The problem is taken to use"):
        assert times_of(observed("t (min),x,u (°C)\n0,0.5,1\n7000,0.5,2")) == [0, 7000]
    Path("at.csv").write_text("x (cm)\n0.5\n")
    status, _, message = command("predict", RUNS / "1-solution", "at.csv", "-o", "out.csv")
    assert (status, message.count("x in cm")) == (0, 1)


def test_the_command_line_gives_each_file_its_factor(command):
    np.savez("in.npz", x=even(16), u=np.zeros(16))
    Path("at.csv").write_text("x (mm)\n250\n")
    words = ("predict", RUNS / "1-operator", "in.npz", "--at", "at.csv", "--no-fallback")
    words += ("-o", "out.npz", "--times", 1)
    assert "gives x in mm" in command(*words)[2]
    assert command(*words, "--at-scale", "x=1/1000")[0] == 0
    assert np.load("out.npz")["x"].tolist() == [0.25]
    np.savez("in.npz", x=100 * even(16), u=np.zeros(16))
    assert "would apply to both" in command(*words, "--scale", "x=0.01")[2]
    assert command(*words, "--scale", "x=0.01", "--at-scale", "x=1e-3")[0] == 0


def test_hours_since_a_date():
    def times(hours, unit, **hints):
        line = ("time", hours, {"units": unit})
        xarray.Dataset({"q": ("time", [1.0, 2, 3])}, {"time": line}).to_netcdf("q.nc")
        return SampleReader.from_source(HEATED, "q.nc", Hints(**hints)).read()["t"].tolist()

    with pytest.raises(InputError, match=r"t in hours since 2024-03-01, .*--scale t="):
        times([0, 1, 2], "hours since 2024-03-01")
    assert times([0, 1, 2], "hours since 2024-03-01", scale={"t": 3600}) == [0, 3600, 7200]
    late = [1088472, 1088473, 1088474], "hours since 1900-01-01 00:00:00.0"
    with pytest.raises(InputError, match="--time-origin"):
        times(*late)
    assert times(*late, scale={"t": 3600}, time_origin="2024-03-04") == [0, 3600, 7200]


@pytest.mark.parametrize(
    ("header", "stamps"),
    [
        ("t", ["2024-03-01T23:30:00", "2024-03-02 00:30"]),
        ("Timestamp", ["2024-03-31T01:30:00+01:00", "2024-03-31T03:30:00+02:00"]),
        ("time", ["31/01/2024 23:30", "01/02/2024 00:30"]),
        ("time", ["1/31/2024 11:30 PM", "2/1/2024 12:30 AM"]),
        ("time", ["01.02.2024 23:30:00", "02.02.2024 00:30:00"]),
        ("time", ["1 Feb 2024 23:30", "2 Feb 2024 00:30"]),
        ("Date,Time", ["2024/03/01,23:30:00", "2024/03/02,00:30:00"]),
        ("time", ["0:00:00", "1:00:00"]),
    ],
)
def test_timestamps_count_seconds_from_the_earliest(header, stamps):
    text = f"{header},x,u\n" + "".join(f"{stamp},0.5,1\n" for stamp in stamps[::-1])
    assert times_of(observed(text)) == [3600, 0]


@pytest.mark.parametrize(
    ("stamps", "message"),
    [
        (["01/02/2024 12:00", "01/02/2024 13:00"], "line 2: .* day or its month first"),
        (["2024-03-01 12:00Z", "2024-03-01 13:00"], "line 3: .* not written like the first"),
        (["2024-02-28", "2024-02-30"], "line 3: .* not a date and time that exists"),
        (["2024-02-28", "soon"], "line 3: 'soon'"),
        (["12:00:00", "13:00:00"], "may be a time of day"),
        (["45360.5", "45360.6"], "code for a date"),
        (["2024-03-01", "2024-03-02"], "t in seconds since 2024-03-01"),
    ],
)
def test_doubtful_timestamps_are_refused(stamps, message):
    with pytest.raises(InputError, match=message):
        observed("timestamp,x,u\n" + "".join(f"{stamp},0.5,1\n" for stamp in stamps))


def test_a_problems_files_share_one_time_origin():
    Path("a.csv").write_text("time,a\n2024-02-01 11:00,1\n2024-02-01 14:00,2\n")
    text, keys = "t,x,u\n2024-02-01 12:00,0.5,1\n", {"parameters": {"a": {"file": "a.csv"}}}
    with pytest.raises(InputError, match="Say which date and time is t = 0"):
        observed(text, keys)
    keys["time_origin"] = "2024-02-01T11:30"
    assert times_of(observed(text.replace("2024-02-01", "01/02/2024"), keys)) == [1800]


def test_each_input_starts_at_its_own_first_timestamp():
    rows = [f"day {d},2024-03-0{d} 1{h}:00,{d + h}\n" for d in (1, 2) for h in range(3)]
    Path("q.csv").write_text("input,time,q\n" + "".join(rows))
    arrays = SampleReader.from_source(HEATED, "q.csv", Hints()).read()
    assert (arrays["t"].tolist(), arrays["q"].tolist()) == ([0, 3600, 7200], [[1, 2, 3], [2, 3, 4]])


def test_own_solutions_take_a_factor_and_an_encoding():
    Path("q.csv").write_text("t (h),q (°C)\n0,1\n2,3\n", "cp1252")
    entry = {"file": "q.csv", "encoding": "cp1252", "scale": {"t": 3600}}
    problem = HEATED.with_changes({"training.inputs": entry})
    members = SampleReader.from_source(problem, problem.folder / problem.settings.inputs, Hints())
    assert members.read()["t"].tolist() == [0, 7200]


def test_a_run_keeps_the_numbers_and_the_time_origin():
    Path("k.csv").write_text("x (µm),k\n0,1\n1e6,2\n", "cp1252")
    keys = {"parameters": {"k": {"file": "k.csv", "encoding": "cp1252", "scale": {"x": 1e-6}}}}
    text = "timestamp,x (mm),u\n2024-03-01 12:00,500,1\n2024-03-01 13:00,250,2\n"
    problem = observed(text, keys, scale={"x": 1e-3, "t": 2})
    problem = problem.with_changes({"equations": ["u_t = k*u_xx"]})
    run = dataclasses.replace(folder.load(RUNS / "1-solution"), problem=problem)
    kacflow.OneSolution(run).save("saved")
    Path("k.csv").unlink(), Path("seen.csv").unlink()
    again = kacflow.load(shutil.move("saved", "moved")).problem
    assert times_of(again) == [0, 7200]
    assert again.observations[0].coordinates["x"].tolist() == [0.5, 0.25]
    assert again.tables[0].lookup.coordinates["x"].tolist() == [0, 1]
    assert checkpoint.fingerprint(again) == checkpoint.fingerprint(problem)
    Path("later.csv").write_text("time,x\n2024-03-01 12:30,0.5\n")
    assert open_columns("later.csv", again, Hints(), ("x", "t"), "points").read_finite(
        "t"
    ).tolist() == [1800]
