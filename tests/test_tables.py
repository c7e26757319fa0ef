import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import walled

import kacflow
from kacflow import Hints, InputError
from kacflow.files.tables.table import append_rows, read_table

CELLS = st.floats(-1e6, 1e6).map(lambda value: round(value, 4)) | st.just(np.nan)


@settings(max_examples=40)
@given(
    rows=st.lists(st.tuples(CELLS, CELLS), min_size=2, max_size=8),
    style=st.sampled_from([(",", "."), (";", ","), (";", "."), ("\t", ","), ("|", ".")]),
    title=st.sampled_from([[], ["Test 14, logger export", ""], ["Rate;10;Hz"]]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    ending=st.sampled_from(["\n", "\r\n"]),
)
def test_a_table_reads_the_same_however_it_was_saved(
    tmp_path_factory, rows, style, title, encoding, ending
):
    separator, mark = style
    values = np.c_[np.arange(len(rows)) / 4, rows]
    body = [
        separator.join("" if np.isnan(v) else f"{v:.4f}".replace(".", mark) for v in row)
        for row in values
    ]
    path = tmp_path_factory.getbasetemp() / "table.csv"
    header = separator.join(["Time (s)", "TC1 [°C]", "tc2"])
    path.write_bytes(ending.join([*title, header, *body, ""]).encode(encoding))
    hints = Hints(encoding=None if "8" in encoding else encoding)
    table = read_table(path, names := ["time", "TC1", "TC2"], hints)
    np.testing.assert_array_equal(
        np.transpose([table.read_with_nan(table.find(n)) for n in names]), values
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x;u\n1;1,250\n2;2,500", "thousands or decimals"),
        ("x,u\n0,5,1,5\n1,5,2,5", "more cells than in the header"),
        ("x,u\n1,2\n2,OVER", "line 3: 'OVER' under 'u'"),
        ("x,u,u\n1,2,3", "two columns named 'u'"),
        ("x,u\n", "no rows of numbers"),
    ],
)
def test_a_doubtful_table_is_refused_with_the_cause(tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_table(tmp_path / "t.csv", "xu").read_with_nan("u")


def test_text_that_looks_like_a_formula_is_written_as_text(tmp_path):
    append_rows(tmp_path / "t.csv", {"=A1": np.array(["@cmd", "-2"], object)})
    assert (tmp_path / "t.csv").read_text().split() == ["'=A1", "'@cmd", "-2"]


def solved(problem, x):
    return kacflow.simulate(problem, at={"x": x})["u"][0]


def test_a_conductivity_tabulated_in_the_field_gives_kirchhoffs_answer():
    table = {"values": {"u": [2, 0, 1], "k": [3, 1, 2]}}
    problem = walled("div(k*grad(u)) = 0", "u = 2*x", parameters={"k": table})
    x = np.linspace(0, 1, 9)
    np.testing.assert_allclose(solved(problem, x), np.sqrt(1 + 8 * x) - 1, atol=1e-4)
    with pytest.raises(InputError, match="tabulated for u from 0 to 2, and is needed from 0 to 3"):
        solved(problem.with_changes({"boundary.rest": "u = 3*x"}), x)


def test_a_stepwise_table_keeps_the_flux_continuous():
    table = {"values": {"x": [0, 0.3, 1], "k": [1, 7, 7]}, "interpolate": "previous"}
    problem = walled("div(k*grad(u)) = 0", "u = x", parameters={"k": table})
    np.testing.assert_allclose(solved(problem, [0.3, 0.65]), [0.75, 0.875], atol=1e-10)


@pytest.mark.parametrize(("kind", "slope"), [("linear", 2), ("cubic", 4)])
def test_interpolation_has_its_order(kind, slope):
    def error(count):
        x = np.linspace(0, 1, count + 1)
        f = {"values": {"x": x, "y": x, "f": np.outer(np.exp(x), np.cos(x))}, "interpolate": kind}
        (table,) = walled(
            "laplace(u) = f", "u = 0", domain={"x": [0, 1], "y": [0, 1]}, parameters={"f": f}
        ).tables
        a, b = np.random.default_rng(0).uniform(0.25, 0.75, (2, 4000))
        return np.abs(table.lookup([a, b], (0, 0)) - np.exp(a) * np.cos(b)).mean()

    assert np.log2(error(24) / error(48)) == pytest.approx(slope, abs=0.1)


def test_a_table_that_falls_short_of_the_domain_is_refused():
    with pytest.raises(InputError, match="Extend the table"):
        walled(
            "u_xx = f", "u = 0", parameters={"f": {"values": {"x": [0, 0.3, 0.6], "f": [1, 2, 3]}}}
        )


def test_a_polygon_comes_from_a_table_with_or_without_a_header(tmp_path):
    for text in ("0 0\n2 0\n0 1.5", "Y;X\n0;0\n0;2\n1,5;0"):
        (tmp_path / "p.txt").write_text(text)
        domain = {"outline": {"polygon": str(tmp_path / "p.txt")}}
        assert walled("laplace(u) = 1", "u = 0", domain=domain).domain.lengths == (2, 1.5)
