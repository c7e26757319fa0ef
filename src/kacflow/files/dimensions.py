"""Arrays whose dimensions have names: what every writer takes."""

from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Self

import numpy as np

from kacflow.files.vtk_cells import Cells

# The dimensions that count samples, and scattered points.
SAMPLE_DIM = "input"
POINT_DIM = "point"

Dimensions = tuple[str, ...]
VerbatimColumns = dict[str, tuple[str, np.ndarray] | None]
CellsFn = Callable[[], Cells | None]


class DimensionedArrays(dict[str, np.ndarray]):
    """A dictionary of arrays, with a name for each axis of each.

    Attributes:
        dimensions: The names of each array's axes.
        cells: A function that returns the cells between scattered points, or None.
        verbatim: The heading and the cells of each array that came from a table, to be written to
            a table again. None leaves an array out.
        sources: The files that were read to make the arrays.
        space: The names of the coordinates that are drawn as x, y and z.
    """

    def __init__(
        self,
        parts: Mapping[str, tuple[Dimensions, np.ndarray]],
        cells: CellsFn = lambda: None,
        axis_names: Mapping[str, str] | None = None,
    ) -> None:
        """Take each array with its dimensions. `axis_names` renames any of x, y and z."""

        def named(key: str) -> str:
            return (axis_names or {}).get(key, key)

        super().__init__({named(name): values for name, (_, values) in parts.items()})
        self.dimensions = {named(n): tuple(map(named, own)) for n, (own, _) in parts.items()}
        # An axis that gave its own name to another is not there.
        taken = set((axis_names or {}).values())
        self.space = tuple("" if axis in taken else named(axis) for axis in "xyz")
        self.cells = cells
        self.verbatim: VerbatimColumns = {}
        self.sources: tuple[Path, ...] = ()

    def add_sources(self, sources: Iterable[Path]) -> Self:
        """Mark these files as ones that saving must not replace."""
        self.sources += tuple(sources)
        return self

    @property
    def sizes(self) -> dict[str, int]:
        """The length of each dimension, in the order in which the arrays have them."""
        pairs = (
            zip(self.dimensions[name], self[name].shape, strict=True) for name in self.dimensions
        )
        sizes = dict(chain.from_iterable(pairs))
        return {key: sizes[key] for key in (SAMPLE_DIM, "t", *self.space) if key in sizes} | sizes

    def broadcast(self, name: str, values: np.ndarray | None = None) -> np.ndarray:
        """Return the array `name`, or other `values` of its shape, over every dimension."""
        values = self[name] if values is None else values
        sizes = self.sizes
        shape = [size if key in self.dimensions[name] else 1 for key, size in sizes.items()]
        return np.broadcast_to(values.reshape(shape), tuple(sizes.values()))

    def sample_numbers(self, start: int) -> np.ndarray:
        """Return each sample's number, counted from `start`, over every dimension."""
        shape = tuple(self.sizes.values())
        return np.broadcast_to(
            start + np.arange(shape[0]).reshape(-1, *[1] * len(shape[1:])), shape
        )

    def per_sample(self, varying: bool = True) -> dict[str, np.ndarray]:
        """Return the arrays that have a row for each sample or, if not `varying`, the others."""
        return {n: v for n, v in self.items() if (SAMPLE_DIM in self.dimensions[n]) == varying}

    def __repr__(self) -> str:
        shapes = ", ".join(f"{name}: {values.shape}" for name, values in self.items())
        return f"{type(self).__name__}({shapes})"
