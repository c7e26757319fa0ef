"""The layouts that users bring, and the formats that they take away."""

import struct
import zipfile
from xml.etree import ElementTree

import h5py
import meshio
import numpy as np
import pytest
import scipy.io
import xarray
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import SQUARE, even, periodic, walled

import kacflow
from kacflow import Hints, InputError
from kacflow.files.formats import read_columns, write
from kacflow.files.labelled import LabelledArrays
from kacflow.inputs.reader import SampleReader, open_columns
from kacflow.numerics import statistics

ROUGH = {"random": "gaussian", "std": 1, "length": 0.2}
LINE = periodic("u_t = u_xx", ROUGH)
PLANE = periodic("u_t = laplace(u)", ROUGH, "xy")
X, Y, T = even(6), even(4), np.linspace(0, 1, 5)
U = np.random.default_rng(0).random((3, 5, 6, 4))  # N, t, x, y


def save_hdf5(path, arrays, matlab=False):
    with h5py.File(path, "w", userblock_size=512 * matlab) as file:
        for name, values in arrays.items():
            file[name] = values.T if matlab else values
    if matlab:
        with path.open("r+b") as stream:
            stream.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


def save_netcdf(path, engine):
    values = {"U": (("run", "time", "y", "x"), U.swapaxes(2, 3))}
    packing = {"U": {"dtype": "int32", "scale_factor": 1e-9, "_FillValue": -1}}
    xarray.Dataset(values, {"x": X, "y": Y, "time": T}).to_netcdf(
        path, engine=engine, encoding=packing
    )


def save_with_a_level(path, engine):
    values = {"u": (("run", "time", "z", "y", "x"), U.mT[:, :1, None]), "flag": ("run", [1, 2, 3])}
    dataset = xarray.Dataset(values, {"x": X, "y": Y, "z": [2.0]})
    small = {"flag": {"dtype": "int16"}}
    dataset.to_netcdf(path, engine=engine, unlimited_dims=["run"], encoding=small)


def save_cdf5(path, arrays):
    """Vectors of doubles along x, with no attributes."""

    def named(name):
        return struct.pack(">q4s", len(name), name.encode())

    absent, start = bytes(12), 68 + 60 * len(arrays)
    header = b"CDF\x05" + struct.pack(">qiq", 0, 10, 1) + named("x") + struct.pack(">q", len(X))
    header += absent + struct.pack(">iq", 11, len(arrays))
    for index, name in enumerate(arrays):
        header += named(name) + struct.pack(">qq", 1, 0) + absent
        header += struct.pack(">iqq", 6, X.nbytes, start + index * X.nbytes)
    path.write_bytes(header + np.array(list(arrays.values()), ">f8").tobytes())


FLOW = {"a": U[:, 0], "w": np.moveaxis(U[:, 1:], 1, -1)}
FLOW_HINTS = Hints({"u": "a"}, "N,x,y,t", "nodes")


@pytest.mark.parametrize(
    ("name", "save", "hints"),
    [
        ("a.npy", lambda p: np.save(p, np.asfortranarray(U[:, 0])), Hints(centring="nodes")),
        ("a.npz", lambda p: np.savez_compressed(p, X=X, Y=Y, U=U[:, 0]), Hints()),
        ("a.mat", lambda p: scipy.io.savemat(p, FLOW), FLOW_HINTS),
        ("b.mat", lambda p: save_hdf5(p, FLOW, matlab=True), FLOW_HINTS),
        (
            "c.mat",
            lambda p: scipy.io.savemat(p, {"x": X, "y": Y[:, None], "u": U[:, 0].T}),
            Hints(),
        ),
        (
            "a.hdf5",
            lambda p: save_hdf5(
                p,
                {
                    "tensor": U,
                    "x-coordinate": X,
                    "y-coordinate": Y,
                    "t-coordinate": np.append(T, 1.25),
                },
            ),
            Hints(),
        ),
        ("a.nc", lambda p: save_netcdf(p, "scipy"), Hints()),
        ("b.nc", lambda p: save_netcdf(p, "h5netcdf"), Hints()),
        ("packed.h5", lambda p: save_netcdf(p, "h5netcdf"), Hints()),
        ("classic.h5", lambda p: save_netcdf(p, "scipy"), Hints()),
        ("level.nc", lambda p: save_with_a_level(p, "h5netcdf"), Hints()),
        ("records.nc", lambda p: save_with_a_level(p, "scipy"), Hints()),
        ("channel.h5", lambda p: save_hdf5(p, {"x": X, "y": Y, "u": U[:, 0, ..., None]}), Hints()),
    ],
)
def test_each_layout_gives_the_same_inputs(tmp_path, name, save, hints):
    save(tmp_path / name)
    members = SampleReader.from_source(PLANE, tmp_path / name, hints)
    assert members.count == 3
    for rows in (slice(0, 1), slice(1, 3)):
        arrays = members.read(rows)
        np.testing.assert_allclose(arrays["u"], U[rows, 0], atol=1e-9)
        np.testing.assert_allclose(np.r_[arrays["x"], arrays["y"]], np.r_[X, Y])


