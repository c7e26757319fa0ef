"""Values that are tabulated in coordinates or in fields, as functions in an expression."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import product
from typing import Any, ClassVar

import numpy as np
import sympy
from sympy import Expr

from kacflow import limits
from kacflow.defaults import files as defaults
from kacflow.errors import InputError, warn_input
from kacflow.files.columns import Columns, match_name
from kacflow.files.naming import find_alias, match_alias
from kacflow.problem.data import READING_KEYS, DataFiles
from kacflow.problem.entries import Table
from kacflow.problem.language.symbolic import ZERO, Piecewise

_INTERPOLATION_KINDS = ("linear", "previous", "nearest", "cubic")


@dataclass(frozen=True, eq=False)
class LookupTable:
    """Values on a tensor grid, and the piecewise polynomial that interpolates them.

    Attributes:
        name: The function's name.
        location: The dotted key that declares it.
        coordinates: The increasing grid line of each argument.
        values: The values, with an axis for each argument.
        kind: `linear`, `previous`, `nearest`, or `cubic` for a not-a-knot spline.
    """

    name: str
    location: str
    coordinates: dict[str, np.ndarray]
    values: np.ndarray
    kind: str

    @property
    def is_stepwise(self) -> bool:
        """Whether the interpolant is piecewise constant."""
        return self.kind in ("previous", "nearest")

    @cached_property
    def valid_ranges(self) -> list[tuple[float, float]]:
        """Each argument's range: to half a cell past each end, or a cell after `previous`."""
        after = 1 if self.kind == "previous" else 0.5
        return [
            (x[0] - (x[1] - x[0]) / 2, x[-1] + after * (x[-1] - x[-2]))
            for x in self.coordinates.values()
        ]

    @cached_property
    def knots(self) -> list[np.ndarray]:
        """The start of each polynomial piece, along each axis."""
        if self.kind == "nearest":
            return [np.append(x[0], (x[1:] + x[:-1]) / 2) for x in self.coordinates.values()]
        return [x if self.is_stepwise else x[:-1] for x in self.coordinates.values()]

    @cached_property
    def _polynomials(self) -> np.ndarray:
        """The coefficients in rising powers of the offset from a knot, shape (*pieces, *powers)."""
        from scipy.interpolate import CubicSpline

        result = self.values
        for axis, x in enumerate(self.coordinates.values()):
            first = np.moveaxis(result, axis, 0)
            if self.is_stepwise:
                powers = first[None]
            elif self.kind == "cubic":
                powers = CubicSpline(x, first).c[::-1]
            else:
                powers = np.array([first[:-1], (np.diff(first, axis=0).T / np.diff(x)).T])
            result = np.moveaxis(powers, (0, 1), (-1, axis))
        return result

    def __call__(self, arguments: list[Any], orders: tuple[int, ...], xp: Any = np) -> Any:
        """Evaluate the derivative of these `orders`, with arguments clipped to `valid_ranges`."""
        within = [
            xp.clip(a, *map(float, r))
            for a, r in zip(xp.broadcast_arrays(*arguments), self.valid_ranges, strict=True)
        ]
        dtype = float if xp is np else xp.result_type(*within)
        # New views, since JAX remembers how it converted an array even after its precision changes.
        knots = [xp.asarray(np.asarray(each.view(), dtype)) for each in self.knots]
        pieces = [
            xp.maximum(xp.searchsorted(s, a, side="right") - 1, 0)
            for s, a in zip(knots, within, strict=True)
        ]
        result = xp.asarray(np.asarray(self._polynomials.view(), dtype))[tuple(pieces)]
        for axis in reversed(range(len(pieces))):
            offset = within[axis] - knots[axis][pieces[axis]]
            offset = offset[(..., *[None] * axis)]
            # Horner's rule, on the differentiated polynomial.
            total = 0 * result[..., 0]
            for power in reversed(range(orders[axis], result.shape[-1])):
                total = total * offset + math.perm(power, orders[axis]) * result[..., power]
            result = total
        return result

    def check_range(self, axis: int, low: float, high: float) -> None:
        """Raise `InputError` unless the table covers one argument from `low` to `high`."""
        name, line = list(self.coordinates.items())[axis]
        start, end = self.valid_ranges[axis]
        if low < start - 1e-9 * (end - start) or high > end + 1e-9 * (end - start):
            raise InputError(
                f"{self.location} is tabulated for {name} from {line[0]:g} to {line[-1]:g}, and is "
                f"needed from {low:g} to {high:g}. Extend the table."
            )


