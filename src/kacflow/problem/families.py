"""The random families that a problem can declare. `kacflow.space.draws` draws from them."""

import math
from dataclasses import dataclass

import numpy as np

from kacflow import limits
from kacflow.errors import InputError
from kacflow.files.arranged import arranged
from kacflow.files.labelled import MEMBER
from kacflow.files.naming import Hints, find_spelling, renamed
from kacflow.problem.data import READING_KEYS, Data
from kacflow.problem.entries import Table

FEWEST_SAMPLES = 8


@dataclass(frozen=True)
class Uniform:
    low: float
    high: float
    logarithmic: bool


@dataclass(frozen=True)
class Normal:
    """`mean` and `std` are those of the logarithm, if `logarithmic`."""

    mean: float
    std: float
    logarithmic: bool


@dataclass(frozen=True)
class Sines:
    modes: int


@dataclass(frozen=True)
class Gaussian:
    mean: float
    std: float
    lengths: dict[str, float]
    smoothness: float | None


@dataclass(frozen=True)
class Laplacian:
    sigma: float
    tau: float
    alpha: float


@dataclass(frozen=True, eq=False)
class Samples:
    """The user's own examples, with whichever coordinates came in their file."""

    values: np.ndarray
    coordinates: dict[str, np.ndarray]


NumberFamily = Uniform | Normal
FunctionFamily = Sines | Gaussian | Laplacian | Samples


@dataclass(frozen=True)
class RandomInput:
    """A random number, or a random function of the axes in `of`."""

    family: NumberFamily | FunctionFamily
    of: tuple[str, ...]
    place: str


_NUMBER_KEYS = {
    "uniform": ("low", "high"),
    "log_uniform": ("low", "high"),
    "normal": ("mean", "std"),
    "log_normal": ("median", "sigma"),
}
_FUNCTION_KEYS = {
    "sines": ("modes",),
    "gaussian": ("mean", "std", "length", "smoothness"),
    "laplacian": ("sigma", "tau", "alpha"),
    "samples": ("file", "variable", "axes", *READING_KEYS),
}


def read_random(table: Table, name: str, data: Data) -> RandomInput:
    if "random" not in table:
        every_key = [key for keys in (_NUMBER_KEYS | _FUNCTION_KEYS).values() for key in keys]
        table.allow(["random", "unknown", "of", *every_key])
    kind = table.choice("random", _NUMBER_KEYS | _FUNCTION_KEYS)
    if kind in _NUMBER_KEYS:
        if "of" in table:
            raise table.error("of", f"needs a family of functions: {', '.join(_FUNCTION_KEYS)}.")
        table.allow(["random", *_NUMBER_KEYS[kind]])
        return RandomInput(_read_number_family(table, kind), (), table.place)
    table.allow(["random", "of", *_FUNCTION_KEYS[kind]])
    of = _read_of(table)
    family: FunctionFamily
    match kind:
        case "sines":
            family = Sines(table.count("modes", 1, limits.AXIS_POINTS // 8))
        case "gaussian":
            family = _read_gaussian(table, of)
        case "laplacian":
            family = Laplacian(
                table.positive("sigma"), table.number("tau"), table.positive("alpha")
            )
        case _:
            family = _read_samples(table, name, of, data)
    return RandomInput(family, of, table.place)


def _read_of(table: Table) -> tuple[str, ...]:
    axes = table.scope.axes
    named = table.texts("of") if "of" in table else axes
    if "t" in named and "t" in table.scope.names:
        if len(named) > 1 or table.place.startswith("initial") or table["random"] == "laplacian":
            raise table.error(
                "of",
                "names t. A random function of time is a parameter of t alone, and not laplacian.",
            )
        return ("t",)
    if not named or not set(named) <= set(axes):
        raise table.error("of", f"must list some of the domain's axes: {', '.join(axes)}.")
    return tuple(axis for axis in axes if axis in named)


def _read_number_family(table: Table, kind: str) -> NumberFamily:
    if kind == "normal":
        return Normal(table.number("mean"), table.positive("std"), logarithmic=False)
    if kind == "log_normal":
        return Normal(math.log(table.positive("median")), table.positive("sigma"), logarithmic=True)
    logarithmic = kind == "log_uniform"
    low = table.positive("low") if logarithmic else table.number("low")
    if (high := table.number("high")) <= low:
        raise table.error("high", f"must be above low = {low:g}, and is {high:g}.")
    return Uniform(low, high, logarithmic)


def _read_gaussian(table: Table, of: tuple[str, ...]) -> Gaussian:
    lengths = table.labelled("length", of)
    smoothness = table.number("smoothness") if "smoothness" in table else None
    if smoothness is not None and smoothness < 0.5:
        raise table.error("smoothness", f"must be 0.5 or more, and is {smoothness:g}.")
    return Gaussian(
        table.number("mean", 0.0),
        table.positive("std"),
        {axis: lengths.positive(axis) for axis in of},
        smoothness,
    )


def _read_samples(table: Table, name: str, of: tuple[str, ...], data: Data) -> Samples:
    variable = table.text("variable") if "variable" in table else name
    columns, known = data.columns(table, (variable, *of, MEMBER)), (variable, *of)
    theirs = {own: find_spelling(columns, own, known) for own in known}
    columns = renamed(columns, (*known, MEMBER), Hints(theirs), ())
    columns = data.converted(table, columns, {own: own for own in known}, episodes=True)
    file = arranged(columns, {variable: of}, {}, data.hints(table))
    if file.count < FEWEST_SAMPLES:
        raise InputError(
            f"'{variable}' in {file.origin} has {file.count} examples, and needs at least "
            f"{FEWEST_SAMPLES}."
        )
    values = file.read(variable)
    coordinates = {axis: file.coordinates[axis] for axis in of}
    data.keep(table, coordinates | {variable: values})
    return Samples(values, coordinates)
