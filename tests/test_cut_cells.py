"""The stated errors where a jump cuts the cells of a mesh file, between their points."""

import numpy as np
import pytest
from mesh_files import cubes, write_gmsh
from problems import rms, walled

import kacflow

ENDS = {"ends": "u = 0", "rest": "dn(u) = 0"}


@pytest.fixture
def bar(tmp_path):
    path = write_gmsh(tmp_path / "bar.msh", [("bar", "hex", cubes(4, 1, 1))])
    return {"mesh": str(path), "parts": {"ends": "abs(x - 2) == 2"}}


def test_an_output_across_a_jump_beside_a_face(bar):
    """The solution is x·(4 - x), which exceeds 3.03 within √0.97 of the middle."""
    outputs = {"slab": "integral(where(x < 1.98, 1, 0))", "hot": "integral(where(u > 3.03, 1, 0))"}
    problem = walled("laplace(u) + 2 = 0", ENDS, domain=bar, outputs=outputs)
    solution = kacflow.simulate(problem, tolerance=0.5)
    assert 0.01 < abs(solution["slab"] - 1.98) < solution["slab_error"] < 0.4
    assert abs(solution["hot"] - 2 * 0.97**0.5) < solution["hot_error"] < 0.4


@pytest.mark.parametrize(
    "source",
    [
        "where(x < 1.98, 2, 0)",
        {"values": {"x": [0, 1.98, 4], "q": [2, 0, 0]}, "interpolate": "previous"},
    ],
)
def test_a_source_that_ends_beside_a_face(bar, source):
    problem = walled("laplace(u) + q = 0", ENDS, domain=bar, parameters={"q": source})
    x = np.linspace(0, 4, 41)
    solution = kacflow.simulate(problem, at={"x": x, "y": 0 * x, "z": 0 * x}, tolerance=0.5)
    exact = np.maximum(x - 1.98, 0) ** 2 - x**2 + (4 - 2.02**2 / 4) * x
    assert 0.01 < rms(solution["u"] - exact) < solution["u_error"] < 0.2


def test_a_misplaced_source_moves_a_nearly_uniform_field(bar):
    """It gives 1.98, which leaves through an area of 18."""
    equation = "1e4*laplace(u) + where(x < 1.98, 1, 0) = 0"
    problem = walled(equation, "1e4*dn(u) = 0.01*(300 - u)", domain=bar)
    solution = kacflow.simulate(problem, tolerance="u=1")
    assert 0.1 < abs(solution["u"].mean() - 311) < solution["u_error"] < 0.5
