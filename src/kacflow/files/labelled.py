"""Results as they are written: arrays whose dimensions have names."""

from collections.abc import Callable, Mapping
from itertools import chain
from pathlib import Path

import numpy as np

MEMBER, POINT = "input", "point"

Dimensions = tuple[str, ...]
Cells = Callable[[], np.ndarray | None]  # the triangles between scattered points in a plane


class Labelled(dict[str, np.ndarray]):
    """Arrays by name. `dimensions` names the axes of each."""

    def __init__(
        self, parts: Mapping[str, tuple[Dimensions, np.ndarray]], cells: Cells = lambda: None
    ) -> None:
        super().__init__({name: values for name, (_, values) in parts.items()})
        self.dimensions = {name: dimensions for name, (dimensions, _) in parts.items()}
        self.cells = cells

    @property
    def sizes(self) -> dict[str, int]:
        """Of each dimension, in the order that arrays have them."""
        pairs = (
            zip(self.dimensions[name], self[name].shape, strict=True) for name in self.dimensions
        )
        sizes = dict(chain.from_iterable(pairs))
        return {key: sizes[key] for key in (MEMBER, *"txyz") if key in sizes} | sizes

    def spread(self, name: str) -> np.ndarray:
        """Over every dimension."""
        sizes = self.sizes
        shape = [size if key in self.dimensions[name] else 1 for key, size in sizes.items()]
        return np.broadcast_to(self[name].reshape(shape), tuple(sizes.values()))

    def of_members(self, wanted: bool = True) -> dict[str, np.ndarray]:
        """Those with a row for each input, or else the others."""
        return {n: v for n, v in self.items() if (MEMBER in self.dimensions[n]) == wanted}

    def save(self, path: str | Path) -> None:
        """As `.npz`, `.csv`, `.nc` or `.pvd`."""
        from kacflow.files.formats import write  # which imports this module

        write(Path(path), [self], self.sizes.get(MEMBER, 1))

    def __repr__(self) -> str:
        shapes = ", ".join(f"{name}: {values.shape}" for name, values in self.items())
        return f"{type(self).__name__}({shapes})"
