"""A backbone computes in the precision of its inputs, and its derivatives are exact."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from released_runs import RUNS

import kacflow
from kacflow.models.conservative import HopfLaxRollout
from kacflow.networks.hopf_lax import HopfLax

OPERATORS = [
    run.name for run in sorted(RUNS.iterdir()) if '"operator"' in (run / "model.json").read_text()
]
BACKBONES = [*OPERATORS, "hopf-lax"]
# Each derivative takes a second or two to compile, so CI checks only these.
QUICK = {"1-fno", "1-history"}
CASES = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in BACKBONES]


def backbone_and_inputs(name):
    operator = kacflow.load(RUNS / ("1-fno" if name == "hopf-lax" else name)).operator
    backbone, scales, rng = operator.backbone, operator.scales, np.random.default_rng(0)
    if name == "hopf-lax":
        network = HopfLax.create(backbone.network.embedding, backbone.network, 3, 0.5, 1.0)
        backbone = HopfLaxRollout(**vars(backbone) | {"network": network})
    num_numbers = len(scales.parameters) + scales.num_knots * len(scales.histories)
    channels = rng.standard_normal((2, len(scales.shifts), *operator.shape))
    return backbone, (channels, rng.uniform(-1, 1, (2, num_numbers)), np.array([0.31, 0.87]))


def cast(tree, dtype):
    def one(array):
        return jnp.asarray(array, dtype if jnp.issubdtype(array.dtype, jnp.floating) else None)

    return jax.tree.map(one, tree)


def shifted(inputs, tangents, step):
    return tuple(part + step * tangent for part, tangent in zip(inputs, tangents, strict=True))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_a_float64_finite_difference_agrees_with_the_derivative(name):
    backbone, inputs = backbone_and_inputs(name)
    rng, step = np.random.default_rng(1), 1e-7
    with jax.enable_x64(True):
        backbone = cast(backbone, jnp.float64)
        jvp = jax.jit(lambda inputs, tangents: jax.jvp(backbone.__call__, inputs, tangents))
        for varied in range(len(inputs)):
            tangents = tuple(
                (index == varied) * rng.standard_normal(part.shape)
                for index, part in enumerate(inputs)
            )
            values, derivative = map(np.asarray, jvp(inputs, tangents))
            above = np.asarray(jvp(shifted(inputs, tangents, step), tangents)[0])
            below = np.asarray(jvp(shifted(inputs, tangents, -step), tangents)[0])
            assert values.dtype == np.float64
            tolerance = 1e-6 * np.abs(derivative).max() + 1e-7 * np.abs(values).max()
            np.testing.assert_allclose((above - below) / (2 * step), derivative, 0, tolerance)


@pytest.mark.parametrize("name", BACKBONES)
def test_float32_stays_float32_when_float64_is_enabled(name):
    backbone, inputs = backbone_and_inputs(name)
    with jax.enable_x64(True):
        program = jax.make_jaxpr(backbone.__call__)(*cast(inputs, jnp.float32))
    assert program.out_avals[0].dtype == np.float32
    assert not re.search(r"(f64|c128)\[\d", str(program))
