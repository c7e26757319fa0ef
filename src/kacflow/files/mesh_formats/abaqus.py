"""Abaqus input files: the nodes, elements, sets and surfaces of a model or an assembly.

meshio refuses the thermal elements, and reads neither surfaces nor instances. Each instance
numbers its own nodes and elements, so here an *id* is a number plus an offset for the instance.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from scipy.spatial.transform import Rotation

from kacflow.files.mesh_formats import listing
from kacflow.files.mesh_formats.abaqus_cards import JOINED, Card, as_text, cards
from kacflow.files.mesh_formats.listing import LABELS, VTK_MIDDLES, Block, Listing, Shape, rows_of

_MAX_GENERATED = 2**24  # members of a set
_MAX_IMPLIED = 2**26  # numbers that ranges, instances and the names of sets stand for, in all
# The families of element, whose names go on with the number of nodes, and their shapes by that.
_FAMILIES = {
    r"(?:D|DC|A|EM|Q)?C3D|F3D": {4: listing.TETRAHEDRON, 10: listing.TETRAHEDRON}
    | {5: listing.PYRAMID, 13: listing.PYRAMID, 6: listing.WEDGE, 15: listing.WEDGE}
    | {8: listing.HEXAHEDRON, 20: listing.HEXAHEDRON, 27: listing.HEXAHEDRON},
    r"(?:D|DC|A|EM)?C(?:2D|AX)|CP(?:S|EG?)|D?S|STRI|(?:SF)?M3D|R3D": {3: listing.TRIANGLE}
    | {6: listing.TRIANGLE, 4: listing.QUADRILATERAL}
    | {8: listing.QUADRILATERAL, 9: listing.QUADRILATERAL},
    r"T[23]D|DCC?1D|R2D": {2: listing.LINE, 3: listing.LINE},
}
_ALIASES = {"STRI65": "S6", "B21": "T2D2", "B22": "T2D3", "B31": "T3D2", "B32": "T3D3"}
_WITHOUT_EXTENT = re.compile("MASS|ROTARYI|HEATCAP|SPRING|DASHPOT|CONN|DCOUP|GAP|DGAP")
_GENERATORS = {"NGEN", "NFILL", "NCOPY", "NMAP", "ELGEN", "ELCOPY", "IMPORT"}

# A set's or a surface's parts: ids, each with the number of an element's face from 1, or with one
# of these.
_WHOLE, _FREE_FACES, _NODES = 0, -1, -2
_Members = list[tuple[np.ndarray, int]]


@dataclass
class _Scope:
    """What a part, an instance or the whole model defines."""

    nodes: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)  # ids and points
    elements: list[tuple[Shape, np.ndarray]] = field(default_factory=list)  # rows: id, node ids
    # By kind, which is ELSET, NSET, SURFACE or MATERIAL, and by name in upper case.
    sets: dict[tuple[str, str], _Members] = field(default_factory=dict)

    @property
    def size(self) -> int:
        """How many ids it holds."""
        members = (ids for own in self.sets.values() for ids, _ in own)
        arrays = (*(ids for ids, _ in self.nodes), *(rows for _, rows in self.elements), *members)
        return sum(each.size for each in arrays)

    def placed(self, offset: int, turn: np.ndarray, shift: np.ndarray) -> "_Scope":
        """Return a copy with its ids raised, and its points turned and then shifted."""
        return _Scope(
            [(ids + offset, points @ turn.T + shift) for ids, points in self.nodes],
            [(shape, rows + offset) for shape, rows in self.elements],
            {key: [(ids + offset, n) for ids, n in own] for key, own in self.sets.items()},
        )


def read_abaqus(content: bytes) -> Listing:
    """Parse a file, or raise `ValueError`. Keywords that say nothing of the mesh are passed by."""
    reader, note = _Reader(), " (with the included files)" * content.startswith(JOINED)
    for card in cards(as_text(content.removeprefix(JOINED))):
        try:
            reader.read(card)
        except (ValueError, OverflowError) as fault:
            raise ValueError(f"under *{card.keyword} at line {card.line}{note}, {fault}") from fault
    return reader.listing(content)


class _Reader:
    def __init__(self) -> None:
        self.model = self.scope = _Scope()
        self.parts: dict[str, _Scope] = {}
        self.instances: dict[str, _Scope] = {}
        self.spellings: dict[str, str] = {}  # names ignore case, and the first spelling is shown
        self.hidden: set[str] = set()
        self.frame, self.opening = (np.eye(3), np.zeros(3)), Card("", {}, "", 0)
        self.implied = 0

    def imply(self, count: int) -> None:
        """Count numbers that are not written out, of which a short file could ask for any."""
        self.implied += count
        if self.implied > _MAX_IMPLIED:
            raise ValueError(f"its sets and instances pass the limit of {_MAX_IMPLIED} numbers")

    def counted(self, ids: np.ndarray) -> np.ndarray:
        self.imply(len(ids))
        return ids

    def key(self, name: str) -> str:
        self.spellings.setdefault(name.upper(), name)
        listing.check_group_count(len(self.spellings))
        return name.upper()

    def read(self, card: Card) -> None:
        match card.keyword:
            case "PART":
                self.scope = self.parts[self.key(card.option("NAME"))] = _Scope()
            case "INSTANCE":
                if (part := self.parts.get(card.option("PART").upper())) is None:
                    raise ValueError(f"there is no part '{card.option('PART')}'")
                self.imply(part.size)
                self.scope, self.opening = part.placed(0, np.eye(3), np.zeros(3)), card
            case "ENDINSTANCE":
                self.place(self.opening.option("NAME"), self.scope, *_placement(self.opening))
                self.scope = self.model
            case "ENDPART":
                self.scope = self.model
            case "SYSTEM":
                self.frame = _local_frame(card)
            case "NODE":
                self.read_nodes(card)
            case "ELEMENT":
                self.read_elements(card)
            case "NSET" | "ELSET":
                self.read_set(card)
            case "SURFACE":
                self.read_surface(card)
            case "SOLIDSECTION" if "MATERIAL" in card.options:
                ids = self.ids("ELSET", card.option("ELSET"))
                self.add("MATERIAL", card.option("MATERIAL"), ids, _WHOLE)
            case keyword if keyword in _GENERATORS:
                raise ValueError("the mesh is generated. Write out its nodes and elements")

    def place(self, name: str, scope: _Scope, turn: np.ndarray, shift: np.ndarray) -> None:
        if name.upper() in self.instances:
            raise ValueError(f"there are two instances '{name}'")
        offset = LABELS * (1 + len(self.instances))
        self.instances[self.key(name)] = scope.placed(offset, turn, shift)

    def add(self, kind: str, name: str | None, ids: np.ndarray, face: int) -> None:
        if name:
            self.scope.sets.setdefault((kind, self.key(name)), []).append((ids, face))

    def offset(self, instance: str) -> int:
        if instance and instance.upper() not in self.instances:
            raise ValueError(f"there is no instance '{instance}'")
        return LABELS * ["", *self.instances].index(instance.upper())

    def ids(self, kind: str, word: str, instance: str = "") -> np.ndarray:
        """Return what a number or a set's name stands for. It may start with an instance's."""
        if not instance and word.upper().partition(".")[0] in self.instances and "." in word:
            instance, _, word = word.partition(".")
        offset = self.offset(instance)
        if word.isdecimal():
            return np.array([int(word) + offset], int)
        scope = self.instances[instance.upper()] if instance else self.scope
        if (kind, word.upper()) not in scope.sets:
            raise ValueError(f"there is no {kind} '{word}' before it")
        return np.unique(self.counted(_joined(scope.sets[kind, word.upper()])))

    def read_nodes(self, card: Card) -> None:
        if card.options.get("SYSTEM", "R").upper() != "R":
            raise ValueError("the coordinates are not Cartesian")
        table = np.array([[*row, 0, 0, 0][:4] for row in card.numbers()]).reshape(-1, 4)
        if not ((table[:, 0] == table[:, 0].round()) & (np.abs(table[:, 0]) < LABELS)).all():
            raise ValueError("a line does not start with a node's number")
        ids, (turn, shift) = table[:, 0].astype(int), self.frame
        self.scope.nodes.append((ids, table[:, 1:] @ turn.T + shift))
        self.add("NSET", card.options.get("NSET"), ids, _NODES)

    def read_elements(self, card: Card) -> None:
        kind = card.option("TYPE").upper()
        if _WITHOUT_EXTENT.match(kind):
            return self.add("ELSET", card.options.get("ELSET"), np.zeros(0, int), _WHOLE)
        (shape, count), numbers = _shape_of(kind), card.integers()
        if len(numbers) % (1 + count) or numbers.max(initial=0) >= LABELS:
            raise ValueError(f"each {kind} needs its number and those of {count} nodes")
        rows = numbers.reshape(-1, 1 + count)
        if shape is listing.LINE and count == 3:
            rows = rows[:, [0, 1, 3, 2]]  # the middle node is listed between the ends
        if count == 27:
            rows = rows[:, [*range(21), 27, 25, 24, 26, 22, 23, 21]]  # into VTK's order
        self.scope.elements.append((shape, rows))
        return self.add("ELSET", card.options.get("ELSET"), rows[:, 0], _WHOLE)

    def read_set(self, card: Card) -> None:
        kind, name = card.keyword, card.option(card.keyword)
        instance = card.options.get("INSTANCE", "")
        if kind == "NSET" and "ELSET" in card.options:
            elements = self.ids("ELSET", card.option("ELSET"))
            parts = [self.counted(_nodes_of(self.all_elements(), elements))]
        elif "GENERATE" in card.options:
            parts = [self.counted(_generated(row)) + self.offset(instance) for row in card.rows()]
        elif re.search(r"[^0-9,\s]", card.data):
            parts = [self.ids(kind, word, instance) for row in card.rows() for word in row]
        else:
            parts = [card.integers() + self.offset(instance)]
        face = _NODES if kind == "NSET" else _WHOLE
        self.add(kind, name, np.concatenate([np.zeros(0, int), *parts]), face)
        if kind == "ELSET" and "INTERNAL" in card.options:
            self.hidden.add(name.upper())

    def read_surface(self, card: Card) -> None:
        name, kind = card.option("NAME"), card.options.get("TYPE", "ELEMENT").upper()
        if kind not in ("ELEMENT", "NODE") or {"COMBINE", "CROP"} & set(card.options):
            return  # it is not made of listed faces
        by_face = defaultdict(list)
        for word, *rest in card.rows():
            side = rest[0].upper() if rest else ""
            if kind == "NODE":
                by_face[_NODES].append(self.ids("NSET", word))
            elif re.fullmatch("[SE][1-6]|SPOS|SNEG|", side):
                face = int(side[1]) if len(side) == 2 else _WHOLE if side else _FREE_FACES
                by_face[face].append(self.ids("ELSET", word))
            else:
                raise ValueError(f"'{rest[0]}' is not a face, such as S1")
        for face, parts in by_face.items():
            self.add("SURFACE", name, np.concatenate(parts), face)

    def all_elements(self) -> list[tuple[Shape, np.ndarray]]:
        return [e for scope in (self.scope, *self.instances.values()) for e in scope.elements]

    def named_sets(self) -> dict[tuple[str, str], _Members]:
        """Return the sets under the names that users see.

        Those of instances are joined under their own name, unless the assembly has it. Where it
        is not the only one of its name, each is also INSTANCE.NAME.
        """
        scopes, spell = {"": self.model} | self.instances, self.spellings
        counts = Counter(key for scope in scopes.values() for key in scope.sets)
        named: dict[tuple[str, str], _Members] = defaultdict(list)
        for instance, scope in scopes.items():
            for (kind, name), members in scope.sets.items():
                if kind == "ELSET" and name in self.hidden:
                    continue
                if not instance or kind == "MATERIAL" or (kind, name) not in self.model.sets:
                    named[kind, spell[name]] += members
                if instance and kind != "MATERIAL" and counts[kind, name] > 1:
                    named[kind, f"{spell[instance]}.{spell[name]}"] += members
        # A material and an instance are regions too, unless a set has their name.
        for kind, name in list(named):
            if kind == "MATERIAL":
                named.setdefault(("ELSET", name), named.pop((kind, name)))
        for instance, scope in self.instances.items():
            whole = [(rows[:, 0], _WHOLE) for _, rows in scope.elements]
            named.setdefault(("ELSET", spell[instance]), whole)
        return named

    def listing(self, content: bytes) -> Listing:
        if self.scope is not self.model and not any(self.scope is p for p in self.parts.values()):
            raise ValueError("an *INSTANCE does not end")
        self.scope = self.model
        for name, part in () if self.instances else self.parts.items():
            self.place(name, part, np.eye(3), np.zeros(3))
        nodes = [each for scope in (self.model, *self.instances.values()) for each in scope.nodes]
        if not nodes or not (elements := self.all_elements()):
            raise ValueError("it has no *NODE or no *ELEMENT")
        node_ids, points = map(np.concatenate, zip(*nodes, strict=True))
        rows_of(np.concatenate([rows[:, 0] for _, rows in elements]), np.zeros(0, int), "element")
        sets, by_kind = self.named_sets(), defaultdict(list)
        listing.check_group_count(len({name for _, name in sets}))
        node_sets = {
            n: np.flatnonzero(np.isin(node_ids, ids)) for n, ids in _node_sets(sets, elements)
        }
        for shape, rows in elements:
            by_kind[shape, rows.shape[1]].append(rows)
        blocks = [
            block
            for (shape, _), parts in by_kind.items()
            for block in _blocks(shape, np.concatenate(parts), node_ids, sets)
        ]
        outer = [n for (_, n), own in sets.items() if any(face == _FREE_FACES for _, face in own)]
        return Listing(points, blocks, content, node_sets=node_sets, outer=frozenset(outer))


def _node_sets(
    sets: dict[tuple[str, str], _Members], elements: list[tuple[Shape, np.ndarray]]
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the nodes that may stand for surfaces, and delete any region that only borders them.

    Abaqus/CAE writes each of its sets twice: as nodes, and as the elements that touch them.
    """
    for (kind, name), members in list(sets.items()):
        if not len(ids := _joined([member for member in members if member[1] == _NODES])):
            continue
        if kind == "NSET" and len(region := _joined(sets.get(("ELSET", name), []))):
            has = [np.isin(rows[np.isin(rows[:, 0], region), 1:], ids) for _, rows in elements]
            if all(each.all() for each in has):
                continue
            if all(each.any(axis=1).all() for each in has):
                del sets["ELSET", name]
        yield name, ids


