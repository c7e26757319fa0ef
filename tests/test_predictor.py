"""What `predict` holds in memory, where a reduced basis lets it take large batches."""

import numpy as np
import pytest
from mesh_problems import write_bar
from problems import uniform, walled

import kacflow
from kacflow.api import predictor
from kacflow.models.decoder import LatentDecoder

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its solution is a·(1 - x)."""
    problem = walled(
        "laplace(u) = 0",
        {"hot": "dn(u) = a", "cold": "u = 0", "rest": "dn(u) = 0"},
        domain=write_bar(tmp_path_factory.mktemp("bar") / "bar.msh", 2),
        parameters={"a": uniform(1, 2)},
        outputs={"alarm": "where(maximum(u, left) > 1.5, 1, 0)"},
    )
    return kacflow.train(problem, method="reduced-basis", seconds=5)


def test_the_error_of_a_threshold_takes_the_nodes_in_bounded_batches(model, monkeypatch):
    sizes, field = [], LatentDecoder.field
    monkeypatch.setattr(predictor, "_CHUNK_VALUES", 2**12)
    monkeypatch.setattr(LatentDecoder, "field", lambda s, v: sizes.append(len(v)) or field(s, v))
    a = np.linspace(1, 2, 1000)
    answer = model.predict({"a": a}, at={"x": [0.5], "y": [0.5]})
    np.testing.assert_array_equal(answer["alarm"], a > 1.5)
    assert 0 < max(sizes) * np.prod(model.operator.shape) <= 2**12


def test_the_default_points_keep_their_cells_after_a_call_at_the_same_places(model):
    model.predict({"a": [1.5]}, at=model.result_coordinates)
    assert len(model.stream({"a": [1.5]}).predictor.points.mesh.cells) == 8
