"""What `predict` and `simulate` return."""

from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np

from kacflow.api.cells import cells_between
from kacflow.files.dimensions import POINT_DIM, SAMPLE_DIM, Dimensions
from kacflow.files.labelled import LabelledArrays
from kacflow.inputs.reader import SampleReader
from kacflow.outputs.unbounded import UnboundedNotes
from kacflow.problem.hidden import as_stated, hidden_fields
from kacflow.problem.outputs import varies_in_space
from kacflow.problem.problem import Problem
from kacflow.spaces.points import Points

if TYPE_CHECKING:
    import pandas as pd

# Arrays by name, each with the names of its dimensions, as in xarray.
DataVars = dict[str, tuple[Dimensions, np.ndarray]]


def dimensions_of(points: Points) -> Dimensions:
    """Return the names of the dimensions of values at these points."""
    return (POINT_DIM,) if points.scattered else tuple(points.coordinates)


def labelled_coordinates(points: Points) -> DataVars:
    """Return the points' coordinates, each with its dimension."""
    return {a: ((POINT_DIM if points.scattered else a,), v) for a, v in points.coordinates.items()}


def is_number(problem: Problem) -> np.ndarray:
    """Return (fields + outputs,): whether each result is one number at each time."""
    outputs = [not varies_in_space(output, problem.domain) for output in problem.outputs.values()]
    return np.array([False] * len(problem.fields) + outputs)


@dataclass(frozen=True, eq=False)
class SolutionBatch:
    """The answers to N inputs, as plain arrays. The outputs count as further fields.

    Attributes:
        problem: The problem that was solved.
        points: Where the values lie.
        times: The times of the snapshots.
        values: The answers, (N, times, fields + outputs, *points.shape), less any `numbers`.
        errors: The stated root mean square errors, (N, times, fields + outputs).
        trusted: Whether each input is like the training family, (N,).
        notes: How many inputs failed each test of that, and under `unmet` whether the fallback
            missed its tolerance.
        numbers: The outputs that are one number, (N, times, those). None if `values` has them too,
            repeated at every point.
        positions: Where the points move with the shape, each of their coordinates, (N, points).
        unbounded: The outputs that have no finite value for some input.
    """

    problem: Problem
    points: Points
    times: np.ndarray
    values: np.ndarray
    errors: np.ndarray
    trusted: np.ndarray
    notes: dict[str, Any] = field(default_factory=dict)
    numbers: np.ndarray | None = None
    positions: dict[str, np.ndarray] = field(default_factory=dict)
    unbounded: UnboundedNotes = field(default_factory=dict)

    def all_values(self) -> np.ndarray:
        """Return (N, times, fields + outputs, *points.shape), with each number at every point."""
        if self.numbers is None or not self.numbers.size:
            return self.values
        values, single = np.empty(self.errors.shape + self.points.shape), is_number(self.problem)
        values[:, :, ~single] = self.values
        values[:, :, single] = self.numbers[(..., *[None] * len(self.points.shape))]
        return values

    def set_results(self, rows: np.ndarray, values: np.ndarray) -> None:
        """Replace some inputs' answers, from an array that is laid out as `all_values` is."""
        if self.numbers is not None:
            single = is_number(self.problem)
            self.numbers[rows] = values.reshape(*values.shape[:3], -1)[..., 0][..., single]
            values = values[:, :, ~single]
        self.values[rows] = values

    def data_vars(
        self,
        suffix: str,
        values: np.ndarray,
        per_sample: bool = True,
        numbers: np.ndarray | None = None,
    ) -> DataVars:
        """Split (N, times, fields + outputs, ...) into an array `NAME` + `suffix` for each.

        A steady problem loses the axis of time, and an output that is one number those of space.
        Unless `per_sample`, N is 1, and its axis is dropped too. If there are `numbers`, they hold
        those outputs, and `values` the other results.
        """
        problem, data_vars = self.problem, {}
        dimensions = (SAMPLE_DIM, "t", *dimensions_of(self.points))
        each = iter(np.moveaxis(values, 2, 0))
        each_number = each if numbers is None else iter(np.moveaxis(numbers, 2, 0))
        for name, is_single in zip(problem.result_names, is_number(problem), strict=True):
            if (array := next(each_number if is_single else each, None)) is None:
                break
            if name in hidden_fields(problem):
                continue
            kept = [per_sample, not problem.domain.steady, *[not is_single] * (array.ndim - 2)]
            array = array[tuple(slice(None) if keep else 0 for keep in kept)]
            data_vars[name + suffix] = tuple(compress(dimensions, kept)), np.asarray(array)
        return data_vars


