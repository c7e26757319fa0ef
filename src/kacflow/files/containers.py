"""Reading MATLAB, HDF5 and NetCDF files. Each library is imported when a file needs it."""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from kacflow.errors import InputError
from kacflow.files import cdf
from kacflow.files.columns import Columns, Metadata
from kacflow.files.lazy import Index, LazyArray, wrap_read_errors

_MATLAB_NUMBERS = ("double", "single", "logical", "int", "uint")
_ONLY_A_DIMENSION = "This is a netCDF dimension but not a netCDF variable"
# What NetCDF leaves where nothing was written. Bytes have no value to spare.
_DEFAULT_FILLS = {
    **{f"i{size}": 1 - 2 ** (8 * size - 1) for size in (2, 4)},
    **{f"u{size}": 2 ** (8 * size) - 1 for size in (2, 4)},
    **{"i8": 2 - 2**63, "u8": 2**64 - 2, "f4": 15 * 2.0**119, "f8": 15 * 2.0**119},
}
_PACKING_ATTRIBUTES = (
    *("scale_factor", "add_offset", "_FillValue", "missing_value"),
    *("valid_min", "valid_max", "valid_range"),
)


def open_matlab(path: Path) -> Columns:
    """Open the numeric arrays of a `.mat` file, with their axes in the order that MATLAB shows."""
    import scipy.io

    def read(name: str, index: Index) -> Any:
        return scipy.io.loadmat(path, variable_names=[name])[name]

    def reversed_axes(dataset: Any, index: Index) -> Any:
        return dataset[index[::-1]].T

    with wrap_read_errors(path, "MATLAB file"), path.open("rb") as stream:
        if scipy.io.matlab.matfile_version(stream)[0] == 2:  # version 7.3
            arrays = {
                name: LazyArray(
                    f"'{name}' in {path}", item.shape[::-1], partial(reversed_axes, item)
                )
                for name, item in _datasets(path).items()
            }
        else:
            arrays = {
                name: LazyArray(f"'{name}' in {path}", shape, partial(read, name)).cached()
                for name, shape, kind in scipy.io.whosmat(stream)
                if kind.startswith(_MATLAB_NUMBERS)
            }
        return Columns(str(path), arrays, canonical_order=False)


def open_netcdf(path: Path) -> Columns:
    """Open a NetCDF file of any version, with its dimensions, units and fill values."""
    return _open_container(path, named_netcdf=True)


def open_hdf5(path: Path) -> Columns:
    """Open an HDF5 file. One that a NetCDF library wrote is read as NetCDF."""
    return _open_container(path, named_netcdf=False)


def _open_container(path: Path, named_netcdf: bool) -> Columns:
    """Open HDF5 or NetCDF. The content says which, since NetCDF 4 is HDF5 too."""
    with wrap_read_errors(path, "NetCDF or HDF5 file"):
        with path.open("rb") as stream:
            classic = stream.read(4) in cdf.SIGNATURES
        if classic:
            found = [v for v in cdf.read_variables(path) if v.values.dtype.kind in "iuf"]
            return _columns(path, found, netcdf=True)
        datasets = _datasets(path)
        netcdf = named_netcdf or any(
            "_Netcdf4Dimid" in item.attrs or "_NCProperties" in item.file.attrs
            for item in datasets.values()
        )
        found = [
            cdf.NetCDFVariable(name, _dimensions(item) if netcdf else (), item.attrs, item)
            for name, item in datasets.items()
        ]
        return _columns(path, found, netcdf)


def _datasets(path: Path) -> dict[str, Any]:
    """Return an HDF5 file's numeric datasets, each by its path only if its name is not unique.

    Data that are kept in another file are refused.
    """
    import h5py

    file, found = h5py.File(path, "r", locking=False), {}
    links: list[tuple[str, Any]] = []
    file.visititems_links(lambda *named: links.append(named))
    for name, link in links:
        item: Any = file[name] if isinstance(link, h5py.HardLink) else None
        is_data = isinstance(item, h5py.Dataset)
        if isinstance(link, h5py.ExternalLink) or (is_data and (item.is_virtual or item.external)):
            raise InputError(f"'{name}' in {path} is kept in another file. Save it in this one.")
        numeric = is_data and item.dtype.kind in "biuf" and item.shape is not None
        if (
            numeric
            and "#" not in name
            and _ONLY_A_DIMENSION not in _text_attribute(item.attrs, "NAME")
        ):
            found[name.replace("_nc4_non_coord_", "")] = item
    leaves = [name.rpartition("/")[2] for name in found]
    counts = Counter(leaves)
    return {
        leaf if counts[leaf] == 1 else name: found[name]
        for leaf, name in zip(leaves, found, strict=True)
    }


