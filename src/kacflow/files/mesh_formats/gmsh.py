"""Gmsh files, of version 2.2, 4.0 or 4.1, in text or binary.

meshio keeps one group for each name and one for each entity, drops the elements' numbers, and
refuses a file in which only some entities are in groups. So the sections are read here.
"""

import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from kacflow.files.mesh_formats import listing
from kacflow.files.mesh_formats.listing import Block, Listing, rows_of

_FORMAT = re.compile(rb"\$MeshFormat\s+(\S+)\s+([01])\s+([48])")
_NAME = re.compile(rb'^[ \t]*([0-3])[ \t]+-?(\d+)[ \t]+"?(.*?)"?[ \t\r]*$', re.MULTILINE)
# For each shape: its element types with their numbers of nodes, and its `Block.middles`.
_SHAPES = {
    listing.POINT: ({15: 1}, ""),
    listing.LINE: ({1: 2, 8: 3}, "01"),
    listing.TRIANGLE: ({2: 3, 9: 6}, "01 12 20"),
    listing.QUADRILATERAL: ({3: 4, 16: 8, 10: 9}, "01 12 23 30 0123"),
    listing.TETRAHEDRON: ({4: 4, 11: 10}, "01 12 20 03 23 13"),
    listing.PYRAMID: ({7: 5, 19: 13, 14: 14}, "01 03 04 12 14 23 24 34 0123"),
    listing.WEDGE: ({6: 6, 18: 15, 13: 18}, "01 02 03 12 14 25 34 35 45 0134 0235 1245"),
    listing.HEXAHEDRON: (
        {5: 8, 17: 20, 12: 27},
        "01 03 04 12 15 23 26 37 45 47 56 67 0123 0145 0347 1256 2367 4567 01234567",
    ),
}
_TYPES = {kind: (shape, n) for shape, (kinds, _) in _SHAPES.items() for kind, n in kinds.items()}
_GROUP_WORDS = tuple(f"physical {word}" for word in ("point", "curve", "surface", "volume"))

# An element type, its rows (label, nodes...), and the physical tags of each row or of all.
_Elements = tuple[int, np.ndarray, np.ndarray]


