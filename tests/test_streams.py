"""Records of histories that arrive a step at a time, against the same found from the whole."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kacflow
from kacflow.inputs.bands import band_amplitudes
from kacflow.inputs.history import TimeSeries
from kacflow.inputs.streams import KnotRecord, Piece, WindowMeter
from kacflow.models.galerkin.formulas import InputValues
from kacflow.models.galerkin.system import weights_of


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def recorded(advance, record, times, values, slopes):
    """Return the record after straight pieces, which start at these values."""

    def step(record, row):
        value, slope, begin, end = row
        return advance(record, Piece(jnp.array([[value], [slope], [0], [0]]), begin), begin, end), 0

    return jax.lax.scan(step, record, (values, slopes, times[:-1], times[1:]))[0]


def test_amplitudes_are_those_of_the_whole_history_after_any_steps():
    rng, meter = np.random.default_rng(0), WindowMeter(4.0 ** np.arange(-5, 3))
    times = np.append(0, np.sort(rng.uniform(0, 1, 200)) ** 3 * 7)
    times[-1], values = 8, rng.normal(size=201)  # the windows then end on the meter's points
    slopes = np.diff(values) / np.diff(times)
    record = recorded(meter.advance, meter.begin(1), times, values[:-1], slopes)
    whole = band_amplitudes(TimeSeries(times, values[None]), 0, meter.lags, times[-1:])
    found = jax.jit(meter.amplitudes)(record, values[-1:], 8.0)
    np.testing.assert_allclose(found[0, 1:], whole[0, 0, 1:], rtol=1e-9)


def test_knots_miss_a_sawtooth_and_not_a_line():
    times = np.linspace(0, 1, 41)
    begin = KnotRecord.begin(jnp.zeros(1), 11)
    line = recorded(KnotRecord.advance, begin, times, 2 * times[:-1], np.full(40, 2.0))
    stairs = recorded(KnotRecord.advance, begin, times, 2 * times[:-1], np.zeros(40))
    np.testing.assert_allclose(line.values[0], 2 * times[::4], atol=1e-12)
    assert line.missed[0] == pytest.approx(0, abs=1e-12)
    assert stairs.missed[0] == pytest.approx(0.9 * 0.05**2 / 3)  # the last interval is still open


@pytest.mark.parametrize("time", [0.013, 0.1, 0.17, 0.25, 0.5001, 0.97, 1.0])
def test_continued_knots_pass_through_the_present_and_keep_the_past(time):
    knots = np.linspace(0, 1, 11)
    values = np.where(knots < time, np.cos(5 * knots), np.nan)[None]
    record = KnotRecord(values, np.zeros((6, 1)), np.zeros(1))
    continued = np.asarray(jax.jit(KnotRecord.continued)(record, np.array([0.3]), time))
    assert TimeSeries(knots, continued).at(np.array([time])).item() == pytest.approx(0.3)
    np.testing.assert_array_equal(continued[0, knots < time], values[0, knots < time])


@pytest.mark.parametrize("run", ["2-projected-drift", "2-projected-wave"])
def test_an_integrator_gives_the_same_a_step_at_a_time(run):
    backbone = kacflow.load(Path(__file__).parent / "runs" / run).operator.in_float64().backbone
    system, integrator = backbone.network.system, backbone.network.integrator
    inputs = InputValues.decode(np.array([[0.3]]), backbone.names, backbone.scales, np)
    start, ends = (
        weights_of(system.initial, inputs.at_start(), None, np),
        integrator.intervals(inputs),
    )
    fixed, carried = integrator.begin(system, inputs, start)
    for index in range(len(ends) - 1):
        carried, states = integrator.advance(
            system, inputs, fixed, carried, ends[index : index + 2]
        )
    np.testing.assert_allclose(states, integrator(system, inputs, start, ends[-1]), atol=1e-6)