def _dimensions(dataset: Any) -> tuple[str, ...]:
    """Return a NetCDF 4 variable's dimension names, or none unless each axis has a scale."""
    scales = [dataset] if dataset.is_scale else [axis[0] for axis in dataset.dims if len(axis)]
    return tuple(s.name.rpartition("/")[2] for s in scales) if len(scales) == dataset.ndim else ()


def _columns(path: Path, variables: list[cdf.NetCDFVariable], netcdf: bool) -> Columns:
    """Wrap the variables as lazy arrays that unpack themselves, with their units."""
    arrays, metadata = {}, {}
    for variable in variables:
        stored = LazyArray(
            f"'{variable.name}' in {path}", variable.values.shape, variable.values.__getitem__
        )
        packed = netcdf or any(key in variable.attributes for key in _PACKING_ATTRIBUTES)
        arrays[variable.name] = (
            stored.map(partial(_decode_cf, variable.attributes, netcdf)) if packed else stored
        )
        unit = _text_attribute(variable.attributes, "units")
        calendar = _text_attribute(variable.attributes, "calendar").lower()
        if calendar not in ("", "standard", "gregorian", "proleptic_gregorian"):
            unit += f", in the calendar {calendar}"
        metadata[variable.name] = Metadata(variable.name, unit)
    named = {
        v.name: v.dimensions for v in variables if netcdf and len(v.dimensions) == v.values.ndim
    }
    return Columns(str(path), arrays, metadata=metadata, dimensions=named, canonical_order=False)


def _text_attribute(attributes: Mapping[str, Any], key: str) -> str:
    value = attributes.get(key, "")
    value = value.item() if isinstance(value, np.ndarray) and value.size == 1 else value
    text = value.decode(errors="replace") if isinstance(value, bytes) else value
    return text.strip("\0 ") if isinstance(text, str) else ""


def _decode_cf(attributes: Mapping[str, Any], netcdf: bool, raw: np.ndarray) -> np.ndarray:
    """Unpack by the CF conventions: raw * scale_factor + add_offset, and NaN where missing."""
    packing = {key: np.ravel(attributes[key]) for key in _PACKING_ATTRIBUTES if key in attributes}
    if netcdf and raw.dtype.str[1:] in _DEFAULT_FILLS:
        packing.setdefault("_FillValue", np.array([_DEFAULT_FILLS[raw.dtype.str[1:]]], raw.dtype))
    missing = np.zeros(raw.shape, bool)
    for marks in (packing[key] for key in ("_FillValue", "missing_value") if key in packing):
        missing |= np.isin(raw, marks.astype(raw.dtype if raw.dtype.kind == "f" else float))
    unsigned = raw.dtype.kind == "i" and _text_attribute(attributes, "_Unsigned").lower() == "true"

    def as_numbers(values: np.ndarray) -> np.ndarray:
        wrapped = unsigned and values.dtype.kind == "i"
        return values.astype(float) % 256.0**raw.itemsize if wrapped else values.astype(float)

    def attribute(key: str, default: Any) -> Any:
        return as_numbers(packing[key]).squeeze() if key in packing else default

    low, high = attribute("valid_range", (-np.inf, np.inf))
    values = as_numbers(raw)
    unpacked = values * float(packing.get("scale_factor", [1])[0])
    unpacked += float(packing.get("add_offset", [0])[0])
    # Limits in floats, for packed integers, are in the unpacked units.
    in_floats = any(packing[key].dtype.kind == "f" for key in packing if key.startswith("valid"))
    tested = unpacked if in_floats and raw.dtype.kind != "f" else values
    missing |= (tested < attribute("valid_min", low)) | (tested > attribute("valid_max", high))
    return np.where(missing, np.nan, unpacked)
