"""Finding the experiments whose readings disagree with the others', in the linearised fit.

Each is tested against what the others predict of it. Its noise is taken from a fit to it alone,
since a disagreement swells the misfit of the joint one.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.special

from kacflow.defaults import estimators as defaults
from kacflow.estimators.solutions.posterior import Posterior

# Why an experiment is named.
UNKNOWNS = "unknowns"  # it needs other values of the shared unknowns than the rest do
AMBIGUOUS = "ambiguous"  # the same, but leaving out another would also make the rest agree
MISFIT = "misfit"  # no values explain it, though they do explain another


class Disagreement(NamedTuple):
    """The experiments that disagree, and the fits without them."""

    reasons: dict[int, str]  # by the experiment's index
    steps: list[np.ndarray]  # from the joint fit's latent values


class _Evidence(NamedTuple):
    """One experiment's whitened misfits, values + jacobian·step, where a step can change them."""

    values: np.ndarray
    jacobian: np.ndarray
    freedom: float  # of the estimate of its noise; huge if that is known
    is_explained: bool | None  # by a fit to it alone, within its noise; None if that is not given


@dataclass(frozen=True, eq=False)
class _LinearFit:
    """The fit to any set of the experiments."""

    posterior: Posterior
    evidence: dict[int, _Evidence]

    def solve(self, experiments: Collection[int]) -> tuple[np.ndarray, np.ndarray]:
        """Return the step to their fit, and a factor L of its covariance LLᵀ."""
        parts = [self.evidence[index] for index in experiments]
        return _solve(self.posterior, [p.values for p in parts], [p.jacobian for p in parts])

    def chance(self, index: int, others: Collection[int]) -> float:
        """Return the probability of a misfit as large as this one's, at the others' fit."""
        own, (step, factor) = self.evidence[index], self.solve(others)
        directions, spreads, _ = np.linalg.svd(own.jacobian @ factor, full_matrices=False)
        surprise = np.sum(((own.values + own.jacobian @ step) @ directions) ** 2 / (1 + spreads**2))
        freedom = min(self.evidence[each].freedom for each in (index, *others))
        count = max(len(spreads), 1)
        return float(scipy.special.fdtrc(count, freedom, surprise / count))

    def suspects(self, experiments: set[int]) -> dict[int, float]:
        """Return the `chance` of each that the rest of these experiments do not predict."""
        if len(experiments) < 2:
            return {}
        chances = {index: self.chance(index, experiments - {index}) for index in experiments}
        limit = defaults.DISAGREEMENT_PROBABILITY / len(self.evidence)
        return {index: chance for index, chance in sorted(chances.items()) if chance < limit}


def find_disagreement(posterior: Posterior) -> Disagreement:
    """Leave out the least likely experiment until the rest agree, and name those left out."""
    owners = np.unique(posterior.readings.owners).tolist()
    fit = _LinearFit(posterior, {index: _evidence(posterior, index) for index in owners})
    reasons, kept, alternatives = dict[int, str](), set(owners), list[set[int]]()
    while not alternatives and (suspects := fit.suspects(kept)):
        if cures := [index for index in suspects if not fit.suspects(kept - {index})]:
            reasons |= dict.fromkeys(cures, UNKNOWNS if len(cures) == 1 else AMBIGUOUS)
            alternatives = [kept - {index} for index in cures]
        else:
            reasons[worst := min(suspects, key=suspects.__getitem__)] = UNKNOWNS
            kept.remove(worst)
    unexplained = {index for index in owners if fit.evidence[index].is_explained is False}
    if unexplained and any(own.is_explained for own in fit.evidence.values()):
        reasons = {i: r for i, r in reasons.items() if r != AMBIGUOUS or not unexplained & kept}
        reasons |= dict.fromkeys(unexplained, MISFIT)
        alternatives = [each - unexplained for each in alternatives or [kept]]
    return Disagreement(reasons, [fit.solve(each)[0] for each in alternatives])


def _evidence(posterior: Posterior, experiment: int) -> _Evidence:
    """Whiten one experiment's rows by the noise about a fit to it alone, and compress them."""
    readings = posterior.readings
    rows = np.repeat(readings.owners == experiment, readings.counts)
    noise, stated, groups = (
        np.repeat(each, readings.counts)[rows]
        for each in (posterior.noise, readings.stated_noise, readings.groups)
    )
    misfits, jacobian = np.concatenate(posterior.misfits)[rows], posterior.jacobian[rows]
    step, factor = _solve(posterior, [misfits / noise], [jacobian / noise[:, None]])
    leverages = np.sum((jacobian @ factor / noise[:, None]) ** 2, axis=1)
    least_freedom, verdicts = 1e9, []
    for group in groups == np.unique(groups)[:, None]:
        freedom, given = np.sum(1 - leverages[group]), stated[group][0]
        if freedom < defaults.MIN_NOISE_FREEDOM:
            noise[group] = given or noise[group]
            continue
        scatter = np.sqrt(np.sum((misfits + jacobian @ step)[group] ** 2) / freedom)
        if given:
            chance = scipy.special.chdtrc(freedom, freedom * (scatter / given) ** 2)
            is_excess = chance < defaults.DISAGREEMENT_PROBABILITY / len(readings.series)
            verdicts.append(not is_excess or scatter < defaults.DISAGREEMENT_MISFIT_RATIO * given)
        least_freedom = least_freedom if given else min(least_freedom, freedom)
        noise[group] = max(scatter, given, 1e-10 * readings.scales.min())
    felt = jacobian.any(axis=0)
    basis = np.linalg.qr(jacobian[:, felt] / noise[:, None])[0].T / noise
    verdict = all(verdicts) if verdicts else None
    return _Evidence(basis @ misfits, basis @ jacobian, least_freedom, verdict)


def _solve(
    posterior: Posterior, values: list[np.ndarray], jacobians: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Minimise these whitened rows with the priors. Return the step, and its covariance factor."""
    penalty, count = posterior.penalty, len(posterior.fitted)
    matrix = np.vstack([*jacobians, penalty, np.eye(count) / defaults.PRIOR_STD])
    right = np.concatenate([*values, penalty @ posterior.fitted, np.zeros(count)])
    triangle = np.asarray(np.linalg.qr(np.column_stack([matrix, right]), mode="r"))
    factor = np.linalg.inv(triangle[:count, :count])
    return -factor @ triangle[:count, -1], factor
