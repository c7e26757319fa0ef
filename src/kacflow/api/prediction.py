"""Many inputs' answers, worked out a few at a time as they are needed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import jax
import numpy as np

from kacflow import devices
from kacflow.accuracy.scores import Scores
from kacflow.api.arguments import check_output_size
from kacflow.api.predictor import Predictor
from kacflow.api.solution import Batch, Solution
from kacflow.api.tally import Summary, Tally
from kacflow.errors import InputError
from kacflow.files.formats import write
from kacflow.space.choice import space_of
from kacflow.space.members import Members


@dataclass(frozen=True, eq=False)
class Prediction:
    """Iterating over it gives a `Solution` for each batch. Memory stays level."""

    members: Members
    predictor: Predictor
    progress: Callable[[int, int], None]  # the inputs that are done, and all of them
    sources: tuple[Path, ...] = ()  # the files of inputs and points

    def _batches(self, tally: Tally) -> Iterator[Batch]:
        for batch in self._shared_out() if jax.process_count() > 1 else self._alone():
            yield tally.add(batch)
            self.progress(tally.inputs, self.members.count)

    def _alone(self) -> Iterator[Batch]:
        for rows in self.members.batches():
            yield from self.predictor.batches(self.members.read(rows))

    def _shared_out(self) -> Iterator[Batch]:
        predictor = self.predictor

        def answer(arrays: dict[str, np.ndarray]) -> list[np.ndarray]:
            batch = _joined(list(predictor.batches(arrays)))
            counts = np.array([*batch.notes]), np.array([*batch.notes.values()])
            return [batch.values, batch.errors, batch.trusted, *counts]

        jobs = map(self.members.read, self.members.batches(int(np.prod(predictor.shape))))
        for _, (values, errors, trusted, traits, counts) in devices.shared_out(answer, jobs):
            notes = dict(zip(traits.tolist(), counts.tolist(), strict=True))
            yield Batch(
                predictor.problem, predictor.points, predictor.times, values, errors, trusted, notes
            )

    def __iter__(self) -> Iterator[Solution]:
        return self._solutions(Tally())

    def _solutions(self, tally: Tally) -> Iterator[Solution]:
        for batch in self._batches(tally):
            rows = slice(tally.inputs - len(batch.values), tally.inputs)
            yield Solution.of(batch, {}).labelled(self.members.labels(rows)).read_from(self.sources)

    def whole(self) -> Solution:
        check_output_size(self.members.count, *self.predictor.shape)
        tally = Tally()
        batch = _joined(list(self._batches(tally)))
        solution = Solution.of(batch, tally.of_prediction(self.predictor.fallback))
        return solution.labelled(self.members.labels()).read_from(self.sources)

    def save(self, path: str | Path) -> dict[str, Any]:
        """Write every solution, and give the notes on them."""
        tally = Tally()
        parts = self._solutions(tally)
        first, count = next(parts), self.members.count
        if devices.is_first():
            write(Path(path), chain([first], parts), count)
        for _ in parts:  # the other processes only do their share
            pass
        shapes = {name: (count, *first[name].shape[1:]) for name in self.predictor.problem.answers}
        return {"shapes": shapes} | tally.of_prediction(self.predictor.fallback)

    def summary(self) -> Solution:
        """For each field and output: `NAME_mean`, `_std`, `_q05` to `_q95`, and `_error`."""
        check_output_size(512, *self.predictor.shape)
        tally, summary = Tally(), None
        for batch in self._batches(tally):
            summary = summary or Summary(batch)
            summary.add(batch)
        assert summary is not None
        notes = tally.of_prediction(self.predictor.fallback)
        return Solution(batch, summary.named(batch), notes).read_from(self.sources)

    def verify(self, count: int) -> dict[str, Any]:
        """The true error beside the stated one, for so many inputs spread evenly through them."""
        if count < 1:
            raise InputError("The number of inputs to verify must be at least 1.")
        problem, shape = self.predictor.problem, self.predictor.operator.shape
        space, scores = space_of(problem), Scores(problem.answers, len(problem.fields))
        predictor = replace(self.predictor, points=space.points(shape))
        chosen = np.unique(
            np.linspace(0, self.members.count - 1, min(count, self.members.count)).round()
        ).astype(int)
        for rows in self.members.batches(int(np.prod(predictor.shape))):
            if len(own := chosen[(rows.start <= chosen) & (chosen < rows.stop)] - rows.start):
                arrays = self.members.read(rows)
                arrays |= {name: arrays[name][own] for name in self.members.sources}
                batch = _joined(list(predictor.batches(arrays)))
                truth = predictor.solved(arrays, np.arange(len(own)), 5).values
                scores.add(
                    batch.values, truth, batch.errors, space.weights(shape), predictor.start(arrays)
                )
        return {
            name: figures | {"inputs": len(chosen)} for name, figures in scores.by_name().items()
        }


def _joined(batches: list[Batch]) -> Batch:
    first = batches[0]
    arrays: dict[str, Any] = {
        key: np.concatenate([getattr(b, key) for b in batches])
        for key in ("values", "errors", "trusted")
    }
    notes = {trait: sum(batch.notes[trait] for batch in batches) for trait in first.notes}
    return replace(first, notes=notes, **arrays)
