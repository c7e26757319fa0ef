"""One contract for every `Geometry`, checked against exact signed distances and areas."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
from problems import L_SHAPE, TAU

from kacflow import InputError
from kacflow.geometry import construction
from kacflow.geometry.base import COORDINATE_RTOL, Geometry
from kacflow.geometry.box import Box

BOUNDS = np.array([[0.0, 2], [-1, 2]])
SOLID_BOUNDS = np.array([[0.0, 2], [-1, 2], [3, 4]])
SLOT = np.array([[1.2, 1.7], [0.3, 0.6]])


class Case(NamedTuple):
    geometry: Geometry
    bounds: np.ndarray
    depth: Callable  # positive inside; near the edge, the distance from it
    volume: float
    pieces: dict  # name: (size, whether points are on it)
    open_flux: float = 0.0  # of the position vector, through the open sides
    open_point: tuple | None = None


def in_box(bounds):
    return lambda p: np.minimum(p - bounds[:, 0], bounds[:, 1] - p).min(axis=1)


def in_disc(centre, radius):
    return lambda p: radius - np.linalg.norm(p - centre, axis=1)


def in_l_shape(p):
    wide, tall = np.array([[0, 2], [0, 1]]), np.array([[0, 1], [0, 2]])
    return np.maximum(in_box(wide)(p), in_box(tall)(p))


def on(depth):
    return lambda p: np.abs(depth(p)) < 1e-9


def box(bounds, open_sides=(), **keys):
    axes, volume = tuple("xyz"[: len(bounds)]), np.ptp(bounds, axis=1).prod()
    pieces = {
        f"{axis}_{end}": (volume / np.ptp(bounds[i]), on(lambda p, i=i, at=at: p[:, i] - at))
        for i, axis in enumerate(axes)
        for end, at in zip(("min", "max"), bounds[i], strict=True)
        if f"{axis}_{end}" not in open_sides
    }
    geometry = Box(axes, bounds, frozenset(open_sides))
    return Case(geometry, bounds, in_box(bounds), volume, pieces, **keys)


def disc():
    depth = in_disc((1, -2), 3)
    region = construction.cut_holes(construction.circle((1, -2), 3, "outline"), {})
    pieces = {"outline": (3 * TAU, on(depth))}
    return Case(region, np.array([[-2.0, 4], [-5, 1]]), depth, 9 * np.pi, pieces)


def polygon_with_holes():
    corners = np.array([[1.2, 0.3], [1.7, 0.3], [1.7, 0.6], [1.2, 0.6]])
    holes = {
        "bore": construction.circle((0.5, 1.2), 0.25, "bore"),
        "slot": construction.polygon(corners, "slot"),
    }
    outline = construction.polygon(np.array(L_SHAPE, float), "outline")
    bore, slot = in_disc((0.5, 1.2), 0.25), in_box(SLOT)
    return Case(
        construction.cut_holes(outline, holes),
        np.array([[0.0, 2], [0, 2]]),
        lambda p: np.min([in_l_shape(p), -bore(p), -slot(p)], axis=0),
        3 - np.pi / 16 - 0.15,
        {"outline": (8, on(in_l_shape)), "bore": (TAU / 4, on(bore)), "slot": (1.6, on(slot))},
    )


CASES = {
    "box": box(BOUNDS),
    "solid box": box(SOLID_BOUNDS),
    "periodic side": box(BOUNDS, ("y_min", "y_max"), open_flux=6, open_point=(1, 2)),
    "symmetry axis": box(BOUNDS, ("x_min",), open_point=(0, 0.5)),
    "rectangular region": box(BOUNDS)._replace(geometry=construction.box_region(BOUNDS)),
    "disc": disc(),
    "polygon with holes": polygon_with_holes(),
}


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


def around(case, count=2000):
    """Random points in and about the bounding box, none of them very near the edge."""
    low, high = case.bounds.T
    points = np.random.default_rng(0).uniform(low - 0.3, high + 0.3, (count, len(low)))
    return points[np.abs(case.depth(points)) > 2e-3]


def boundary(case, count=300):
    return case.geometry.sample_boundary(case.bounds, count, np.random.default_rng(1))


def away_from_corners(case, count=300):
    points, normals = boundary(case, count)
    kept = np.abs(case.depth(points - 0.01 * normals) - 0.01) < 1e-9
    assert kept.mean() > 0.8
    return points[kept], normals[kept]


def test_contains_and_covers_agree_with_the_exact_shape(case):
    points = around(case)
    np.testing.assert_array_equal(case.geometry.contains(points), case.depth(points) > 0)
    np.testing.assert_array_equal(case.geometry.covers(points), case.depth(points) > 0)


def test_only_covers_allows_for_rounding(case):
    points, normals = away_from_corners(case)
    assert case.geometry.covers(points.astype(np.float32).astype(float)).all()
    assert not case.geometry.contains(points + 1e-4 * normals).any()
    assert not case.geometry.covers(points + 1e-2 * normals).any()


def test_the_volume_fraction_is_the_known_one(case):
    exact = case.volume / np.ptp(case.bounds, axis=1).prod()
    assert case.geometry.volume_fraction(case.bounds) == pytest.approx(exact, rel=1e-5)


def test_boundary_samples_lie_on_the_boundary_with_outward_unit_normals(case):
    points, normals = boundary(case)
    assert len(points) == pytest.approx(300, rel=0.1)
    np.testing.assert_allclose(case.depth(points), 0, atol=1e-12)
    np.testing.assert_allclose(np.linalg.norm(normals, axis=1), 1)
    np.testing.assert_allclose(case.depth(points + 1e-5 * normals), -1e-5, rtol=1e-5)


def test_the_divergence_theorem_holds_for_the_position_vector(case):
    """∮x·n is the volume times the dimension. Samples are uniform on each straight side or arc."""
    points, normals = boundary(case, 8000)
    heights = np.sum(points * normals, axis=1)
    flux = case.open_flux
    for size, is_on in case.pieces.values():
        rows = is_on(points)
        sides, side_of = np.unique(
            np.c_[normals, heights][rows].round(9), axis=0, return_inverse=True
        )
        if len(sides) in (1, rows.sum()):
            flux += size * heights[rows].mean()
            continue
        for side, height in enumerate(sides[:, -1]):
            flux += height * np.ptp(points[rows][side_of == side], axis=0).max()
    assert flux == pytest.approx(len(case.bounds) * case.volume, rel=0.015)


def test_masks_name_each_piece_and_nothing_else(case):
    points = np.vstack([edge := away_from_corners(case)[0], around(case, 200)])
    on_edge = np.arange(len(points)) < len(edge)
    on_boundary, masks = case.geometry.boundary_masks(points, COORDINATE_RTOL)
    np.testing.assert_array_equal(on_boundary, on_edge)
    assert set(masks) == {"outline", *case.pieces}
    for name, (_, is_on) in case.pieces.items():
        assert masks[name].any()
        np.testing.assert_array_equal(masks[name], is_on(points) & on_edge)


def test_normals_are_found_again_from_the_points_alone(case):
    points, normals = away_from_corners(case)
    np.testing.assert_allclose(case.geometry.normals_at(points), normals, atol=1e-5)
    assert np.isnan(case.geometry.normals_at(points - 0.01 * normals)).all()


def test_a_primitive_gives_the_distance_just_inside_each_piece(case):
    def distance(primitive, points):
        offsets = points - primitive.anchor
        if primitive.radius:
            return primitive.radius - np.sign(primitive.radius) * np.linalg.norm(offsets, axis=1)
        return offsets @ primitive.inward_normal

    points, normals = away_from_corners(case)
    for name, (_, is_on) in case.pieces.items():
        inside = (points - 0.01 * normals)[is_on(points)]
        primitives = [p for p in case.geometry.boundary_primitives() if name in p.names]
        assert np.isclose([distance(p, inside) for p in primitives], 0.01).any(axis=0).all()


@pytest.mark.parametrize("name", ["periodic side", "symmetry axis"])
def test_an_open_side_bounds_the_shape_but_is_no_boundary(name):
    geometry, point = CASES[name].geometry, np.array([CASES[name].open_point], float)
    assert geometry.covers(point)
    assert not geometry.contains(point)
    assert not geometry.boundary_masks(point, COORDINATE_RTOL)[0]
    assert len(geometry.boundary_primitives()) == len(CASES[name].pieces)


def test_a_region_takes_a_single_point_or_a_grid_of_them():
    region = CASES["disc"].geometry
    grid = np.stack(np.meshgrid([-3, 1, 3.5], [-2, 0.9, 2], indexing="ij"), axis=-1)
    expected = np.linalg.norm(grid - [1, -2], axis=-1) < 3
    for test in (region.contains, region.intersects):
        np.testing.assert_array_equal(test(grid), expected)
        assert test(np.array([1, -2]))


def test_points_project_to_the_nearest_edge():
    projected = CASES["disc"].geometry.project_to_edge(np.array([[2.0, -2], [1, 7]]))
    np.testing.assert_allclose(projected, [[4, -2], [1, 1]], atol=0.01)


def test_degenerate_shapes_are_refused():
    with pytest.raises(construction.InvalidPolygonError, match="three different points"):
        construction.polygon(np.array([[0.0, 0], [1, 0], [1, 0]]), "outline")
    with pytest.raises(InputError, match="leave nothing"):
        construction.cut_holes(
            construction.rectangle(BOUNDS), {"all": construction.circle((0, 0), 9, "all")}
        )


def test_a_hole_may_cut_into_the_outline():
    notch = {"notch": construction.circle((2, 0), 0.5, "notch")}
    region = construction.cut_holes(construction.rectangle(BOUNDS), notch)
    lengths = {
        name: sum(curve.length for curve in region.curves if name in curve.names)
        for name in ("notch", "x_max")
    }
    assert lengths == pytest.approx({"notch": np.pi / 2, "x_max": 2}, rel=1e-5)


def test_an_axis_of_symmetry_has_a_normal_and_a_periodic_side_has_none():
    box = Box(
        ("x", "y"), np.array([[0.0, 1], [0, 1]]), frozenset({"x_min", "y_min", "y_max"}), True
    )
    normals = box.normals_at(np.array([[0, 0.5], [0.5, 0]]))
    np.testing.assert_array_equal(normals, [[-1, 0], [np.nan, np.nan]])
