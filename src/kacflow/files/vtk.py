"""Writing for ParaView: one `.vtu` file, or a `.pvd` index with a folder of them beside it."""

import math
import os
import re
import secrets
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from kacflow import limits
from kacflow.errors import InputError
from kacflow.files.dimensions import SAMPLE_DIM, DimensionedArrays
from kacflow.files.vtk_cells import Cells
from kacflow.files.writers import WriteJob

_PIECE = re.compile(r"[0-9a-f]{8}-\d+-\d+\.vtu")
_CORNERS: dict[str, list[tuple[int, ...]]] = {
    "vertex": [()],
    "line": [(0,), (1,)],
    "quad": [(0, 0), (1, 0), (1, 1), (0, 1)],
    "hexahedron": [(i, j, k) for k in (0, 1) for i, j in [(0, 0), (1, 0), (1, 1), (0, 1)]],
}


def companion_paths(index: Path) -> list[Path]:
    """Return the folder and the earlier pieces that writing `index` may replace or delete."""
    folder = _vtk_folder(index)
    return [folder, *_pieces_in(folder)]


def _vtk_folder(index: Path) -> Path:
    return index.with_name(f"{index.stem}-vtk")


def _pieces_in(folder: Path) -> list[Path]:
    found = Path(os.path.realpath(folder)).glob("*.vtu")
    return [path for path in found if _PIECE.fullmatch(path.name)]


def to_vtk(job: WriteJob) -> Callable[[], None]:
    """Write an index for ParaView, and a folder with a file for each sample and time.

    The new files have new names, so the old index stays valid until it is replaced. The function
    that is returned deletes the old files.
    """
    token, times = secrets.token_hex(4), _times(job.first)
    folder = _vtk_folder(job.destination)
    if job.count * len(times) > limits.VTK_FILES:
        raise InputError(
            f"{job.destination} would need {job.count * len(times)} files, past the limit of "
            f"{limits.VTK_FILES}. Use --summary, or another format."
        )
    root = ElementTree.Element("VTKFile", type="Collection", version="0.1")
    collection = ElementTree.SubElement(root, "Collection")
    pieces = job.temp_path.parent
    for sample, snapshot, grid in _grids(job):
        name = f"{token}-{sample}-{snapshot}.vtu"
        grid.write(pieces / name, "vtu")
        entry = {"timestep": repr(float(times[snapshot])), "part": str(sample)}
        ElementTree.SubElement(collection, "DataSet", entry, file=f"{folder.name}/{name}")
    ElementTree.ElementTree(root).write(job.temp_path, "utf-8", xml_declaration=True)
    folder.mkdir(exist_ok=True)
    earlier = _pieces_in(folder)
    for piece in pieces.glob("*.vtu"):
        piece.replace(folder / piece.name)

    def delete_earlier() -> None:
        for path in earlier:
            path.unlink()

    return delete_earlier


def to_vtu(job: WriteJob) -> None:
    """Write one sample at one time, as a single file."""
    if (count := job.count * len(_times(job.first))) > 1:
        raise InputError(
            f"{job.destination} can hold one input at one time, and there are {count}. Name the "
            f"output {job.destination.with_suffix('.pvd').name}, for a series."
        )
    for _, _, grid in _grids(job):
        grid.write(job.temp_path, "vtu")


def _times(batch: DimensionedArrays) -> np.ndarray:
    return batch["t"] if batch.dimensions.get("t") == ("t",) else np.zeros(1)


def _grids(job: WriteJob) -> Iterator[tuple[int, int, Any]]:
    """Yield the index of each sample and of each snapshot, with its values as a meshio mesh."""
    import meshio

    cells = _cells(job.first)
    on_cells = {name: [values] for name, values in cells.arrays.items()}
    for start, batch in job.batches():
        names = [name for name in batch if name.isidentifier() and batch[name].dtype != object]
        fields = {n: batch.broadcast(n) for n in names if n not in (*batch.space, "t", SAMPLE_DIM)}
        samples, snapshots = range(batch.sizes.get(SAMPLE_DIM, 1)), range(len(_times(batch)))
        for sample, snapshot in product(samples, snapshots):
            index = (sample,) * (SAMPLE_DIM in batch.sizes) + (snapshot,) * ("t" in batch.sizes)
            data = {name: values[index].ravel().astype(float) for name, values in fields.items()}
            grid = meshio.Mesh(
                _points(batch, index), {cells.kind: cells.nodes}, data, dict(on_cells)
            )
            yield start + sample, snapshot, grid


def _points(batch: DimensionedArrays, index: tuple[int, ...]) -> np.ndarray:
    """Return the points (points, 3) of one sample at one time. Each may have its own shape."""
    numeric = {axis for axis in batch.space if axis in batch and batch[axis].dtype != object}
    columns = [batch.broadcast(a)[index].ravel() if a in numeric else 0.0 for a in batch.space]
    return np.column_stack(np.broadcast_arrays(*columns))


def _cells(batch: DimensionedArrays) -> Cells:
    """Return the cells that join the points."""
    space = {key: size for key, size in batch.sizes.items() if key not in (SAMPLE_DIM, "t")}
    numeric = {name for name in batch if batch[name].dtype != object}
    if "t" in numeric and "t" not in batch.sizes and np.ptp(batch["t"]) > 0:
        raise InputError("A VTK series needs the same points at every time. Use --times.")
    if not numeric & set(batch.space):
        raise InputError("A VTK file needs points in space. Use another format.")
    numbers = np.arange(math.prod(space.values()))
    if (cells := batch.cells()) is not None:
        return cells
    if not set(space) <= set(batch.space) or len(numbers) == 1:
        return Cells("vertex", numbers[:, None])
    # Cells join neighbours in rising order, since a falling axis would turn them inside out.
    rising = np.ix_(*(np.argsort(batch[axis]) for axis in space))
    grid = numbers.reshape(*space.values())[rising].squeeze()
    kind, corners = list(_CORNERS.items())[grid.ndim]
    shifted = [grid[tuple(slice(i, i - 1 or None) for i in corner)] for corner in corners]
    return Cells(kind, np.stack(shifted, axis=-1).reshape(-1, len(corners)))
