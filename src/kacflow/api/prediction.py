"""The answers to many inputs, worked out a batch at a time as they are needed."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

import jax
import numpy as np

from kacflow import devices
from kacflow.api.arguments import check_output_size
from kacflow.api.solution import Solution, SolutionBatch
from kacflow.api.tally import EnsembleSummary, Tally
from kacflow.defaults import prediction as defaults
from kacflow.errors import InputError
from kacflow.estimators.scores import MetricAccumulator
from kacflow.files.atomic import atomic_write
from kacflow.files.formats import check_table_destination, write
from kacflow.files.writers import append_csv
from kacflow.inputs.reader import SampleReader
from kacflow.problem.hidden import as_stated, without_hidden
from kacflow.problem.problem import Problem
from kacflow.problem.wording import reworded_errors
from kacflow.spaces.points import Points

_SUMMARY_COPIES = 512  # a summary takes about the memory of this many inputs' answers


class BatchPredictor(Protocol):
    """Answers batches of inputs at fixed times and points. `Predictor` documents each part."""

    @property
    def problem(self) -> Problem:
        """The problem that the surrogate solves."""

    @property
    def times(self) -> np.ndarray:
        """The times of the snapshots, as the equations have them."""

    @property
    def points(self) -> Points:
        """Where the results are wanted."""

    @property
    def fallback(self) -> bool:
        """Whether a solver answers the inputs that are not trusted."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one input's results."""

    def batches(self, arrays: dict[str, np.ndarray]) -> Iterator[SolutionBatch]:
        """Answer a user's arrays, in order."""

    def initial_values(self, arrays: dict[str, np.ndarray]) -> np.ndarray | None:
        """Return the results at the time of the data, or None if the problem is steady."""

    def solve_classically(
        self, arrays: dict[str, np.ndarray], rows: np.ndarray, accuracy_ratio: float
    ) -> Any:
        """Return a solver's `values` and `errors` for these rows."""

    def solve_to(self, arrays: dict[str, np.ndarray], rtol: float) -> Any:
        """Return a solver's `values` and `errors`, to this relative error."""

    def at_verified_points(self) -> tuple["BatchPredictor", np.ndarray]:
        """Return a predictor at the points where answers are checked, and their weights."""


