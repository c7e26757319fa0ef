"""Small meshes, and their text in each format. The node orders are from the formats' manuals."""

from itertools import permutations, product

import numpy as np

HEXAHEDRON = np.array([(i, j, k) for k in (0, 1) for i, j in [(0, 0), (1, 0), (1, 1), (0, 1)]])
GMSH_TYPES = {"tri": 2, "quad": 3, "tet": 4, "hex": 5, "wedge": 6, "pyramid": 7}
GMSH_TYPES |= {"tri6": 9, "tet10": 11, "quad8": 16, "hex20": 17, "wedge15": 18}
# The edges that have nodes, in Gmsh and then in Abaqus and VTK.
EDGES = {
    "tri6": ("01 12 20",) * 2,
    "quad8": ("01 12 23 30",) * 2,
    "tet10": ("01 12 20 30 32 31", "01 12 20 03 13 23"),
    "wedge15": ("01 02 03 12 14 25 34 35 45", "01 12 20 34 45 53 03 14 25"),
    "hex20": ("01 03 04 12 15 23 26 37 45 47 56 67", "01 12 23 30 45 56 67 74 04 15 26 37"),
}


def cubes(*counts):
    """(cubes, 8, 3): the corners of unit cubes."""
    return np.array(list(product(*map(range, counts))), float)[:, None] + HEXAHEDRON


def tetrahedra(blocks):
    """(6 cubes, 4, 3): Kuhn's, each the right way out."""
    paths = np.pad(np.eye(3)[list(permutations(range(3)))].cumsum(axis=1), [(0, 0), (1, 0), (0, 0)])
    mirrored = np.linalg.det(paths[:, 1:]) < 0
    paths[mirrored] = paths[mirrored][:, [1, 0, 2, 3]]
    sides = (blocks[:, 6] - blocks[:, 0])[:, None, None]
    return (blocks[:, None, :1] + paths * sides).reshape(-1, 4, 3)


def wedges(blocks):
    return blocks[:, [[0, 1, 2, 4, 5, 6], [0, 2, 3, 4, 6, 7]]].reshape(-1, 6, 3)


def pyramids(blocks):
    faces = [[0, 1, 2, 3], [7, 6, 5, 4], [0, 4, 5, 1], [1, 5, 6, 2], [2, 6, 7, 3], [3, 7, 4, 0]]
    apexes = blocks.mean(axis=1).repeat(6, axis=0)[:, None]
    return np.concatenate([blocks[:, faces].reshape(-1, 4, 3), apexes], axis=1)


def with_middles(kind, corners, is_gmsh=True):
    pairs = [list(map(int, pair)) for pair in EDGES[kind][not is_gmsh].split()]
    return np.concatenate([corners, corners[:, pairs].mean(axis=2)], axis=1)


def merged(*parts):
    """The different points of some arrays (cells, nodes, 3), and each array as indices."""
    rows = np.concatenate([part.reshape(-1, 3) for part in parts])
    points, numbers = np.unique(rows, axis=0, return_inverse=True)
    ends = np.cumsum([part[..., 0].size for part in parts])
    return points, [n.reshape(p.shape[:2]) for n, p in zip(np.split(numbers, ends), parts)]  # noqa: B905


def write_gmsh(path, groups, unmerged=()):
    """Version 2.2. Each group is a name, a kind of cell, and their nodes (cells, nodes, 3)."""
    points, cells = merged(*(nodes for _, _, nodes in groups))
    for index in unmerged:
        cells[index], points = cells[index] + len(points), np.vstack([points, points])
    lines = ["$MeshFormat\n2.2 0 8\n$EndMeshFormat\n$PhysicalNames", str(len(groups))]
    for tag, (name, kind, _) in enumerate(groups, 1):
        lines.append(f'{2 if kind.startswith(("tri", "quad")) else 3} {tag} "{name}"')
    lines += ["$EndPhysicalNames\n$Nodes", str(len(points))]
    lines += [f"{i} {x!r} {y!r} {z!r}" for i, (x, y, z) in enumerate(points.tolist(), 1)]
    rows = [
        f"{GMSH_TYPES[kind]} 2 {tag} {tag} " + " ".join(map(str, cell + 1))
        for tag, ((_, kind, _), own) in enumerate(zip(groups, cells, strict=True), 1)
        for cell in own
    ]
    lines += ["$EndNodes\n$Elements", str(len(rows)), *(f"{i} {r}" for i, r in enumerate(rows, 1))]
    path.write_text("\n".join([*lines, "$EndElements\n"]))
    return path


def abaqus_text(element_type, nodes):
    """*Node and *Element for cells (cells, nodes, 3), with continuation lines as Abaqus needs."""
    points, (cells,) = merged(nodes)
    lines = [
        "*Node",
        *(f"{i}, {x!r}, {y!r}, {z!r}" for i, (x, y, z) in enumerate(points.tolist(), 1)),
    ]
    lines.append(f"*Element, type={element_type}")
    for number, cell in enumerate(cells + 1, 1):
        words = list(map(str, [number, *cell]))
        lines.append(",\n".join(", ".join(words[i : i + 16]) for i in range(0, len(words), 16)))
    return "\n".join(lines) + "\n"


def two_blocks(path):
    """The box 2 by 1 by 1, as the regions a and b, with its end x = 0 named."""
    a, b = np.split(tetrahedra(cubes(2, 1, 1)), 2)
    end = cubes(1, 1, 1)[:, [[0, 3, 7], [0, 7, 4]]][0]
    return write_gmsh(path, [("a", "tet", a), ("b", "tet", b), ("cold end", "tri", end)])
