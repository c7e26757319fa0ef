"""Scoring a run against the user's own solutions, once they are seen to solve its equation."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from kacflow.accuracy.scores import Scores
from kacflow.api.arguments import Arrays, Times, as_times
from kacflow.api.load import load
from kacflow.api.model import Model
from kacflow.api.one_solution import OneSolution, by_component
from kacflow.errors import InputError
from kacflow.files.arranged import Arranged, is_a_grid
from kacflow.files.columns import Columns
from kacflow.files.labelled import MEMBER
from kacflow.files.naming import Hints
from kacflow.problem.settings import Tolerance, read_tolerance
from kacflow.problem.strong import floating_fields
from kacflow.solvers import default_scheme
from kacflow.solvers.solve import solve
from kacflow.space.given import read_given
from kacflow.space.measures import allowed_error
from kacflow.space.members import Members, arrange, opened

_CHECKED = 4  # members, spread through the file
_DOUBT = 3.0  # times a check's stated error


def evaluate(
    run: Model | OneSolution | str | Path,
    reference: Arrays,
    *,
    inputs: Arrays | None = None,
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
    columns = opened(reference, problem, hints, problem.fields)
    allowed = replace(allowed, share=allowed.share or 0.01)
    if times is not None:
        if "t" in columns.arrays:
            raise InputError(f"{columns.origin} has its own times. Leave out --times.")
        listed = as_times(times, problem)
        if columns.lines is not None and len(listed) > 1:
            raise InputError(f"{columns.origin} is a table with no column t, so it is at one time.")
        columns = replace(
            columns,
            arrays={
                **columns.arrays,
                "t": listed if columns.lines is None else listed.repeat(len(columns.lines)),
            },
        )
    if isinstance(model, OneSolution):
        if inputs is not None:
            raise InputError("One solution has no inputs. Leave out --inputs.")
        return _of_one_solution(model, columns, allowed, hints)
    if inputs is None:
        members = Members.with_solutions(problem, columns, hints)
        return _of_an_operator(model, members, members.file, allowed)
    members = Members.of(problem, inputs, hints)
    solutions = members.beside(columns, hints)
    return _of_an_operator(model, members.on_the_points_of(solutions), solutions, allowed)


def _of_an_operator(
    model: Model, members: Members, solutions: Arranged, allowed: Tolerance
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
        values = predictor.start(members.read(rows))
        return None if values is None else values[:, :, :count]

    checks = Scores(problem.fields, count)
    for row in np.unique(np.linspace(0, members.count - 1, _CHECKED).astype(int)).tolist():
        given = read_given(problem, members.read(slice(row, row + 1)), model.operator.shape)
        solved = solve(
            default_scheme(problem),
            given,
            times,
            points,
            Tolerance(min(allowed.share or 0.01, 0.01) / 10, {}),
        )
        checks.add(
            solved.values[:, :, :count],
            truth(slice(row, row + 1)),
            solved.errors[..., :count],
            evenly,
            start(slice(row, row + 1)),
        )
    gap = _checked_gap(checks, allowed, solutions.origin)
    scores, trusted = Scores(problem.fields, count), 0
    for rows in members.batches(solutions.values_each):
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
        "checked": min(_CHECKED, members.count),
        "inputs": members.count,
        "trusted": trusted,
    }


def _of_one_solution(
    model: OneSolution, columns: Columns, allowed: Tolerance, hints: Hints
) -> dict[str, Any]:
    """Its stated error comes from an independent check, so a larger gap is the reference's."""
    problem, coordinates = model.problem, model.problem.domain.coordinates
    columns = replace(columns, arrays=by_component(columns.arrays, problem))
    fields = tuple(field for field in problem.fields if field in columns.arrays) or (
        columns.find(problem.fields[0]),
    )
    labels = columns.about(MEMBER).cells
    if labels is not None and len(set(labels)) > 1:
        raise InputError(f"{columns.origin} has several inputs' solutions, and one is wanted.")
    if is_a_grid(columns, coordinates, fields):
        rows = arrange(columns, dict.fromkeys(fields, coordinates), problem, hints).as_rows()
    else:
        rows = {name: columns.whole(columns.find(name)).ravel() for name in coordinates}
        rows |= {field: columns.with_gaps(field).ravel() for field in fields}
        if len({len(values) for values in rows.values()}) > 1:
            raise InputError(f"{columns.origin} needs as many values of each coordinate and field.")
    answers = model.predict({name: rows[name] for name in coordinates})
    known = np.isfinite([rows[field] for field in fields]).all(axis=0)
    if not known.any():
        raise InputError(f"{columns.origin} has no row with a value of {' and '.join(fields)}.")
    truth, values = (np.array([part[field][known] for field in fields]) for part in (rows, answers))
    if problem.domain.steady:  # a pressure is known only up to a constant
        values += np.isin(fields, floating_fields(problem))[:, None] * (truth - values).mean(
            axis=1, keepdims=True
        )
    initial = None
    if not problem.domain.steady:
        places = {name: rows[name][known] for name in coordinates}
        at_start = model.predict(places | {"t": np.full(known.sum(), problem.domain.time.low)})
        initial = np.array([at_start[field] for field in fields])[None, None]
    stated = np.array([model.result["error"][field] for field in fields], float)
    scores = Scores(fields, len(fields))
    scores.add(
        values[None, None],
        truth[None, None],
        stated[None, None],
        np.full(known.sum(), 1 / known.sum()),
        initial,
    )
    figures = {name: own | {"covered": None} for name, own in scores.by_name().items()}
    return {"fields": figures, "reference_gap": _checked_gap(scores, allowed, columns.origin)}


def _checked_gap(checks: Scores, allowed: Tolerance, origin: str) -> float | None:
    """As a share of how the fields vary. None if the check itself is unverified."""
    figures = checks.by_name()
    most = allowed_error(allowed, checks.names, checks.variations())
    for (name, check), own in zip(figures.items(), most, strict=True):
        if check["stated"] is None or check["error_share"] is None:
            continue
        if check["error"] > _DOUBT * check["stated"] + own:
            raise InputError(
                f"{origin} does not solve the stated equation: '{name}' is off by "
                f"{check['error_share']:.1%} of how it varies. Check its coefficients, times, "
                "centring and order of axes. To accept a rough reference, raise --tolerance."
            )
    if any(check["stated"] is None for check in figures.values()):
        return None
    return float(max(check["error_share"] or 0 for check in figures.values()))
