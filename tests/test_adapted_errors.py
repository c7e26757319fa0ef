"""The stated errors of outputs, after cells have been split elsewhere."""

import numpy as np
from mesh_problems import write_bar
from problems import walled

import kacflow


def test_a_flux_far_from_the_split_cells_has_a_true_error(tmp_path):
    """All that enters through a narrow spot leaves through the opposite side."""
    spot = "dn(u) = exp(-((y - 0.3)/0.02)^2)/(0.02*sqrt(pi))"
    problem = walled(
        "laplace(u) = 0",
        {"hot": spot, "cold": "u = 0", "rest": "dn(u) = 0"},
        domain=write_bar(tmp_path / "bar.msh", 2),
        outputs={"loss": "integral(-dn(u), cold)"},
    )
    solution = kacflow.simulate(problem, tolerance=1e-3)
    assert np.abs(solution["loss"] - 1) < solution["loss_error"] < 0.01