class Tabulated(Piecewise):
    """A lookup table's interpolant, or its derivative of these `orders`, as a SymPy function."""

    lookup: ClassVar[LookupTable]
    orders: ClassVar[tuple[int, ...]]

    @classmethod
    def eval(cls, *arguments: Expr) -> Expr | None:
        """Look up the value if every argument is a number. Otherwise stay symbolic."""
        if not all(argument.is_Number for argument in arguments):
            return None
        for axis, argument in enumerate(arguments):
            cls.lookup.check_range(axis, float(argument), float(argument))
        return sympy.Float(float(cls.lookup(list(map(float, arguments)), cls.orders)))

    def fdiff(self, argindex: int = 1) -> Expr:
        """Return the derivative by one argument, which is zero for a stepwise table."""
        if self.lookup.is_stepwise:
            return ZERO
        orders = tuple(order + (axis == argindex) for axis, order in enumerate(self.orders, 1))
        return _tabulated_class(self.lookup, orders)(*self.args)

    def level_sets(self) -> list[Expr]:
        """Return an expression that is zero at each jump. Only a stepwise table has any."""
        lookup, result = self.lookup, []
        for axis, argument in enumerate(self.args if lookup.is_stepwise else ()):
            changes = np.diff(np.moveaxis(lookup.values, axis, 0), axis=0) != 0
            breaks = lookup.knots[axis][1:][changes.reshape(len(changes), -1).any(axis=1)]
            stride = 1 + len(breaks) // defaults.MAX_LEVEL_SETS
            result += [argument - float(at) for at in breaks[::stride]]
        return result


@cache
def _tabulated_class(lookup: LookupTable, orders: tuple[int, ...]) -> type[Tabulated]:
    """Return the one SymPy function of a table's derivative, so that equal calls compare equal."""
    return type(lookup.name + "'" * sum(orders), (Tabulated,), {"lookup": lookup, "orders": orders})


def read_tabulated(table: Table, name: str, arguments: tuple[str, ...], data: DataFiles) -> Expr:
    """Read a function that is tabulated in some of `arguments`: the coordinates and the fields."""
    table.check_keys(["file", "values", "variable", "of", "interpolate", *READING_KEYS])
    variable = table.text("variable") if "variable" in table else name
    columns = data.columns(table, (variable, *arguments))
    found = columns.find(variable, arguments)
    others = [n for n in columns.names if n != found]
    taken = (variable, *arguments)
    if columns.line_numbers is None:  # a single level or time is no axis
        others = [n for n in others if math.prod(np.shape(columns.arrays[n])) > 1]
    if "of" in table:
        of = table.texts("of")
    else:
        of = tuple(a for a in arguments if match_name(a, others, taken))
        of = of or tuple(a for a in arguments if match_alias(a, others, taken))
    if not of or len(set(of)) < len(of) or not set(of) <= set(arguments) - {variable}:
        raise table.error(
            "of",
            f"must list what {columns.source} tabulates '{variable}' in, from: "
            f"{', '.join(arguments)}.",
        )
    axes = {axis: find_alias(columns, axis, taken) for axis in of}
    meanings = {theirs: axis for axis, theirs in axes.items()} | {found: name}
    columns = data.convert_units(table, columns, meanings)
    lines, values = _to_grid(columns, found, axes, _axis_order(table, columns, found, axes))
    data.embed(table, lines | {variable: values})
    kind = table.choice("interpolate", _INTERPOLATION_KINDS) if "interpolate" in table else "linear"
    lookup = LookupTable(name, table.location, lines, values, kind)
    function = _tabulated_class(lookup, (0,) * len(of))
    return function(*(table.scope.names[axis] for axis in of))


