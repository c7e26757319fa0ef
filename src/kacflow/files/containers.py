"""The arrays in MATLAB, HDF5 and NetCDF files. Each library is imported when a file needs it."""

from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

from kacflow.errors import InputError
from kacflow.files.columns import Columns
from kacflow.files.stored import Index, Stored, reading

_MATLAB_NUMBERS = ("double", "single", "logical", "int", "uint")


def open_matlab(path: Path) -> Columns:
    """With the axes as MATLAB shows them."""
    import scipy.io

    def read(name: str, index: Index) -> Any:
        return scipy.io.loadmat(path, variable_names=[name])[name]

    with reading(path, "MATLAB file"), path.open("rb") as stream:
        if scipy.io.matlab.matfile_version(stream)[0] == 2:  # version 7.3
            return Columns(str(path), _datasets(path, reverse=True), own_order=False)
        arrays = {
            name: Stored(f"'{name}' in {path}", shape, partial(read, name)).held_whole()
            for name, shape, kind in scipy.io.whosmat(stream)
            if kind.startswith(_MATLAB_NUMBERS)
        }
        return Columns(str(path), arrays, own_order=False)


def open_hdf5(path: Path) -> Columns:
    with reading(path, "HDF5 file"):
        return Columns(str(path), _datasets(path, reverse=False), own_order=False)


def _datasets(path: Path, reverse: bool) -> dict[str, Stored]:
    """One in a group goes by its own name, unless another has that name too."""
    import h5py

    path.open("rb").close()  # for the system's own words, if it is missing
    file = h5py.File(path, "r", locking=False)
    step = -1 if reverse else 1
    found = {}

    def read(dataset: Any, index: Index) -> Any:
        values = dataset[index[::step]]
        return values.T if reverse else values

    links: list[tuple[str, Any]] = []
    file.visititems_links(lambda *named: links.append(named))
    for name, link in links:
        item: Any = file[name] if isinstance(link, h5py.HardLink) else None
        is_data = isinstance(item, h5py.Dataset)
        if isinstance(link, h5py.ExternalLink) or (is_data and (item.is_virtual or item.external)):
            raise InputError(f"'{name}' in {path} is kept in another file. Save it in this one.")
        if is_data and item.dtype.kind in "biuf" and item.shape is not None and "#" not in name:
            found[name] = Stored(f"'{name}' in {path}", item.shape[::step], partial(read, item))
    short = [name.rpartition("/")[2] for name in found]
    counts = Counter(short)
    return {
        own if counts[own] == 1 else name: found[name]
        for own, name in zip(short, found, strict=True)
    }


def open_netcdf(path: Path) -> Columns:
    """With scale factors applied, and fill values as NaN."""
    import h5py
    import xarray

    with reading(path, "NetCDF file"):
        if h5py.is_hdf5(path):
            _datasets(path, reverse=False)  # it refuses data that are kept elsewhere
        dataset = xarray.open_dataset(
            path,
            engine="h5netcdf" if h5py.is_hdf5(path) else "scipy",
            decode_times=False,
            decode_timedelta=False,
            create_default_indexes=False,
            cache=False,
        )
        numeric = {str(n): v for n, v in dataset.variables.items() if v.dtype.kind in "biuf"}
        return Columns(
            str(path),
            {n: Stored(f"'{n}' in {path}", v.shape, v.__getitem__) for n, v in numeric.items()},
            dimensions={n: tuple(map(str, v.dims)) for n, v in numeric.items()},
            own_order=False,
        )
