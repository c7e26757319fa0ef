"""Encodings, labels, workbooks and sweeps, and the columns that pass through."""

import csv
import datetime
import zipfile
from pathlib import Path

import numpy as np
import pytest
import xarray
import xlsxwriter
from problems import SQUARE, periodic, walled
from released_runs import RUNS

import kacflow
from kacflow import Hints, InputError, InputWarning
from kacflow.files.formats import read_columns
from kacflow.inputs.reader import SampleReader, open_columns

pytestmark = pytest.mark.filterwarnings("ignore::kacflow.InputWarning")
NUMBER = {"random": "uniform", "low": 0, "high": 9}
GROWTH = periodic("u_t = a", "0", parameters={"a": NUMBER})


@pytest.fixture
def written(tmp_path):
    def write(text, name="a.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write


@pytest.fixture(scope="module")
def one():
    return kacflow.load(RUNS / "1-solution")


def rows_in(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def save_workbook(path, **sheets):
    with xlsxwriter.Workbook(path, {"default_date_format": "yyyy-mm-dd hh:mm"}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for index, row in enumerate(rows):
                sheet.write_row(index + 1, 1, row)
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_utf_8_is_read_as_utf_8(written, encoding):
    table = read_columns(written("κ,Δt\n−1.5,2\n", encoding=encoding), ["κ"])
    assert {name: values.tolist() for name, values in table.arrays.items()} == {
        "κ": [-1.5],
        "Δt": [2],
    }


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_must_be_named(written, command, encoding):
    written(f"x,k ({'K' if 'le' in encoding else '°C'})\n0,1\n1,2\n", "k.csv", encoding)
    text = 'fields=["u"]\nequations=["u_xx = a*k"]\ndomain.x=[0, 1]\nboundary.rest="u = 0"\n'
    text += 'parameters.a={random="uniform", low=1, high=2}\nparameters.k.file="k.csv"  # κ\n'
    written(text, "p.toml")
    status, _, message = command(*(words := ("sample", "p.toml", "-o", "a.npz")))
    assert (status, "k.csv is not UTF-8" in message, "--encoding" in message) == (2, True, True)
    assert command(*words, "--encoding", encoding)[0] == 0
    for key in ("encoding", "parameters.k.encoding"):
        (table,) = kacflow.Problem.load("p.toml", {key: encoding}).tables
        assert table.lookup.values.tolist() == [1, 2]


@pytest.mark.parametrize("name", ["check", "sample", "train", "predict", "simulate", "evaluate"])
def test_each_command_that_reads_a_table_takes_an_encoding(command, name):
    assert "--encoding" in command(name, "--help")[1]


def test_a_problem_file_is_always_utf_8_and_an_encoding_must_exist(written):
    with pytest.raises(InputError, match=r"line 2 has the byte 0xb0.*TOML requires"):
        kacflow.Problem.load(written("\n# °C", "p.toml", "cp1252"))
    with pytest.raises(InputError, match="NO-BREAK SPACE"):
        kacflow.Problem.load(written("fields\u00a0= 1", "p.toml"))
    with pytest.raises(InputError, match="no encoding 'hex'"):
        Hints(encoding="hex")


PASSING = [
    ["", "id", "X (m)", "serial", "U [K]", "u", "taken", "note", "part"],
    ["0", "007", "0.50", "12345678901234567890", "1.10", "3", "2024-03-01 12:00", "±1 °C", "1,5"],
    ["1", "010", "1", "12345678901234567891", "", "NA", "01/02/2024", 'a, "b"\nc', "-"],
]


def test_columns_pass_through_as_they_were(one, tmp_path):
    with (path := tmp_path / "a.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(PASSING)
    result = one.predict(path)
    for suffix in (".csv", ".npz", ".nc", ".pvd"):
        result.save(tmp_path / f"out{suffix}")
    header, *rows = rows_in(tmp_path / "out.csv")
    assert header[:10] == [*PASSING[0][:5], "u_given", *PASSING[0][6:], "u"]
    assert [row[:9] for row in rows] == PASSING[1:]
    np.testing.assert_array_equal(result["u"], one.predict({"x": [0.5, 1]})["u"])
    with xarray.open_dataset(tmp_path / "out.nc") as netcdf:
        for arrays in (np.load(tmp_path / "out.npz"), netcdf):
            assert np.array(arrays["id"]).tolist() == ["007", "010"]
            assert np.array(arrays["serial"]).tolist() == [row[3] for row in PASSING[1:]]
            np.testing.assert_array_equal(arrays["U [K]"], [1.1, np.nan])


def test_a_scaled_column_a_formula_and_decimal_commas_pass_through(one, written, tmp_path):
    path = written("x;note;w\nmm;;kg\n500,0;=1+1;0,250\n")
    result = one.predict(path, hints=Hints(scale={"x": 1e-3}))
    result.save(tmp_path / "out.csv")
    assert [row[:3] for row in rows_in(tmp_path / "out.csv")] == [
        ["x (mm)", "note", "w (kg)"],
        ["500.0", "'=1+1", "0.250"],
    ]
    assert (result["x"].tolist(), result["x_given"].tolist()) == ([0.5], [500])


@pytest.mark.parametrize(
    "labels", [["run 2", "NA", "Müller"], ["007", "7", "07"], [f"{10**19 + n}" for n in (3, 1, 2)]]
)
def test_labels_come_back_as_they_were(written, tmp_path, labels):
    path = written("input,a,remark\n" + "".join(f"{s},{i},ok\n" for i, s in enumerate(labels)))
    solution = kacflow.simulate(GROWTH, path, times=1, at={"x": [0]})
    for suffix in (".csv", ".npz", ".nc"):
        solution.save(tmp_path / f"out{suffix}")
    np.testing.assert_allclose(solution["u"].ravel(), [0, 1, 2], atol=1e-12)
    assert [row[0] for row in rows_in(tmp_path / "out.csv")] == ["input", *labels]
    assert np.load(tmp_path / "out.npz")["input"].tolist() == labels
    with xarray.open_dataset(tmp_path / "out.nc") as netcdf:
        assert netcdf["input"].values.tolist() == labels


def test_solutions_are_paired_with_their_inputs_by_label(written):
    members = SampleReader.from_source(GROWTH, written("input,a\nlow,1\nhigh,2\n"), Hints())
    path = written("input\tt\tx\tu\nhigh\t1\t0\t2\nlow\t1\t0\t1\n", "b.txt")
    solutions = members.match_solutions(open_columns(path, GROWTH, Hints(), ("u",)), Hints())
    assert solutions.read("u").ravel().tolist() == [1, 2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,x\nA,\nB,0.5\n", "line 2: 'x' is missing"),
        ("id,x\nA,0.5\nB,\n", "line 3: 'x' is missing"),
        ("id,x\nA,about 1\nB,0.5\n", "line 2: 'about 1' under 'x'"),
        ("x\n0.5\n<0.1\n", "line 3: '<0.1' under 'x'"),
        ("x,w\n0.5,1\nNA,NA\n1,2\n", "line 3: 'x' is missing"),
        ("id,x\nA,0.25\nB,0.5\nTotal,0.75\n", "line 4: this row has totals"),
        ("w x\n1 0.5\n0.25\n", "line 3: there are fewer cells"),
        ('id,x\n"5 in,0.1\nB,0.2\n"6 in,0.3\n', "line 2: a quote is not closed"),
        ("x;w\n1.000;0,5\n", "line 2: '1.000' under 'x' has a point that may mark thousands"),
    ],
)
def test_no_row_of_points_is_lost_or_misread(one, written, text, message):
    with pytest.raises(InputError, match=message):
        one.predict(written(text))


@pytest.mark.parametrize(
    "text",
    [
        "x,serial\n1,A7\n0.5,12\n",
        "% x  u @ a=2\n1 7\n0.5 8\n",
        "```csv\nid,x\na,1\nb,0.5\n```\n",
        "id,x\n# 1,1\n% 2,0.5\n",
        "id\tx\nday 1\t1\nday 2\t0.5\n",
        "a,b,c,x\np,q,r,1\np,q,r,０．５\n\nEnd of the data\n",
        "x,w\nm,1\n1,2\n# 0.7,3\n0.5,4\n",
    ],
)
def test_every_row_of_points_is_read(one, written, text):
    assert one.predict(written(text))["x"].tolist() == [1, 0.5]


def test_a_reference_with_no_values_is_refused(one, written):
    with pytest.raises(InputError, match="no row with a value of u"):
        kacflow.evaluate(one, written("x,u\n0,\n1,\n"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,k\n0,1\n0.5,NA\n1,2\n", "line 3: 'k' is missing"),
        ("x,k,note\n0,1,a\n,3,b\n1,2,c\n", "line 3: 'x' is missing"),
        ("x,y,k\n0,0,1\n0,1,1\n1,0,\n1,1,1\n", "line 4: 'k' is missing"),
        ("x,y,k\n0,0,1\n0,1,1\n1,1,1\n", "lacks x = 1, y = 0"),
        ("x,k\n0,1\n1,2\n1,3\n", "line 4: this is a second value at x = 1"),
    ],
)
def test_a_fault_in_a_coefficients_table_is_placed(written, text, message):
    with pytest.raises(InputError, match=message):
        walled("laplace(u) = k", "u = 0", domain=SQUARE, parameters={"k": {"file": written(text)}})


def test_properties_that_share_a_table_may_have_different_rows(written):
    entry = {"file": written("x,k,c\n0,1,5\n0.5,,6\n1,2,7\n")}
    with pytest.warns(InputWarning, match="line 3: 'k' is missing"):
        (table,) = walled("u_xx = k", "u = 0", parameters={"k": entry}).tables
    assert table.lookup.values.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("separator", "heading"),
    [
        ("  ", "u (K) @ t={t}, a={a}"),
        ("  ", "u (W/(m*K)) @ 1: a={a} m/s, t={t} s"),
        (",", "u (K) @ t={t}; a={a}"),
        (",", "u @ t={t}, a={a}[m/s]"),
    ],
)
def test_a_comsol_sweep_gives_an_input_for_each_case(written, separator, heading):
    cases = [(a, t) for a in (3, 2) for t in (0, 0.5)]
    rows = [["% x", *(heading.format(a=a, t=t) for a, t in cases)]]
    rows += [[x, *(x + a * t for a, t in cases)] for x in (0, 0.5)]
    path = written("% Model: a.mph\n" + "\n".join(separator.join(map(str, row)) for row in rows))
    members = SampleReader.with_solutions(
        GROWTH, open_columns(path, GROWTH, Hints(), ("u",)), Hints()
    )
    assert members.read()["a"].tolist() == [3, 2]
    assert members.file.read("u").tolist() == [[[0, 0.5], [1.5, 2]], [[0, 0.5], [1, 1.5]]]
    with pytest.raises(InputError, match="another 'a' than the problem's 3"):
        open_columns(path, GROWTH.with_changes({"parameters.a": 3}), Hints(), ("u",))


def test_a_sweep_in_rows_needs_no_labels(written):
    path = written("% a  Time (s)  x  u\n3 1 0 3\n3 1 0.5 3\n2 1 0 2\n2 1 0.5 2\n")
    members = SampleReader.with_solutions(
        GROWTH, open_columns(path, GROWTH, Hints(), ("u",)), Hints()
    )
    assert members.file.read("u")[:, 0, 0].tolist() == members.read()["a"].tolist() == [3, 2]


def test_a_workbook_is_read_from_the_sheet_that_has_the_table(tmp_path):
    noon = datetime.datetime(2024, 3, 1, 12)
    rows = [["Test 4"], ["time", "x", "u"], [noon, 0.1, 1.234], [noon.replace(hour=13), "0.2", 7]]
    path = save_workbook(tmp_path / "a.xlsx", notes=[["By", "me"], ["Version", 2]], data=rows)
    domain = {"x": [0, 1], "t": [0, 3600]}
    (series,) = walled("u_t = u_xx", "u = 0", "0", domain, observations={"file": path}).observations
    found = [series.coordinates["t"], series.coordinates["x"], series.values]
    assert np.array(found).tolist() == [[0, 3600], [0.1, 0.2], [1.234, 7]]


def test_a_doubtful_workbook_is_refused_with_the_cause(tmp_path, written):
    path = save_workbook(tmp_path / "a.xlsx", first=[["x"], [1]], second=[["x"], [2], ["?!"], [3]])
    with pytest.raises(InputError, match=r"first, second\. Name one with --sheet"):
        read_columns(path, "x")
    with pytest.raises(InputError, match=r"sheet second, line 4: '\?!' under 'x'"):
        read_columns(path, "x", Hints(sheet="second")).read_finite("x")
    with pytest.raises(InputError, match="not a readable Excel workbook"):
        read_columns(written("x\n1\n", "b.xlsx"))
    with pytest.raises(InputError, match=r"Save it as \.xlsx"):
        read_columns(written("", "b.xls"))


def test_a_small_workbook_that_unpacks_to_a_huge_one_is_refused(tmp_path, monkeypatch):
    with xlsxwriter.Workbook(path := tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write("A1", 1), sheet.write("NTP1048576", 1)
    with pytest.raises(InputError, match="past the limit"):
        read_columns(path)
    path = save_workbook(tmp_path / "b.xlsx", data=[["x", "note"], *[[1, "a" * 30_000]] * 50])
    monkeypatch.setattr(kacflow.limits, "WORKBOOK_BYTES", 2**20)
    assert sum(member.file_size for member in zipfile.ZipFile(path).infolist()) < 2**17
    with pytest.raises(InputError, match="when it is unpacked"):
        read_columns(path)
