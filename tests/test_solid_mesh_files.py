"""The cells, names and faults of Gmsh, Abaqus and VTK meshes."""

import meshio
import numpy as np
import pytest
from mesh_files import (
    abaqus_text,
    cubes,
    merged,
    pyramids,
    tetrahedra,
    two_blocks,
    wedges,
    with_middles,
    write_gmsh,
)

from kacflow import InputError, Problem, limits
from kacflow.files.mesh_formats import abaqus, listing
from kacflow.geometry import mesh_file
from kacflow.geometry.mesh_file import read_mesh

BLOCKS, CUBE = cubes(2, 2, 1), cubes(1, 1, 1)
STRAIGHT = {
    "tri6": wedges(BLOCKS)[:, :3],
    "quad8": BLOCKS[:, :4],
    "tet10": tetrahedra(BLOCKS),
    "wedge15": wedges(BLOCKS),
    "hex20": BLOCKS,
}
ABAQUS = {"tri6": "DC2D6", "quad8": "CPS8R", "tet10": "DC3D10", "wedge15": "C3D15"}
ABAQUS |= {"hex20": "C3D20R"}
VTK = {"tri6": "triangle6", "quad8": "quad8", "tet10": "tetra10", "hex20": "hexahedron20"}


def sizes(mesh):
    """The size of each region and surface, and under "" that of the whole boundary."""
    rim = mesh.facet_mesh(mesh.boundary_facets)
    named = {name: m.measures[own].sum() for m in (mesh, rim) for name, own in m.regions.items()}
    return named | {"": rim.measures.sum()}


def read_text(tmp_path, text):
    (path := tmp_path / "part.inp").write_text(text)
    return read_mesh(path)


def stretched(points):
    """Multiply y by 1 + x/2, and then add x²/4. An area or a volume over x < 2 grows by half."""
    x, y, z = np.moveaxis(points, -1, 0)
    return np.stack([x, y * (1 + x / 2) + x**2 / 4, z], axis=-1)


@pytest.mark.parametrize(
    ("kind", "suffix"),
    [(k, s) for k in STRAIGHT for s in ("msh", "inp", "vtk", "vtu") if k in VTK or s[0] != "v"],
)
def test_curved_cells_follow_a_quadratic_map_in_every_format(tmp_path, kind, suffix):
    nodes = stretched(with_middles(kind, STRAIGHT[kind], is_gmsh=suffix == "msh"))
    path, (points, (cells,)) = tmp_path / f"a.{suffix}", merged(nodes)
    if suffix == "msh":
        write_gmsh(path, [("all", kind, nodes)])
    elif suffix == "inp":
        path.write_text(abaqus_text(ABAQUS[kind], nodes))
    else:
        meshio.write(path, meshio.Mesh(points, {VTK[kind]: cells}))
    mesh = read_mesh(path).mesh
    axes = mesh.points.shape[1]
    assert (mesh.order, axes) == (2, 2 if kind in ("tri6", "quad8") else 3)
    assert mesh.measures.sum() == pytest.approx(6)
    np.testing.assert_array_equal(mesh.points[: len(points)], points[:, :axes])
    x, y = mesh.points.T[:2]  # the added nodes are on the lattice too
    np.testing.assert_allclose(
        2 * (level := (y - x**2 / 4) / (1 + x / 2)), np.rint(2 * level), 0, 1e-12
    )


@pytest.mark.parametrize("seed", range(4))
def test_mixed_cells_are_split_so_that_they_still_meet(tmp_path, seed):
    first, second, third = np.split(cubes(3, 2, 1), 3)
    collapsed = wedges(second[1:])[:, [0, 1, 2, 2, 3, 4, 5, 5]]
    parts = [first, wedges(second[:1]), collapsed, pyramids(third)]
    # A turn changes which node of each cell is the lowest.
    turn = np.linalg.qr(np.random.default_rng(seed).normal(size=(3, 3)))[0]
    kinds = zip("abbc", ("hex", "wedge", "hex", "pyramid"), parts, strict=True)
    groups = [(name, kind, (nodes @ turn).round(12)) for name, kind, nodes in kinds]
    mesh = read_mesh(write_gmsh(tmp_path / "a.msh", groups)).mesh
    assert sizes(mesh) == pytest.approx({"a": 2, "b": 2, "c": 2, "": 22})
    assert (np.linalg.det(mesh.jacobians(mesh.element.centre)) > 0).all()


