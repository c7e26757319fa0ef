"""Constraints that a wall holds exactly on their limits. The rod's u is wall + q x (1 - x) / 2k."""

import pytest
from problems import uniform, walled

import kacflow


@pytest.mark.slow
@pytest.mark.parametrize("wall", [0, 293.15])
def test_a_value_that_rests_on_its_limit_does_not_hinder_the_search(wall):
    rod = walled(
        "-k*u_xx = q",
        {"rest": f"u = {wall}"},
        parameters={"k": uniform(0.5, 2), "q": uniform(1, 3)},
        outputs={"rise": f"at(u, x=0.5) - {wall}"},
    )
    limits = [f"minimum(u) >= {wall}", "rise <= 0.2"]
    found = kacflow.optimize(
        kacflow.train(rod, steps=30), minimize="k", subject_to=limits, fixed={"q": 2}
    )
    assert found["feasible"]
    assert found["inputs"]["k"] == pytest.approx(1.25, rel=1e-3)
