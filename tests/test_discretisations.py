"""One contract for every `Discretisation`, used through `Space` and `Field`."""

from functools import cache

import numpy as np
import pytest
from problems import L_SHAPE, RING, SQUARE, TAU, circle, periodic, rms, walled
from scipy import special

from kacflow import InputError
from kacflow.problem.evaluate import Evaluator
from kacflow.problem.language.symbolic import Total, function, symbol
from kacflow.spaces.choice import discretise
from kacflow.spaces.field import Field, Space
from kacflow.spaces.fourier.discretisation import FourierDiscretisation
from kacflow.spaces.integration import integration_discretisation, integration_shape
from kacflow.spaces.lagrange.tensor_product import TensorProductDiscretisation
from kacflow.spaces.lagrange.triangles import TriangleDiscretisation
from kacflow.spaces.points import Points
from kacflow.spaces.sampling import sample_interior, stack_points

HEAT = "u_t = laplace(u)"
JUMP = "u_t = div(where({}, 1, 2)*grad(u))"
PROBLEMS = {
    "fourier 1d": lambda: periodic(HEAT),
    "fourier 2d": lambda: periodic(HEAT, axes="xy"),
    "fourier 3d": lambda: periodic(HEAT, axes="xyz"),
    "interval": lambda: walled(HEAT, "u = 0", 0),
    "interval with a jump": lambda: walled(JUMP.format("x < 0.3"), "u = 0", 0),
    "rectangle": lambda: walled(HEAT, "u = 0", 0, {"x": [-1, 1], "y": [2, 3]}),
    "channel": lambda: walled(HEAT, "u = 0", 0, SQUARE | {"periodic": ["x"]}),
    "cube": lambda: walled(HEAT, "u = 0", 0, SQUARE | {"z": [0, 1]}),
    "polygon": lambda: walled(HEAT, "u = 0", 0, {"outline": {"polygon": L_SHAPE}}),
    "slanted jump": lambda: walled(JUMP.format("x + y < 0.7"), "u = 0", 0, SQUARE),
    "ring": lambda: walled(HEAT, "u = 0", 0, RING),
}
FOURIER = [name for name in PROBLEMS if name.startswith("fourier")]
LAGRANGE = [name for name in PROBLEMS if name not in FOURIER]
every = pytest.mark.parametrize("name", PROBLEMS)


@cache
def problem(name):
    return PROBLEMS[name]()


def level(name, points=16):
    """The level with about so many points along each axis of a unit box."""
    discretisation = discretise(problem(name))
    is_mesh = discretisation.ndim < len(discretisation.domain.axes)
    shape = (3 * points**2,) if is_mesh else (points,) * discretisation.ndim
    return Space(discretisation, discretisation.fit_shape(shape))


def values_at(points, formula):
    return np.broadcast_to(formula(*points.meshgrid().values()), points.shape)


def field(space, formula):
    return Field(space, values_at(space.points, formula))


def random_points(space, count=1000):
    domain = space.discretisation.domain
    inside = sample_interior(domain, count, np.random.default_rng(0))
    return Points.from_array(domain, stack_points(inside, domain.axes))


def wave(*axes):
    return 3 + 2 * np.sin(TAU * sum(axes))


def representable(name):
    """A function that every level holds exactly."""
    if name in FOURIER:
        return wave
    if name == "channel":
        return lambda x, y: 1 + y - 2 * y**2
    if name == "ring":  # a curved cell holds only linear functions
        return lambda x, y: 1 + x - 2 * y
    return lambda *axes: 1 + axes[0] * axes[-1] - 2 * axes[-1] ** 2


@every
def test_each_kind_of_problem_gets_its_discretisation(name):
    triangles = name in ("polygon", "slanted jump", "ring")
    kind = TriangleDiscretisation if triangles else TensorProductDiscretisation
    assert type(discretise(problem(name))) is (FourierDiscretisation if name in FOURIER else kind)


@every
def test_a_function_in_the_space_is_reproduced_everywhere(name):
    space, formula = level(name, 8), representable(name)
    u, points = field(space, formula), random_points(space)
    np.testing.assert_allclose(u.at(points), values_at(points, formula), atol=1e-9)
    finer = space.discretisation.finer_shape(space.shape)
    for moved in (u.resize(finer), u.sample(finer), u.oversample()):
        assert np.prod(moved.shape) > np.prod(u.shape)
        np.testing.assert_allclose(
            moved.coefficients, values_at(moved.space.points, formula), atol=1e-9
        )
        assert u.distance(moved) < 1e-9