def test_plane_cells_may_be_mixed_and_face_either_way(tmp_path):
    groups = [("a", "quad", BLOCKS[:2, 3::-1]), ("b", "tri", wedges(BLOCKS[2:])[:, :3])]
    mesh = read_mesh(write_gmsh(tmp_path / "a.msh", groups)).mesh
    assert (mesh.cell_type, sizes(mesh)) == ("triangle", pytest.approx({"a": 2, "b": 2, "": 8}))


def test_a_cell_in_two_groups_counts_once_and_spare_nodes_are_dropped(tmp_path):
    stray = np.array([[[5.0, 0, 0], [6, 0, 0], [5, 1, 0]]])
    groups = [("all", "hex", BLOCKS), ("one", "hex", CUBE), ("stray", "tri", stray)]
    file = read_mesh(
        write_gmsh(tmp_path / "a.msh", [*groups, ("wall", "quad", CUBE[:, [1, 2, 6, 5]])])
    )
    assert sizes(file.mesh) == pytest.approx({"all": 4, "one": 1, "wall": 0, "": 16})
    assert len(file.mesh.points) == 18
    assert "has triangles" in file.group_errors["stray"]
    assert "not on the boundary, as at x = 1, y = 0.5, z = 0.5" in file.group_errors["wall"]


def swapped(cells):
    cells[3, :2] = cells[3, 1::-1].copy()
    return [cells]


def moved(cells, old, new):
    cells[(cells == old).all(axis=-1)] = new
    return [cells]


SMALL = tetrahedra(CUBE / 2)
TRIANGLES = wedges(BLOCKS)[:, :3]


@pytest.mark.parametrize(
    ("kind", "bodies", "unmerged", "message"),
    [
        (
            "tet",
            swapped(tetrahedra(BLOCKS)),
            (),
            r"element 4, at x = 0.25, y = 0.75, z = 0.5, is inv",
        ),
        ("tet", moved(tetrahedra(CUBE), (1, 0, 0), (0.5, 0.5, 0)), (), "element 1, .* is flat"),
        ("tri", moved(TRIANGLES.copy(), (1, 1, 0), (2.5, 1.2, 0)), (), "is inverted"),
        ("hex", moved(CUBE.copy(), (1, 1, 1), (0.4, 0.4, 0.4)), (), "element 1, .* in part"),
        (
            "tet10",
            moved(with_middles("tet10", tetrahedra(CUBE)), (0.5, 0, 0), (0.9, 0, 0)),
            (),
            "in part: its Jacobian changes sign",
        ),
        ("tet", [tetrahedra(BLOCKS), SMALL + 0.2], (), "its cells overlap"),
        ("hex", [CUBE, CUBE + 0.6], (), "its cells overlap"),
        ("tet", [tetrahedra(CUBE), tetrahedra(CUBE)[:1, [1, 2, 0, 3]]], (), "its cells overlap"),
        (
            "hex",
            [CUBE, CUBE + np.array([1, 0, 0])],
            [1],
            "at x = 1, .* 1 and 2 .* not merged",
        ),
        ("tri", [TRIANGLES[:4], TRIANGLES[4:]], [1], "seem to touch: .* not merged"),
        ("tet", [tetrahedra(CUBE), SMALL + np.array([1, 0.2, 0.2])], (), "do not match"),
        ("hex", [CUBE, cubes(1, 2, 2) / 2 + np.array([1, 0, 0])], (), "as at a hanging node"),
        ("hex", [CUBE, CUBE + np.array([1.0001, 0, 0])], (), "elements 1 and 2 are 0.0001 apart"),
        ("hex", [CUBE, CUBE + 1], (), "share a node at x = 1, y = 1, z = 1, but no side"),
    ],
)
def test_a_fault_is_named_with_its_place(tmp_path, kind, bodies, unmerged, message):
    groups = [(f"body{index}", kind, nodes) for index, nodes in enumerate(bodies)]
    with pytest.raises(InputError, match=message):
        read_mesh(write_gmsh(tmp_path / "a.msh", groups, unmerged))


