"""The element solver on 3D parts, against closed forms."""

import meshio
import numpy as np
import pytest
from mesh_files import cubes, write_gmsh
from problems import holds, rms, uniform, walled

import kacflow
from kacflow import InputError, Problem, SolveError, limits
from kacflow.api.arguments import as_points, split_components
from kacflow.data.sizing import max_surrogate_points
from kacflow.files.naming import Hints
from kacflow.geometry.splitting import split_evenly
from kacflow.inputs.batch import Inputs
from kacflow.inputs.length_scales import find_feature_scales
from kacflow.methods import default_method
from kacflow.numerics.reference_elements import reference_element
from kacflow.solvers import FEM
from kacflow.solvers.hierarchy import SolveHierarchy
from kacflow.solvers.solver import Resolution, Solver

END = np.array([1.0])


def box(low, high):
    return {"box": [low, high]}


CUBE = {"solids": {"cube": box([0, 0, 0], [1, 1, 1])}}
BAR = {
    "solids": {"a": box([0, 0, 0], [2, 1, 1]), "b": box([2, 0, 0], [5, 1, 1])},
    "parts": {"hot": "x == 0", "cold": "x == 5"},
}
ENDS = {"hot": "u = 100", "cold": "u = 0", "rest": "dn(u) = 0"}


def hierarchy_of(problem):
    inputs = Inputs(problem, 1, {})
    return SolveHierarchy(Solver(FEM, problem, find_feature_scales(inputs)), inputs, END)


def error_on(hierarchy, shape, exact):
    solution = hierarchy.solve(Resolution(shape, 16)).solution
    cells = solution.discretisation.elements(shape).interior
    gaps = cells.operators[0] @ solution.coefficients.ravel()
    gaps -= exact(*(cells.points[axis].ravel() for axis in cells.axes))
    return np.sqrt(np.average(gaps**2, weights=cells.weights.ravel()))


@pytest.mark.parametrize(("kind", "divisions"), [("tetra", 6), ("hexahedron", 2)])
@pytest.mark.parametrize("order", [1, 2, 3])
def test_the_error_falls_as_the_spacing_to_one_more_than_the_order(
    kind, divisions, order, tmp_path
):
    element = reference_element(kind.replace("tetra", "tetrahedron"), divisions)
    corners = element.linear_cells[:, [0, 1, 2, 3] if kind == "tetra" else [0, 1, 3, 2, 4, 5, 7, 6]]
    meshio.write_points_cells(file := tmp_path / "part.vtu", element.nodes, {kind: corners})
    parameters = {"exact": "exp(x + y/2)*cos(z)", "k": "2 + x", "f": "-div(k*grad(exact))"}
    domain = {"mesh": str(file)}
    hierarchy = hierarchy_of(
        walled("-div(k*grad(u)) = f", "u = exact", None, domain, parameters=parameters)
    )
    levels = hierarchy.solver.discretisation
    errors = [
        error_on(
            hierarchy, levels._level(mesh, order), lambda x, y, z: np.exp(x + y / 2) * np.cos(z)
        )
        for mesh in (levels.mesh, split_evenly(levels.mesh))
    ]
    assert np.log2(errors[0] / errors[1]) == pytest.approx(order + 1, abs=0.15)
    assert errors[1] < 0.07 ** (order + 1) * 3


@pytest.mark.slow
def test_splitting_by_the_indicator_resolves_a_sharp_edge_and_states_its_error():
    """r^(2/3)·sin(2θ/3) about a re-entrant edge. Raising the order alone gains little."""
    solids = {"a": box([-1, 0, 0], [1, 1, 0.5]), "b": box([-1, -1, 0], [0, 0, 0.5])}
    exact = "(x^2 + y^2)^(1/3)*cos(2/3*atan2(-x - y, y - x))"
    domain = {"solids": solids, "parts": {"flat": "z == 0 or z == 0.5"}}
    problem = walled("laplace(u) = 0", {"flat": "dn(u) = 0", "rest": f"u = {exact}"}, None, domain)

    def truth(x, y, z):
        return (x**2 + y**2) ** (1 / 3) * np.cos(2 / 3 * np.arctan2(-x - y, y - x))

    hierarchy = hierarchy_of(problem)
    shapes, errors = [hierarchy.solver.discretisation.coarsest_shape], []
    for _ in range(6):
        errors.append(error_on(hierarchy, shapes[-1], truth))
        shapes.append(hierarchy.finer_shape(shapes[-1]))
    assert errors[5] < errors[3] / 4
    assert shapes[5][0] < 15 * shapes[3][0]  # halving every cell twice would give 64 times
    x, y, z = np.random.default_rng(0).uniform([-1, 0, 0], [1, 1, 0.5], (2000, 3)).T
    solution = kacflow.simulate(problem, at={"x": x, "y": y, "z": z}, tolerance="0.2%")
    gap = rms(solution["u"] - truth(x, y, z))
    assert gap <= solution["u_error"] <= 8 * gap