@every
def test_norms_match_their_closed_forms(name):
    # The wave's mean and standard deviation are 3 and √2 over whole periods in x.
    mean, std = 3, 2**0.5
    if name == "ring":  # ∫cos(k·x) over a disc is 2πR·J₁(kR)/k
        k = 2 * TAU * 2**0.5
        std = np.sqrt(2 - 2 * TAU * (2 * special.j1(2 * k) - special.j1(k)) / k / (3 * np.pi))
    u = field(level(name, 32), wave)
    rtol = 1e-12 if name in FOURIER else 1e-3
    assert u.space.weights.sum() == pytest.approx(1, abs=1e-12)
    assert (u.mean(), u.std(), u.rms()) == pytest.approx((mean, std, np.hypot(mean, std)), rel=rtol)
    assert u.distance(u.with_coefficients(u.coefficients + 0.25)) == pytest.approx(0.25)


@pytest.mark.parametrize("name", LAGRANGE)
def test_quadratic_elements_interpolate_at_third_order(name):
    def formula(*axes):
        return wave(*axes) if name == "channel" else np.sin(2 * sum(axes))

    spaces = [level(name, points) for points in (24, 64)]
    points = random_points(spaces[0], 4000)
    errors = [rms(field(s, formula).at(points) - values_at(points, formula)) for s in spaces]
    if spaces[0].points.scattered:
        spacings = [np.sqrt(s.weights @ s.weights) for s in spaces]
    else:
        spacings = [1 / (s.shape[-1] - 1) for s in spaces]
    order = np.log(errors[0] / errors[1]) / np.log(spacings[0] / spacings[1])
    assert order == pytest.approx(3, abs=0.15)
    assert errors[1] < 2e-4


@pytest.mark.parametrize("name", FOURIER[:2])
def test_fourier_modes_interpolate_at_a_geometric_rate(name):
    def formula(x, *_):  # its kth mode is proportional to 2⁻ᵏ
        return 1 / (1.25 - np.cos(TAU * x))

    points = random_points(level(name))
    coarse, fine = (
        rms(field(level(name, size), formula).at(points) - values_at(points, formula))
        for size in (16, 32)
    )
    assert coarse / fine == pytest.approx(2**8, rel=0.05)
    assert fine < 1e-4


@every
def test_the_resolving_level_loses_no_more_than_asked(name):
    u = field(level(name, 32), wave)
    assert u.distance(u.resize(u.resolving_shape(0.1))) <= 0.1 * u.std()


STALLS = pytest.mark.xfail(
    strict=True, reason="Scaling an axis of 5 nodes by 1.25 gives 5 again, so the search gives up."
)


@pytest.mark.parametrize(
    "name",
    ["fourier 2d", "interval with a jump", "polygon", pytest.param("rectangle", marks=STALLS)],
)
def test_a_smooth_function_is_resolved_on_a_coarser_level(name):
    u = field(level(name, 32), wave)
    assert np.prod(u.resolving_shape(0.1)) < np.prod(u.shape)


@every
def test_derivatives_of_a_function_in_the_space_are_exact(name):
    space, formula = level(name, 8), representable(name)
    axes = space.discretisation.domain.axes
    evaluate = space.discretisation.evaluator(space.shape, {"u": values_at(space.points, formula)})
    # The complex step gives the derivative to rounding.
    exact = values_at(space.points, lambda *a: formula(*a[:-1], a[-1] + 1e-20j).imag / 1e-20)
    np.testing.assert_allclose(
        evaluate(function("u", axes).diff(symbol(axes[-1]))), exact, atol=1e-8
    )


@every
def test_leading_axes_are_a_batch(name):
    u = field(level(name, 8), wave)
    factors = np.arange(1.0, 7).reshape(2, 3)
    batch = Field.from_array(u.discretisation, np.multiply.outer(factors, u.coefficients))
    assert batch.space == u.space
    np.testing.assert_allclose(batch.std(), factors * u.std())
    np.testing.assert_allclose(batch[1, 2].coefficients, 6 * u.coefficients)
    bands = u.discretisation.band_rms(batch.coefficients)
    np.testing.assert_allclose(bands, factors[..., None] * bands[0, 0], atol=1e-12)
    with pytest.raises(ValueError, match="do not end in"):
        u.with_coefficients(u.coefficients[..., 1:])


