"""The physical groups of Gmsh files."""

import struct

import numpy as np
import pytest
from problems import walled

import kacflow
from kacflow import InputError, InputWarning
from kacflow.geometry.mesh_file import read_mesh
from kacflow.problem.checks import check_mesh_groups

NODES = [(0, 0, 0), (1, 0, 0), (1, 1, 0), (0, 1, 0)]
CURVES = [(1, 2), (2, 3), (4, 3), (4, 1), (1, 3)]  # the last is the diagonal
TRIANGLES = [(1, 2, 3), (1, 3, 4)]
NAMES = '$PhysicalNames\n3\n1 2 "held"\n1 5 "spare"\n2 1 "held"\n$EndPhysicalNames\n'
FORMATS = pytest.mark.parametrize(
    ("version", "binary"), [("2.2", False), ("2.2", True), ("4.1", False), ("4.1", True)]
)


def square(path, version, binary, groups, boundary):
    """`groups` has the physical tags of each curve. One with none is saved, as by SaveAll."""

    def row(kinds, *numbers):
        text = " ".join(map(str, numbers)).encode() + b"\n"
        return struct.pack(f"={kinds}", *numbers) if binary else text

    def section(name, rows):
        return f"${name}\n".encode() + b"".join(rows) + b"\n" * binary + f"$End{name}\n".encode()

    blocks = [(1, i, 1, groups[i - 1], [curve]) for i, curve in enumerate(CURVES, 1)]
    blocks.append((2, 1, 2, [1], TRIANGLES))
    if version == "2.2":
        nodes = [b"4\n", *(row("i3d", i, *node) for i, node in enumerate(NODES, 1))]
        cells = [(k, g, e, c) for _, e, k, own, cs in blocks for g in own or [0] for c in cs]
        elements = [f"{len(cells)}\n".encode()]
        for i, (kind, group, entity, cell) in enumerate(cells, 1):
            start = (kind, 1, 2, i) if binary else (i, kind, 2)
            elements.append(row(f"{6 + len(cell)}i", *start, group, entity, *cell))
        entities = b""
    else:
        listed = [row("4Q", 0, 5, 1, 0)]
        elements = [row("4Q", 6, 7, 1, 7)]
        for dimension, entity, kind, own, cells in blocks:
            listed.append(row(f"i6dQ{len(own)}iQ", entity, *[0] * 6, len(own), *own, 0))
            elements.append(row("3iQ", dimension, entity, kind, len(cells)))
            elements += [row(f"{1 + len(cell)}Q", 1, *cell) for cell in cells]
        nodes = [row("4Q", 1, 4, 1, 4), row("3iQ", 2, 1, 0, 4), row("4Q", 1, 2, 3, 4)]
        nodes += [row("3d", *node) for node in NODES]
        entities = section("Entities", listed)
    header = section("MeshFormat", [f"{version} {binary:d} 8\n".encode(), row("i", 1) * binary])
    rest = section("Nodes", nodes) + section("Elements", elements)
    path.write_bytes(header + NAMES.encode() + entities + rest)
    return walled("laplace(u) = -12", boundary | {"rest": "dn(u) = 0"}, None, {"mesh": str(path)})


def length(problem, name):
    return sum(c.line.length for c in problem.domain.region.curves if name in c.names)


@FORMATS
def test_groups_hold_whatever_their_signs_and_names(tmp_path, version, binary):
    groups = [[7, 2], [5, -7], [-2], [], []]
    problem = square(tmp_path / "a.msh", version, binary, groups, {"held": "u = 0"})
    assert [length(problem, name) for name in ("held", "7", "spare")] == [2, 2, 1]


def test_a_reversed_curve_gets_its_groups_condition(tmp_path):
    problem = square(tmp_path / "a.msh", "4.1", False, [[2], [5], [-2], [], []], {"held": "u = 0"})
    solution = kacflow.simulate(problem, at={"x": [0.5, 0.5], "y": [0.5, 1]})
    np.testing.assert_allclose(solution["u"], [[1.5, 0]], atol=1e-9)


@FORMATS
def test_an_interior_curve_is_not_dropped_in_silence(tmp_path, version, binary):
    problem = square(tmp_path / "a.msh", version, binary, [[2], [5], [], [], [5]], {"held": "u=0"})
    message = r"'spare' .* not on the boundary, as at x = 0\.5, y = 0\.5"
    with pytest.warns(InputWarning, match=message):
        check_mesh_groups(problem)
    for change in ({"boundary.spare": "u = 1"}, {"outputs.flow": "integral(u, spare)"}):
        with pytest.raises(InputError, match=message):
            kacflow.simulate(problem.with_changes(change))


def test_groups_that_the_file_has_lost_are_explained(tmp_path):
    with pytest.raises(InputError, match=r"'held' .* has no cells.*SaveAll"):
        square(tmp_path / "a.msh", "2.2", False, [[]] * 5, {"held": "u = 0"})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"$MeshFormat", b"$Format", r"no \$MeshFormat"),
        (b"$EndPhysicalNames", b"", "does not end"),
        (b"$Nodes", b"$PartitionedEntities\n$Nodes", "partitioned"),
        (b"\n3 1 1 0\n", b"\n3 1 1 1\n", "plane of constant z"),
        (b"\n3 1 1 0\n", b"\n3 1 nan 0\n", "not finite"),
        (b"7 2 2 1 1 1 3 4\n", b"7 4 2 1 1 1 2 3 4\n", "element 7, at .* is flat"),
    ],
)
def test_a_mesh_that_is_broken_or_not_plane_is_refused(tmp_path, old, new, message):
    square(path := tmp_path / "a.msh", "2.2", False, [[2], [5], [], [], []], {"held": "u = 0"})
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(InputError, match=message):
        read_mesh(path)
