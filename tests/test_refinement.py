"""The refinement loop, on a scheme whose errors and failures are known."""

import numpy as np
import pytest
from problems import periodic

from kacflow import InputError, SolveError
from kacflow.inputs.batch import Inputs
from kacflow.inputs.length_scales import find_feature_scales
from kacflow.solvers.fourier.etdrk4 import SPECTRAL
from kacflow.solvers.fourier.stability import check_damped
from kacflow.solvers.refine import refine
from kacflow.solvers.scheme import (
    OutOfTimeError,
    Scheme,
    SegmentResult,
    TimeSegment,
    WorkLimitError,
)
from kacflow.solvers.solver import Resolution, Solver, _split_segment

DECAY = periodic("u_t = -u", 1)
TIMES = np.array([1.0])


class Euler(Scheme):
    """Euler's method for u' = -u, with an error in space and failures that a test chooses."""

    name, order, is_spectral, pads_batches = "euler", 1, False, False

    def __init__(self, space_error=lambda points: 0, min_steps=0, max_steps=np.inf):
        self.space_error, self.min_steps, self.max_steps = space_error, min_steps, max_steps

    def check(self, problem):
        pass

    def check_inputs(self, inputs, shape):
        pass

    def cost(self, problem, shape, segments, group_size):
        return 1e-4 * shape[0] * sum(segment.steps for segment in segments)

    def batch_size(self, problem, shape):
        return 1

    def advance(self, inputs, initial, segments, control):
        steps = segments[0].steps
        if steps > self.max_steps:
            raise WorkLimitError("Too many steps.")
        values = initial * (1 - 1 / steps) ** steps + self.space_error(initial.shape[-1])
        yield SegmentResult(
            values, np.array([np.inf if steps >= self.min_steps else 8 / steps]), steps
        )


def refined(scheme, tolerance, max_cost=10.0, start=Resolution((16,), 16), **options):  # noqa: B008
    inputs = Inputs(DECAY, 1, {})
    solver = Solver(scheme, DECAY, find_feature_scales(inputs))
    return refine(solver, inputs, TIMES, start, lambda u: np.array(tolerance), max_cost, **options)


def true_error(result):
    return np.abs(result.solution.coefficients - np.exp(-1)).max()


def test_only_the_step_is_refined_if_the_error_is_in_time():
    result = refined(Euler(), 1e-3)
    assert result.converged
    assert result.start == Resolution((16,), 128)  # the error of n steps is 1/(2·e·n)
    assert result.error.item() == pytest.approx(true_error(result), rel=0.02)


def test_a_slowly_converging_error_is_summed_as_a_geometric_series():
    result = refined(Euler(lambda points: 10 * points**-0.2), 1e-3, max_cost=2)
    assert not result.converged
    assert result.error.item() == pytest.approx(true_error(result), rel=0.15)


def test_an_instability_is_cured_by_shorter_steps():
    result = refined(Euler(min_steps=100), 1.0)
    assert result.start.steps == 128
    assert true_error(result) < 1e-3


def test_an_instability_that_outlasts_the_limit_is_reported():
    with pytest.raises(SolveError, match="euler solver is unstable at about t = "):
        refined(Euler(min_steps=np.inf), 1.0)


def test_a_start_beyond_the_limit_is_reported():
    with pytest.raises(SolveError, match=r"need a 16 grid and 100,000 steps.*Widen them\."):
        refined(Euler(), 1.0, start=Resolution((16,), 100_000))


def test_a_limit_on_work_or_time_keeps_the_answer_so_far():
    assert refined(Euler(max_steps=64), 1e-9).resolution.steps == 64
    assert refined(Euler(), 1e-9, until=0).resolution.steps == 32
    with pytest.raises(WorkLimitError):
        refined(Euler(max_steps=8), 1e-9)


def test_a_solver_stops_at_its_deadline():
    inputs = Inputs(DECAY, 1, {})
    solver = Solver(Euler(), DECAY, find_feature_scales(inputs), deadline=0)
    with pytest.raises(OutOfTimeError):
        solver.march(inputs, TIMES, Resolution((16,), 16))


def test_a_segment_is_split_at_distinct_events_only():
    events = np.array([-1, 1e-17, 0.1, 0.1 + 1e-16, 0.5, 2])
    assert _split_segment(TimeSegment(0, 1, 10), events, 2) == [
        TimeSegment(0, 0.1, 2),
        TimeSegment(0.1, 0.5, 4),
        TimeSegment(0.5, 1, 5),
    ]


@pytest.mark.parametrize(
    ("term", "value", "message"),
    [
        ("a*u_xx", -1, "negative diffusivity.* when a = -1"),
        ("sqrt(a)*u_xx", -1, "not a finite real number when a = -1"),
        ("-frac_laplace(u, a)", 2.5, "alpha outside 0 to 2 when a = 2.5"),
    ],
)
def test_the_parameter_with_no_stable_solution_is_named(term, value, message):
    problem = periodic(
        f"u_t = {term}", parameters={"a": {"random": "uniform", "low": 0.5, "high": 1.5}}
    )
    check_damped(Inputs(problem, 1, {"a": np.ones(1)}))
    with pytest.raises(InputError, match=message):
        check_damped(Inputs(problem, 2, {"a": np.array([1.0, value])}))


def test_a_term_that_is_not_finite_at_the_start_is_refused():
    with pytest.raises(InputError, match="not a finite real number everywhere"):
        SPECTRAL.check_inputs(Inputs(periodic("u_t = u_xx + sqrt(u)"), 1, {}), (16,))