def _blocks(
    shape: Shape, rows: np.ndarray, node_ids: np.ndarray, sets: dict[tuple[str, str], _Members]
) -> Iterator[Block]:
    """Yield the elements with their sets, and then the faces of theirs that surfaces name."""
    nodes, labels, groups = rows_of(node_ids, rows[:, 1:]), rows[:, 0] % LABELS, {}
    faces = []
    for (_, name), members in sets.items():
        for face in {face for _, face in members} - {_NODES}:
            ids = _joined([member for member in members if member[1] == face])
            if not len(own := np.flatnonzero(np.isin(rows[:, 0], ids))):
                continue
            if face == _WHOLE:
                groups[name] = own
            elif face > len(shape.facets):
                raise ValueError(f"the surface '{name}' names face {face} of a {shape.name}")
            else:
                sides = shape.facets if face == _FREE_FACES else [shape.facets[face - 1]]
                faces += [(name, nodes[own][:, side], labels[own]) for side in sides]
    yield Block(shape, nodes, labels, groups, VTK_MIDDLES[shape])
    for name, corners, owners in faces:
        facet = (listing.LINE, listing.TRIANGLE, listing.QUADRILATERAL)[corners.shape[1] - 2]
        yield Block(facet, corners, owners, {name: np.arange(len(corners))})


