"""JAX functions that between them use every primitive that can be lowered, for each back end.

Each takes `a` (4, 5), `b` (5,) and `c` (), and returns any arrays.
"""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from jax import lax
from jax.scipy import linalg, special

from kacflow.graphs.lowering import lower

SHAPES = {"a": (4, 5), "b": (5,), "c": ()}
TABLE = np.random.default_rng(0).normal(size=(6, 5, 4))


def arithmetic(a, b, c):
    return a + b, a - c, a * b, a / b, -a, abs(a), jnp.maximum(a, b), jnp.minimum(a, c), a**3, b**-2


def powers(a, b, c):
    roots = jnp.sqrt(abs(a)), lax.rsqrt(abs(a)), jnp.cbrt(a)
    return *roots, abs(a) ** b, jnp.exp2(b), jnp.square(a), lax.clamp(-1.0, a, abs(c)), a * 1 + 0


def rounding(a, b, c):
    halves = jnp.floor(4 * a) / 2
    whole = jnp.floor(a), jnp.ceil(a), jnp.round(halves), lax.round(halves), jnp.sign(halves)
    return *whole, a % 0.75, lax.rem(a, 2.0), a.astype(jnp.float32)


def integers(a, b, c):
    i, j = (jnp.clip(3 * each, -9, 9).astype(int) for each in (a, b))
    j = jnp.where(j == 0, 2, j)
    return i // j, i % j, i * j - 1, abs(i), jnp.sign(i), i.max(0), i.sum(), i @ j, i.astype(bool)


def logic(a, b, c):
    p, q = a < b, a >= c
    choice = lax.select_n((p * 1 + q).astype(jnp.int32), a, -a, 2 * a)
    both = p & q, p | ~q, p ^ q, p == q, jnp.where(a > 0, p, q), jnp.maximum(p, q)
    return *both, a != a[0], a <= b, p.any(0), q.all(1), jnp.isfinite(a), jnp.isnan(a), choice


def exponentials(a, b, c):
    logarithms = jnp.log(abs(a)), jnp.log1p(abs(a)), jnp.log1p(-abs(b) / 9)
    return *logarithms, jnp.exp(a), jnp.expm1(a), jax.nn.sigmoid(a), jax.nn.softplus(a)


def trigonometry(a, b, c):
    inverses = jnp.arctan(a), jnp.arcsin(a / 2), jnp.arccos(a / 2), jnp.arctan2(a, b)
    return jnp.sin(a), jnp.cos(a), jnp.tan(a), *inverses


def hyperbolic(a, b, c):
    inverses = jnp.arcsinh(a), jnp.arccosh(a), jnp.arctanh(a / 2)
    return jnp.sinh(a), jnp.cosh(a), jnp.tanh(a), *inverses, special.erf(a), special.erfc(3 * a)


def arranging(a, b, c):
    pads = lax.pad(a, c, [(1, 2, 0), (-1, 1, 2)]), jnp.pad(b, 2, "reflect")
    joined = jnp.stack([a, -a], 1), jnp.vstack([a, b, TABLE[0].T]), jnp.tile(a, (2, 3))
    spread = jnp.broadcast_to(b[:, None], (2, 5, 3))
    parts = *jnp.split(a, [1, 3], 1), *jnp.unstack(a), joined[1][4:5], a[1:, ::-2], a[:0].sum()
    return *pads, *joined, *parts, spread.reshape(10, 3), spread.T[1:], a.T.reshape(2, 10)


def gathers(a, b, c):
    i, cube = jnp.clip(3 * b, -9, 9).astype(int), TABLE * c
    picked = (
        a[i],
        a[:, i],
        a[i, i[::-1]],
        cube[i, 1:4, i],
        jnp.asarray(TABLE)[:, i],
        a[np.array([3, 0, 0])],
    )
    along = jnp.take_along_axis(a, i[:4, None] % 5, 1)
    windows = jax.vmap(lambda row, start: lax.dynamic_slice(row, [start], [2]))(a, i[:4])
    many = np.arange(300) ** 2 % 5
    picked += a[:, many], a[:, i[many]]
    return *picked, along, windows, jnp.take(a, i, 1), lax.dynamic_slice(a, i[:2], (2, 3))


def scatters(a, b, c):
    i = jnp.clip(3 * b, -9, 9).astype(int)
    combined = a.at[:, i].add(b), b.at[i].max(c), b.at[i].min(b), a.at[i, i].add(c, mode="clip")
    rows = jax.vmap(lambda row, place: row.at[place].set(c))(a, i[:4])
    fixed = a.at[1:3, ::2].set(c), jnp.zeros(3).at[np.array([0, 2, 0, 1, 2])].add(b)
    return (
        *combined,
        rows,
        *fixed,
        a.at[i[0]].set(b),
        lax.dynamic_update_slice(a, -a[:2, :3], i[:2]),
    )


def reductions(a, b, c):
    cube = TABLE * a.T
    running = a.cumsum(1), jnp.cumprod(b), lax.cummax(a, 0, reverse=True), lax.cummin(b)
    return cube.sum((0, 2)), cube.max((1, 2)), a.min(0), a.prod(1), a.mean(), *running


def ordering(a, b, c):
    ties = jnp.floor(a)
    places = ties.argmax(0), ties.argmin(), jnp.argsort(ties, 0), jnp.lexsort(ties[:2])
    found = (jnp.searchsorted(np.linspace(-2, 2, 9), ties, side) for side in ("left", "right"))
    return *places, *found, jnp.sort(b), *lax.top_k(ties, 3), jnp.interp(a, np.arange(5.0), b)