def test_an_order_or_a_centring_is_never_guessed(tmp_path):
    scipy.io.savemat(path := tmp_path / "a.mat", {"u": U[:, 0, :4]})
    with pytest.raises(InputError, match=r"more than one order.*--axes"):
        SampleReader.from_source(PLANE, path, Hints(centring="cells"))
    with pytest.raises(InputError, match="--centring nodes, or --centring cells"):
        SampleReader.from_source(PLANE, path, Hints(axes="N,y,x"))
    arrays = SampleReader.from_source(PLANE, path, Hints(axes="N,y,x", centring="cells")).read()
    np.testing.assert_array_equal(arrays["u"], U[:, 0, :4].mT)
    np.testing.assert_allclose(arrays["x"], [0.125, 0.375, 0.625, 0.875])


def test_cdf5_is_read_unless_it_is_cut_short(tmp_path):
    save_cdf5(path := tmp_path / "a.nc", {"x": X, "u": X**2})
    np.testing.assert_array_equal(SampleReader.from_source(LINE, path, Hints()).read()["u"], [X**2])
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(InputError, match="cut short within 'u'"):
        read_columns(path)


@pytest.mark.parametrize("engine", ["scipy", "h5netcdf"])
@pytest.mark.parametrize(
    ("mark", "attributes"),
    [
        (np.float32(9.96921e36), {}),
        (np.float64(9.969209968386869e36), {}),
        (np.int16(-32767), {"scale_factor": 0.5}),
        (np.float32(-99.9), {"missing_value": -99.9}),
        (np.float32(500), {"valid_range": [0.0, 100.0]}),
    ],
)
def test_a_value_that_netcdf_marks_as_missing_is_not_data(tmp_path, engine, mark, attributes):
    values = np.array([1, 1, mark, 1, 1, 1], mark.dtype)
    xarray.Dataset({"u": ("x", values, attributes)}, {"x": X}).to_netcdf(
        path := tmp_path / "a.nc", engine=engine, encoding={"u": {"_FillValue": None}}
    )
    with pytest.raises(InputError, match=r"NaN at index \[2\].*fill value"):
        SampleReader.from_source(LINE, path, Hints()).read()


def test_a_single_time_is_no_axis_of_a_tabulated_value(tmp_path):
    x = np.linspace(0, 1, 3)
    values = {"k": (("t", "y", "x"), (x + 2 * x[:, None])[None])}
    xarray.Dataset(values, {"x": x, "y": x, "t": [0.0]}).to_netcdf(tmp_path / "k.nc")
    entry = {"k": {"file": tmp_path / "k.nc"}}
    (table,) = walled("u_t = laplace(u) + k", "u = 0", "0", SQUARE, parameters=entry).tables
    np.testing.assert_array_equal(table.lookup.values, x[:, None] + 2 * x)


@pytest.mark.filterwarnings("ignore::kacflow.InputWarning")
def test_comsol_text_with_a_column_for_each_time(tmp_path):
    points = np.random.default_rng(0).random((7, 2))
    header = "% Model: a.mph\n% Nodes: 7\n% X   Y   u (K) @ t=0   u (K) @ t=0.5"
    np.savetxt(
        path := tmp_path / "a.txt",
        np.c_[points, points.sum(1), points[:, 0]],
        header=header,
        comments="",
    )
    members = SampleReader.with_solutions(
        PLANE, open_columns(path, PLANE, Hints(), ("u",)), Hints()
    )
    np.testing.assert_allclose(members.points.to_array(), points)
    np.testing.assert_allclose(members.file.read("u")[0], [points.sum(1), points[:, 0]])
    np.testing.assert_allclose(members.read()["u"][0], points.sum(1))


