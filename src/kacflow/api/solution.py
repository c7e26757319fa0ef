"""What `predict` and `simulate` return."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from kacflow.files.arrays import write_arrays
from kacflow.files.formats import check_destination
from kacflow.problem.outputs import varies_in_space
from kacflow.problem.problem import Problem
from kacflow.space.points import Points


class Solution(Mapping[str, np.ndarray]):
    """Arrays by name: the coordinates, `t`, each field and output, its `NAME_error`, and `trusted`.

    `notes` says how they were found, as plain data.
    """

    def __init__(
        self,
        problem: Problem,
        points: Points,
        times: np.ndarray,
        values: np.ndarray,
        errors: np.ndarray,
        trusted: np.ndarray,
        notes: dict[str, Any],
        standard_errors: np.ndarray | None = None,
    ) -> None:
        self.fields, self.notes = problem.answers[: values.shape[2]], notes
        steady = points.domain.steady
        self._arrays = {
            **points.coordinates,
            **({} if steady else {"t": times}),
            "trusted": trusted,
        }
        kinds = {"": values, "_error": errors, "_standard_error": standard_errors}
        for index, name in enumerate(self.fields):
            for suffix, array in kinds.items():
                if array is not None:
                    self._arrays[name + suffix] = array[:, 0 if steady else slice(None), index]
            if name in problem.outputs and not varies_in_space(
                problem.outputs[name], problem.domain
            ):
                leading = self[name].shape[: -len(points.shape)]
                self._arrays[name] = self[name].reshape(*leading, -1)[..., 0]

    def __getitem__(self, name: str) -> np.ndarray:
        return self._arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __repr__(self) -> str:
        return f"Solution({', '.join(f'{name}: {self[name].shape}' for name in self)})"

    def save(self, path: str | Path) -> None:
        check_destination(Path(path), [".npz"])
        write_arrays(Path(path), self)
