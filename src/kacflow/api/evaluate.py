"""Scoring a run against the user's own solutions, once they are seen to solve its equation."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from kacflow.api.arguments import ArraySource, Times, as_times, split_components
from kacflow.api.load import load
from kacflow.api.model import Model
from kacflow.api.one_solution import OneSolution
from kacflow.defaults import prediction as defaults
from kacflow.errors import InputError
from kacflow.estimators.scores import MetricAccumulator
from kacflow.files.axes import OrderedArrays, is_grid
from kacflow.files.columns import Columns
from kacflow.files.dimensions import POINT_DIM, SAMPLE_DIM
from kacflow.files.naming import Hints
from kacflow.inputs.reader import SampleReader, arrange_for_problem, open_columns
from kacflow.problem.forms.lowering import lowered
from kacflow.problem.forms.strong import nullspace_fields
from kacflow.problem.problem import Problem
from kacflow.problem.settings import Tolerance, read_tolerance
from kacflow.spaces.norms import allowed_error


def evaluate(
    run: Model | OneSolution | str | Path,
    reference: ArraySource,
    *,
    inputs: ArraySource | None = None,
    times: Times = None,
    tolerance: str | float = "1%",
    hints: Hints | None = None,
) -> dict[str, Any]:
    """Measure a model's true error against your own solutions, beside the error that it states.

    The reference is first checked against the stated equation, so that a mismatch of units or
    coefficients is not blamed on the model.

    Args:
        run: A trained model, or the folder of a run.
        reference: The solutions with their coordinates, as arrays by name or the path of a file.
        inputs: An operator's inputs, if they are not in the reference.
        times: The reference's times, if it has none of its own.
        tolerance: How far the reference may be from solving the equation: relative to how it
            varies, as in `"1%"` or `0.01`, or in a field's units, as in `"T=0.5"`.
        hints: How to read the files: their variables' names, units and order of axes.

    Returns:
        Under `fields`, each field's true `error`, the same relative to how it varies as
        `error_share`, the `stated` error, and the fraction of answers that it `covered`.
        `reference_gap` is the reference's relative distance from the check. An operator adds the
        numbers of `inputs`, of those `trusted`, and of those `checked`.

    Raises:
        InputError: If the reference cannot be read, or does not solve the stated equation.
    """
    model = load(run) if isinstance(run, str | Path) else run
    problem, hints = model.problem, hints or Hints()
    allowed = read_tolerance(tolerance, problem.fields)
    allowed = replace(allowed, relative=allowed.relative or defaults.REFERENCE_RTOL)
    columns = open_columns(reference, problem, hints, problem.fields)
    if times is not None:
        columns = _with_times(columns, times, problem)
    if isinstance(model, OneSolution):
        if inputs is not None:
            raise InputError("One solution has no inputs. Leave out --inputs.")
        return _evaluate_one_solution(model, columns, allowed, hints)
    columns, at = (
        _number_points(columns, problem) if problem.domain.is_hypercube else (columns, None)
    )
    if inputs is None:
        samples = SampleReader.with_solutions(lowered(problem), columns, hints)
        return _evaluate_operator(model, samples, samples.file, allowed, at)
    samples = SampleReader.from_source(lowered(problem), inputs, hints)
    solutions = samples.match_solutions(columns, hints)
    return _evaluate_operator(model, samples.with_points_of(solutions), solutions, allowed, at)


def _with_times(columns: Columns, times: Times, problem: Problem) -> Columns:
    """Add the times to a reference that has none."""
    if "t" in columns.arrays:
        raise InputError(f"{columns.source} has its own times. Leave out --times.")
    times = as_times(times, problem)
    if columns.line_numbers is not None:
        if len(times) > 1:
            raise InputError(f"{columns.source} is a table with no column t, so it is at one time.")
        times = times.repeat(len(columns.line_numbers))
    return replace(columns, arrays={**columns.arrays, "t": times})


def _number_points(columns: Columns, problem: Problem) -> tuple[Columns, dict[str, np.ndarray]]:
    """Replace points in many dimensions by their numbers, as the axis `x`. Return them too."""
    axes, is_table = problem.domain.axes, columns.line_numbers is not None
    if not is_table:
        columns = replace(columns, arrays=split_components(columns.arrays, problem.domain))
    names = [columns.find(axis, axes) for axis in axes]
    points = np.stack([columns.read_finite(name).ravel() for name in names], axis=1)
    numbers = np.arange(len(points))
    if is_table:
        points, numbers = np.unique(points, axis=0, return_inverse=True)
    arrays = {name: columns.arrays[name] for name in columns.arrays if name not in names}
    dimensions = {
        name: tuple("x" if each == POINT_DIM else each for each in own)
        for name, own in columns.dimensions.items()
    }
    numbered = replace(columns, arrays=arrays | {"x": numbers.astype(float)}, dimensions=dimensions)
    return numbered, {"x": points}


def _evaluate_operator(
    model: Model,
    samples: SampleReader,
    solutions: OrderedArrays,
    allowed: Tolerance,
    at: ArraySource | None,
) -> dict[str, Any]:
    """Check a few of the reference's solutions classically, and score the surrogate on all."""
    problem, fields = model.problem, len(model.problem.fields)
    times = None if problem.domain.steady else solutions.coordinates["t"]
    predictor = model.stream(samples, times=times, at=at, fallback=False).predictor
    points, times = predictor.points, predictor.times

    def weights_of(answers: np.ndarray, truth: np.ndarray) -> np.ndarray:
        """Return equal weights, but for zeros where a point is outside an input's own shape."""
        if not points.fixed:
            return np.ones(points.shape)
        inside = np.isfinite(answers + truth)
        if not inside.reshape(len(inside), -1).any(axis=1).all():
            raise InputError(f"{solutions.source} has no value within some input's shape.")
        return np.asarray(1.0 * inside)

    def reference_at(rows: slice) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the solutions (N, times, fields, *points), and any initial values."""
        shape = (-1, len(times), *points.shape)
        values = [
            # Outside an input's own shape, a reference may well have NaN.
            solutions.variables[field].read(rows) if points.fixed else solutions.read(field, rows)
            for field in problem.fields
        ]
        initial = predictor.initial_values(samples.read(rows))
        stacked = np.stack([each.reshape(shape) for each in values], axis=2)
        return stacked, None if initial is None else initial[:, :, :fields]

    rtol = min(allowed.relative or defaults.REFERENCE_RTOL, defaults.REFERENCE_RTOL)
    checks = MetricAccumulator(problem.fields, fields)
    checked = np.unique(np.linspace(0, samples.count - 1, defaults.CHECKED_SAMPLES).astype(int))
    for rows in (slice(row, row + 1) for row in checked.tolist()):
        solved = predictor.solve_to(samples.read(rows), rtol / defaults.REFERENCE_ACCURACY_RATIO)
        truth, initial = reference_at(rows)
        values, errors = solved.values[:, :, :fields], solved.errors[..., :fields]
        checks.add(values, truth, errors, weights_of(values, truth), initial)
    gap = _check_reference_gap(checks, allowed, solutions.source)

    scores, trusted = MetricAccumulator(problem.fields, fields), 0
    for rows in samples.batches(solutions.values_per_sample):
        truth, initial = reference_at(rows)
        part = slice(0)
        for batch in predictor.batches(samples.read(rows)):
            part = slice(part.stop, part.stop + len(batch.values))
            values, errors = batch.values[:, :, :fields], batch.errors[..., :fields]
            start = None if initial is None else initial[part]
            scores.add(values, truth[part], errors, weights_of(values, truth[part]), start)
            trusted += int(batch.trusted.sum())
    return {
        "fields": scores.by_name(),
        "reference_gap": gap,
        "checked": len(checked),
        "inputs": samples.count,
        "trusted": trusted,
    }


def _evaluate_one_solution(
    model: OneSolution, columns: Columns, allowed: Tolerance, hints: Hints
) -> dict[str, Any]:
    """Score one solution, which is also the check of the reference.

    Its stated error comes from an independent check, so a larger gap is the reference's fault.
    """
    problem = model.problem
    points, reference = _read_rows(problem, columns, hints)
    fields = tuple(reference)
    known = np.isfinite(list(reference.values())).all(axis=0)
    answers = model.predict(points)
    if not (count := known.sum()):
        raise InputError(f"{columns.source} has no row with a value of {' and '.join(fields)}.")
    truth = np.array([reference[field][known] for field in fields])
    values = np.array([answers[field][known] for field in fields])
    initial = None
    if problem.domain.steady:  # a pressure is known only up to a constant
        floating = np.isin(fields, nullspace_fields(problem))[:, None]
        values += floating * (truth - values).mean(axis=1, keepdims=True)
    else:
        start = {name: along[known] for name, along in points.items()}
        at_start = model.predict(start | {"t": np.full(count, problem.start_time)})
        initial = np.array([at_start[field] for field in fields])[None, None]
    stated = np.array([model.result["error"][field] for field in fields], float)
    scores, weights = MetricAccumulator(fields, len(fields)), np.full(count, 1 / count)
    scores.add(values[None, None], truth[None, None], stated[None, None], weights, initial)
    return {
        "fields": {name: each | {"covered": None} for name, each in scores.by_name().items()},
        "reference_gap": _check_reference_gap(scores, allowed, columns.source),
    }


def _read_rows(
    problem: Problem, columns: Columns, hints: Hints
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Return one solution's coordinates, and those of its fields that are given, as vectors."""
    coordinates = problem.domain.coordinates
    columns = replace(columns, arrays=split_components(columns.arrays, problem.domain))
    fields = tuple(field for field in problem.fields if field in columns.arrays)
    fields = fields or (columns.find(problem.fields[0]),)
    labels = columns.metadata_of(SAMPLE_DIM).cells
    if labels is not None and len(set(labels)) > 1:
        raise InputError(f"{columns.source} has several inputs' solutions, and one is wanted.")
    if is_grid(columns, coordinates, fields):
        axes_of = dict.fromkeys(fields, coordinates)
        rows = arrange_for_problem(columns, axes_of, problem, hints).as_rows()
    else:
        rows = {name: columns.read_finite(columns.find(name)).ravel() for name in coordinates}
        rows |= {field: columns.read_with_nan(field).ravel() for field in fields}
        if len({len(values) for values in rows.values()}) > 1:
            raise InputError(f"{columns.source} needs as many values of each coordinate and field.")
    return {name: rows[name] for name in coordinates}, {field: rows[field] for field in fields}


def _check_reference_gap(
    checks: MetricAccumulator, allowed: Tolerance, source: str
) -> float | None:
    """Return the reference's largest relative gap from its check, or None if that is unverified.

    Raises `InputError` if a gap is more than the tolerance and the check's own error explain.
    """
    figures = checks.by_name()
    tolerances = allowed_error(allowed, checks.names, checks.variations())
    for (name, check), tolerance in zip(figures.items(), tolerances, strict=True):
        if check["stated"] is None or check["error_share"] is None:
            continue
        if check["error"] > defaults.REFERENCE_SAFETY_FACTOR * check["stated"] + tolerance:
            raise InputError(
                f"{source} does not solve the stated equation: '{name}' is off by "
                f"{check['error_share']:.1%} of how it varies. Check its coefficients, times, "
                "centring and order of axes. To accept a rough reference, raise --tolerance."
            )
    if any(check["stated"] is None for check in figures.values()):
        return None
    return float(max(check["error_share"] or 0 for check in figures.values()))