def _axis_order(
    table: Table, columns: Columns, variable: str, axes: dict[str, str]
) -> list[int] | None:
    """Return the transposition that puts an array's axes in the order of `axes`, or None."""
    shape = [size for size in np.shape(columns.arrays[variable]) if size > 1]
    lengths = [math.prod(np.shape(columns.arrays[name])) for name in axes.values()]
    if len(shape) < 2 or sorted(shape) != sorted(lengths):
        return None
    named = zip(
        columns.dimensions.get(variable, ()), np.shape(columns.arrays[variable]), strict=False
    )
    dimensions = [d for d, size in named if size > 1]
    along = [d for name in axes.values() for d in columns.dimensions.get(name, ())]
    if len(dimensions) == len(shape) and sorted(dimensions) == sorted(along):
        return list(map(dimensions.index, along))
    if len(set(shape)) == len(shape):
        return list(map(shape.index, lengths))
    if not columns.canonical_order and "of" not in table:
        raise table.error(
            "of",
            f"must list the axes of '{variable}' in their order, since its shape {tuple(shape)} "
            "fits more than one.",
        )
    return None


def _to_grid(
    columns: Columns, variable: str, axes: dict[str, str], order: list[int] | None
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return grid lines and values, from rows in any order or an array with a vector per axis."""
    if math.prod(np.shape(columns.arrays[variable])) > limits.TABULATED_VALUES:
        raise InputError(
            f"{columns.source} has more values than the limit of {limits.TABULATED_VALUES}."
        )
    values = np.squeeze(columns.read_with_nan(variable))
    values = values.transpose(order or range(values.ndim))
    positions = [columns.read_with_nan(name).ravel() for name in axes.values()]
    if values.shape == tuple(map(len, positions)):
        positions = [mesh.ravel() for mesh in np.meshgrid(*positions, indexing="ij")]
    elif any(position.shape != values.shape for position in positions):
        raise InputError(
            f"'{variable}' in {columns.source} has shape {values.shape}, and its coordinates "
            f"{tuple(map(len, positions))}."
        )
    rows = np.column_stack([*positions, values.ravel()])
    used = _complete_rows(columns, [*axes.values(), variable], rows)
    lines = {axis: np.unique(along[used]) for axis, along in zip(axes, rows.T, strict=False)}
    shape = tuple(map(len, lines.values()))
    distinct, first, inverse = np.unique(
        rows[used, :-1], axis=0, return_index=True, return_inverse=True
    )
    values = rows[used[first], -1]
    needs = f"one '{variable}' at each point of a grid in {', '.join(axes)}"
    if (clash := rows[used, -1] != values[inverse]).any():
        row = used[clash.argmax()]
        point = _format_point(axes, rows[row])
        raise InputError(
            f"{columns.location(row)}: this is a second value at {point}. The table must give "
            f"{needs}. `of` lists what it is tabulated in."
        )
    if min(shape) < 2:
        raise InputError(
            f"{columns.source} must give {needs}, with at least two points along each."
        )
    if math.prod(shape) != len(values):
        present = set(map(tuple, distinct.tolist()))
        lacking = next(position for position in product(*lines.values()) if position not in present)
        raise InputError(
            f"{columns.source} must give {needs}, and lacks {_format_point(axes, lacking)}."
        )
    return lines, values.reshape(shape)


def _format_point(axes: Iterable[str], point: Iterable[float]) -> str:
    return ", ".join(f"{axis} = {value:g}" for axis, value in zip(axes, point, strict=False))


def _complete_rows(columns: Columns, names: list[str], rows: np.ndarray) -> np.ndarray:
    """Return the indices of the rows to use. `names` are their columns, with the value last."""
    gaps = np.isnan(rows)
    spare = np.zeros(len(rows), bool)
    if columns.line_numbers is not None and len(names) == 2:
        # Properties that share a table need not be known at the same points.
        others = [
            n for n in columns.names if n not in names and not columns.metadata_of(n).optional
        ]
        for other in others:
            spare |= gaps[:, -1] & ~np.isnan(columns.arrays[other])
    if (lacking := gaps & ~spare[:, None]).any():
        row, column = np.argwhere(lacking)[0]
        if columns.line_numbers is None:
            columns.read_finite(names[column])  # it names the index
        raise InputError(
            f"{columns.missing_message(names[column], row)} Fill it in, or delete the row."
        )
    if spare.any():
        warn_input(
            f"{columns.missing_message(names[-1], int(spare.argmax()))} Such rows are taken to be "
            f"for the table's other columns, and are skipped: {spare.sum()} in all."
        )
    return np.flatnonzero(~spare)