@pytest.mark.parametrize(
    ("nodes", "volume"),
    [
        (BLOCKS * [-1, 1, 1], 4),  # mirrored
        (np.concatenate([CUBE, CUBE + np.array([1.05, 0, 0])]), 2),  # apart
        (np.concatenate([np.delete(cubes(3, 3, 3), 13, 0), CUBE / 2 + 1.25]), 26.125),  # in a void
        (BLOCKS * [1e-3, 1e-3, 1e-8] + 1e3, 4e-14),  # thin, and far from the origin
    ],
)
def test_unusual_meshes_that_are_sound_are_read(tmp_path, nodes, volume):
    mesh = read_mesh(write_gmsh(tmp_path / "a.msh", [("a", "hex", nodes)])).mesh
    assert mesh.measures.sum() == pytest.approx(volume, rel=1e-4, abs=0)


SETS = """** a comment, with *Node in it
*ELSET, ELSET=Near,
  GENERATE
1, 2, 1
*elset, elset="Far corner"
4,
*Elset, elset=Three
near, "FAR CORNER"
*Elset, elset=_top, internal
1, 4
*Surface, type=ELEMENT, name=Top
_top, S2
*Surface, name=End
3, s4
*Surface, name=Skin
Near,
*Nset, nset=Wall, generate
1, 6
*Elset, elset=Wall
1, 2
*Nset, nset=Near, elset=Near
*Solid Section, elset=Three, material=Copper
,
*Step
*Node Output
NT
"""


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_abaqus_sets_surfaces_and_sections_are_names(tmp_path, line_end):
    text = "*Heading\nA part, with a comma\n" + abaqus_text("DC3D8", BLOCKS) + SETS
    file = read_text(tmp_path, text.replace("\n", line_end))
    regions = {"Near": 2, "Far corner": 1, "Three": 3, "Copper": 3}
    assert sizes(file.mesh) == pytest.approx(
        regions | {"Top": 2, "End": 1, "Skin": 8, "Wall": 2, "": 16}
    )
    assert file.mesh.points[file.mesh.surfaces["End"], 0].tolist() == [[2, 2, 2, 2]]
    assert not file.group_errors


@pytest.mark.parametrize(
    ("element_type", "nodes", "faces"),
    [
        ("C3D4", tetrahedra(CUBE)[:1], "123 142 243 341"),
        ("DC3D6", wedges(CUBE)[:1], "123 465 1452 2563 3641"),
        ("C3D8R", CUBE, "1234 5876 1562 2673 3784 4851"),
        ("CPS4", CUBE[:, :4], "12 23 34 41"),
        ("DC2D3", CUBE[:, :3], "12 23 31"),
    ],
)
def test_abaqus_faces_are_numbered_as_in_its_manual(tmp_path, element_type, nodes, faces):
    cards = [f"*Surface, name={face}\n1, S{i}\n" for i, face in enumerate(faces.split(), 1)]
    mesh = read_text(tmp_path, abaqus_text(element_type, nodes) + "".join(cards)).mesh
    for face in faces.split():
        expected = nodes[0, [int(corner) - 1 for corner in face], : mesh.points.shape[1]]
        found = mesh.points[mesh.surfaces[face].ravel()]
        np.testing.assert_array_equal(np.unique(found, axis=0), np.unique(expected, axis=0))


