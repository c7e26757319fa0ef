"""A user's own names for the coordinates."""

import h5netcdf
import meshio
import numpy as np
import pytest
from scipy.special import j0, jn_zeros

import kacflow
from kacflow import Hints, InputError, Problem

ROOT = jn_zeros(0, 1)[0]


def soil(**keys):
    """Its solution is sin(pi·depth/2)·exp(-pi²·t/4)."""
    stated = {
        "fields": ["T"],
        "equations": ["T_t = T_depthdepth"],
        "domain": {"depth": [0, 1], "t": [0, 0.5]},
        "boundary": {"depth_min": "T = 0", "depth_max": "T_depth = 0"},
        "initial": {"T": "sin(pi*depth/2)"},
    }
    return Problem(**stated | keys)


def rod(**domain):
    """A solid of revolution, in which u = r² + z."""
    return Problem(
        fields=["u"],
        equations=["laplace(u) = 4"],
        domain={"symmetry": "cylindrical"} | domain,
        boundary={"rest": "u = r^2 + z"},
        outputs={"middle": "at(u, z=1.5, r=0.5)", "slope": "diff(u, z) + u_r"},
    )


def test_derivatives_sides_points_and_results_have_the_name():
    outputs = {"half": "at(T, depth=0.5)", "flow": "mean(diff(T, depth), depth_min)"}
    solved = kacflow.simulate(soil(outputs=outputs), times=[0.2], at={"depth": [0.25, 1]})
    decay = np.exp(-(np.pi**2) * 0.05)
    assert "x" not in solved
    assert solved["T"][0, 0] == pytest.approx(np.sin(np.pi * solved["depth"] / 2) * decay, abs=1e-5)
    assert solved["half"].item() == pytest.approx(decay / np.sqrt(2), abs=1e-5)
    assert solved["flow"].item() == pytest.approx(decay * np.pi / 2, abs=1e-4)


@pytest.mark.parametrize(
    "domain",
    [
        {"z": [0, 2], "r": [0, 1]},
        {"coordinates": ["r", "z"], "outline": {"polygon": [[0, 0], [1, 0], [1, 2], [0, 2]]}},
    ],
)
def test_the_radius_is_r_and_every_format_has_the_names(domain, tmp_path):
    (tmp_path / "at.csv").write_text("Z (m),R (m)\n1.5,0.25\n0.5,0.75\n1,0.1\n")
    solved = kacflow.simulate(rod(**domain), at=tmp_path / "at.csv")
    assert solved["r"].tolist() == [0.25, 0.75, 0.1]
    assert solved["u"][0] == pytest.approx(solved["r"] ** 2 + solved["z"], abs=1e-6)
    assert solved["slope"][0] == pytest.approx(1 + 2 * solved["r"], abs=1e-5)
    assert solved["middle"].item() == pytest.approx(1.75)
    for suffix in ("csv", "nc", "vtu"):
        solved.save(tmp_path / f"out.{suffix}")
    assert (tmp_path / "out.csv").read_text().startswith("input,r,z,u,")
    with h5netcdf.File(tmp_path / "out.nc") as file:
        assert file["z"][:].tolist() == [1.5, 0.5, 1]
    assert meshio.read(tmp_path / "out.vtu").points[0].tolist() == [0.25, 1.5, 0]


def test_inputs_go_through_files_under_the_names(tmp_path):
    problem = Problem(
        fields=["c"],
        equations=["c_t + c_angle = 0.01*laplace(c)"],
        domain={
            "angle": [0, 1],
            "spot_price": [0, 2],
            "t": [0, 0.1],
            "periodic": ["angle", "spot_price"],
        },
        parameters={
            "g": {"random": "gaussian", "std": 1, "length": {"angle": 0.3}, "of": ["angle"]}
        },
        initial={"c": "g + diff(sin(pi*spot_price), spot_price)"},
        training={"grid": {"angle": 16, "spot_price": 8}},
    )
    drawn = kacflow.sample(problem, 2)
    assert drawn.dimensions["g"] == ("input", "angle")
    direct = kacflow.simulate(problem, drawn, times=[0.1])
    assert direct.dimensions["c"] == ("input", "t", "angle", "spot_price")
    assert direct["c"].shape == (2, 1, 16, 8)
    drawn.save(tmp_path / "in.nc")
    assert kacflow.simulate(problem, tmp_path / "in.nc", times=[0.1])["c"] == pytest.approx(
        direct["c"]
    )
    np.savez(
        tmp_path / "in.npz",
        turn=360 * drawn["angle"],
        spot_price=drawn["spot_price"],
        g=drawn["g"].T,
    )
    hints = Hints(names={"angle": "turn"}, scale={"angle": 1 / 360}, axes="angle,N")
    again = kacflow.simulate(problem, tmp_path / "in.npz", times=[0.1], hints=hints)
    assert again["c"] == pytest.approx(direct["c"])


