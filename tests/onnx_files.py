"""Asking an ONNX file and `predict` the same questions."""

from functools import partial

import numpy as np
import onnxruntime

import kacflow
from kacflow.inputs.batch import Inputs
from kacflow.problem.forms.lowering import lowered
from kacflow.spaces.sampling import sample_interior


def runner(file):
    """Return a function from arrays by name to arrays by name, given a model's path or bytes."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(file, options)
    names = [each.name for each in session.get_outputs()]
    return lambda feed: dict(zip(names, session.run(None, feed), strict=True))


def questions(model, count, dtype="f4", **options):
    """Return samples of the family as a file's arguments, and the call of `predict` on them."""
    problem, rng = model.problem, np.random.default_rng(0)
    domain = problem.domain
    if isinstance(model, kacflow.OneSolution):
        points = domain.names.by_name(sample_interior(domain, count, rng))
        feed = {name: values.astype(dtype) for name, values in points.items()}
        return feed, partial(model.predict, feed)
    inputs = {name: each.astype(dtype) for name, each in _samples(model, count, rng).items()}
    suffix = "_final" if problem.is_backward else "_initial"
    feed = {name + suffix * (name in problem.fields): each for name, each in inputs.items()}
    if not domain.steady:
        options["times"] = [domain.time.low + 0.375 * domain.time.length]
        feed["t"] = np.full(count, options["times"][0], dtype)
    if any(each.ndim > 1 for each in inputs.values()):
        inputs |= model.coordinates
        options.setdefault("at", None if domain.is_box else model.result_coordinates)
    return feed, partial(model.predict, inputs, fallback=False, **options)


def _samples(model, count, rng):
    problem = model.problem
    if problem.domain.is_hypercube:
        return {n: rng.uniform(*each.family.bounds, count) for n, each in problem.random.items()}
    drawn = Inputs.sample(lowered(problem), model.operator.shape, count, rng)
    knots = problem.domain.clock(model.coordinates.get("t", 0))
    histories = {
        name: np.stack([np.interp(knots, history.times, row) for row in history.values])
        for name, history in drawn.histories.items()
    }
    return {name: np.asarray((drawn.values | histories)[name]) for name in problem.random}