def test_tabulated_values_and_observations_come_in_any_layout(tmp_path):
    x, y = np.linspace(0, 1, 3), np.linspace(0, 1, 3)
    values = {"k": (("y", "x"), 1 + x + 2 * y[:, None])}
    xarray.Dataset(values, {"x": x, "y": y}).to_netcdf(tmp_path / "k.nc")
    scipy.io.savemat(tmp_path / "k.mat", {"x": x, "y": y, "k": values["k"][1]})
    for entry in ({"file": tmp_path / "k.nc"}, {"file": tmp_path / "k.mat", "of": ["y", "x"]}):
        problem = walled("laplace(u) = k", "u = 0", domain=SQUARE, parameters={"k": entry})
        (table,) = problem.tables
        assert float(
            table.subs({s: {"x": 0.25, "y": 0.5}[s.name] for s in table.args})
        ) == pytest.approx(2.25)
    with pytest.raises(InputError, match="must list the axes"):
        walled(
            "laplace(u) = k", "u = 0", domain=SQUARE, parameters={"k": {"file": tmp_path / "k.mat"}}
        )
    scipy.io.savemat(tmp_path / "u.mat", {"x": X, "t": T, "u": X[:, None] + 10 * T})
    (series,) = walled(
        "u_t = u_xx", "u = 0", "0", observations={"file": tmp_path / "u.mat"}
    ).observations
    np.testing.assert_allclose(
        series.values, series.coordinates["x"] + 10 * series.coordinates["t"]
    )


def labelled(rows):
    lines = {"t": (("t",), T), "x": (("x",), X), "y": (("y",), Y)}
    return LabelledArrays(
        lines | {"u": (("input", *"txy"), U[rows]), "trusted": (("input",), U[rows, 0, 0, 0] > 0.5)}
    )


@pytest.mark.parametrize("suffix", [".npz", ".csv", ".nc"])
def test_what_is_written_in_parts_reads_back_whole(tmp_path, suffix):
    write(path := tmp_path / f"out{suffix}", [labelled(slice(2)), labelled(slice(2, 3))], 3)
    members = SampleReader.with_solutions(
        PLANE, open_columns(path, PLANE, Hints(), ("u",)), Hints()
    )
    np.testing.assert_array_equal(members.file.read("u"), U)
    np.testing.assert_array_equal(members.file.coordinates["t"], T)


def test_a_vtk_series_has_a_file_for_each_frame_and_replaces_the_last(tmp_path):
    for rows in (slice(3), slice(1, 3)):
        labelled(rows).save(tmp_path / "out.pvd")
    entries = list(ElementTree.parse(tmp_path / "out.pvd").iter("DataSet"))
    assert len(entries) == len(list((tmp_path / "out-vtk").iterdir())) == 10
    mesh = meshio.read(tmp_path / entries[-1].get("file"))
    assert (entries[-1].get("timestep"), len(mesh.cells_dict["quad"])) == ("1.0", 15)
    np.testing.assert_array_equal(mesh.point_data["u"], U[2, -1].ravel())
    np.testing.assert_allclose(mesh.points[:4, 1], Y)


@pytest.mark.parametrize("axes", ["xy", "xyz"])
@pytest.mark.parametrize("line", [[2.0, 1, 0], [1.0, 0, 2]])
def test_vtk_cells_are_the_right_way_out_along_any_order_of_points(tmp_path, axes, line):
    lines = {axis: ((axis,), np.array(line if axis == "y" else [0.0, 1])) for axis in axes}
    table = LabelledArrays(lines)
    LabelledArrays(lines | {"u": (tuple(axes), table.broadcast("y"))}).save(tmp_path / "out.pvd")
    mesh = meshio.read(next((tmp_path / "out-vtk").iterdir()))
    corners = mesh.points[mesh.cells[0].data][..., : len(axes)]
    edges = corners[:, [1, 3, 4][: len(axes)]] - corners[:, :1]
    np.testing.assert_allclose(np.linalg.det(edges), [1, 1])
    np.testing.assert_array_equal(mesh.point_data["u"], mesh.points[:, 1])