@pytest.mark.parametrize("name", LAGRANGE)
def test_a_stored_layout_gives_a_fresh_discretisation_the_same_nodes(name):
    space, fresh = level(name, 8), discretise(PROBLEMS[name]())
    layout = space.discretisation.layout(space.shape)
    if not space.points.scattered:  # as another release might have placed them
        layout = tuple(edges**2 for edges in layout)
    fresh.restore_layout(layout)
    for restored, stored in zip(fresh.layout(space.shape), layout, strict=True):
        np.testing.assert_array_equal(restored, stored)
    u, points = field(Space(fresh, space.shape), representable(name)), random_points(space)
    np.testing.assert_allclose(u.at(points), values_at(points, representable(name)), atol=1e-9)


@pytest.mark.parametrize("name", ["fourier 2d", "rectangle", "polygon"])
def test_a_function_of_one_axis_extends_to_the_domain(name):
    def formula(x, *_):
        return wave(x) if name in FOURIER else x**2

    space = level(name, 8)
    along_x = space.discretisation.subspace(("x",))
    line = field(Space(along_x, along_x.fit_shape((8,))), formula).coefficients[None]
    extended = space.discretisation.extend(line, ("x",), space.shape)
    points = random_points(space)
    u = Field.from_array(space.discretisation, extended)[0]
    np.testing.assert_allclose(u.at(points), values_at(points, formula), atol=1e-10)


def test_second_differences_and_bands_match_their_closed_forms():
    u = field(level("fourier 1d", 32), lambda x: np.sin(TAU * x) + 3 * np.cos(5 * TAU * x))
    bands = u.discretisation.band_rms(u.coefficients)
    np.testing.assert_allclose(bands, np.array([1, 0, 3, 0, 0]) / 2**0.5, atol=1e-12)
    u = field(level("fourier 1d", 32), wave)
    expected = -4 * np.sin(np.pi / 32) ** 2 * (u.coefficients - 3)
    np.testing.assert_allclose(u.second_differences().coefficients, expected, atol=1e-12)
    parabola = field(level("interval", 16), np.square).second_differences().coefficients
    np.testing.assert_allclose(parabola, np.arange(17) % 2 * 2 / 16**2, atol=1e-15)
    plane = field(level("polygon", 8), lambda x, y: x - 2 * y)
    assert plane.second_differences().rms() < 1e-14


@pytest.mark.parametrize(
    ("domain", "where", "area", "kind"),
    [
        (SQUARE, "x < 0.37", 0.37, TensorProductDiscretisation),
        (SQUARE, "x + y < 0.7", 0.245, TriangleDiscretisation),
        (RING, "x > 0", 1.5 * np.pi, TriangleDiscretisation),
        (SQUARE | {"periodic": ["x"]}, "y < 0.37", 0.37, TensorProductDiscretisation),
    ],
)
def test_an_integrand_that_jumps_gets_cells_that_end_there(domain, where, area, kind):
    heat = walled(HEAT, "u = 0", 0, domain, outputs={"o": f"integral(where({where}, u, 0))"})
    (total,), base = heat.outputs["o"].atoms(Total), discretise(heat)
    mesh = integration_discretisation(total, base, heat)
    assert type(mesh) is kind
    assert integration_discretisation(total, mesh, heat) is mesh
    cells = mesh.elements(integration_shape(mesh, base.coarsest_shape)).interior
    integrand = Evaluator(cells.points | {"u": 1.0})(total.args[0])
    assert np.sum(cells.weights * integrand) == pytest.approx(area, rel=1e-3)


@pytest.mark.parametrize(
    ("holes", "keys", "message"),
    [
        ({"pin": circle(1e-6, 0.5, 0.5)}, {}, "'pin' is too small"),
        ({"bite": circle(0.2, 0, 0.5)}, {"periodic": ["x"]}, "must meet the other alike"),
    ],
)
def test_a_region_that_cannot_be_meshed_is_refused(holes, keys, message):
    with pytest.raises(InputError, match=message):
        discretise(walled(HEAT, "u = 0", 0, SQUARE | {"holes": holes} | keys)).fit_shape((1,))


def test_a_layer_gets_graded_cells_at_the_outflow_only():
    discretisation = discretise(walled("u_t = 1e-6*u_xx - u_x", "u = 0", 0))
    space = Space(discretisation, discretisation.fit_shape((100,)))
    widths = np.diff(*discretisation.layout(space.shape))
    assert widths[-1] <= 1e-6 < 1e-2 < widths[0]
    layer = field(space, lambda x: np.exp((x - 1) / 1e-6))
    assert layer.mean() == pytest.approx(1e-6, rel=0.01)
