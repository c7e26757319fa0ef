"""DeepONets for three equations, whose branches emulate a formula or a solver.

They follow section 8.4 of Shin, Zhang and Karniadakis. Their size is polynomial in the sensors.
Each trunk is the linear nodal basis, and each branch gives the solution at its nodes.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from scipy import sparse

from kacflow.constructive.arithmetic import unscaled_product
from kacflow.constructive.deeponet import DeepONet, grid_nodes
from kacflow.constructive.interpolation import exponential, hats, interpolant, log_sums
from kacflow.constructive.network import (
    Network,
    affine,
    chain,
    check_size,
    repeated,
    require,
    selection,
    together,
)

Source = Callable[..., np.ndarray]
_MAX_EXPONENT = 600  # whose exponential float64 still holds, with room for the weights


def _source_at(source: Source, points: np.ndarray) -> np.ndarray:
    values = np.broadcast_to(source(*points.T), len(points))
    require(np.isfinite(values).all(), "The source is not finite everywhere.")
    return values


def advection_deeponet(source: Source, size: float, cells: int, length: float = 1.0) -> DeepONet:
    """Map a to the u with -u″ + a·u′ = source on (0, length), and u = 0 at the ends (Theorem 8.5).

    It reads |a| ≤ size at the cells' midpoints. The error falls as cells^-2 for smooth data.

    With s = ∫a, E(x) = ∫₀ˣ exp(s) and R = E(length) - E, Green's function gives

        E(length)·u(x) = R(x)·∫₀ˣ E·exp(-s)·source + E(x)·∫ₓ R·exp(-s)·source.

    Every sum is of positive terms, and is taken in logarithms. The chapter's (8.10) is the same
    function as a difference, which loses every digit once ∫a nears 40.
    """
    require(size > 0 and length > 0 and cells >= 3, "Give a positive size and length, and 3 cells.")
    require(size * length < 2 * _MAX_EXPONENT, "exp(size·length/2) is too large for float64.")
    check_size(200.0 * cells**2)
    h, inner, accuracy = length / cells, cells - 1, 0.1 / cells**2
    nodes = grid_nodes([0], [length], cells)
    forcing = _source_at(source, nodes[1:-1])
    unit = np.abs(forcing).max() or 1.0

    # Stage 1: log E and log R at the inner nodes, log E(length), and s at the inner nodes.
    to_midpoints, to_nodes = h * (np.tri(cells) - np.eye(cells) / 2), h * np.tri(inner, cells)
    groups = [range(i) for i in range(1, cells)] + [range(inner, i, -1) for i in range(inner)]
    integrals = log_sums([*groups, range(cells)], cells, accuracy)
    first = together([affine(to_midpoints).then(integrals), affine(to_nodes)])
    rows = np.eye(first.outputs)
    log_e, log_r, log_total, s = np.split(rows, [inner, 2 * inner, 2 * inner + 1])

    # Stage 2: the two integrals, for the source's positive part and for its negative one.
    terms, signs, places = [], [], list[int]()
    for sign in (1, -1):
        if (part := np.maximum(sign * forcing / unit, 0)).any():
            logs = np.log(part + 1e-9 * accuracy) - 2 * math.log(cells)
            left = [range(i + 1) for i in range(inner)]
            right = [range(inner - 1, i, -1) for i in range(inner - 1)]
            for inside, outside, ranges in ((log_e, log_r, left), (log_r, log_e, right)):
                sums = affine(inside - s, logs).merged(log_sums(ranges, inner, accuracy))
                both = together([sums, affine((outside - log_total)[: len(ranges)])])
                terms.append(both.merged(affine(np.tile(np.eye(len(ranges)), 2))))
                signs += [sign * unit * length**2] * len(ranges)
                places += range(1, len(ranges) + 1)
    trunk, midpoints = hats([0], [length], cells), nodes[:-1] + h / 2
    if not terms:
        return DeepONet(affine(np.zeros((cells + 1, cells))), trunk, midpoints, -size, size)

    # Stage 3: no term exceeds the mean time to leave against the strongest drift.
    exp = exponential(math.log(accuracy / (8 + 8 * size * length)), size * length / 2, accuracy)
    total = sparse.csr_array((signs, (places, range(len(signs)))), (cells + 1, len(signs)))
    last = repeated(exp, len(signs)).merged(affine(total))
    return DeepONet(chain([first, together(terms), last]), trunk, midpoints, -size, size)


def burgers_deeponet(viscosity: float, time: float, size: float, cells: int) -> DeepONet:
    """Map u₀ to u at this time, for u_t + u·u_x = viscosity·u_xx of period 2π (Theorem 8.7).

    It reads |u₀| ≤ size, of any mean, at `cells` even points from -π. The error falls as cells^-2,
    once they resolve the solution. By Cole and Hopf's transform,

        u(x) = ∫ w·(x - y)/t dy / ∫ w dy,    log w = -(∫₀ʸ u₀ + (x - y)²/(2t)) / (2·viscosity).

    log w is linear in the sensors' values, and both sums are taken in logarithms. The products in
    the chapter's (8.13) would overflow at a small viscosity.
    """
    require(
        min(viscosity, time, size) > 0 and cells >= 3,
        "Give a positive viscosity, time and size, and 3 cells.",
    )
    h, accuracy = 2 * math.pi / cells, 0.3 / cells**2
    # The rule must resolve the narrowest w that any input can give, and reach to where w is tiny.
    step = min(h, math.sqrt(2 * viscosity / (1 / time + 2 * size / h)))
    reach = size * time + math.sqrt(-4 * viscosity * time * math.log(accuracy / 10))
    count = math.ceil(reach / step)
    check_size(2 * count * cells * 25 * cells)
    offsets = step * np.arange(-count, count + 1)
    speed = (offsets[-1] + step) / time  # it makes each (x - y)/t + speed positive

    terms = len(offsets)
    logs = np.append(0 * offsets, np.log(speed - offsets / time))
    sums = log_sums([range(terms), range(terms, 2 * terms)], 2 * terms, accuracy)
    ratio = affine(sparse.vstack([sparse.eye_array(terms)] * 2), logs).merged(sums)
    exp = exponential(math.log(step / time), math.log(2 * speed), accuracy)
    at_one = ratio.merged(affine([-1, 1])).then(exp).merged(affine(1, -speed))

    # Each node sees the same network, on the sensors shifted to it.
    integrals = _hat_integrals(offsets / h, cells) * h
    shifted = sparse.vstack([sparse.csr_array(np.roll(integrals, k, 1)) for k in range(cells)])
    exponents = affine(
        -shifted / (2 * viscosity), np.tile(-(offsets**2) / (4 * viscosity * time), cells)
    )
    around = selection([*range(cells), 0], cells)
    branch = exponents.then(repeated(at_one, cells)).merged(around)
    sensors = grid_nodes([-math.pi], [math.pi], cells)[:-1]
    return DeepONet(branch, hats([-math.pi], [math.pi], cells), sensors, -size, size)


def _hat_integrals(ends: np.ndarray, cells: int) -> np.ndarray:
    """Return (ends, cells): the integral from 0 of each periodic hat function, all in cells."""
    nodes = np.arange(math.floor(ends.min()), math.ceil(ends.max()) + 1)
    z = np.clip(np.append(ends, 0)[:, None] - nodes, -1, 1)
    primitives = z - z * np.abs(z) / 2
    return np.asarray((primitives[:-1] - primitives[-1]) @ np.eye(cells)[nodes % cells])


def reaction_deeponet(
    source: Source,
    high: float,
    cells: int,
    low: float = 0.0,
    transfer: float = math.inf,
    lengths: Sequence[float] = (1.0, 1.0),
) -> DeepONet:
    """Map a to the u with -Δu + a·u = source on a rectangle (Theorem 8.9).

    On the sides ∂u/∂n + transfer·u = 0, which by default is u = 0. It reads low ≤ a ≤ high at the
    nodes where u is free. The error falls as cells^-2 for a smooth solution.

    The branch solves the central differences' system. It starts from the inverse for a = low, and
    takes in one node's a at a time by Sherman and Morrison's formula. Its size grows as the cube
    of the sensors.
    """
    require(0 <= low < high and transfer >= 0, "Give 0 ≤ low < high, and a transfer from 0.")
    require(low or transfer, "With no transfer, a = 0 has no solution. Give a positive low.")
    require(len(lengths) == 2 and min(lengths) > 0 and cells >= 2, "Give two lengths, and 2 cells.")
    is_held = math.isinf(transfer)
    check_size(100.0 * (cells + 1 - 2 * is_held) ** 6)
    nodes = grid_nodes([0, 0], lengths, cells)
    is_end = np.isin(np.arange(cells + 1), (0, cells))
    free = np.flatnonzero(~(is_held & (is_end[:, None] | is_end)))
    matrix, areas = _difference_matrix(lengths, cells, 0 if is_held else transfer)
    inverse = np.linalg.inv((matrix + low * np.diag(areas))[np.ix_(free, free)])
    load = _source_at(source, nodes[free]) * areas[free]

    # The inverse is positive and only falls as a rises, so these bound every entry from now on.
    largest, unit = inverse.max(), (inverse @ np.abs(load)).max() or 1.0
    gains = largest * areas[free]
    solve = _sherman_morrison(
        np.c_[inverse / largest, inverse @ load / unit], (high - low) * gains.max(), 0.1 / cells**2
    )
    on_nodes = affine(unit * np.eye(len(nodes))[:, free])
    branch = affine(np.diag(gains), -low * gains).merged(solve).merged(on_nodes)
    return DeepONet(branch, hats([0, 0], lengths, cells), nodes[free], low, high)


def _difference_matrix(
    lengths: Sequence[float], cells: int, transfer: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return -Δ with Robin's condition, times the area around each node; and those areas."""
    differences = np.diff(np.eye(cells + 1), axis=0)
    ends = np.diag(np.isin(np.arange(cells + 1), (0, cells)) * 1.0)
    x, y = (differences.T @ differences * cells / side + transfer * ends for side in lengths)
    dx, dy = ((np.eye(cells + 1) - ends / 2) * side / cells for side in lengths)
    return np.kron(x, dy) + np.kron(dx, y), np.diag(np.kron(dx, dy))