def _joined(members: _Members) -> np.ndarray:
    return np.concatenate([np.zeros(0, int), *(ids for ids, _ in members)])


def _nodes_of(elements: list[tuple[Shape, np.ndarray]], ids: np.ndarray) -> np.ndarray:
    return _joined([(rows[np.isin(rows[:, 0], ids), 1:].ravel(), _NODES) for _, rows in elements])


def _shape_of(kind: str) -> tuple[Shape, int]:
    """Return an element type's shape, and its number of nodes."""
    name = _ALIASES.get(kind.removesuffix("H"), kind)
    for family, shapes in _FAMILIES.items():
        if (found := re.match(rf"(?:{family})(\d+)", name)) and int(found[1]) in shapes:
            return shapes[int(found[1])], int(found[1])
    raise ValueError(
        f"elements of type {kind} do not work. Use solid or plane ones of order 1 or 2, such as "
        "DC3D10, C3D8 or DC2D3"
    )


def _generated(row: list[str]) -> np.ndarray:
    first, last, step = [*map(int, row), 1, 1][:3]
    if len(row) < 2 or step < 1 or not 0 <= (last - first) // step < _MAX_GENERATED:
        raise ValueError(f"'{', '.join(row)}' is not a first number, a last one and a step")
    return np.arange(first, last + 1, step)


