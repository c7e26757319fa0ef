"""What the studies share: their arguments, their summary and their files."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
from problems import uniform
from released_runs import RUNS

import kacflow
from kacflow import InputError, Problem, Study
from kacflow.studies.arguments import fixed_inputs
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


def test_a_summary_is_strict_json(problem):
    study = study_of(problem, noise=np.float32(0.5), band={"low": np.array([1, np.nan])})
    assert json.dumps(study) == '{"noise": 0.5, "band": {"low": [1.0, null]}}'


@pytest.mark.parametrize("kind", [np.float32, np.array, jnp.array])
def test_an_input_may_be_held_at_an_array_of_one_number(problem, kind):
    assert fixed_inputs(problem, {"a": kind(1.5)}) == {"a": 1.5}
    with pytest.raises(InputError, match="finite number"):
        fixed_inputs(problem, {"a": kind([1.5, 1.6])})


def test_a_negative_seed_is_refused():
    with pytest.raises(InputError, match="seed"):
        kacflow.optimize(RUNS / "2-projected-wave", minimize="k", seed=-1)
