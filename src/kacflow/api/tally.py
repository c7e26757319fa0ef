"""Running summaries of many inputs' answers, which need not all be in memory."""

from collections import Counter
from typing import Any

import numpy as np

from kacflow.api.results import result_in_users_terms
from kacflow.api.solution import DataVars, SolutionBatch
from kacflow.numerics.statistics import QUANTILES, StreamingStatistics
from kacflow.outputs.unbounded import UnboundedNotes
from kacflow.problem.hidden import without_hidden
from kacflow.solvers import default_scheme
from kacflow.stochastic import monte_carlo


class Tally:
    """Counts the inputs and those that were trusted, and keeps their stated errors."""

    def __init__(self) -> None:
        self.inputs = 0
        self.trusted = 0
        self.counts = Counter[str]()
        self.unbounded = UnboundedNotes()
        # For each batch, (2, N, fields + outputs): the mean and the largest over time.
        self.errors: list[np.ndarray] = []

    def add(self, batch: SolutionBatch) -> SolutionBatch:
        """Count a batch, and return it."""
        self.inputs += len(batch.trusted)
        self.trusted += int(batch.trusted.sum())
        self.counts.update(batch.notes)
        self.unbounded = batch.unbounded | self.unbounded
        errors = [batch.errors.mean(axis=1), batch.errors.max(axis=1)]
        self.errors.append(np.minimum(errors, np.finfo("f4").max).astype("f4"))
        self.problem = batch.problem
        return batch

    def notes(self) -> dict[str, Any]:
        """Return the counts, and each result's median and largest stated error, if it has any."""
        stated: dict[str, Any] = {}
        by_result = np.concatenate(self.errors, axis=1).T
        for name, errors in zip(self.problem.result_names, by_result, strict=False):
            stated[name] = None
            if len(finite := errors[np.isfinite(errors[:, 0])]):
                median, largest = np.median(finite[:, 0]), finite.max()
                stated[name] = {"median": float(median), "largest": float(largest)}
        stated = without_hidden(self.problem, stated)
        notes = {"inputs": self.inputs, "trusted": self.trusted, "stated_error": stated}
        notes |= {"unbounded": self.unbounded} if self.unbounded else {}
        return result_in_users_terms(notes, self.problem)

    def prediction_notes(self, fallback: bool) -> dict[str, Any]:
        """Return `notes`, with why inputs were out of distribution and how the fallback fared."""
        violations = {name: n for name, n in self.counts.items() if n and name != "unmet"}
        notes = self.notes() | {"unlike_the_family": violations}
        if fallback and violations:
            solver = (
                monte_carlo.NAME
                if self.problem.domain.is_hypercube
                else default_scheme(self.problem).name
            )
            notes["fallback"] = {"solver": solver, "tolerance_met": not self.counts["unmet"]}
        return notes


class EnsembleSummary:
    """Statistics of the answers over the inputs, at each time and point."""

    def __init__(self, first: SolutionBatch) -> None:
        """Take the shapes from the `first` batch, which is not yet added."""
        self.values = StreamingStatistics(_as_rows(first)[0])
        self.squared_errors = np.zeros(first.errors.shape[1:])

    def add(self, batch: SolutionBatch) -> None:
        """Include a batch."""
        self.values.add(_as_rows(batch))
        self.squared_errors += np.sum(batch.errors**2, axis=0)

    def data_vars(self, batch: SolutionBatch) -> DataVars:
        """Return each result's mean, deviation, quantiles and RMS error, laid out as `batch` is."""
        statistics = {"mean": self.values.mean(), "std": self.values.std()}
        for level, values in zip(QUANTILES, self.values.quantiles(), strict=True):
            statistics[f"q{100 * level:02.0f}"] = values
        data_vars: DataVars = {}
        for kind, row in statistics.items():
            values, numbers = np.split(row, [batch.values[0].size])
            values = values.reshape(1, *batch.values.shape[1:])
            own = None if batch.numbers is None else numbers.reshape(1, *batch.numbers.shape[1:])
            data_vars |= batch.data_vars(f"_{kind}", values, per_sample=False, numbers=own)
        errors = np.sqrt(self.squared_errors / self.values.count)
        return data_vars | batch.data_vars("_error", errors[None], per_sample=False)


def _as_rows(batch: SolutionBatch) -> np.ndarray:
    """Return all of each input's answers in one row: the values, and then the numbers."""
    parts = (batch.values,) if batch.numbers is None else (batch.values, batch.numbers)
    return np.hstack([part.reshape(len(part), -1) for part in parts])
