"""The random families that a problem can declare. `kacflow.inputs` samples them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from kacflow import limits
from kacflow.defaults import files as defaults
from kacflow.defaults.spaces import NORMAL_CUTOFF
from kacflow.errors import InputError
from kacflow.files.axes import order_axes
from kacflow.files.dimensions import SAMPLE_DIM
from kacflow.files.naming import Hints, find_alias, rename_columns
from kacflow.problem.data import READING_KEYS, DataFiles
from kacflow.problem.entries import Table
from kacflow.problem.recordings import read_recordings


@dataclass(frozen=True)
class Uniform:
    """A number from `low` to `high` that is uniform, or whose logarithm is if `logarithmic`."""

    low: float
    high: float
    logarithmic: bool

    @property
    def bounds(self) -> tuple[float, float]:
        """The lowest and highest values that count as within the family."""
        return self.low, self.high


@dataclass(frozen=True)
class Normal:
    """A normal number. If `logarithmic`, `mean` and `std` are those of its logarithm."""

    mean: float
    std: float
    logarithmic: bool

    @property
    def bounds(self) -> tuple[float, float]:
        """The lowest and highest values that count as within the family."""
        low, high = (self.mean + sign * NORMAL_CUTOFF * self.std for sign in (-1, 1))
        return (math.exp(low), math.exp(high)) if self.logarithmic else (low, high)


@dataclass(frozen=True)
class SineSeries:
    """The sum over n ≤ `modes` of aₙ sin(2πn(x - x_min)/L), with aₙ uniform on (0, 1)."""

    modes: int


@dataclass(frozen=True)
class GaussianField:
    """A stationary Gaussian random field, with a correlation length along each axis.

    Its covariance is Matérn with ν = `smoothness`, or squared-exponential if that is None.
    """

    mean: float
    std: float
    lengths: dict[str, float]
    smoothness: float | None


@dataclass(frozen=True)
class LaplacianField:
    """A Gaussian random field of mean zero and covariance σ²(-Δ + τ²)^(-α)."""

    sigma: float
    tau: float
    alpha: float


@dataclass(frozen=True, eq=False)
class EmpiricalFamily:
    """The user's own examples, shape (examples, *grid), and the coordinates in their file."""

    values: np.ndarray
    coordinates: dict[str, np.ndarray]


ScalarFamily = Uniform | Normal
FunctionFamily = SineSeries | GaussianField | LaplacianField | EmpiricalFamily


@dataclass(frozen=True)
class RandomInput:
    """A random number, or a random function of `axes`, declared at the dotted key `location`."""

    family: ScalarFamily | FunctionFamily
    axes: tuple[str, ...]
    location: str


def are_numbers_alone(random: Mapping[str, RandomInput]) -> bool:
    """Return whether there are random inputs, and none of them is a function."""
    return bool(random) and not any(each.axes for each in random.values())


_SCALAR_KEYS = {
    "uniform": ("low", "high"),
    "log_uniform": ("low", "high"),
    "normal": ("mean", "std"),
    "log_normal": ("median", "sigma"),
}
_FUNCTION_KEYS = {
    "sines": ("modes",),
    "gaussian": ("mean", "std", "length", "smoothness"),
    "laplacian": ("sigma", "tau", "alpha"),
    "samples": ("file", "variable", "columns", "axes", *READING_KEYS),
}


