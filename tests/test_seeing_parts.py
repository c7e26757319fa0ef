"""What `check` says and draws of a part, the report's part, and a mesh's cells for ParaView."""

import io
import json
import re
from pathlib import Path

import meshio
import numpy as np
import pytest
from browser import in_browser, needs_chromium
from matplotlib import colormaps
from matplotlib.image import imread
from mesh_files import cubes, tetrahedra, two_blocks
from problems import circle, periodic, uniform, walled

import kacflow
from kacflow import InputError
from kacflow.api.cells import cells_between
from kacflow.api.check_domain import DomainSurvey
from kacflow.cli.display import show
from kacflow.files.labelled import LabelledArrays
from kacflow.files.vtk_cells import vtk_nodes
from kacflow.geometry.mesh_file import read_mesh
from kacflow.report import solid as solids
from kacflow.report.page import ReportFigures, render_report
from kacflow.report.panels import as_png, new_figure
from kacflow.report.raster import camera, rasterise_triangles
from kacflow.report.solid import SolidAnimation, solid_of
from kacflow.report.solid_picture import plot_views, section
from kacflow.spaces.points import Points

RESULT = json.loads((Path(__file__).parent / "runs/1-operator/result.json").read_text())
TEXT = """fields = ["u"]
equations = ["laplace(u) = -1"]
domain = { mesh = "a.msh", scale = 2 }
boundary = { "cold end" = "u = 0", rest = "dn(u) = 0" }
contacts.glue = { between = ["a", "b"], resistance = { u = 0.5 } }
"""


@pytest.fixture
def part(tmp_path):
    two_blocks(tmp_path / "a.msh")
    (tmp_path / "bar.toml").write_text(TEXT)
    return kacflow.Problem.load(tmp_path / "bar.toml")


def area(triangles):
    edges = triangles[:, 1:, :3] - triangles[:, :1, :3]
    return np.linalg.norm(np.cross(edges[:, 0], edges[:, 1]), axis=1) / 2


def test_check_lists_each_name_with_its_size_and_draws_the_part(part, command):
    folder = part.folder
    text = command("check", folder / "bar.toml")[1]
    for row in (
        r"Region b +volume 8, in 6 cells",
        r"Contact glue +area 4, between a and b",
        r"Surface cold end +area 4, with u = 0",
        r"Surface x_max +area 4, with dn\(u\) = 0, as part of rest",
        r"Surface outline +area 40, shared among the conditions on cold end, rest",
    ):
        assert re.search(f"^{row}$", text, re.MULTILINE)
    # The first condition is blue, and is on the end that the first view sees on its left.
    red, _, blue = imread("bar-check.png")[100:400, :500, :3].T
    held, rest = (np.nonzero(a > b + 0.3)[0] for a, b in ((blue, red), (red, blue)))
    assert 0.1 < len(held) / len(rest) < 0.5
    assert held.mean() < rest.mean()
    surfaces = json.loads(json.dumps(DomainSurvey(part).summary()))["surfaces"]
    assert surfaces["rest"] == {"size": pytest.approx(36), "conditions": {"rest": ["dn(u) = 0"]}}


def test_a_name_in_a_mesh_file_cannot_drive_the_terminal(part, command, capsys):
    mesh = part.folder / "a.msh"
    mesh.write_text(mesh.read_text().replace("cold end", "cold\x1b[2J"))
    assert ": cold\\x1b[2J," in command("check", part.folder / "bar.toml")[2]
    show({}, "Region a\x1b[2J\nRegion b", as_json=False)
    assert capsys.readouterr().out == "Region a\\x1b[2J\nRegion b\n"


def test_a_plane_shape_has_lengths_and_a_picture(tmp_path):
    domain = {"x": [0, 2], "y": [0, 1], "holes": {"bore": circle(0.25, 1, 0.5)}}
    problem = walled("laplace(u) = 0", {"bore": "u = 1", "rest": "u = 0"}, None, domain)
    surfaces = DomainSurvey(problem).summary()["surfaces"]
    assert [surfaces[n]["size"] for n in ("bore", "rest")] == pytest.approx([np.pi / 2, 6], 1e-5)
    DomainSurvey(problem).draw(tmp_path / "a.png")
    red, _, blue = imread(tmp_path / "a.png")[:, :500, :3].T
    assert (blue > red + 0.3).sum() / (red > blue + 0.3).sum() == pytest.approx(np.pi / 12, 0.25)
    with pytest.raises(InputError, match=r"named \*\.png"):
        DomainSurvey(problem).draw(tmp_path / "a.toml")
    with pytest.raises(InputError, match="two or three axes"):
        DomainSurvey(walled("u_xx = 1", "u = 0")).draw(tmp_path / "a.png")


def test_each_pixel_shows_the_nearest_point_of_a_cube():
    faces = tetrahedra(cubes(1, 1, 1))[:, [[0, 1, 2], [0, 1, 3], [0, 2, 3], [1, 2, 3]]]
    corners, view = faces.reshape(-1, 3, 3), camera((1, 1, 1))
    raster = rasterise_triangles(corners, view, 200)
    seen = np.stack([raster.interpolate(corners[..., i])[raster.triangles >= 0] for i in range(3)])
    np.testing.assert_allclose(seen.max(axis=0), 1)
    # Each face takes a share of the picture that goes with how squarely it is seen.
    shares = np.bincount(seen.argmax(axis=0)) / seen.shape[1]
    np.testing.assert_allclose(shares, view[2] / view[2].sum(), atol=0.01)