def _sherman_morrison(start: np.ndarray, size: float, accuracy: float) -> Network:
    """Map d, from 0 to `size`, to (A + diag d)⁻¹b. `start` is [A⁻¹, A⁻¹b], with entries up to 1.

    Step k is C ← C - C[:, k]·dₖ·C[k, :]/(1 + dₖ·C[k, k]), on the columns that are still to come.
    """
    count, size = len(start), max(size, 1.0)
    accuracy /= count
    times = unscaled_product(math.ceil(math.log(size**2 / accuracy, 4)), 1.01 * size)
    knots = np.linspace(1, (1 + size) ** -0.5, math.ceil(math.sqrt(size / accuracy))) ** -2 - 1
    reciprocal = interpolant(lambda q: 1 / (1 + q), knots)

    def entries(k: int) -> list[tuple[int, int]]:
        """List what step k needs of C, which is symmetric but for its last column."""
        return [(i, j) for j in range(k, count + 1) for i in range(min(j + 1, count))]

    def appended(unit: Network, arguments: list[int], inputs: int) -> Network:
        """Keep the inputs, and add the unit's output for each group of its arguments."""
        units = repeated(unit, len(arguments) // unit.inputs)
        return together([repeated(affine(1), inputs), selection(arguments, inputs).merged(units)])

    # The state is each d that is still to come, and then the entries.
    known = [start[entry] for entry in entries(0)]
    stages = [
        affine(sparse.eye_array(count + len(known), count), np.append(np.zeros(count), known))
    ]
    for k in range(count):
        place = {entry: count - k + index for index, entry in enumerate(entries(k))}
        state, columns, later = count - k + len(place), count + 1 - k, entries(k + 1)
        scaled = [index for j in range(k, count + 1) for index in (0, place[k, j])]
        stages.append(appended(times, scaled, state))  # dₖ·C[k, j], from j = k
        stages.append(appended(reciprocal, [state], state + columns))
        divided = [index for j in range(1, columns) for index in (state + j, state + columns)]
        stages.append(appended(times, divided, state + columns + 1))
        factors = [(place[min(i, k), max(i, k)], state + columns + j - k) for i, j in later]
        update = appended(times, np.ravel(factors).tolist(), state + 2 * columns)
        kept = selection([*range(1, count - k), *map(place.__getitem__, later)], update.outputs)
        keep, left = kept.layers[0].weights, count - k - 1
        changes = sparse.eye_array(len(later), update.outputs, k=state + 2 * columns)
        padded = sparse.vstack([sparse.csr_array((left, update.outputs)), changes])
        stages.append(update.merged(affine(keep - padded)))
    return chain(stages)
