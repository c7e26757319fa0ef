"""What the readings cannot separate, and whether any input in the family explains them."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse.csgraph
import scipy.special

from kacflow.defaults import fit as defaults
from kacflow.studies.coordinates import InputCoordinates
from kacflow.studies.fit.likelihood import Linearisation
from kacflow.studies.fit.readings import Readings
from kacflow.studies.fit.search import Search

_UNIFORM_STD = 3**-0.5


@dataclass(frozen=True)
class Verdict:
    """Why no input explains the readings, if none does, and the inputs that press on a range."""

    reasons: list[str]
    pressing: dict[str, str]  # "low" or "high"

    @property
    def failure(self) -> str | None:
        """The message, or None if the readings are explained."""
        if not self.reasons:
            return None
        advice = "Widen that range and train again, or check" if self.pressing else "Check"
        return (
            f"No input in the family explains the readings. {' '.join(self.reasons)} {advice} the "
            "readings' units and places, the noise, and the problem's conditions."
        )


def _by_entries(coordinates: InputCoordinates, fit: Linearisation) -> np.ndarray:
    """Return the whitened Jacobian by the entries of the family's vector, which are unsquashed."""
    slopes = np.sqrt(2 / np.pi) * np.exp(-(fit.vector.clip(-7, 7) ** 2) / 2)
    return np.asarray(fit.whitened / np.where(coordinates.is_bounded, slopes, 1))


def inseparable(
    coordinates: InputCoordinates, fit: Linearisation, draws: np.ndarray
) -> list[list[str]]:
    """Return the groups of inputs of which the readings settle only a combination.

    An input is in one if the family, and not the noise, is what limits it, while knowing the other
    inputs would settle it. One that is alone in its group has `draws` (N, size) like the family's.
    """
    scales = np.where(coordinates.is_bounded, _UNIFORM_STD, 1)
    columns = _by_entries(coordinates, fit) * scales
    names, free = list(coordinates.free), list(coordinates.free.values())
    owners = np.repeat(np.arange(len(free)), [len(each.modes) for each in free])
    sizes = np.concatenate([np.sum(e.modes.reshape(len(e.modes), -1) ** 2, axis=1) for e in free])

    def variances(kept: np.ndarray, power: int = 1) -> np.ndarray:
        """Each input's, if the entries not `kept` are known. Power 2 gives the family's part."""
        gains, directions = np.linalg.eigh(columns[:, kept].T @ columns[:, kept])
        diagonal = directions**2 @ (1 + gains.clip(0)) ** -float(power)
        return np.bincount(owners[kept], sizes[kept] * diagonal, len(free))

    together = variances(owners >= 0)
    alone = np.array([variances(owners == index)[index] for index in range(len(free))])
    is_loose = together > defaults.INSEPARABLE_RATIO**2 * alone
    is_loose &= variances(owners >= 0, 2) > defaults.FAMILY_SHARE * together
    links = np.zeros((len(free), len(free)), bool)
    for known in range(len(free)) if is_loose.any() else ():
        links[known] = is_loose & (variances(owners != known) < defaults.LINKED_SHARE * together)
    _, labels = scipy.sparse.csgraph.connected_components(links, directed=False)
    groups = [[names[i] for i in np.flatnonzero(labels == label)] for label in np.unique(labels)]
    standard = draws / scales
    left = np.bincount(owners, sizes * standard.var(axis=0)) / np.bincount(owners, sizes)
    moved = np.bincount(owners, sizes * standard.mean(axis=0) ** 2) / np.bincount(owners, sizes)
    is_unmoved = np.abs(left - 1) + moved < defaults.UNMOVED_SHARE
    return [group for group in groups if len(group) > 1 or is_unmoved[names.index(group[0])]]


def judge(coordinates: InputCoordinates, readings: Readings, found: Search) -> Verdict:
    """Test the best fit: against the ranges, against the noise, and for a pattern in its misfit."""
    pressing, is_beyond = _pressing(coordinates, found.strict)
    reasons = _misfit_reasons(readings, found) + _unlikely_functions(coordinates, found.strict)
    if found.errors.trusted < defaults.MIN_TRUSTED and not reasons and not is_beyond:
        reasons.append("The inputs that fit are out of distribution, so their error is unknown.")
    if reasons or is_beyond:
        for name, end in pressing.items():
            reasons.append(_describe_pressing(coordinates, name, end))
    return Verdict(reasons, pressing)


def _describe_pressing(coordinates: InputCoordinates, name: str, end: str) -> str:
    if name not in coordinates.numbers:
        return f"{name} presses on its range: a mode needs a weight outside 0 to 1."
    value = coordinates.free[name].value(coordinates.bounds[int(end == "high")])
    return f"{name} presses on the {end} end of its range, {value:g}."


