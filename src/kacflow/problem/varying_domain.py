"""Reading a `[domain]` that may have random numbers in it, as a reference and its deformation."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import sympy

from kacflow.defaults import shapes as defaults
from kacflow.engine.cad import GeneratedMesh
from kacflow.engine.cad_recipe import Recipe
from kacflow.errors import InputError
from kacflow.geometry.box import Box
from kacflow.geometry.construction import box_region
from kacflow.geometry.mesh import Mesh
from kacflow.problem.curved_meshes import curved_mesh
from kacflow.problem.cuts import surfaces_of
from kacflow.problem.data import DataFiles
from kacflow.problem.domain import Domain, read_domain
from kacflow.problem.entries import Table
from kacflow.problem.language.symbolic import names_in, symbol
from kacflow.problem.language.tensors import componentwise, scalars_in
from kacflow.problem.parameters import Declarations, referenced_names, texts_in
from kacflow.problem.varying.deformation import Deformation
from kacflow.problem.varying.faces import Faces
from kacflow.problem.varying.family import ShapeFamily, read_family, scalar_families
from kacflow.problem.varying.fitting import check_figures, fit_deformation
from kacflow.problem.varying.switches import Switch, conditions_in, part_switches

_SIDE = re.compile(r"[xyz]_(?:min|max)")


def read_varying_domain(table: Table, declared: Declarations, expressions: list[str]) -> Domain:
    """Read `[domain]`. If its shape has inputs, return the reference with a mesh that follows.

    A mesh that is generated has cells that end where one of the `expressions` switches.
    """
    data, known = declared.data, declared.data.generated
    if (family := _read_inputs(table, declared)) is None:
        return read_domain(table, data, expressions)
    switches = [*part_switches(table.table("parts")), *_switches(data.root, table, family)]
    words = map(data.axis_names.axis_of, re.findall(r"\w+", json.dumps(data.root.entries)))
    sides = tuple(sorted(set(filter(_SIDE.fullmatch, words))))
    reader = _Reader(table, data, expressions, switches, sides)
    key, deformation = reader.describe(family), None
    if known and known.deformation and (known.recipe is None or known.family == key):
        stored = replace(family, reference=known.deformation["reference"])
        domain = reader.domain(stored, known.mesh)
        # A mesh file may have changed, though the text that names it has not.
        if domain.mesh and np.array_equal(known.mesh.points, domain.mesh.points):
            deformation = Deformation.from_arrays(reader.faces(stored, domain), known.deformation)
    if deformation is None:
        check_figures(family)
        deformation = fit_deformation(family, lambda each: reader.faces(each, reader.domain(each)))
        domain = reader.domain(deformation.family, deformation.mesh)
    _check_radius(table, domain, deformation)
    made = data.generated or GeneratedMesh(deformation.mesh, recipe=Recipe())
    data.generated = made._replace(deformation=deformation.to_arrays(), family=key)
    return replace(domain, deformation=deformation)


@dataclass(frozen=True, eq=False)
class _Reader:
    """Reads `[domain]` at the reference of a family."""

    table: Table
    data: DataFiles
    expressions: list[str]
    switches: list[Switch]
    sides: tuple[str, ...]  # those such as z_max that the problem mentions

    def domain(self, family: ShapeFamily, mesh: Mesh | None = None) -> Domain:
        """Return the reference. One that has no mesh of its own gets this one, or a new one."""
        table = replace(self.table, scope=family.reference_scope(self.table.scope))
        cuts = [f"{'xyz'[axis]} < {place!r}" for axis, place in family.box_planes if family.is_cut]
        try:
            domain = read_domain(table, self.data, self.expressions + cuts, varies=True)
        except InputError as fault:
            where = family.describe(family.reference)
            raise InputError(f"{fault} That is in the middle of the ranges, at {where}.") from None
        if domain.mesh is not None:
            return domain
        if domain.region is None and domain.axes == ("x", "y"):
            domain = replace(domain, region=box_region(domain.bounds))
        return replace(domain, mesh=mesh or _mesh(domain, family, self.switches))

    def faces(self, family: ShapeFamily, domain: Domain) -> Faces:
        assert domain.mesh is not None
        sides = tuple(side for side in self.sides if domain.part and side in domain.part.names)
        family = family if domain.region_names else family.fused()
        return Faces(family, self.switches, domain.mesh, domain.geometry, sides)

    def describe(self, family: ShapeFamily) -> str:
        """Return text that differs between two problems unless they have the same deformation."""
        formulas = [(formula.numbers, formula.copies) for formula in family.formulas]
        exact = sympy.srepr([family.scale, formulas, [each.condition for each in self.switches]])
        named = [each.piece for each in self.switches], self.sides, family.names
        return json.dumps(
            [self.table.entries, named, family.ranges.tolist(), exact], sort_keys=True
        )


def _read_inputs(table: Table, declared: Declarations) -> ShapeFamily | None:
    """Return the family of shapes, or None if there is only one."""
    scope, families = table.scope, scalar_families(declared.random)

    def used_by(entry: Any) -> set[str]:
        named = (scope.names[name] for name in referenced_names(entry) if name in scope.names)
        return names_in(sympy.Tuple(*(part for value in named for part in scalars_in(value))))

    used = used_by(table.entries) if "dimensions" not in table else set()
    for name in sorted(used.intersection(declared.unknowns)):
        raise InputError(
            f"{declared.unknowns[name].location} is unknown, and [domain] can use only constants "
            "and random numbers. Make it random and train an operator, which is differentiable in "
            "it and so can be fitted to the observations."
        )
    if not used.intersection(families):
        return None
    for key in (
        key for key in ("t", "mesh_size") if used_by(table.entries.get(key)) & set(families)
    ):
        raise table.error(key, "must be constant. Only the shape can be an input.")
    if table.entries.get("periodic"):
        raise table.error(
            "periodic",
            "cannot be used with a shape that varies. Scale the coordinate in the equations.",
        )
    if scope.axes not in (("x", "y"), ("x", "y", "z")) and len(scope.axes) > 1:
        raise InputError("A shape that varies in two dimensions needs the axes x and y.")
    try:
        family = read_family(table, declared.data, families)
    except InputError:
        # Reading one shape says better what is wrong, if it is not that a number varies.
        middles = {symbol(name): sympy.Float(np.mean(f.bounds)) for name, f in families.items()}
        names = {n: componentwise(lambda e: e.xreplace(middles), v) for n, v in scope.names.items()}
        read_domain(replace(table, scope=replace(scope, names=names)), declared.data)
        raise
    return family if family.names else None


def _switches(root: Table, table: Table, family: ShapeFamily) -> Iterator[Switch]:
    """Yield the conditions on position in all that the solution depends on, each once."""
    parameters, seen = root.table("parameters").entries, set[tuple[sympy.Expr, str | None]]()
    inner = [root.entries.get("equations")]
    inner += [value for key in ("initial", "final") for value in root.table(key).entries.values()]
    for piece, entry in [(None, inner), *root.table("boundary").entries.items()]:
        texts, reached = [*texts_in(entry)], set[str]()
        for text in texts:
            named = (n if n in parameters else n.rpartition("_")[0] for n in referenced_names(text))
            for name in sorted(set(named).intersection(parameters) - reached):
                reached.add(name)
                texts += texts_in(parameters[name])
            for condition, written in conditions_in(text, table.scope, family.names):
                if not seen & {(condition, None), (condition, piece)}:
                    seen.add((condition, piece))
                    yield Switch(condition, f"'{written}'", table.scope.axes, piece)


def _mesh(domain: Domain, family: ShapeFamily, switches: list[Switch]) -> Mesh:
    """Return cells for the reference of a shape in one or two dimensions."""
    jumps, changes = (
        [
            *{
                _either_sign(family.fixed(level)): 0
                for s in switches
                if s.is_part == is_part
                for level in s.levels
            }
        ]
        for is_part in (False, True)
    )
    if domain.region:
        return curved_mesh(domain.region, jumps, changes)
    low, high = domain.bounds[0]
    cuts = [cut.first[0] for level in jumps for cut in surfaces_of(level, domain.axes)]
    ends = np.unique(np.clip([low, high, *cuts], low, high))
    ends = ends[np.append(True, np.diff(ends) > defaults.ON_SURFACE_RTOL * (high - low))]
    counts = np.ceil(defaults.INTERVAL_CELLS * np.diff(ends) / (high - low) - 1e-9).astype(int)
    breaks = [
        np.linspace(first, last, count, endpoint=False)
        for first, last, count in zip(ends, ends[1:], counts, strict=False)
    ]
    return Box(domain.axes, domain.bounds).cells([np.concatenate(breaks).tolist()])


def _either_sign(level: sympy.Expr) -> sympy.Expr:
    return -level if level.could_extract_minus_sign() else level


def _check_radius(table: Table, domain: Domain, deformation: Deformation) -> None:
    """Refuse a shape that crosses its axis of symmetry, or is on it for only some inputs."""
    if not domain.radial_power:
        return
    family, mesh = deformation.family, deformation.mesh
    rounding = defaults.ON_SURFACE_RTOL * deformation.faces.size
    for values in family.test_values:
        least = (
            deformation.moved(mesh, dict(zip(family.names, values, strict=True))).points[:, 0].min()
        )
        if least < -rounding or (least <= rounding) != domain.has_symmetry_axis:
            raise table.error(
                "symmetry",
                f"makes x a radius, and at {family.describe(values)} the shape starts at "
                f"x = {least:.3g}. It must always start at the axis, or never reach it.",
            )