@dataclass(frozen=True, eq=False)
class Prediction:
    """A lazy prediction, which `Model.stream` returns.

    Iterating over it gives a `Solution` for each batch, so memory stays level however many inputs
    there are. Each iteration, and each method, goes through the inputs anew.

    Attributes:
        samples: The inputs.
        predictor: What answers a batch of them.
        times: The user's times of the snapshots.
        progress: Called after each batch, with the number of inputs done and the total.
        sources: The files of inputs and points, which no result may overwrite.
    """

    samples: SampleReader
    predictor: BatchPredictor
    times: np.ndarray
    progress: Callable[[int, int], None]
    sources: tuple[Path, ...] = ()

    def __iter__(self) -> Iterator[Solution]:
        """Yield a `Solution` for each batch of inputs, in order."""
        return self._solutions(Tally())

    def collect(self) -> Solution:
        """Answer every input, in memory, as `Model.predict` does.

        Returns:
            One `Solution` for all the inputs.

        Raises:
            InputError: If it would be too large for memory.
        """
        check_output_size(self.samples.count, *self.predictor.shape)
        tally = Tally()
        batch = _concatenate_batches(list(self._batches(tally)))
        solution = Solution.from_batch(batch, tally.prediction_notes(self.predictor.fallback))
        return solution.of_samples(self.samples).add_sources(self.sources)

    def save(
        self, path: str | Path | None = None, *, table: str | Path | None = None
    ) -> dict[str, Any]:
        """Write every answer to a file, a batch at a time.

        Args:
            path: The file, whose suffix gives the format. A failure leaves an old one as it was.
            table: A CSV file for `Solution.table`, which has a row for each input and time.

        Returns:
            What `Solution.notes` would hold, and the shape of each result under `shapes`.

        Raises:
            InputError: If an input is invalid, or the path is also an input.
        """
        if not (path or table):
            raise InputError("Give a file to write: for the results, for their table, or both.")
        tally, count = Tally(), self.samples.count
        solutions = self._solutions(tally)
        solutions = chain([first := next(solutions)], solutions)
        with ExitStack() as stack:
            if table and devices.is_main_process():
                check_table_destination(Path(table), first.sources, Path(path) if path else None)
                solutions = _tabulated(solutions, stack.enter_context(atomic_write(Path(table))))
            if path and devices.is_main_process():
                write(Path(path), solutions, count)
            for _ in solutions:  # the other processes compute their part, and write nothing
                pass
        names = as_stated(self.predictor.problem).result_names
        shapes = {name: (count, *first[name].shape[1:]) for name in names}
        return {"shapes": shapes} | tally.prediction_notes(self.predictor.fallback)

    def summary(self) -> Solution:
        """Compute statistics over the inputs, at each time and point.

        Returns:
            For each field and output: `NAME_mean`, `NAME_std`, the quantiles `NAME_q05` to
            `NAME_q95`, and `NAME_error`, the root mean square of the stated errors.

        Raises:
            InputError: If there are too many times and points for memory.
        """
        check_output_size(_SUMMARY_COPIES, *self.predictor.shape)
        tally, summary = Tally(), None
        for batch in self._batches(tally):
            summary = summary or EnsembleSummary(batch)
            summary.add(batch)
        assert summary is not None
        notes = tally.prediction_notes(self.predictor.fallback)
        return Solution(batch, summary.data_vars(batch), notes).add_sources(self.sources)

    def verify(self, count: int) -> dict[str, Any]:
        """Solve some inputs classically, and compare the true error with the stated one.

        Args:
            count: How many inputs to solve. They are spread evenly through all of them.

        Returns:
            For each field and output: the true `error`, the same relative to how it varies as
            `error_share`, the `stated` error, the fraction of answers that it `covered`, and the
            number of `inputs`. An unbounded output is left out.

        Raises:
            InputError: If `count` is less than 1.
        """
        if count < 1:
            raise InputError("The number of inputs to verify must be at least 1.")
        problem = self.predictor.problem
        predictor, weights = self.predictor.at_verified_points()
        scores = MetricAccumulator(problem.result_names, len(problem.fields))
        total, unbounded = self.samples.count, set[str]()
        chosen = np.unique(np.linspace(0, total - 1, min(count, total)).round()).astype(int)
        for rows in self.samples.batches(math.prod(predictor.shape)):
            offsets = chosen[(rows.start <= chosen) & (chosen < rows.stop)] - rows.start
            if not len(offsets):
                continue
            arrays = self.samples.read(rows)
            arrays |= {name: arrays[name][offsets] for name in self.samples.sources}
            batch = _concatenate_batches(list(predictor.batches(arrays)))
            reference = predictor.solve_classically(
                arrays, np.arange(len(offsets)), defaults.VERIFY_ACCURACY_RATIO
            )
            initial = predictor.initial_values(arrays)
            unbounded |= {*batch.unbounded, *getattr(reference, "unbounded", ())}
            with np.errstate(invalid="ignore"):
                scores.add(batch.all_values(), reference.values, batch.errors, weights, initial)
        with np.errstate(invalid="ignore"):
            figures = without_hidden(problem, scores.by_name()).items()
        return {n: each | {"inputs": len(chosen)} for n, each in figures if n not in unbounded}

    def _solutions(self, tally: Tally) -> Iterator[Solution]:
        for batch in self._batches(tally):
            rows = slice(tally.inputs - len(batch.values), tally.inputs)
            solution = Solution.from_batch(batch, {}).of_samples(self.samples, rows)
            yield solution.add_sources(self.sources)

    def _batches(self, tally: Tally) -> Iterator[SolutionBatch]:
        batches = self._distributed_batches() if jax.process_count() > 1 else self._local_batches()
        with reworded_errors(self.predictor.problem):
            for batch in batches:
                yield tally.add(replace(batch, times=self.times))
                self.progress(tally.inputs, self.samples.count)

    def _local_batches(self) -> Iterator[SolutionBatch]:
        for rows in self.samples.batches():
            yield from self.predictor.batches(self.samples.read(rows))

    def _distributed_batches(self) -> Iterator[SolutionBatch]:
        """Divide the batches among the processes, which can exchange only arrays."""
        predictor = self.predictor

        def answer(arrays: dict[str, np.ndarray]) -> list[np.ndarray]:
            batch = _concatenate_batches(list(predictor.batches(arrays)))
            notes = np.array([*batch.notes]), np.array([*batch.notes.values()])
            return [
                batch.all_values(),
                batch.errors,
                batch.trusted,
                *notes,
                np.array([json.dumps(batch.unbounded)]),
                *batch.positions.values(),
            ]

        jobs = map(self.samples.read, self.samples.batches(math.prod(predictor.shape)))
        for _, answered in devices.distributed_map(answer, jobs):
            values, errors, trusted, names, counts, unbounded, *moved = answered
            notes = dict(zip(names.tolist(), counts.tolist(), strict=True))
            yield SolutionBatch(
                predictor.problem,
                predictor.points,
                predictor.times,
                values,
                errors,
                trusted,
                notes,
                positions=dict(zip(predictor.problem.domain.axes, moved, strict=False)),
                unbounded=json.loads(unbounded.item()),
            )


def _tabulated(solutions: Iterator[Solution], table: Path) -> Iterator[Solution]:
    """Append each batch's rows to a table as it passes."""
    start = 0
    for solution in solutions:
        append_csv(table, solution.cases(), start)
        start += len(solution["trusted"])
        yield solution


def _concatenate_batches(batches: list[SolutionBatch]) -> SolutionBatch:
    first = batches[0]
    if len(batches) == 1:
        return first
    numbers = [batch.numbers for batch in batches if batch.numbers is not None]
    return replace(
        first,
        values=np.concatenate([batch.values for batch in batches]),
        errors=np.concatenate([batch.errors for batch in batches]),
        trusted=np.concatenate([batch.trusted for batch in batches]),
        notes={name: sum(batch.notes[name] for batch in batches) for name in first.notes},
        numbers=np.concatenate(numbers) if numbers else None,
        positions={a: np.concatenate([b.positions[a] for b in batches]) for a in first.positions},
        unbounded={name: note for b in batches for name, note in b.unbounded.items()},
    )