class Solution(LabelledArrays):
    """The result of `predict` or `simulate`: a mapping from names to NumPy arrays.

    For N inputs it has these entries, in physical units. A steady problem has no axis of times.

    | Name | Shape | Meaning |
    |---|---|---|
    | each axis, and `t` | vectors | The points and the times. |
    | each field and output | `(N, times, *points)` | One that is a number has no points. |
    | `NAME_error` | `(N, times)` | The stated root mean square error over the domain. |
    | `trusted` | `(N,)` | False for an input that is out of distribution. |

    Where the shape is an input and no points were asked for, each axis is `(N, points)`: the mesh's
    nodes on that input's own shape.

    An output that is unbounded, as the peak stress at a sharp corner is, has an infinite value and
    the error NaN. `notes["unbounded"]` says where.

    `solution.save(path)` writes it in the format that the suffix names, and `solution.table` has a
    row for each input and time.

    Attributes:
        notes: How the answers were found, as plain data: the number of inputs, how many were
            trusted and why not, the typical stated errors, and any classical solver that ran.
    """

    def __init__(self, batch: SolutionBatch, data_vars: DataVars, notes: dict[str, Any]) -> None:
        times: DataVars = {} if batch.problem.domain.steady else {"t": (("t",), batch.times)}
        super().__init__(
            times | labelled_coordinates(batch.points) | data_vars,
            partial(cells_between, batch.points, batch.problem.contacts),
            batch.problem.domain.names.by_axis,
        )
        self.notes = notes
        stated = as_stated(batch.problem)
        self._result_names = (*stated.outputs, *stated.fields)
        self._numbers: dict[str, np.ndarray] = {}
        self.add_sources(batch.problem.files)

    @classmethod
    def from_batch(
        cls, batch: SolutionBatch, notes: dict[str, Any], extra: DataVars | None = None
    ) -> "Solution":
        """Label a batch's values, errors and `trusted`, together with any `extra` arrays."""
        data_vars: DataVars = {a: ((SAMPLE_DIM, POINT_DIM), v) for a, v in batch.positions.items()}
        data_vars |= batch.data_vars("", batch.values, numbers=batch.numbers)
        data_vars |= batch.data_vars("_error", batch.errors)
        data_vars |= (extra or {}) | {"trusted": ((SAMPLE_DIM,), batch.trusted)}
        return cls(batch, data_vars, notes)

    @property
    def table(self) -> "pd.DataFrame":
        """A row for each input and time: the inputs that are numbers, the outputs and their errors.

        A result that varies in space has its least and greatest value at the points, as
        `min(NAME)` and `max(NAME)`.
        """
        import pandas as pd  # slow to import, and seldom needed

        cases = self.cases()
        columns = {name: cases.broadcast(name).ravel() for name in cases}
        return pd.DataFrame({SAMPLE_DIM: cases.sample_numbers(0).ravel()} | columns)

    def cases(self, extremes: bool = True) -> LabelledArrays:
        """Return the columns of `table`, as arrays over the inputs and times, which can be saved.

        Without `extremes`, the results that vary in space are left out.
        """
        parts: DataVars = {}
        if SAMPLE_DIM in self:
            parts[SAMPLE_DIM] = (SAMPLE_DIM,), self[SAMPLE_DIM]
        for name, values in self._numbers.items():
            parts[name] = (SAMPLE_DIM,), values
        if "t" in self:
            parts["t"] = ("t",), self["t"]
        for name in self._result_names:
            kept = self.dimensions[error := f"{name}_error"]
            values = self[name].reshape(*self[error].shape, -1)
            if self.dimensions[name] == kept:
                parts[name] = kept, self[name]
            elif extremes:  # these two pass over the NaN of a point outside the shape
                parts[f"min({name})"] = kept, np.fmin.reduce(values, axis=-1)
                parts[f"max({name})"] = kept, np.fmax.reduce(values, axis=-1)
            else:
                continue
            parts[error] = kept, self[error]
        cases = LabelledArrays(parts | {"trusted": ((SAMPLE_DIM,), self["trusted"])})
        cases.verbatim = self.verbatim
        return cases.add_sources(self.sources)

    def of_samples(self, samples: SampleReader, rows: slice = slice(None)) -> "Solution":
        """Note which inputs these answer, with any labels that a table gave them, in place."""
        self._numbers = samples.numbers(rows)
        if (labels := samples.labels(rows)) is not None:
            self[SAMPLE_DIM] = labels.values
            self.dimensions[SAMPLE_DIM] = (SAMPLE_DIM,)
            self.verbatim[SAMPLE_DIM] = SAMPLE_DIM, labels.cells
        return self
