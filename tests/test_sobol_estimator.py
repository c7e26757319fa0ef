"""The Sobol estimator where no control variate helps, as with an input that is a function."""

import numpy as np

from kacflow.studies.sensitivity.control import Control
from kacflow.studies.sensitivity.estimator import SobolSums, indices_from


def test_an_input_that_causes_nearly_everything_has_a_narrow_interval():
    rng, replicates = np.random.default_rng(0), []
    for _ in range(8):
        (a1, a2), (b1, b2) = rng.normal(size=(2, 2, 64))
        values = np.array([10 * a1 + a2, 10 * b1 + b2, 10 * b1 + a2, 10 * a1 + b2])
        replicates.append(sums := SobolSums(Control(np.zeros((1, 2), int), np.zeros((1, 1, 1)))))
        sums.add(rng.random((4, 64, 2)), values[..., None, None], np.zeros((64, 1)))
    found = indices_from(replicates)
    np.testing.assert_allclose(found.value[..., 0], [[100 / 101, 1 / 101]] * 2, atol=0.02)
    assert found.half_width.max() < 0.03