def read_random(table: Table, name: str, data: DataFiles) -> RandomInput:
    """Read the table that declares the random input `name`, and any file of its examples."""
    if "random" not in table:
        every_key = [key for keys in (_SCALAR_KEYS | _FUNCTION_KEYS).values() for key in keys]
        table.check_keys(["random", "unknown", "of", *every_key])
    kind = table.choice("random", _SCALAR_KEYS | _FUNCTION_KEYS)
    if kind in _SCALAR_KEYS:
        if "of" in table:
            raise table.error("of", f"needs a family of functions: {', '.join(_FUNCTION_KEYS)}.")
        table.check_keys(["random", *_SCALAR_KEYS[kind]])
        return RandomInput(_read_scalar_family(table, kind), (), table.location)
    table.check_keys(["random", "of", *_FUNCTION_KEYS[kind]])
    axes = _read_input_axes(table)
    family: FunctionFamily
    match kind:
        case "sines":
            family = SineSeries(table.count("modes", 1, limits.AXIS_POINTS // 8))
        case "gaussian":
            family = _read_gaussian(table, axes)
        case "laplacian":
            family = LaplacianField(
                table.positive("sigma"), table.number("tau"), table.positive("alpha")
            )
        case _:
            family = _read_samples(table, name, axes, data)
    return RandomInput(family, axes, table.location)


def _read_input_axes(table: Table) -> tuple[str, ...]:
    axes = table.scope.axes
    named = table.texts("of") if "of" in table else axes
    if "t" in named and "t" in table.scope.names:
        is_field = table.location.startswith(("initial", "final"))
        if len(named) > 1 or is_field or table["random"] == "laplacian":
            raise table.error(
                "of",
                "names t. A random function of time is a parameter of t alone, and not laplacian.",
            )
        return ("t",)
    if not named or not set(named) <= set(axes):
        raise table.error("of", f"must list some of the domain's axes: {', '.join(axes)}.")
    return tuple(axis for axis in axes if axis in named)


def _read_scalar_family(table: Table, kind: str) -> ScalarFamily:
    if kind == "normal":
        return Normal(table.number("mean"), table.positive("std"), logarithmic=False)
    if kind == "log_normal":
        return Normal(math.log(table.positive("median")), table.positive("sigma"), logarithmic=True)
    logarithmic = kind == "log_uniform"
    low = table.positive("low") if logarithmic else table.number("low")
    if (high := table.number("high")) <= low:
        raise table.error("high", f"must be above low = {low:g}, and is {high:g}.")
    return Uniform(low, high, logarithmic)


def _read_gaussian(table: Table, axes: tuple[str, ...]) -> GaussianField:
    lengths = table.per_label("length", axes)
    smoothness = table.number("smoothness") if "smoothness" in table else None
    if smoothness is not None and smoothness < 0.5:
        raise table.error("smoothness", f"must be 0.5 or more, and is {smoothness:g}.")
    return GaussianField(
        table.number("mean", 0.0),
        table.positive("std"),
        {axis: lengths.positive(axis) for axis in axes},
        smoothness,
    )


def _read_samples(
    table: Table, name: str, axes: tuple[str, ...], data: DataFiles
) -> EmpiricalFamily:
    variable = table.text("variable") if "variable" in table else name
    known = (variable, *axes)
    columns = data.columns(table, (*known, SAMPLE_DIM))
    if "columns" in table and axes != ("t",):
        raise table.error("columns", "lists recordings in time. Name other examples by 'variable'.")
    if axes == ("t",) and (found := read_recordings(table, columns, variable, data)):
        data.embed(table, {"t": found[0], variable: found[1]})
        return EmpiricalFamily(found[1], {"t": found[0]})
    theirs = {ours: find_alias(columns, ours, known) for ours in known}
    columns = rename_columns(columns, (*known, SAMPLE_DIM), Hints(theirs), ())
    columns = data.convert_units(table, columns, {ours: ours for ours in known}, episodes=True)
    file = order_axes(columns, {variable: axes}, {}, data.hints(table))
    if file.count < defaults.MIN_EXAMPLES and axes != ("t",):  # one recording has many stretches
        raise InputError(
            f"'{variable}' in {file.source} has {file.count} examples, and needs at least "
            f"{defaults.MIN_EXAMPLES}."
        )
    values = file.read(variable)
    coordinates = {axis: file.coordinates[axis] for axis in axes}
    data.embed(table, coordinates | {variable: values})
    return EmpiricalFamily(values, coordinates)