def products(a, b, c):
    stacked = jnp.einsum("bij,jb->ib", TABLE[:5], a), jnp.einsum("bij,ji->b", TABLE, a)
    stacked += (jnp.einsum("bij,bj->bi", TABLE[:5], a.T),)
    shared = jnp.broadcast_to(a, (6, 4, 5))
    return a @ b, a.T @ a, TABLE @ a, b @ TABLE, (c * TABLE) @ shared, jnp.outer(b, b), *stacked


def convolutions(a, b, c):
    image, kernel = (c * TABLE).reshape(1, 4, 6, 5), jnp.resize(a, (2, 2, 3, 2))
    window = {"lhs_dilation": (1, 2), "rhs_dilation": (2, 1), "feature_group_count": 2}
    return jnp.convolve(a[0], b[:3]), lax.conv_general_dilated(
        image, kernel, (1, 2), [(1, 0), (2, 1)], **window
    )


def complex_numbers(a, b, c):
    z, w = lax.complex(a, a[::-1]), jnp.exp(1j * b) + 2
    found = z * w, z / w, z.conj() @ w, w**-2, z.prod(1), jnp.where(a > 0, z, c)[::2].sum(0)
    return abs(z), *(part for each in found for part in (each.real, each.imag))


def transforms(a, b, c):
    long = jnp.resize(a, 70) * np.arange(70)
    found = jnp.fft.rfft2(a), jnp.fft.ifft(a + 1j * b, axis=0), jnp.fft.rfft(long)
    real = jnp.fft.irfft2(found[0] * b[:3], a.shape), jnp.fft.irfft(1j * found[2])
    return *real, *(part for each in found for part in (each.real, each.imag))


def solves(a, b, c):
    definite = a.T @ a + jnp.eye(5)
    root, general = jnp.linalg.cholesky(definite), definite[::-1] + TABLE[:5, :, 0] / 9
    right = lax.linalg.triangular_solve(root, a, lower=True)
    upper = linalg.solve_triangular(root, b, trans=1, lower=True)
    return (
        root,
        right,
        upper,
        jnp.linalg.solve(general, b),
        jnp.linalg.inv(jnp.stack([general, root])),
    )


def eigenvalues(a, b, c):
    found = [jnp.linalg.eigh(each) for each in (a.T @ a, a @ a.T - c, c * jnp.eye(1))]
    return [each for w, v in found for each in (w, v * jnp.cos(w) @ v.T)]


def loops(a, b, c):
    def advance(state, row):
        total, count, unused = state
        inner = lax.fori_loop(0, 3, lambda i, x: jnp.sin(x) + i * c + total, row)
        return (total / 2 + inner * jnp.cos(b), count + 1, unused * 2), (inner, count, -row)

    (total, *_), (inner, counts, _) = lax.scan(advance, (jnp.zeros(5), 0, c), a, reverse=True)
    swapped = lax.fori_loop(0, 3, lambda i, pair: pair[::-1], (b, jnp.ones(5)))
    known = lax.scan(lambda x, row: (x + row, x), 0.0, TABLE[0, 0])[1]
    return total, inner, counts, *swapped, known * c, lax.map(jnp.sin, a[:1])


def conditions(a, b, c):
    def halvings(x):
        def halve(state):
            return state[0] / 2, state[1] + 1

        return lax.while_loop(lambda s: (abs(s[0]) > 0.1) & (s[1] < 20), halve, (x, 0))

    branch = lax.switch((2 * c).astype(int), [jnp.sin, jnp.cos, lambda x: x], b)
    return *halvings(c), *jax.vmap(halvings)(b), branch, lax.cond(c > 0, jnp.exp, jnp.tanh, a)


def derivatives(a, b, c):
    def loss(b):
        return jax.checkpoint(lambda x: jax.nn.relu(a @ x)[np.array([0, 0, 3])].sum())(b) ** 2

    return jax.grad(loss)(b), lax.stop_gradient(c), np.float64(2), b


CASES = {
    function.__name__: function
    for function in (
        *(arithmetic, powers, rounding, integers, logic, exponentials, trigonometry, hyperbolic),
        *(arranging, gathers, scatters, reductions, ordering, products, convolutions),
        *(complex_numbers, transforms, solves, eigenvalues, loops, conditions, derivatives),
    )
}
SEEDS = st.integers(0, 2**32 - 1)


def by_name(case):
    return lambda arrays: {f"r{i}": each for i, each in enumerate(CASES[case](**arrays))}


def draw(seed, *batch):
    rng = np.random.default_rng(seed)
    return {name: 1.5 * rng.normal(size=(*batch, *shape)) for name, shape in SHAPES.items()}


@cache
def graph_of(case, **options):
    with jax.enable_x64(True):
        return lower(
            by_name(case), {n: jax.ShapeDtypeStruct(s, float) for n, s in SHAPES.items()}, **options
        )


@cache
def _compiled(case):
    return jax.jit(by_name(case))


def assert_as_in_jax(case, arguments, found):
    with jax.enable_x64(True):
        expected = _compiled(case)(arguments)
    assert set(found) == set(expected)
    for name, values in expected.items():
        assert found[name].shape == values.shape, name
        np.testing.assert_allclose(found[name], values, rtol=1e-10, atol=1e-11, err_msg=name)