@pytest.mark.parametrize("is_box", [False, True])
def test_a_section_covers_the_inside_with_its_values(part, is_box):
    solid = solid_of(periodic("u_t = u_xx", axes="xyz") if is_box else part)
    (length, _, height), table = solid.points.domain.lengths, np.c_[solid.nodes, solid.nodes.sum(1)]
    triangles = section(table, solid.tetrahedra, 1, 0.3)
    assert area(triangles).sum() == pytest.approx(length * height, 1e-4)
    np.testing.assert_allclose(triangles[..., 3], triangles[..., 0] + 0.3 + triangles[..., 2])


def test_a_contacts_two_sides_are_sampled_apart(part):
    x = solid_of(part).nodes[:, 0]
    near = x[np.abs(x - 2) < 1e-3]
    assert (near < 2).sum() == (near > 2).sum() == 25


def test_a_large_mesh_is_thinned_and_keeps_its_extent(monkeypatch):
    points, mesh = solids.box_grid(periodic("u_t = u_xx", axes="xyz").domain, 16)
    cells = mesh.cells[:, solids.simplices_of(mesh.element)].reshape(-1, 4)
    monkeypatch.setattr(solids, "_MAX_SIMPLICES", 8000)
    rim = np.unique(mesh.facet_mesh(mesh.boundary_facets).cells)
    kept = solids._thinned(points.to_array(), cells, rim)
    assert 2000 < len(kept) <= 8000 < len(cells)
    assert area(section(mesh.points, kept, 2, 0.47)).sum() == pytest.approx(1, 0.05)


@pytest.mark.slow
@needs_chromium
def test_the_reports_part_is_cut_in_a_browser_to_show_the_inside(part, tmp_path):
    solid = solid_of(part)
    inside = np.prod(np.sin(np.pi * solid.nodes / [4, 2, 2]), axis=1)[None, None]
    animation = SolidAnimation("</script>", solid, np.ones(1), inside, inside)
    page = render_report(part, RESULT, ReportFigures(b"", [], [animation])).decode()
    page += "<style>body > :not(#viewer) { display: none }</style>"
    yellow = []
    for position in (200, 90):
        in_browser(page, f'await enter(one("[name=x]"), {position})', tmp_path, tmp_path / "a.png")
        red, green, blue = imread(tmp_path / "a.png")[:, :950, :3].T
        yellow.append(((green > blue + 0.35) & (red > 0.4)).sum())
    assert yellow[0] == 0 < yellow[1] - 200


def test_a_picture_of_a_part_shows_a_hot_spot_inside_it(part):
    solid = solid_of(part)
    inside = np.exp(-np.square(solid.nodes - [3, 1, 1]).sum(axis=1) * 3)[None, None]
    animation = SolidAnimation("", solid, np.ones(1), inside / 2, inside)
    figure, panels = new_figure(1, "")
    plot_views(panels[0, :3], animation, 0, "u")
    hottest = [p.images[0].get_array()[..., 1].max() / 255 for p in panels[0, :2]]
    greens = colormaps["viridis"]([0.5, 1.0])[:, 1]
    np.testing.assert_allclose(hottest, 0.9 * greens, rtol=0.12)
    assert imread(io.BytesIO(as_png(figure))).shape[1] == 1500
    page = render_report(part, RESULT, ReportFigures(b"", [], [animation])).decode()
    assert "default-src 'none'" in page
    assert "Plotly.react" in page
    assert len(page) < 6e6


@pytest.mark.parametrize("order", [1, 2])
def test_paraview_gets_the_mesh_with_its_regions(part, tmp_path, order):
    mesh = part.domain.mesh.with_order(order)
    points = Points(part.domain, dict(zip("xyz", mesh.points.T, strict=True)), True, mesh)
    columns = {axis: (("point",), line) for axis, line in points.coordinates.items()}
    arrays = LabelledArrays(columns | {"u": columns["x"]}, lambda: cells_between(points))
    arrays.save(tmp_path / "out.vtu")
    back = read_mesh(tmp_path / "out.vtu").mesh
    assert (back.order, back.is_affine.all()) == (order, True)
    np.testing.assert_array_equal(back.regions["region_1"], mesh.regions["b"])
    np.testing.assert_array_equal(
        meshio.read(tmp_path / "out.vtu").point_data["u"], back.points[:, 0]
    )


def test_a_meshs_own_nodes_are_known_by_their_places(part):
    nodes = part.domain.mesh.points
    assert cells_between(Points.from_array(part.domain, nodes.astype("f4"))).kind == "tetra"
    assert cells_between(Points.from_array(part.domain, nodes[::-1])) is None
    cubic = Points.from_array(part.domain, part.domain.mesh.with_order(3).points)
    assert cells_between(cubic).nodes.shape == (12, 20)


def test_samples_of_numbers_come_with_the_meshs_own_points(part, tmp_path):
    samples = kacflow.sample(
        part.with_changes({"parameters.a0": uniform(1, 2), "equations": ["laplace(u) = a0"]}), 1
    )
    samples.save(tmp_path / "out.vtu")
    np.testing.assert_array_equal(meshio.read(tmp_path / "out.vtu").points, part.domain.mesh.points)


def test_one_vtu_file_refuses_a_series(tmp_path):
    lines = {name: ((name,), np.arange(2.0)) for name in "tx"}
    with pytest.raises(InputError, match=r"there are 2\. Name the output a\.pvd"):
        LabelledArrays(lines).save(tmp_path / "a.vtu")


def test_lagrange_cells_have_vtks_order():
    """As `GetParametricCoords` gives it, for what follows the corners and the first edge."""
    words = "210 120 020 010 001 002 201 102 021 012 101 111 011 110"
    assert (
        " ".join(f"{x:.0f}{y:.0f}{z:.0f}" for x, y, z in 3 * vtk_nodes("tetrahedron", 3)[6:])
        == words
    )