def test_tables_and_observations_have_the_names(tmp_path):
    (tmp_path / "k.csv").write_text("Depth [m],k\n0,1\n1,3\n")
    (tmp_path / "log.csv").write_text("t,level,T,probe\n0.1,0.5,1,2\n")
    columns = {"level": "depth", "probe": {"field": "T_depth", "depth": 0.25}}
    problem = soil(
        equations=["T_t = a*diff(k*T_depth, depth)"],
        parameters={"k": {"file": str(tmp_path / "k.csv"), "of": ["depth"]}, "a": {"unknown": 1}},
        observations={"file": str(tmp_path / "log.csv"), "columns": columns},
    )
    assert problem.tables[0].lookup.coordinates["x"].tolist() == [0, 1]
    places = {series.name: series.coordinates["x"].item() for series in problem.observations}
    assert places == {"T": 0.5, "probe": 0.25}


def test_check_and_messages_have_the_names():
    summary = kacflow.check(soil())
    assert list(summary["domain"]) == ["depth", "t"]
    assert list(summary["boundary"]) == ["depth_min", "depth_max"]
    assert summary["equations"] == ["T_t - T_depthdepth = 0"]
    with pytest.raises(InputError, match=r"depth = 2 .* where depth runs from 0 to 1"):
        kacflow.simulate(soil(), at={"depth": [2]})
    with pytest.raises(InputError, match="depth_max"):
        kacflow.simulate(soil(boundary={"depth_min": "T = 0"}))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"equations": ["T_t = T_xx"]}, "'T_xx' is not declared. .* for depth, t only"),
        ({"initial": {"T": "x"}}, "'x' is not declared"),
        ({"parameters": {"x": 1}}, "'x' is kacflow's own name for the coordinate depth"),
        ({"parameters": {"depth": 1}}, "'depth' already names a coordinate"),
        ({"boundary": {"depth_mxa": "T = 0"}}, "Did you mean 'depth_max'"),
        ({"domain": {"depth": [1, 0], "t": [0, 1]}}, "domain.depth must run from low to high"),
        ({"domain": {"depth": [0, 1], "time": [0, 1]}}, "The span of time is t"),
        ({"domain": {"depth": [0, 1], "periodc": ["a", "b"]}}, "Did you mean 'periodic'"),
        ({"domain": {"depth": [0, 1], "symetry": "spherical"}}, "Did you mean 'symmetry'"),
        ({"domain": {"depth": [0, 1], "range": [0, 1]}}, "domain.range is not a known key"),
        ({"domain": {"coordinates": ["depth", "b"], "depth": [0, 1]}}, "must name each axis"),
        ({"domain": {"coordinates": ["y", "b"]}}, "has 'y' in the place of x"),
        ({"domain": {"coordinates": ["a", "aa"]}}, "could be read in two ways"),
        ({"domain": {"coordinates": ["sin"]}}, "'sin' cannot name a coordinate"),
    ],
)
def test_a_mistake_is_named(keys, message):
    with pytest.raises(InputError, match=message):
        soil(**keys)


@pytest.mark.slow
def test_a_saved_solution_answers_a_table_under_the_names(tmp_path):
    radii = np.linspace(0, 1, 41)
    np.savetxt(
        tmp_path / "start.csv",
        np.c_[radii, j0(ROOT * radii)],
        delimiter=",",
        header="r,u",
        comments="",
    )
    problem = Problem(
        fields=["u"],
        equations=["u_t = 0.1*laplace(u)"],
        domain={"r": [0, 1], "t": [0, 1], "symmetry": "cylindrical"},
        boundary={"r_max": "u = 0"},
        initial={"u": {"file": str(tmp_path / "start.csv"), "interpolate": "cubic"}},
    )
    kacflow.train(problem, tmp_path / "run", steps=30)
    model = kacflow.load(tmp_path / "run")
    assert list(model.result["largest_error_at"]["u"]) == ["r", "t"]
    (tmp_path / "at.csv").write_text("r,t,x\n0.5,1,7\n")
    model.predict(tmp_path / "at.csv").save(tmp_path / "out.csv")
    heading, row = (tmp_path / "out.csv").read_text().split()
    expected = j0(ROOT / 2) * np.exp(-0.1 * ROOT**2)
    assert heading == "r,t,x,u"
    assert list(map(float, row.split(","))) == pytest.approx([0.5, 1, 7, expected], abs=2e-3)
    assert float(model({"r": 0.5, "t": 1})["u"]) == pytest.approx(expected, abs=2e-3)