def test_a_small_file_that_declares_a_huge_array_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive, archive.open("u.npy", "w") as member:
        np.lib.format.write_array_header_1_0(
            member, {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**6)}
        )
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("u", (10**7, 6), "f8", chunks=True)
        file["x"] = X
    for name in ("a.npz", "a.h5"):
        with pytest.raises(InputError, match="limit of"):
            SampleReader.from_source(LINE, tmp_path / name, Hints()).read()


def test_data_kept_in_another_file_are_refused(tmp_path):
    (tmp_path / "other").write_bytes(bytes(80))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("u", (10,), "f8", external=[(tmp_path / "other", 0, 80)])
    with pytest.raises(InputError, match="kept in another file"):
        read_columns(tmp_path / "a.h5")


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".mat", ".h5", ".nc"])
def test_a_broken_file_is_refused(tmp_path, suffix):
    (path := tmp_path / f"a{suffix}").write_text("x,u\n1,2\n" * 40)
    with pytest.raises(InputError, match="not a readable"):
        read_columns(path)


@settings(max_examples=15)
@given(count=st.integers(2, 5000), size=st.integers(1, 700))
def test_statistics_in_batches_match_numpy(count, size):
    rows = 300 + np.random.default_rng(count).exponential(size=(count, 3))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(statistics, "_VALUES_PER_LEVEL", 0)
        tally = statistics.StreamingStatistics(rows[0])
    for first in range(0, count, size):
        tally.add(rows[first : first + size])
    np.testing.assert_allclose([tally.mean(), tally.std()], [rows.mean(0), rows.std(0, ddof=1)])
    ranks = np.mean(rows <= tally.quantiles()[:, None] + 1e-6, axis=1)
    assert np.abs(ranks.T - statistics.QUANTILES).max() <= 0.015 + 1 / count


def test_sample_writes_a_table_that_simulate_reads(command):
    assert command("sample", "diffusion", "-n", 2, "-o", "in.csv")[0] == 0
    assert command("simulate", "diffusion", "in.csv", "-o", "out.nc", "--times", 1)[0] == 0
    expected = kacflow.simulate("diffusion", kacflow.sample("diffusion", 2), times=1)
    with xarray.open_dataset("out.nc") as written:
        assert written["u"].dims == ("input", "t", "x")
        np.testing.assert_allclose(written["u"], expected["u"], atol=1e-12)


def test_frames_are_not_taken_for_inputs_nor_any_array_for_the_field(tmp_path):
    scipy.io.savemat(path := tmp_path / "a.mat", {"x": X, "t": T, "usol": U[0, :, :, 0].T})
    np.testing.assert_array_equal(
        SampleReader.from_source(LINE, path, Hints()).read()["u"], U[:1, 0, :, 0]
    )
    scipy.io.savemat(path, {"x": X, "humidity": U[:, 0, :, 0]})
    with pytest.raises(InputError, match="--name"):
        SampleReader.from_source(LINE, path, Hints())
    save_netcdf(path := tmp_path / "a.nc", "scipy")
    with pytest.raises(InputError, match="does not fit"):
        SampleReader.from_source(PLANE, path, Hints(axes="N,t,x,y"))


def test_a_table_of_numbers_keeps_its_labels_and_loses_no_row(tmp_path):
    problem = periodic("u_t = a", "0", parameters={"a": {"random": "uniform", "low": 0, "high": 1}})
    (path := tmp_path / "a.csv").write_text("input,a\n30,0.3\n10,0.1\n")
    kacflow.simulate(problem, path, times=1, at={"x": [0]}).save(tmp_path / "out.csv")
    table = np.genfromtxt(tmp_path / "out.csv", delimiter=",", names=True)
    np.testing.assert_allclose(table["u"], table["input"] / 100)
    path.write_text("a\n0.1\n#DIV/0!\n0.3\n")
    with pytest.raises(InputError, match="line 3"):
        kacflow.simulate(problem, path)