class _Section:
    """A section's numbers, to be taken in turn."""

    def __init__(self, name: str, body: bytes, is_binary: bool) -> None:
        self.name, self.is_binary, self._next = name, is_binary, 0
        if is_binary:
            self._data = np.frombuffer(body, np.uint8)
            return
        try:
            self._data = np.fromstring(body, int if name == "Elements" else float, sep=" ")
        except (ValueError, DeprecationWarning):
            raise ValueError(f"its ${name} has something that is not a number") from None

    def take(self, row: str, count: int) -> list[np.ndarray]:
        """Return the columns of `count` rows of a type such as "i4,3f8", each (count, width)."""
        parts = [np.dtype(part) for part in row.split(",")]
        widths = [p.itemsize // (1 if self.is_binary else p.base.itemsize) for p in parts]
        start, self._next = self._next, self._next + count * sum(widths)
        if count < 0 or self._next > len(self._data):
            raise ValueError(f"its ${self.name} ends too soon")
        table = self._data[start : self._next].reshape(count, sum(widths))
        columns = []
        for part, column in zip(parts, np.hsplit(table, np.cumsum(widths[:-1])), strict=True):
            numbers = np.ascontiguousarray(column).view(part.base) if self.is_binary else column
            if part.base.kind != "f" and not (np.abs(numbers) < 2**62).all():
                raise ValueError(f"its ${self.name} has a tag or a count that is out of range")
            columns.append(numbers.astype(float if part.base.kind == "f" else int, copy=False))
        return columns

    def numbers(self, kind: str, count: int) -> list[int]:
        """Return the next whole numbers."""
        return list(self.take(kind, count)[0].ravel().tolist())

    def rest(self) -> np.ndarray:
        """Return all the whole numbers that are left."""
        return self.take("i4", (len(self._data) - self._next) // (4 if self.is_binary else 1))[0]

    def finish(self) -> None:
        """Raise if more is left than the line end which closes binary data."""
        if len(self._data) - self._next > 2 * self.is_binary:
            raise ValueError(f"its ${self.name} is longer than it says")


def read_gmsh(content: bytes) -> Listing:
    """Parse a file, or raise `ValueError`. A group with no name goes by its number."""
    if not (header := _FORMAT.search(content)):
        raise ValueError("it has no $MeshFormat")
    if b"$PartitionedEntities" in content:
        raise ValueError("it is partitioned. Save it in one piece")
    version, is_binary, size = float(header[1]), header[2] == b"1", f"u{int(header[3])}"
    names = {
        (int(dimension), int(tag)): name.decode(errors="replace")
        for dimension, tag, name in _NAME.findall(_body(content, "PhysicalNames"))
    }
    if 2 <= version < 3:
        labels, points = _nodes_2(_body(content, "Nodes"), is_binary)
        elements = list(_elements_2(_body(content, "Elements"), is_binary))
    elif version in (4, 4.1):
        entities, nodes, cells = (
            _Section(name, _body(content, name), is_binary)
            for name in ("Entities", "Nodes", "Elements")
        )
        groups = _entity_groups(entities, version, size) if b"$Entities" in content else {}
        labels, points = _nodes_4(nodes, version, size)
        elements = list(_elements_4(cells, version, size, groups))
    else:
        raise ValueError(f"its version is {version:g}. Save it in version 2.2 or 4.1")
    declared = {d: [name for (own, _), name in names.items() if own == d] for d in range(4)}
    blocks = list(_blocks(elements, labels, names))
    return Listing(points, blocks, content, declared, group_words=_GROUP_WORDS)


def _body(content: bytes, name: str) -> bytes:
    """Return what is within a section, or nothing if there is none."""
    if not (start := re.search(rb"\$%b[ \t\r]*\n" % name.encode(), content)):
        if name in ("Nodes", "Elements"):
            raise ValueError(f"it has no ${name}")
        return b""
    if (end := content.find(b"$End" + name.encode(), start.end())) < 0:
        raise ValueError(f"its ${name} does not end")
    return content[start.end() : end]


def _node_count(kind: int) -> int:
    if kind not in _TYPES:
        raise ValueError(f"it has elements of type {kind}, and only those of order 1 or 2 work")
    return _TYPES[kind][1]


def _nodes_2(body: bytes, is_binary: bool) -> tuple[np.ndarray, np.ndarray]:
    count, _, body = body.lstrip().partition(b"\n")
    section = _Section("Nodes", body, is_binary)
    labels, points = section.take("i4,3f8", int(count))
    section.finish()
    return labels.ravel(), points


def _elements_2(body: bytes, is_binary: bool) -> Iterator[_Elements]:
    """Read runs of records that start alike. A record is one element, or in binary several."""
    count, _, body = body.lstrip().partition(b"\n")
    numbers, left = _Section("Elements", body, is_binary).rest().ravel(), int(count)
    while len(numbers) > 3:
        first, second, tags = numbers[:3].tolist()
        kind, each = (first, second) if is_binary else (second, 1)
        width = 1 + tags + _node_count(kind)
        length = 3 + each * width if is_binary else 2 + width
        if min(tags, each - 1) < 0 or length > len(numbers):
            break
        records = numbers[: len(numbers) // length * length].reshape(-1, length)
        records = records[: _run_length(records[:, int(not is_binary) : 3])]
        rows = records[:, 3:].reshape(-1, width) if is_binary else np.delete(records, [1, 2], 1)
        physical = rows[:, 1:2] if tags else np.zeros((1, 0), int)
        yield kind, np.delete(rows, np.s_[1 : 1 + tags], 1), physical
        numbers, left = numbers[records.size :], left - len(rows)
    if left or len(numbers):
        raise ValueError(f"its $Elements does not hold the {int(count)} that it says")


def _run_length(rows: np.ndarray) -> int:
    """Return how many rows at the start are the same, in a time that goes with that number."""
    stop = 16
    while not (differs := (rows[:stop] != rows[0]).any(axis=1)).any() and stop < len(rows):
        stop *= 4
    return int(differs.argmax()) if differs.any() else len(rows)


def _entity_groups(
    section: _Section, version: float, size: str
) -> dict[tuple[int, int], list[int]]:
    """Return the physical tags of each entity, by its dimension and its tag."""
    groups = {}
    for dimension, count in enumerate(section.numbers(size, 4)):
        for _ in range(count):
            (tag,) = section.numbers("i4", 1)
            section.take("f8", 6 if dimension or version == 4 else 3)  # where it is
            groups[dimension, tag] = section.numbers("i4", *section.numbers(size, 1))
            if dimension:
                section.numbers("i4", *section.numbers(size, 1))  # what bounds it
    return groups


def _block_headers(section: _Section, version: float, size: str) -> Iterator[tuple[int, ...]]:
    """Yield each block's dimension, entity, kind and length. The caller takes its rows."""
    for _ in range(section.numbers(size, 2 if version == 4 else 4)[0]):
        first, second, kind = section.numbers("i4", 3)
        entity = (second, first) if version == 4 else (first, second)
        yield *entity, kind, *section.numbers(size, 1)
    section.finish()


def _nodes_4(section: _Section, version: float, size: str) -> tuple[np.ndarray, np.ndarray]:
    labels, points = [np.zeros((0, 1), int)], [np.zeros((0, 3))]
    for dimension, _, is_parametric, count in _block_headers(section, version, size):
        position = f"{3 + dimension * bool(is_parametric)}f8"
        if version == 4:
            tags, numbers = section.take(f"i4,{position}", count)
        else:
            tags, numbers = *section.take(size, count), *section.take(position, count)
        labels.append(tags)
        points.append(numbers[:, :3])
    return np.concatenate(labels).ravel(), np.concatenate(points)


def _elements_4(
    section: _Section, version: float, size: str, groups: dict[tuple[int, int], list[int]]
) -> Iterator[_Elements]:
    for dimension, entity, kind, count in _block_headers(section, version, size):
        (rows,) = section.take(f"{1 + _node_count(kind)}{'i4' if version == 4 else size}", count)
        yield kind, rows, np.array([groups.get((dimension, entity), [])], int)


def _blocks(
    elements: list[_Elements], labels: np.ndarray, names: dict[tuple[int, int], str]
) -> Iterator[Block]:
    """Gather the elements of each type."""
    by_kind = defaultdict(list)
    for kind, rows, physical in elements:
        # A minus sign only says that an entity runs the other way in its group.
        by_kind[kind].append((rows, np.broadcast_to(abs(physical), (len(rows), physical.shape[1]))))
    for kind, runs in by_kind.items():
        shape, start = _TYPES[kind][0], 0
        groups: dict[str, list[np.ndarray]] = defaultdict(list)
        for rows, physical in runs:
            listing.check_group_count(max(len(groups), len(tags := np.unique(physical))))
            for tag in tags.tolist():
                # Format 2.2 gives the tag 0 to cells that are in no group.
                if tag or shape is listing.LINE:
                    name = names.get((shape.dimension, tag), str(tag))
                    groups[name].append(start + np.flatnonzero((physical == tag).any(axis=1)))
            start += len(rows)
        rows = np.concatenate([rows for rows, _ in runs])
        members = {name: np.concatenate(parts) for name, parts in groups.items()}
        yield Block(shape, rows_of(labels, rows[:, 1:]), rows[:, 0], members, _SHAPES[shape][1])
