"""The base class of results: arrays with named dimensions, which can save themselves."""

from pathlib import Path

from kacflow.files.dimensions import (
    SAMPLE_DIM,
    DimensionedArrays,
)
from kacflow.files.formats import write


class LabelledArrays(DimensionedArrays):
    """Arrays with named dimensions, which can be saved in any format that kacflow writes."""

    def save(self, path: str | Path) -> None:
        """Write the arrays as `.npz`, `.csv`, `.nc`, `.vtu` or `.pvd`, by the suffix of `path`.

        Raises:
            InputError: If the suffix is none of those, if the file cannot be written, or if it is
                one that the arrays were made from.
        """
        write(Path(path), [self], self.sizes.get(SAMPLE_DIM, 1))
