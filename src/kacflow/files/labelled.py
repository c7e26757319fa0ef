"""Results as they are written: arrays whose dimensions have names."""

from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Self

import numpy as np

SAMPLE_DIM, POINT_DIM = "input", "point"

Dimensions = tuple[str, ...]
VerbatimColumns = dict[str, tuple[str, np.ndarray] | None]
TrianglesFn = Callable[[], np.ndarray | None]  # the triangles between scattered points in a plane


class LabelledArrays(dict[str, np.ndarray]):
    """Arrays by name. `dimensions` names the axes of each.

    `verbatim` has the heading and the cells of each array that came from a table, to be written to
    a table again. None leaves an array out. `sources` are the files that were read for it.
    """

    def __init__(
        self, parts: Mapping[str, tuple[Dimensions, np.ndarray]], cells: TrianglesFn = lambda: None
    ) -> None:
        super().__init__({name: values for name, (_, values) in parts.items()})
        self.dimensions = {name: dimensions for name, (dimensions, _) in parts.items()}
        self.triangles = cells
        self.verbatim: VerbatimColumns = {}
        self.sources: tuple[Path, ...] = ()

    def add_sources(self, sources: Iterable[Path]) -> Self:
        """Marks these files as ones that `save` must not replace."""
        self.sources += tuple(sources)
        return self

    @property
    def sizes(self) -> dict[str, int]:
        """Of each dimension, in the order that arrays have them."""
        pairs = (
            zip(self.dimensions[name], self[name].shape, strict=True) for name in self.dimensions
        )
        sizes = dict(chain.from_iterable(pairs))
        return {key: sizes[key] for key in (SAMPLE_DIM, *"txyz") if key in sizes} | sizes

    def broadcast(self, name: str, values: np.ndarray | None = None) -> np.ndarray:
        """Over every dimension: that array, or other `values` of its shape."""
        values = self[name] if values is None else values
        sizes = self.sizes
        shape = [size if key in self.dimensions[name] else 1 for key, size in sizes.items()]
        return np.broadcast_to(values.reshape(shape), tuple(sizes.values()))

    def per_sample(self, wanted: bool = True) -> dict[str, np.ndarray]:
        """Those with a row for each input, or else the others."""
        return {n: v for n, v in self.items() if (SAMPLE_DIM in self.dimensions[n]) == wanted}

    def save(self, path: str | Path) -> None:
        """As `.npz`, `.csv`, `.nc` or `.pvd`. A file that it was made from is refused."""
        from kacflow.files.formats import write

        write(Path(path), [self], self.sizes.get(SAMPLE_DIM, 1))

    def __repr__(self) -> str:
        shapes = ", ".join(f"{name}: {values.shape}" for name, values in self.items())
        return f"{type(self).__name__}({shapes})"