@pytest.mark.slow
def test_a_hollow_sphere_has_the_heat_flow_of_its_curved_walls():
    domain = {
        "solids": {"shell": {"sphere": [0, 0, 0], "radius": 2}},
        "holes": {"cavity": {"sphere": [0, 0, 0], "radius": 1}},
    }
    boundary = {"cavity": "u = 1", "rest": "dn(u) = -3*u"}
    problem = walled("laplace(u) = 0", boundary, None, domain, outputs={"o": "integral(3*u, rest)"})
    holds(problem, 4 * np.pi / (1 / 2 + 1 / 12), within=1e-3, tolerance="1%")


@pytest.mark.parametrize("resistance", [None, 0.02])
def test_layers_and_a_contact_add_their_resistances(resistance):
    joint = {"between": ["a", "b"], "resistance": {"u": resistance}}
    problem = walled(
        "div(k*grad(u)) = 0",
        ENDS,
        None,
        BAR,
        parameters={"k": {"regions": {"a": 200, "b": 50}}},
        outputs={"o": "mean(k*dn(u), hot)"},
        **({"contacts": {"joint": joint}} if resistance else {}),
    )
    flux = 100 / (2 / 200 + 3 / 50 + (resistance or 0))
    holds(problem, flux, within=1e-8)
    x = np.array([2 - 1e-6, 2 + 1e-6])
    found = kacflow.simulate(problem, at={"x": x, "y": [0.3] * 2, "z": [0.6] * 2})["u"]
    np.testing.assert_allclose(found.ravel(), [100 - flux / 100, flux * 3 / 50], 1e-5)


def test_a_field_with_no_resistance_is_continuous_across_a_contact():
    problem = Problem(
        fields=["u", "v"],
        equations=["laplace(u) = 0", "3*laplace(v) = 0"],
        domain=BAR,
        boundary={
            "hot": ["u = 1", "v = 1"],
            "cold": ["u = 0", "v = 0"],
            "rest": ["dn(u) = 0", "dn(v) = 0"],
        },
        contacts={"joint": {"between": ["a", "b"], "resistance": {"u": 5}}},
    )
    found = kacflow.simulate(problem, at={"x": [1, 4], "y": [0.5] * 2, "z": [0.5] * 2})
    np.testing.assert_allclose(found["u"].ravel(), [0.9, 0.1], 1e-6)
    np.testing.assert_allclose(found["v"].ravel(), [0.8, 0.2], 1e-6)


@pytest.mark.slow
def test_regions_that_start_at_different_values_settle_to_their_weighted_mean():
    problem = walled(
        "c*u_t = laplace(u)",
        "dn(u) = 0",
        {"regions": {"a": 10, "b": 0}},
        {"solids": BAR["solids"], "t": [0, 400]},
        parameters={"c": {"regions": {"a": 3, "b": 1}}},
        outputs={"o": "mean(u, b)"},
    )
    holds(problem, 60 / 9, within=0.02, tolerance="20%")


@pytest.mark.slow
def test_a_narrow_source_is_not_lost_between_the_points_of_coarse_cells():
    source = "exp(-((x - 0.4)^2 + (y - 0.55)^2 + (z - 0.5)^2)/0.03^2)"
    outputs = {"o": "integral(u, rest)"}
    problem = walled(f"-laplace(u) = {source}", "dn(u) = -u", None, CUBE, outputs=outputs)
    holds(problem, (np.sqrt(np.pi) * 0.03) ** 3, within=0.01, tolerance="5%")


def test_points_may_come_as_one_array(tmp_path):
    np.savez(file := tmp_path / "points.npz", x=(points := np.array([[1, 0.2, 0.3], [4, 0.5, 1]])))
    for at in ({"x": points}, file):
        solution = kacflow.simulate(walled("laplace(u) = 0", ENDS, None, BAR), at=at)
        np.testing.assert_allclose(solution["u"].ravel(), [80, 20])


