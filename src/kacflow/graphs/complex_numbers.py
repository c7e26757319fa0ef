"""JAX's primitives on complex arrays, in terms of their real and imaginary parts."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.lax import FftType

from kacflow.graphs.builder import Builder
from kacflow.graphs.graph import Node
from kacflow.graphs.rules import RULES as REAL_RULES

_MAX_DENSE_TRANSFORM = 64  # a longer transform is split in two, where its length has a factor


class Complex(NamedTuple):
    """The parts of a complex array: nodes, or JAX arrays while a rewrite is traced."""

    real: Any
    imag: Any


def _on_each_part(name: str, build: Builder, *operands: Any, **parameters: Any) -> Any:
    """Lower a primitive that is linear in its complex operands, with real coefficients."""
    real, imag = (
        REAL_RULES[name](
            build, *(x[part] if isinstance(x, Complex) else x for x in operands), **parameters
        )
        for part in range(2)
    )
    return Complex(real, imag) if isinstance(real, Node) else list(map(Complex, real, imag))


def _product(name: str, build: Builder, x: Any, y: Any, **parameters: Any) -> Complex:
    times = partial(REAL_RULES[name], build, **parameters)
    x, y = _as_complex(build, x), _as_complex(build, y)
    if _is_zero(y.imag):
        return Complex(times(x.real, y.real), times(x.imag, y.real))
    if _is_zero(x.imag):
        return Complex(times(x.real, y.real), times(x.real, y.imag))
    return Complex(
        build.apply("subtract", times(x.real, y.real), times(x.imag, y.imag)),
        build.apply("add", times(x.real, y.imag), times(x.imag, y.real)),
    )


def _is_zero(node: Node) -> bool:
    return node.value is not None and not node.value.any()


def _as_complex(build: Builder, x: Any) -> Complex:
    if isinstance(x, Complex):
        return x
    return Complex(x, build.broadcast(build.constant(0, x.dtype), x.shape))


def _convert(build: Builder, x: Any, *, new_dtype: np.dtype, **_: Any) -> Any:
    convert = partial(REAL_RULES["convert_element_type"], build)
    if new_dtype.kind != "c":
        return convert(x.real, new_dtype=new_dtype)
    dtype = np.finfo(new_dtype).dtype
    return Complex(*(convert(part, new_dtype=dtype) for part in _as_complex(build, x)))


def _times(x: Complex, y: Complex, multiply: Callable[..., Any] = jnp.multiply) -> Complex:
    return Complex(
        multiply(x.real, y.real) - multiply(x.imag, y.imag),
        multiply(x.real, y.imag) + multiply(x.imag, y.real),
    )


def _divide(x: Complex, y: Complex) -> Complex:
    norm = y.real**2 + y.imag**2
    return _times(x, Complex(y.real / norm, -y.imag / norm))


def _integer_power(x: Complex, *, y: int) -> Complex:
    one = result = Complex(jnp.ones_like(x.real), jnp.zeros_like(x.real))
    for _ in range(abs(y)):
        result = _times(result, x)
    return result if y >= 0 else _divide(one, result)


def _reduce_product(z: Complex, *, axes: tuple[int, ...], **_: Any) -> Complex:
    for axis in sorted(axes, reverse=True):
        z = reduce(_times, map(Complex, *(jnp.unstack(part, axis=axis) for part in z)))
    return z


def _each(function: Callable[[Any], Any], z: Complex) -> Complex:
    return Complex(function(z.real), function(z.imag))


def _roots(rows: int, columns: int, length: int, sign: int, dtype: Any) -> Complex:
    """Return exp(sign·2πi·row·column/length), as (rows, columns)."""
    angles = sign * 2 * np.pi / length * (np.outer(np.arange(rows), np.arange(columns)) % length)
    return Complex(np.cos(angles).astype(dtype), np.sin(angles).astype(dtype))


def _transform(z: Complex, length: int, count: int, sign: int) -> Complex:
    """Return the first `count` terms of the transform of the last axis, padded to `length`."""
    *batch, given = z.real.shape
    roots = partial(_roots, length=length, sign=sign, dtype=z.real.dtype)
    rows = max(factor for factor in range(1, math.isqrt(length) + 1) if length % factor == 0)
    if length <= _MAX_DENSE_TRANSFORM or rows == 1:
        return _times(z, roots(given, count), jnp.matmul)
    columns = length // rows  # Cooley and Tukey's split
    pads = [(0, 0)] * len(batch) + [(0, length - given)]
    z = _each(lambda part: jnp.pad(part, pads).reshape(*batch, rows, columns).mT, z)
    z = _times(_transform(z, rows, rows, sign), roots(columns, rows))
    z = _transform(_each(lambda part: part.mT, z), columns, -(-count // rows), sign)
    return _each(lambda part: part.mT.reshape(*batch, -1)[..., :count], z)


def _fft(z: Any, *, fft_type: FftType, fft_lengths: tuple[int, ...]) -> Any:
    sign = 1 if fft_type in (FftType.IFFT, FftType.IRFFT) else -1
    axes, last = list(range(-len(fft_lengths), 0)), fft_lengths[-1]
    counts = list(fft_lengths)
    if fft_type == FftType.RFFT:
        z, counts[-1] = Complex(z, jnp.zeros_like(z)), last // 2 + 1
        axes.reverse()  # the axis that is halved goes first
    if fft_type == FftType.IRFFT:  # a mode stands for its conjugate too
        copies = np.where(2 * np.arange(last // 2 + 1) % last == 0, 1, 2).astype(z.real.dtype)
        z = _each(lambda part: part * copies, z)
    for axis in axes:
        swap = partial(jnp.swapaxes, axis1=axis, axis2=-1)
        z = _each(swap, _transform(_each(swap, z), fft_lengths[axis], counts[axis], sign))
    if sign > 0:
        z = _each(lambda part: part / math.prod(fft_lengths), z)
    return z.real if fft_type == FftType.IRFFT else z


_LINEAR = """add add_any sub neg select_n reduce_sum cumsum copy stop_gradient broadcast_in_dim
    reshape squeeze transpose concatenate stack unstack split tile slice rev pad dynamic_slice
    dynamic_update_slice gather scatter scatter-add"""

RULES: dict[str, Callable[..., Any]] = {
    **{name: partial(_on_each_part, name) for name in _LINEAR.split()},
    "mul": partial(_product, "mul"),
    "dot_general": partial(_product, "dot_general"),
    "convert_element_type": _convert,
    "complex": lambda build, real, imag: Complex(real, imag),
    "real": lambda build, z: z.real,
    "imag": lambda build, z: z.imag,
    "conj": lambda build, z, **_: Complex(z.real, build.apply("negative", z.imag)),
}
REWRITES: dict[str, Callable[..., Any]] = {
    "fft": _fft,
    "div": _divide,
    "reduce_prod": _reduce_product,
    "integer_pow": _integer_power,
    "square": lambda z: _times(z, z),
    "abs": lambda z: jnp.sqrt(z.real**2 + z.imag**2),
    "exp": lambda z, **_: _each(
        lambda part: part * jnp.exp(z.real), Complex(jnp.cos(z.imag), jnp.sin(z.imag))
    ),
    "eq": lambda x, y: (x.real == y.real) & (x.imag == y.imag),
    "ne": lambda x, y: (x.real != y.real) | (x.imag != y.imag),
}