def test_abaqus_instances_are_shifted_and_then_turned(tmp_path):
    part = abaqus_text("DC3D8", CUBE * [2, 1, 1]) + "*Elset, elset=Body\n1\n"
    text = f"""*Part, name=Bar\n{part}*End Part\n*Assembly, name=A
*Instance, name=Bar-1, part=bar\n*End Instance
*Instance, name=Bar-2, part=Bar\n5., 0., 0.\n1., 0., 0., 1., 0., 3., 90.\n*End Instance
*Elset, elset=Second, instance=Bar-2\n1
*Surface, name=Tips\nBar-1.Body, S4\nSecond, S4\n*End Assembly\n"""
    mesh = read_text(tmp_path, text).mesh
    regions = dict.fromkeys(["Bar-1", "Bar-2", "Bar-1.Body", "Bar-2.Body", "Second"], 2)
    assert sizes(mesh) == pytest.approx(regions | {"Body": 4, "Tips": 2, "": 20})
    second = mesh.points[mesh.cells[mesh.regions["Second"]]][0]
    np.testing.assert_allclose([second.min(0), second.max(0)], [[0, 4, 0], [1, 6, 1]], atol=1e-12)


def test_an_included_file_is_kept_with_the_rest(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/cells.inp").write_text(abaqus_text("C3D8", BLOCKS))
    file = read_text(tmp_path, "*INCLUDE, INPUT=sub/cells.inp\n*Elset, elset=a\n1\n")
    (tmp_path / "sub/cells.inp").unlink()
    assert sizes(read_text(tmp_path, file.content.decode()).mesh) == pytest.approx({"a": 1, "": 16})


def test_a_file_with_includes_is_parsed_once_until_one_changes(tmp_path, monkeypatch):
    reads, read = [], mesh_file.read_listing
    monkeypatch.setattr(mesh_file, "read_listing", lambda path: reads.append(path) or read(path))
    (tmp_path / "part.inp").write_text("*INCLUDE, INPUT=cells.inp\n")
    keys = {"fields": ["u"], "equations": ["laplace(u) = 0"], "domain": {"mesh": "part.inp"}}
    for count, cells in enumerate((CUBE, BLOCKS), 1):
        (tmp_path / "cells.inp").write_text(abaqus_text("C3D8", cells))
        assert len(Problem(tmp_path, **keys).domain.mesh.cells) == len(cells)
        assert len(reads) == count


@pytest.mark.parametrize(
    "more",
    [
        "*Elset, elset=a, generate\n" + "1, 60\n" * 2,
        "*Elset, elset=a, generate\n1, 30\n*Elset, elset=b\na, a, a",
        "*Part, name=p\n"
        + abaqus_text("C3D8", BLOCKS)
        + "*End Part\n"
        + "".join(f"*Instance, name=i{n}, part=p\n*End Instance\n" for n in (1, 2)),
    ],
    ids=["ranges", "names", "instances"],
)
def test_a_short_abaqus_file_cannot_ask_for_any_amount_of_memory(tmp_path, monkeypatch, more):
    monkeypatch.setattr(abaqus, "_MAX_IMPLIED", 100)
    with pytest.raises(InputError, match="pass the limit of 100 numbers"):
        read_text(tmp_path, abaqus_text("C3D8", CUBE) + more)


def test_a_mesh_past_a_limit_is_refused_before_it_is_checked(tmp_path, monkeypatch):
    path = write_gmsh(tmp_path / "a.msh", [(f"g{n}", "hex", BLOCKS[[n]]) for n in range(4)])
    monkeypatch.setitem(limits.ELEMENT_NODES, 3, 3)
    with pytest.raises(InputError, match="has 4 cells, and so more nodes"):
        read_mesh(path)
    monkeypatch.setattr(listing, "_MAX_GROUPS", 2)
    with pytest.raises(InputError, match="more groups than the limit of 2"):
        read_mesh(path)
    with pytest.raises(InputError, match="more groups than the limit of 2"):
        read_text(tmp_path, abaqus_text("C3D8", BLOCKS) + SETS)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("*Include, input=../other.inp", "outside its folder"),
        ("*Include, input=part.inp", "includes itself"),
        ("*Include, input=absent.inp", "Cannot read .*absent.inp"),
        ("*Element, type=COH3D8\n2, 1", r"\*ELEMENT at line 12, elements of type COH3D8 do not"),
        ("*Element, type=C3D4\n2, 1, 2, 3", "each C3D4 needs its number and those of 4 nodes"),
        ("*Element, type=C3D4\n2, 1, 2, 3, 99", "the node 99, which is missing"),
        ("*Node\n1, 5, 5, 5", "the node 1 twice"),
        ("*Node\n9, 5, five", "could not convert"),
        ("*Surface, name=a\nabsent, S1", "there is no ELSET 'absent'"),
        ("*Elset, elset=a, generate\n1, 1000000000000", "not a first number, a last one"),
        ("*Ngen\n1, 9", "Write out its nodes"),
    ],
)
def test_a_fault_in_an_abaqus_file_is_named(tmp_path, more, message):
    with pytest.raises(InputError, match=message):
        read_text(tmp_path, abaqus_text("C3D8", CUBE) + more)