def _placement(card: Card) -> tuple[np.ndarray, np.ndarray]:
    """Return an instance's turn and shift. The file shifts it first, and then turns it."""
    turn, shift = np.eye(3), np.zeros(3)
    for row in card.numbers():
        if len(row) <= 3:
            shift = shift + [*row, 0, 0][:3]
        elif len(row) == 7 and np.isfinite(row).all() and row[:3] != row[3:6]:
            start, axis = np.array(row[:3]), np.subtract(row[3:6], row[:3])
            turn = Rotation.from_rotvec(row[6] * axis / np.linalg.norm(axis), True).as_matrix()
            shift = start + turn @ (shift - start)
        else:
            raise ValueError("the instance's rotation needs two points on its axis, and an angle")
    return turn, shift


def _local_frame(card: Card) -> tuple[np.ndarray, np.ndarray]:
    """Return the turn and shift of *SYSTEM: an origin, a point on x, and one in the x-y plane."""
    points = np.reshape([number for row in card.numbers() for number in row], (-1, 3))
    if len(points) < 2:
        return np.eye(3), points.sum(axis=0)
    x = points[1] - points[0]
    z = np.cross(x, points[2] - points[0]) if len(points) > 2 else np.array([0.0, 0, 1])
    y = np.cross(z, x)
    if not np.linalg.norm(y) > 0:
        raise ValueError("the points lie in a line")
    axes = np.column_stack([np.cross(y, z), y, z])
    return axes / np.linalg.norm(axes, axis=0), points[0]
