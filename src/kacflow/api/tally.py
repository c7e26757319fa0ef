"""What is worth saying of many inputs' answers."""

from collections import Counter
from typing import Any

import numpy as np

from kacflow.api.solution import DataVars, SolutionBatch
from kacflow.numerics.statistics import QUANTILES, StreamingStatistics
from kacflow.solvers import default_scheme


class Tally:
    """Their number, which were trusted, and the stated errors."""

    def __init__(self) -> None:
        self.inputs = self.trusted = 0
        self.counts = Counter[str]()
        self.errors: list[np.ndarray] = []  # each input's mean and largest, over time

    def add(self, batch: SolutionBatch) -> SolutionBatch:
        self.inputs += len(batch.trusted)
        self.trusted += int(batch.trusted.sum())
        self.counts.update(batch.notes)
        self.errors.append(np.array([batch.errors.mean(axis=1), batch.errors.max(axis=1)], "f4"))
        self.problem = batch.problem
        return batch

    def notes(self) -> dict[str, Any]:
        stated: dict[str, Any] = {}
        for name, errors in zip(
            self.problem.result_names, np.concatenate(self.errors, 1).T, strict=False
        ):
            known = errors[np.isfinite(errors[:, 0])]
            stated[name] = (
                {"median": float(np.median(known[:, 0])), "largest": float(known.max())}
                if len(known)
                else None
            )
        return {"inputs": self.inputs, "trusted": self.trusted, "stated_error": stated}

    def prediction_notes(self, fallback: bool) -> dict[str, Any]:
        unlike = {trait: n for trait, n in self.counts.items() if n and trait != "unmet"}
        solver = {
            "solver": default_scheme(self.problem).name,
            "tolerance_met": not self.counts["unmet"],
        }
        return (
            self.notes()
            | {"unlike_the_family": unlike}
            | ({"fallback": solver} if fallback and unlike else {})
        )


class EnsembleSummary:
    """The statistics of the answers themselves."""

    def __init__(self, first: SolutionBatch) -> None:
        self.values = StreamingStatistics(first.values[0])
        self.squared_errors = np.zeros(first.errors.shape[1:])

    def add(self, batch: SolutionBatch) -> None:
        self.values.add(batch.values)
        self.squared_errors += np.sum(batch.errors**2, axis=0)

    def data_vars(self, batch: SolutionBatch) -> DataVars:
        figures = {"mean": self.values.mean(), "std": self.values.std()}
        figures |= {
            f"q{100 * q:02.0f}": v for q, v in zip(QUANTILES, self.values.quantiles(), strict=True)
        }
        figures["error"] = np.sqrt(self.squared_errors / self.values.count)
        parts: DataVars = {}
        for kind, values in figures.items():
            parts |= batch.data_vars(f"_{kind}", values[None], of_each=False)
        return parts
