"""What the studies share: their arguments, their summary and their files."""

import numpy as np
import pytest
from problems import uniform

from kacflow import InputError, Problem, Study
from kacflow.studies.findings import Findings


@pytest.fixture(scope="module")
def problem():
    return Problem(
        fields=["u", "v"],
        equations="laplace([u, v]) = [a, b]",
        domain={"x": [0, 1], "y": [0, 1]},
        parameters={"a": uniform(1, 2), "b": uniform(1, 2)},
        boundary={"rest": "[u, v] = 0"},
    )


def study_of(problem, **summary):
    return Study(summary, problem, Findings("A study", [], []), {"a": np.ones(1)}, list)


def test_a_table_replaces_only_that_of_an_earlier_study(problem, tmp_path):
    page, table = tmp_path / "design.html", tmp_path / "design.csv"
    table.write_text("mine")
    with pytest.raises(InputError, match=r"would replace .*design\.csv"):
        study_of(problem).save(page)
    assert (table.read_text(), page.exists()) == ("mine", False)
    page.write_text("earlier")
    study_of(problem).save(page)
    assert table.read_text().startswith("a\n1")
    assert page.read_text("utf-8").count("laplace([u, v])") == 1