@pytest.mark.parametrize("suffix", ["vtk", "vtu"])
def test_whole_numbers_on_vtk_cells_are_groups(tmp_path, suffix):
    points, cells = merged(wedges(BLOCKS), BLOCKS[:2, [0, 3, 7, 4]])
    data = {"part:id": [np.arange(8) // 6, np.array([7, -1])], "T": [np.ones(8), np.ones(2)]}
    grid = meshio.Mesh(points, list(zip(("wedge", "quad"), cells, strict=True)), cell_data=data)
    grid.write(path := tmp_path / f"a.{suffix}")
    expected = {"part_id_0": 3, "part_id_1": 1, "part_id_7": 1, "": 16}
    assert sizes(read_mesh(path).mesh) == pytest.approx(expected)


@pytest.mark.parametrize("compression", ["zlib", "lzma"])
def test_a_vtu_file_is_unpacked_only_up_to_the_limit(tmp_path, monkeypatch, compression):
    points, (cells,) = merged(CUBE)
    grid = meshio.Mesh(points, {"hexahedron": cells}, {"zeros": np.zeros((8, 2**15))})
    grid.write(path := tmp_path / "a.vtu", compression=compression)
    assert len(read_mesh(path).mesh.cells) == 1
    monkeypatch.setattr(limits, "MESH_FILE_BYTES", 2**20)
    with pytest.raises(InputError, match=r"Unpacked, the \.vtu file is past the limit of 1 MiB"):
        read_mesh(path)


@pytest.mark.parametrize("suffix", ["msh", "inp", "vtk"])
def test_a_damaged_file_is_read_or_refused_and_nothing_else(tmp_path, suffix):
    path, rng, refused = tmp_path / f"a.{suffix}", np.random.default_rng(0), 0
    if suffix == "msh":
        two_blocks(path)
    elif suffix == "inp":
        path.write_text(abaqus_text("DC3D8", BLOCKS) + SETS)
    else:
        points, (cells,) = merged(BLOCKS)
        meshio.write(path, meshio.Mesh(points, {"hexahedron": cells}), binary=False)
    words = path.read_text().split(" ")
    for _ in range(60):
        damaged, place = list(words), rng.integers(len(words))
        damaged[place] = rng.choice(["", "-1", "0", "7", "1e400", "nan", "9" * 25, "x", "1 1"])
        path.write_text(" ".join(damaged[: place if rng.random() < 0.2 else None]))
        try:
            assert read_mesh(path).mesh.measures.min() > 0
        except InputError:
            refused += 1
    assert refused > 30
