"""Scoring a run against the user's own solutions, once they are seen to solve its equation."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from kacflow.api.arguments import ArraySource, Times, as_times
from kacflow.api.load import load
from kacflow.api.model import Model
from kacflow.api.one_solution import OneSolution, split_components
from kacflow.errors import InputError
from kacflow.estimators.scores import MetricAccumulator
from kacflow.files.axes import Dataset, is_grid
from kacflow.files.columns import Columns
from kacflow.files.labelled import SAMPLE_DIM
from kacflow.files.naming import Hints
from kacflow.inputs.reader import SampleReader, arrange_for_problem, open_columns
from kacflow.inputs.user_arrays import resample_inputs
from kacflow.problem.forms.strong import nullspace_fields
from kacflow.problem.settings import Tolerance, read_tolerance
from kacflow.solvers import default_scheme
from kacflow.solvers.solve import solve
from kacflow.spaces.norms import allowed_error

_CHECKED_SAMPLES = 4  # members, spread through the file
_SAFETY_FACTOR = 3.0  # times a check's stated error


def evaluate(
    run: Model | OneSolution | str | Path,
    reference: ArraySource,
    *,
    inputs: ArraySource | None = None,
    times: Times = None,
    tolerance: str | float = "1%",
    hints: Hints | None = None,
) -> dict[str, Any]:
    """Each field's true error, beside the stated one.

    An operator's `inputs` are in the reference unless they are given, and so are its `times`. A
    reference that is further than `tolerance` from solving the stated equation is refused.
    """
    model = load(run) if isinstance(run, str | Path) else run
    hints = hints or Hints()
    problem = model.problem
    allowed = read_tolerance(tolerance, problem.fields)
    columns = open_columns(reference, problem, hints, problem.fields)
    allowed = replace(allowed, relative=allowed.relative or 0.01)
    if times is not None:
        if "t" in columns.arrays:
            raise InputError(f"{columns.source} has its own times. Leave out --times.")
        listed = as_times(times, problem)
        if columns.line_numbers is not None and len(listed) > 1:
            raise InputError(f"{columns.source} is a table with no column t, so it is at one time.")
        columns = replace(
            columns,
            arrays={
                **columns.arrays,
                "t": listed
                if columns.line_numbers is None
                else listed.repeat(len(columns.line_numbers)),
            },
        )
    if isinstance(model, OneSolution):
        if inputs is not None:
            raise InputError("One solution has no inputs. Leave out --inputs.")
        return _evaluate_one_solution(model, columns, allowed, hints)
    if inputs is None:
        members = SampleReader.with_solutions(problem, columns, hints)
        return _evaluate_operator(model, members, members.file, allowed)
    members = SampleReader.from_source(problem, inputs, hints)
    solutions = members.match_solutions(columns, hints)
    return _evaluate_operator(model, members.with_points_of(solutions), solutions, allowed)


def _evaluate_operator(
    model: Model, members: SampleReader, solutions: Dataset, allowed: Tolerance
) -> dict[str, Any]:
    problem, count = model.problem, len(model.problem.fields)
    times = None if problem.domain.steady else solutions.coordinates["t"]
    predictor = model.stream(members, times=times, fallback=False).predictor
    points, times = predictor.points, predictor.times
    evenly = np.full(points.shape, 1 / math.prod(points.shape))
    shape = (-1, len(times), *points.shape)

    def truth(rows: slice) -> np.ndarray:
        return np.stack(
            [solutions.read(field, rows).reshape(shape) for field in problem.fields], axis=2
        )

    def start(rows: slice) -> np.ndarray | None:
        values = predictor.initial_values(members.read(rows))
        return None if values is None else values[:, :, :count]

    checks = MetricAccumulator(problem.fields, count)
    for row in np.unique(np.linspace(0, members.count - 1, _CHECKED_SAMPLES).astype(int)).tolist():
        given = resample_inputs(problem, members.read(slice(row, row + 1)), model.operator.shape)
        solved = solve(
            default_scheme(problem),
            given,
            times,
            points,
            Tolerance(min(allowed.relative or 0.01, 0.01) / 10, {}),
        )
        checks.add(
            solved.values[:, :, :count],
            truth(slice(row, row + 1)),
            solved.errors[..., :count],
            evenly,
            start(slice(row, row + 1)),
        )
    gap = _check_reference_gap(checks, allowed, solutions.source)
    scores, trusted = MetricAccumulator(problem.fields, count), 0
    for rows in members.batches(solutions.values_per_sample):
        known, initial, first = truth(rows), start(rows), 0
        for batch in predictor.batches(members.read(rows)):
            last = first + len(batch.values)
            scores.add(
                batch.values[:, :, :count],
                known[first:last],
                batch.errors[..., :count],
                evenly,
                None if initial is None else initial[first:last],
            )
            first, trusted = last, trusted + int(batch.trusted.sum())
    return {
        "fields": scores.by_name(),
        "reference_gap": gap,
        "checked": min(_CHECKED_SAMPLES, members.count),
        "inputs": members.count,
        "trusted": trusted,
    }


def _evaluate_one_solution(
    model: OneSolution, columns: Columns, allowed: Tolerance, hints: Hints
) -> dict[str, Any]:
    """Its stated error comes from an independent check, so a larger gap is the reference's."""
    problem, coordinates = model.problem, model.problem.domain.coordinates
    columns = replace(columns, arrays=split_components(columns.arrays, problem))
    fields = tuple(field for field in problem.fields if field in columns.arrays) or (
        columns.find(problem.fields[0]),
    )
    labels = columns.metadata_of(SAMPLE_DIM).cells
    if labels is not None and len(set(labels)) > 1:
        raise InputError(f"{columns.source} has several inputs' solutions, and one is wanted.")
    if is_grid(columns, coordinates, fields):
        rows = arrange_for_problem(
            columns, dict.fromkeys(fields, coordinates), problem, hints
        ).as_rows()
    else:
        rows = {name: columns.read_finite(columns.find(name)).ravel() for name in coordinates}
        rows |= {field: columns.read_with_nan(field).ravel() for field in fields}
        if len({len(values) for values in rows.values()}) > 1:
            raise InputError(f"{columns.source} needs as many values of each coordinate and field.")
    answers = model.predict({name: rows[name] for name in coordinates})
    known = np.isfinite([rows[field] for field in fields]).all(axis=0)
    if not known.any():
        raise InputError(f"{columns.source} has no row with a value of {' and '.join(fields)}.")
    truth, values = (np.array([part[field][known] for field in fields]) for part in (rows, answers))
    if problem.domain.steady:  # a pressure is known only up to a constant
        values += np.isin(fields, nullspace_fields(problem))[:, None] * (truth - values).mean(
            axis=1, keepdims=True
        )
    initial = None
    if not problem.domain.steady:
        places = {name: rows[name][known] for name in coordinates}
        at_start = model.predict(places | {"t": np.full(known.sum(), problem.domain.time.low)})
        initial = np.array([at_start[field] for field in fields])[None, None]
    stated = np.array([model.result["error"][field] for field in fields], float)
    scores = MetricAccumulator(fields, len(fields))
    scores.add(
        values[None, None],
        truth[None, None],
        stated[None, None],
        np.full(known.sum(), 1 / known.sum()),
        initial,
    )
    figures = {name: own | {"covered": None} for name, own in scores.by_name().items()}
    return {
        "fields": figures,
        "reference_gap": _check_reference_gap(scores, allowed, columns.source),
    }


def _check_reference_gap(
    checks: MetricAccumulator, allowed: Tolerance, origin: str
) -> float | None:
    """As a share of how the fields vary. None if the check itself is unverified."""
    figures = checks.by_name()
    most = allowed_error(allowed, checks.names, checks.variations())
    for (name, check), own in zip(figures.items(), most, strict=True):
        if check["stated"] is None or check["error_share"] is None:
            continue
        if check["error"] > _SAFETY_FACTOR * check["stated"] + own:
            raise InputError(
                f"{origin} does not solve the stated equation: '{name}' is off by "
                f"{check['error_share']:.1%} of how it varies. Check its coefficients, times, "
                "centring and order of axes. To accept a rough reference, raise --tolerance."
            )
    if any(check["stated"] is None for check in figures.values()):
        return None
    return float(max(check["error_share"] or 0 for check in figures.values()))
