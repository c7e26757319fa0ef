"""Names that a surrogate's table of cases needs are refused before any training."""

import pytest

import kacflow


@pytest.mark.parametrize("verb", [kacflow.check, kacflow.train])
@pytest.mark.parametrize(
    ("number", "output", "refused"),
    [
        ("input", "level", "input"),
        ("a", "input", "input"),
        ("trusted", "level", "trusted"),
        ("level_error", "level", "level_error"),
    ],
)
def test_a_name_of_another_column_is_refused(verb, number, output, refused):
    problem = kacflow.Problem(
        fields=["u"],
        equations=["u_xx = 0"],
        domain={"x": [0, 1]},
        parameters={number: {"random": "uniform", "low": 1, "high": 2}},
        boundary={"x_min": f"u = {number}", "x_max": "u = 0"},
        outputs={output: "mean(u)"},
    )
    with pytest.raises(kacflow.InputError, match=f"Give '{refused}' another name"):
        verb(problem)
