"""Where a narrow feature refines a domain's own mesh."""

import numpy as np
import pytest
from mesh_problems import write_bar
from problems import walled

from kacflow.inputs.batch import Inputs
from kacflow.inputs.length_scales import find_feature_scales
from kacflow.spaces.choice import discretise

SPOT = "exp(-((y - 0.4)/0.02)^2)"


@pytest.mark.parametrize(("source", "reaches_across"), [("0", False), (SPOT, True)])
def test_a_spot_refines_only_where_it_acts(tmp_path, source, reaches_across):
    boundary = {"hot": f"dn(u) = {SPOT}", "cold": "u = 0", "rest": "dn(u) = 0"}
    domain = write_bar(tmp_path / "bar.msh", 2)
    k = {"regions": {"left": 1, "right": 2}}
    problem = walled(f"div(k*grad(u)) = {source}", boundary, domain=domain, parameters={"k": k})
    shape = find_feature_scales(Inputs(problem, 1, {})).shape
    low, high = discretise(problem).elements(shape).mesh.cell_bounds
    heights, is_level = (high - low)[:, 1], (low[:, 1] <= 0.4) & (high[:, 1] >= 0.4)
    assert heights[is_level & (low[:, 0] < 1e-9)].max() < 0.2
    assert (heights[is_level & (high[:, 0] > 1 - 1e-9)].max() < 0.2) == reaches_across


def test_two_features_do_not_refine_what_lies_between_them(tmp_path):
    spots = [f"exp(-((x - {c})^2 + (y - {c})^2)/0.01^2)" for c in (0.1, 0.9)]
    domain = write_bar(tmp_path / "bar.msh", 2)
    problem = walled(f"laplace(u) = {' + '.join(spots)}", "u = 0", domain=domain)
    shape = find_feature_scales(Inputs(problem, 1, {})).shape
    assert discretise(problem).is_nested  # its parts `x == 0` and `x == 1` cut no cell
    mesh = discretise(problem).elements(shape).mesh
    first, middle, last = mesh.measures[
        mesh.locate(np.array([[0.1] * 2, [0.5] * 2, [0.9] * 2])).cells
    ]
    assert max(first, last) < 0.002 < 0.01 < middle
