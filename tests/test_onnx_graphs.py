"""A graph as an ONNX model gives each row what JAX does, in ONNX Runtime."""

from functools import cache

import numpy as np
import onnx
import pytest
from graph_cases import CASES, SEEDS, assert_as_in_jax, draw, graph_of
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx_files import runner

from kacflow import InputError
from kacflow.graphs import onnx_model as writer
from kacflow.graphs.evaluate import evaluate


def written(case):
    model = writer.onnx_model(graph_of(case))
    onnx.checker.check_model(model, full_check=True)
    return runner(model.SerializeToString())


cached = cache(written)


def row(arrays, index):
    return {name: values[index] for name, values in arrays.items()}


@pytest.mark.parametrize("case", CASES)
@settings(max_examples=3)
@given(seed=SEEDS, count=st.integers(1, 3))
def test_each_row_gets_what_jax_gives(case, seed, count):
    rows = draw(seed, count)
    found = cached(case)(rows)
    for index in range(count):
        assert_as_in_jax(case, row(rows, index), row(found, index))


@pytest.mark.parametrize("case", CASES)
def test_a_row_that_is_not_finite_spoils_no_other(case):
    rows = draw(0, 4)
    rows["a"][0, 1, 2] = rows["b"][0, 3] = rows["c"][0] = np.nan
    for values in rows.values():
        values[2], values[3] = np.inf, -np.inf
    found = cached(case)(rows)
    assert_as_in_jax(case, row(rows, 1), row(found, 1))
    for index in (0, 2, 3):
        for name, values in evaluate(graph_of(case), row(rows, index)).items():
            np.testing.assert_allclose(found[name][index], values, 1e-9, 1e-9, err_msg=name)


@pytest.mark.parametrize("case", ["conditions", "loops", "gathers"])
def test_a_batch_of_any_length_is_answered_in_parts(case, monkeypatch):
    whole = cached(case)
    monkeypatch.setattr(writer.defaults, "SMALL_ROW", 0)
    monkeypatch.setattr(writer, "_rows_per_pass", lambda *_: 3)
    in_parts = written(case)
    for count in (0, 1, 3, 7):
        found = in_parts(draw(0, count))
        for name, values in whole(draw(0, count)).items():
            assert len(values) == count
            np.testing.assert_allclose(found[name], values, 1e-13, strict=True)


def test_one_row_stands_for_all_and_other_unequal_lengths_fail():
    rows, call = draw(0, 3), cached("loops")
    found = call(rows | {"a": rows["a"][:1]})
    assert_as_in_jax("loops", row(rows, 2) | {"a": rows["a"][0]}, row(found, 2))
    with pytest.raises(Exception, match="Expand"):
        call(rows | {"a": rows["a"][:2]})


def test_a_model_that_no_file_can_hold_is_refused(monkeypatch):
    monkeypatch.setattr(writer, "_MAX_BYTES", writer.defaults.ROOM_FOR_METADATA + 1000)
    with pytest.raises(InputError, match=r"at most 2 GB.*--at"):
        writer.onnx_model(graph_of("products"))
