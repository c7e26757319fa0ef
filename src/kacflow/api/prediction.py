"""Many inputs' answers, worked out a few at a time as they are needed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import jax
import numpy as np

from kacflow import devices
from kacflow.api.arguments import check_output_size
from kacflow.api.predictor import Predictor
from kacflow.api.solution import Solution, SolutionBatch
from kacflow.api.tally import EnsembleSummary, Tally
from kacflow.errors import InputError
from kacflow.estimators.scores import MetricAccumulator
from kacflow.files.formats import write
from kacflow.inputs.reader import SampleReader
from kacflow.spaces.choice import discretise


@dataclass(frozen=True, eq=False)
class Prediction:
    """Iterating over it gives a `Solution` for each batch. Memory stays level."""

    samples: SampleReader
    predictor: Predictor
    progress: Callable[[int, int], None]  # the inputs that are done, and all of them
    sources: tuple[Path, ...] = ()  # the files of inputs and points

    def _batches(self, tally: Tally) -> Iterator[SolutionBatch]:
        for batch in (
            self._distributed_batches() if jax.process_count() > 1 else self._local_batches()
        ):
            yield tally.add(batch)
            self.progress(tally.inputs, self.samples.count)

    def _local_batches(self) -> Iterator[SolutionBatch]:
        for rows in self.samples.batches():
            yield from self.predictor.batches(self.samples.read(rows))

    def _distributed_batches(self) -> Iterator[SolutionBatch]:
        predictor = self.predictor

        def answer(arrays: dict[str, np.ndarray]) -> list[np.ndarray]:
            batch = _concatenate_batches(list(predictor.batches(arrays)))
            counts = np.array([*batch.notes]), np.array([*batch.notes.values()])
            return [batch.values, batch.errors, batch.trusted, *counts]

        jobs = map(self.samples.read, self.samples.batches(int(np.prod(predictor.shape))))
        for _, (values, errors, trusted, traits, counts) in devices.distributed_map(answer, jobs):
            notes = dict(zip(traits.tolist(), counts.tolist(), strict=True))
            yield SolutionBatch(
                predictor.problem, predictor.points, predictor.times, values, errors, trusted, notes
            )

    def __iter__(self) -> Iterator[Solution]:
        return self._solutions(Tally())

    def _solutions(self, tally: Tally) -> Iterator[Solution]:
        for batch in self._batches(tally):
            rows = slice(tally.inputs - len(batch.values), tally.inputs)
            yield (
                Solution.of(batch, {})
                .with_labels(self.samples.labels(rows))
                .add_sources(self.sources)
            )

    def collect(self) -> Solution:
        check_output_size(self.samples.count, *self.predictor.shape)
        tally = Tally()
        batch = _concatenate_batches(list(self._batches(tally)))
        solution = Solution.of(batch, tally.prediction_notes(self.predictor.fallback))
        return solution.with_labels(self.samples.labels()).add_sources(self.sources)

    def save(self, path: str | Path) -> dict[str, Any]:
        """Write every solution, and give the notes on them."""
        tally = Tally()
        parts = self._solutions(tally)
        first, count = next(parts), self.samples.count
        if devices.is_main_process():
            write(Path(path), chain([first], parts), count)
        for _ in parts:  # the other processes only do their share
            pass
        shapes = {
            name: (count, *first[name].shape[1:]) for name in self.predictor.problem.result_names
        }
        return {"shapes": shapes} | tally.prediction_notes(self.predictor.fallback)

    def summary(self) -> Solution:
        """For each field and output: `NAME_mean`, `_std`, `_q05` to `_q95`, and `_error`."""
        check_output_size(512, *self.predictor.shape)
        tally, summary = Tally(), None
        for batch in self._batches(tally):
            summary = summary or EnsembleSummary(batch)
            summary.add(batch)
        assert summary is not None
        notes = tally.prediction_notes(self.predictor.fallback)
        return Solution(batch, summary.data_vars(batch), notes).add_sources(self.sources)

    def verify(self, count: int) -> dict[str, Any]:
        """The true error beside the stated one, for so many inputs spread evenly through them."""
        if count < 1:
            raise InputError("The number of inputs to verify must be at least 1.")
        problem, shape = self.predictor.problem, self.predictor.operator.shape
        discretisation, scores = (
            discretise(problem),
            MetricAccumulator(problem.result_names, len(problem.fields)),
        )
        predictor = replace(self.predictor, points=discretisation.points(shape))
        chosen = np.unique(
            np.linspace(0, self.samples.count - 1, min(count, self.samples.count)).round()
        ).astype(int)
        for rows in self.samples.batches(int(np.prod(predictor.shape))):
            if len(own := chosen[(rows.start <= chosen) & (chosen < rows.stop)] - rows.start):
                arrays = self.samples.read(rows)
                arrays |= {name: arrays[name][own] for name in self.samples.sources}
                batch = _concatenate_batches(list(predictor.batches(arrays)))
                truth = predictor.solve_classically(arrays, np.arange(len(own)), 5).values
                scores.add(
                    batch.values,
                    truth,
                    batch.errors,
                    discretisation.weights(shape),
                    predictor.initial_values(arrays),
                )
        return {
            name: figures | {"inputs": len(chosen)} for name, figures in scores.by_name().items()
        }


def _concatenate_batches(batches: list[SolutionBatch]) -> SolutionBatch:
    first = batches[0]
    arrays: dict[str, Any] = {
        key: np.concatenate([getattr(b, key) for b in batches])
        for key in ("values", "errors", "trusted")
    }
    notes = {trait: sum(batch.notes[trait] for batch in batches) for trait in first.notes}
    return replace(first, notes=notes, **arrays)
