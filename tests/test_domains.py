import meshio
import numpy as np
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import L_SHAPE, RING, SQUARE, TAU, circle, walled

import kacflow
from kacflow import InputError
from kacflow.spaces.choice import discretise

HEAT = "u_t = laplace(u)"


@settings(max_examples=25)
@given(st.lists(st.floats(0.3, 1), min_size=4, max_size=12), st.floats(0.01, 0.12))
def test_a_mesh_covers_any_star_with_a_hole(radii, bore):
    angles = TAU * np.arange(len(radii)) / len(radii)
    corners = np.c_[radii * np.cos(angles), radii * np.sin(angles)]
    domain = {"outline": {"polygon": corners}, "holes": {"bore": circle(bore)}}
    space = discretise(walled(HEAT, "u = 0", 0, domain))
    elements = space.elements(space.fit_shape((500,)))
    star = shapely.Polygon(corners)
    assert elements.interior.weights.sum() == pytest.approx(star.area - np.pi * bore**2, rel=1e-3)
    assert elements.boundary.weights.sum() == pytest.approx(star.length + TAU * bore, rel=1e-3)


def test_a_polygon_may_run_either_way_and_repeat_its_first_point():
    polygons = L_SHAPE, L_SHAPE[::-1], [*L_SHAPE[2:], *L_SHAPE[:3]]
    problems = [
        walled("laplace(u) = 1", "u = 0", None, {"outline": {"polygon": p}}) for p in polygons
    ]
    first, *others = (
        kacflow.simulate(p, at={"x": [0.5], "y": [0.7]}, tolerance="1%")["u"] for p in problems
    )
    np.testing.assert_array_equal(others, [first, first])


def write_strip(path):
    """Two quadrilaterals, with the left and right ends in groups."""
    points = [[0, 0, 0], [1, 0, 0], [2, 0, 0], [0, 1, 0], [1, 1, 0], [2, 1, 0]]
    cells = [("line", [[0, 3], [2, 5]]), ("quad", [[0, 1, 4, 3], [1, 2, 5, 4]])]
    tags = {f"gmsh:{kind}": [[1, 2], [3, 3]] for kind in ("physical", "geometrical")}
    groups = {"hot end": np.array([1, 1]), "cold": np.array([2, 1]), "steel": np.array([3, 2])}
    meshio.write(
        path, meshio.Mesh(points, cells, cell_data=tags, field_data=groups), "gmsh22", binary=False
    )
    return walled(
        "laplace(u) = 0",
        {"hot end": "u = 5", "cold": "u = 1", "rest": "dn(u) = 0"},
        None,
        {"mesh": str(path)},
    )


def test_a_mesh_file_names_its_boundaries(tmp_path):
    solution = kacflow.simulate(write_strip(tmp_path / "strip.msh"))
    np.testing.assert_allclose(solution["u"][0], 5 - 2 * solution["x"], atol=1e-10)


@pytest.mark.parametrize("fraction", [0, 0.3, 0.8])
def test_a_broken_mesh_file_is_refused(tmp_path, fraction):
    problem, path = write_strip(tmp_path / "strip.msh"), tmp_path / "strip.msh"
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(InputError, match=r"strip\.msh"):
        problem.with_changes({})


def test_conditions_are_recognised_from_their_text():
    boundary = {
        "x_min": "2*u - t = 1",
        "x_max": "-3*u_x = 1",
        "y_min": "dn(u) + u = 0",
        "y_max": "dn(u) = -u^4",
    }
    kinds = kacflow.check(walled(HEAT, boundary, 0, SQUARE))["boundary"]
    assert [kind for (kind,) in kinds.values()] == [
        f"{kind} for u" for kind in ("Dirichlet", "Neumann", "Robin", "nonlinear Robin")
    ]


@pytest.mark.parametrize(
    ("equation", "boundary", "domain", "message"),
    [
        (HEAT, {"x_min": "u = 0"}, None, "no condition on x_max"),
        (HEAT, {"outline": "u = 0"}, RING, "no condition on bore"),
        (HEAT, {"outline": "u = 0", "x_max": "u = 1"}, None, "outline and boundary.x_max both"),
        (HEAT, {"rest": ["u = 0", "dn(u) = 0"]}, None, "two conditions for u"),
        (HEAT, {"xmin": "u = 0"}, None, "Did you mean 'x_min'"),
        (HEAT, "none", None, "no condition for u, which diffuses"),
        (HEAT, "u_xx = 0", None, "must give one field's value"),
        (HEAT, "u_x = 0", SQUARE, "boundary.rest"),
        (HEAT, "u = 0", SQUARE | {"parts": {"door": "x > 2"}}, "parts.door matches no stretch"),
        (HEAT, "u = 0", SQUARE | {"holes": {"far": circle(1, 5)}}, "holes.far lies outside"),
        (
            HEAT,
            "u = 0",
            {"outline": {"polygon": [[0, 0], [1, 1], [1, 0], [0, 1]]}},
            "crosses itself",
        ),
        (HEAT, "u = 0", {"x": [-1, 1], "symmetry": "spherical"}, "cannot be negative"),
        ("u_t = -frac_laplace(u, 1)", "u = 0", None, "'-frac_laplace.* need a periodic domain"),
        ("u_t = (x - 0.5)*u_xx", "u = 0", None, "negative diffusivity where x ="),
        ("u_t = where(x < 0.5, 1, 2)*u_xx", "u = 0", None, r"write it as div\(k\*grad\(u\)\)"),
        ("u_tt = u_xx", "u = 0", None, "initial.u_t is missing"),
    ],
)
def test_bad_domains_and_boundaries_are_refused_by_name(equation, boundary, domain, message):
    with pytest.raises(InputError, match=message):
        kacflow.train(walled(equation, boundary, {"random": "sines", "modes": 2}, domain), steps=1)


def test_a_point_outside_is_named():
    with pytest.raises(InputError, match=r"x = 0.5, y = 0.2 \(index 1\) lies outside"):
        kacflow.simulate(walled(HEAT, "u = 0", 1, RING), at={"x": [2, 0.5], "y": [0, 0.2]})


def test_gaussian_fields_with_a_boundary_do_not_wrap():
    family = {"random": "gaussian", "std": 2, "length": 0.3}
    sampled = kacflow.sample(walled(HEAT, "u = 0", family), 4000)
    expected = 4 * np.exp(-((sampled["x"] / 0.3) ** 2) / 2)
    np.testing.assert_allclose(sampled["u"][:, 0] @ sampled["u"] / 4000, expected, atol=0.25)


@pytest.mark.parametrize(
    ("far_condition", "wavenumber"),
    [("u = 0", np.pi), ("dn(u) = 0", np.pi / 2), ("dn(u) = -u", 2.028758)],  # tan k = -k
)
def test_laplacian_fields_follow_the_boundary_conditions(far_condition, wavenumber):
    family = {"random": "laplacian", "sigma": 5, "tau": 3, "alpha": 2}
    sampled = kacflow.sample(
        walled(HEAT, {"x_min": "u = 7", "x_max": far_condition}, family, training={"grid": 101}),
        3000,
    )
    wave = np.sin(wavenumber * sampled["x"])
    heights = (
        np.trapezoid(sampled["u"] * wave, sampled["x"]) / np.trapezoid(wave**2, sampled["x"]) ** 0.5
    )
    assert heights.std() == pytest.approx(5 / (wavenumber**2 + 9), rel=0.04)
    assert np.abs(sampled["u"][:, 0]).max() < 1e-12
