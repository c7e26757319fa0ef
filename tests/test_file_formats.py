"""The table of formats, and what the readers refuse."""

import numpy as np
import pytest

from kacflow import Hints, InputError
from kacflow.files import formats
from kacflow.files.arrays import real_array
from kacflow.files.columns import Columns, match_name
from kacflow.files.labelled import LabelledArrays
from kacflow.files.tables.pivot import pivot_table
from kacflow.files.text import read_text

X = np.array([0.0, 0.25, 1.0])
U = np.arange(6.0).reshape(2, 3) / 8


def result(rows=slice(None)):
    return LabelledArrays({"x": (("x",), X), "u": (("input", "x"), U[rows])})


def test_a_new_format_needs_only_its_line_in_the_table(tmp_path, monkeypatch):
    def read(path, expected, hints):
        return Columns(str(path), {"u": np.fromfile(path)})

    def write(job):
        job.temp_path.write_bytes(b"".join(batch["u"].tobytes() for _, batch in job.batches()))

    with pytest.raises(InputError, match=r"one of \*.npz, \*.csv, \*.nc, \*.vtu, \*.pvd\.$"):
        result().save(tmp_path / "a.RAW")
    monkeypatch.setitem(formats.FORMATS, (".raw",), formats.Format(read, write))
    result().save(tmp_path / "a.RAW")
    np.testing.assert_array_equal(formats.read_columns(tmp_path / "a.RAW").arrays["u"], U.ravel())


@pytest.mark.parametrize("suffix", [".npz", ".csv", ".nc"])
def test_batches_are_read_back_in_order(tmp_path, suffix):
    formats.write(path := tmp_path / f"a{suffix}", [result(slice(1)), result(slice(1, 2))], 2)
    np.testing.assert_array_equal(formats.read_columns(path).read_finite("u").ravel(), U.ravel())


@pytest.mark.parametrize(
    ("name", "message"),
    [("a.xls", "Save it as .xlsx"), ("a.npz", "Cannot read"), ("a.txt", "Cannot read")],
)
def test_a_file_that_cannot_be_opened_is_explained(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        formats.read_columns(tmp_path / name)


def test_text_is_read_up_to_its_limit_and_no_further(tmp_path):
    (path := tmp_path / "a.txt").write_bytes(b"a\r\nb")
    assert read_text(path, 4) == "a\nb"
    with pytest.raises(InputError, match="past the limit"):
        read_text(path, 3)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"centring": "cell"}, "Did you mean 'cells'"),
        ({"axes": "N,x,x"}, "once each"),
        ({"scale": {"t": 0}}, "other than 0"),
        ({"time_origin": "noon"}, "must read as in"),
    ],
)
def test_bad_hints_are_refused(keys, message):
    with pytest.raises(InputError, match=message):
        Hints(**keys)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([[1], [1, 2]], "not a rectangular"),
        ([1j], "holds complex128"),
        ([], "is empty"),
        ([[0, 0], [0, np.inf]], r"an infinite value at index \[11, 1\]\.$"),
        (np.nan, "has NaN. That is a gap"),
    ],
)
def test_arrays_that_are_not_finite_and_real_are_refused(values, message):
    with pytest.raises(InputError, match=message):
        real_array(values, "u", 10)


def test_a_name_that_two_headings_could_mean_is_refused():
    assert match_name("t", ["T (K)", "t (s)"]) == "t (s)"
    with pytest.raises(InputError, match="Rename one"):
        match_name("t", ["t (min)", "t (s)"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("input,u\na,1\n", "no column 'x'"),
        ("input,x,u\na,0,1\n,1,2\n", "line 3: 'input' is missing"),
        ("x,u\n0,1\n0,2\n", "a different 'u' at the same point"),
        ("input,x,u\na,0,1\na,1,2\nb,0,3\n", "input 'b', from line 4, has 1 of 2 rows"),
        ("x,u,u\n0,1,2\n", "two columns named 'u'"),
    ],
)
def test_rows_that_fill_no_array_are_refused(tmp_path, text, message):
    (path := tmp_path / "a.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        pivot_table(formats.read_columns(path, ["input", "x", "u"]), {"u": ("x",)})


def test_shuffled_rows_pivot_to_the_array_that_they_came_from(tmp_path):
    random = np.random.default_rng(0)
    values = random.integers(100, size=(2, 3, 4))
    rows = [f"{n},{t},{x},{values[n, t, x]}" for n, t, x in np.ndindex(values.shape)]
    (path := tmp_path / "a.csv").write_text("\n".join(["input,t,x,u", *random.permutation(rows)]))
    _, variables, _ = pivot_table(formats.read_columns(path), {"u": ("t", "x")})
    assert variables["u"][1] == ("N", "t", "x")
    np.testing.assert_array_equal(variables["u"][0], values)