def test_the_factor_for_one_array_of_points_scales_every_axis(tmp_path):
    np.savez(file := tmp_path / "points.npz", x=[[1000, 200, 300], [4000, 500, 1000]])
    problem, hints = walled("laplace(u) = 0", ENDS, None, BAR), Hints(at_scale={"x": 0.001})
    points = as_points(file, problem.domain, hints)
    np.testing.assert_allclose(points.to_array(), [[1, 0.2, 0.3], [4, 0.5, 1]])


@pytest.mark.parametrize(("axes", "other"), [("xz", "z"), ("xy", "Y"), ("xyz", "z")])
def test_a_grid_of_x_beside_another_axis_is_not_split(axes, other):
    domain = walled("laplace(u) = 1", "u = 0", None, {axis: [0, 1] for axis in axes}).domain
    grids = {"x": np.zeros((4, len(axes))), other: np.ones((4, len(axes)))}
    assert split_components(grids, domain) is grids


def test_a_mesh_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setitem(limits.ELEMENT_NODES, 3, 10)
    with pytest.raises(InputError, match="The limit is 10"):
        kacflow.simulate(walled("laplace(u) = 0", ENDS, None, BAR))


def test_a_symmetric_profile_across_one_hexahedron_has_a_true_error(tmp_path):
    """Orders 2 and 3 give the same answer there."""
    path = write_gmsh(tmp_path / "wall.msh", [("wall", "hex", cubes(1, 1, 1))])
    domain = {"mesh": str(path), "parts": {"faces": "abs(x - 0.5) == 0.5"}}
    problem = walled("laplace(u) = 25*u", {"faces": "u = 1", "rest": "dn(u) = 0"}, domain=domain)
    x = np.linspace(0, 1, 41)
    solution = kacflow.simulate(problem, at={"x": x, "y": 0 * x, "z": 0 * x}, tolerance=0.1)
    assert rms(solution["u"] - np.cosh(5 * (x - 0.5)) / np.cosh(2.5)) < solution["u_error"] < 0.03


def test_a_mesh_that_is_too_large_for_order_3_is_solved_at_orders_1_and_2(monkeypatch, tmp_path):
    monkeypatch.setitem(limits.ELEMENT_NODES, 3, 1000)
    path = write_gmsh(tmp_path / "cube.msh", [("cube", "hex", cubes(4, 4, 4))])
    exact = "sin(pi*x/4)*sin(pi*y/4)*sin(pi*z/4)"
    problem = walled(f"-laplace(u) = 3*(pi/4)^2*{exact}", "u = 0", domain={"mesh": str(path)})
    solution = kacflow.simulate(problem, at={"x": [2], "y": [2], "z": [2]})
    assert solution.notes["element_order"] == 2
    assert abs(solution["u"] - 1) < min(0.005, solution["u_error"])


def test_a_larger_budget_buys_a_box_a_finer_grid():
    rough = {"random": "gaussian", "of": ["x", "y", "z"], "std": 0.5, "length": 0.5}
    domain = {axis: [0, 1] for axis in "xyz"}
    problem = walled("-div(exp(g)*grad(u)) = 1", "u = 0", None, domain, parameters={"g": rough})
    assert 15**3 < max_surrogate_points(problem, 60) < max_surrogate_points(problem, 600)


@pytest.mark.parametrize(
    ("spot", "method"), [("exp(-(x - a)^2)", "reduced-basis"), ("where(x < a, 1, 0)", "supervised")]
)
def test_a_smooth_source_may_move_in_a_steady_part_that_is_projected(spot, method):
    problem = walled(f"-laplace(u) = {spot}", ENDS, None, BAR, parameters={"a": uniform(1, 2)})
    assert default_method(problem).name == method


def test_a_layer_inside_the_cells_is_not_called_a_resonance(tmp_path):
    element = reference_element("tetrahedron", 2)
    file = tmp_path / "part.vtu"
    meshio.write_points_cells(file, element.nodes, {"tetra": element.linear_cells})
    equation = "-div(where(0.11 < x < 0.16, 0.001, 1)*grad(u)) = 1"
    domain = {"mesh": str(file), "parts": {"cold": "x == 0"}}
    hierarchy = hierarchy_of(walled(equation, {"cold": "u = 0", "rest": "dn(u) = 0"}, None, domain))
    shape = hierarchy.solver.discretisation.coarsest_shape
    for _ in range(6):
        hierarchy.solve(Resolution(shape, 16))
        shape = hierarchy.solver.discretisation.finer_shape(shape)
    with pytest.raises(SolveError, match="jumps inside the mesh's cells"):
        hierarchy.check_nonsingular(np.array([True]))