def _pressing(coordinates: InputCoordinates, fit: Linearisation) -> tuple[dict[str, str], bool]:
    """Return the inputs that would leave their ranges, and whether the fit would gain clearly."""
    entries, columns = coordinates.from_normal(fit.vector, np), _by_entries(coordinates, fit)
    is_released = coordinates.is_bounded.copy()
    is_released[[coordinates.free[name].indices.start for name in coordinates.numbers]] = True
    # The ranges are lifted, and only a slight pull is left, to choose among equal fits.
    pulls = np.where(is_released, defaults.RELEASED_PULL, 1)
    matrix = np.vstack([columns, np.diag(pulls)])
    before = np.append(fit.misfit, np.where(is_released, 0, entries))
    is_counted = np.append(np.ones(len(columns), bool), ~is_released)
    step = np.linalg.lstsq(matrix, -before)[0]
    after = np.sum((before + matrix @ step)[is_counted] ** 2)
    edges = coordinates.bounds[1]
    excess = np.abs(entries + step) - edges
    is_out = is_released & (excess > 0)
    at_edge = is_out & (np.abs(entries) > defaults.NEAR_EDGE * edges)
    freedom = len(fit.misfit) - np.sum(fit.leverages)
    drop = (before @ before - after) / max(1, after / max(freedom, 1))
    is_beyond = at_edge.any() and scipy.special.chdtrc(is_out.sum(), drop) < defaults.FALSE_ALARMS
    is_beyond |= bool(np.any(is_released & (np.abs(entries) > edges)))
    pressing = {
        name: "high" if (entries + step)[each.indices].sum() > 0 else "low"
        for name, each in coordinates.free.items()
        if at_edge[each.indices].any()
    }
    return pressing, bool(is_beyond)


def _unlikely_functions(coordinates: InputCoordinates, fit: Linearisation) -> list[str]:
    """Name each Gaussian function that must be far from its family to fit."""
    _, sizes, right = fit.informed
    shares = (sizes**2 / (1 + sizes**2)) @ right**2
    return [
        f"{name} would have to be far larger or rougher than its family."
        for name, each in coordinates.free.items()
        if each.centre.ndim and not each.is_bounded
        if _is_excessive(np.sum(fit.vector[each.indices] ** 2), shares[each.indices].sum())
    ]


def _is_excessive(squares: float, freedom: float) -> bool:
    """Return whether a sum of squares of standard normals is too large, in chance and in size."""
    freedom = max(freedom, 1)
    is_rare = scipy.special.chdtrc(freedom, squares) < defaults.FALSE_ALARMS
    return bool(is_rare and squares > defaults.MAX_MISFIT_RATIO**2 * freedom)


def _misfit_reasons(readings: Readings, found: Search) -> list[str]:
    """Name the readings whose misfit is beyond the given noise, or else is no noise at all."""
    fit, noise, reasons = found.strict, found.noise, []
    residuals = fit.predicted - readings.values
    domain = readings.problem.domain
    places = np.nan_to_num(readings.along((*readings.settings, *domain.coordinates)))
    order = np.lexsort([*places.T[::-1], readings.owners])
    for group in np.unique(readings.groups):
        rows = order[readings.groups[order] == group]
        given, freedom = readings.given_noise[rows[0]], noise.freedom[rows[0]]
        error = np.sqrt(np.mean(found.errors.readings[rows] ** 2))
        start = f"The nearest misses {readings.names_in(rows)} by "
        start += f"{np.sqrt(np.mean(residuals[rows] ** 2)):.3g}"
        if not np.isnan(given):
            if _is_excessive(np.sum(residuals[rows] ** 2) / (given**2 + error**2), freedom):
                reasons.append(
                    f"{start}, where the noise is {given:.3g} and the surrogate's error "
                    f"{error:.2g}."
                )
        elif len(rows) > 2:
            # Neighbours' differences hold the noise, and little of a smooth misfit.
            rough = np.mean(np.diff(residuals[rows]) ** 2) / 2
            ratio = np.mean(residuals[rows] ** 2) / (rough + error**2 + 1e-300)
            chance = scipy.special.fdtrc(max(freedom, 1), 2 * (len(rows) - 1) / 3, ratio)
            if ratio > defaults.MAX_MISFIT_RATIO**2 and chance < defaults.FALSE_ALARMS:
                reasons.append(
                    f"{start}, in a pattern that a noise of {np.sqrt(rough):.2g} does not explain."
                )
    return reasons
