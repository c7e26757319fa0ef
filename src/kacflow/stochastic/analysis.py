"""Examining an equation in many dimensions at random places, to choose its paths' steps."""

import math
from dataclasses import replace
from functools import lru_cache

import numpy as np

from kacflow.defaults import paths as defaults
from kacflow.errors import InputError
from kacflow.problem.forms.parabolic import parabolic_form
from kacflow.problem.language.symbolic import Piecewise
from kacflow.problem.problem import Problem
from kacflow.spaces.queries import Queries, fresh_queries, sample_parameters
from kacflow.stochastic.diffusion import Diffusion

_FULL_MATRICES = 2**22  # entries, over all the places at which a full matrix is examined


@lru_cache(maxsize=8)
def family_diffusion(problem: Problem) -> Diffusion:
    """Return `analyse` for the problem's own families of parameters."""
    parabolic_form(problem)
    rows = sample_parameters(problem, defaults.PROBE_POINTS, np.random.default_rng(0))
    return analyse(problem, rows)


def analyse(problem: Problem, parameters: np.ndarray) -> Diffusion:
    """Choose how to step a problem's paths, for these rows of parameters: `PROBE_POINTS` at most.

    Raises:
        InputError: If the equation is not parabolic, its terms are not finite, or its reaction
            outgrows its diffusion.
    """
    form, rng = parabolic_form(problem), np.random.default_rng(0)
    probes = fresh_queries(problem.domain, parameters, defaults.PROBE_POINTS, rng)
    probes = probes._replace(
        parameters=parameters[np.arange(defaults.PROBE_POINTS) % len(parameters)]
    )
    diffusion = Diffusion(form)
    if problem.domain.steady and _diffusivity(diffusion, probes).sum() < 0:
        diffusion = replace(diffusion, form=form.negated)
    with np.errstate(all="ignore"):
        _check_finite(diffusion, probes)
        diffusion = replace(diffusion, is_factored=_is_factored(diffusion, probes))
        _check_parabolic(diffusion, probes)
        _check_offset(diffusion, probes)
        if not diffusion.is_factored:
            diffusion = replace(diffusion, fixed_correlation=_fixed_correlation(diffusion, probes))
        if problem.domain.steady and form.is_linear:
            check_growth(diffusion, probes)
        diffusion = replace(diffusion, is_geometric=_is_geometric(diffusion, probes, rng))
        is_exact = _is_exact(diffusion, probes, rng)
        return replace(
            diffusion, is_exact=is_exact, steps=1 if is_exact else _steps(diffusion, probes)
        )


def _diffusivity(diffusion: Diffusion, probes: Queries) -> np.ndarray:
    return np.asarray(diffusion.evaluator(probes, xp=np).vector(diffusion.form.diffusivity))


def _check_finite(diffusion: Diffusion, probes: Queries) -> None:
    form, evaluate = diffusion.form, diffusion.evaluator(probes, xp=np)
    parts = {"equation": form.diffusivity + (form.lower_order + form.drift) * int(form.is_linear)}
    parts |= {"final value" if form.problem.is_backward else "initial value": form.initial}
    for name, expression in parts.items():
        if expression is not None and not np.isfinite(evaluate.vector(expression)).all():
            raise InputError(f"The {name} is not a finite real number everywhere in the domain.")


def _is_factored(diffusion: Diffusion, probes: Queries) -> bool:
    if diffusion.form.factors is None:
        return False
    (diagonal, pairs), evaluate = diffusion.form.factors, diffusion.evaluator(probes, xp=np)
    for column, row in (map(evaluate.vector, pair) for pair in pairs):
        lengths = np.linalg.norm(column, axis=1) * np.linalg.norm(row, axis=1)
        if not (np.sum(column * row, axis=1) >= (1 - 1e-12) * lengths).all():
            return False
    return bool((evaluate.vector(diagonal) >= 0).all())


def _check_parabolic(diffusion: Diffusion, probes: Queries) -> None:
    if diffusion.is_factored:
        return
    problem, diagonal = diffusion.form.problem, _diffusivity(diffusion, probes)
    if (diagonal <= 0).all():
        stated, other = ("final", "initial") if problem.is_backward else ("initial", "final")
        raise InputError(
            f"The equation undoes diffusion as it runs from the {stated} value, so it has no "
            f"stable solution. Check its signs, or give the value under [{other}]."
        )
    some = probes.take(slice(_FULL_MATRICES // diffusion.form.dimensions**2))
    eigenvalues = np.linalg.eigvalsh(diffusion.matrices(some, np))
    is_negative = eigenvalues[:, 0] < -1e-9 * np.abs(eigenvalues[:, -1])
    for negative in (diagonal.min(axis=1) < 0, is_negative):
        if negative.any():
            values = zip(problem.random, probes.parameters[negative.argmax()], strict=True)
            where = ", ".join(f"{name} = {value:.3g}" for name, value in values)
            raise InputError(
                "The equation is not parabolic: the matrix of its second derivatives has a "
                f"negative eigenvalue{f', as at {where}' if where else ''}."
            )


def _fixed_correlation(
    diffusion: Diffusion, probes: Queries
) -> tuple[tuple[float, ...], ...] | None:
    """Return the correlations if they are the same everywhere, also beyond the range of x."""
    form = diffusion.form
    some = probes.take(slice(_FULL_MATRICES // form.dimensions**2))
    points = some.points * np.where(np.arange(len(some.points)) % 2, 3, 1)[:, None]
    found = diffusion.correlations(some._replace(points=points), np)
    if form.diffusion.atoms(Piecewise) or not np.abs(found - found[0]).max() < 1e-10:
        return None
    return tuple(map(tuple, found[0].round(12).tolist()))


def _check_offset(diffusion: Diffusion, probes: Queries) -> None:
    domain, (low, high) = diffusion.form.domain, diffusion.form.domain.side
    spread = np.sqrt(2 * _diffusivity(diffusion, probes).mean() * domain.time.length)
    if max(-low, high) > defaults.MAX_OFFSET * (high - low + spread * domain.unbounded):
        raise InputError(
            f"The range of x is too narrow beside its size for single precision. Measure x from "
            f"{low:g}."
        )


def check_growth(diffusion: Diffusion, probes: Queries, value: np.ndarray | None = None) -> None:
    """Refuse a steady equation whose paths gain weight faster than they leave, near this value."""
    reaction = diffusion.evaluator(probes, value, xp=np).scalar(diffusion.form.reaction)
    length = diffusion.form.domain.lengths[0]
    lowest_eigenvalue = _diffusivity(diffusion, probes).sum(axis=1) * (np.pi / length) ** 2
    if (reaction > defaults.MAX_GROWTH * lowest_eigenvalue).any():
        raise InputError(
            "With domain.dimensions, the field may drive its own source only weakly, or its error "
            "could not be checked."
        )


def _step_coefficients(diffusion: Diffusion, probes: Queries, vectors: np.ndarray) -> np.ndarray:
    """Return (3, B, d): the drift, the diffusion times `vectors`, and the reaction, as stepped."""
    form, evaluate = diffusion.form, diffusion.evaluator(probes, xp=np)
    unit = probes.points if diffusion.is_geometric else np.ones_like(probes.points)
    diffused = diffusion.times(probes, vectors / unit, np) / unit
    return np.array([evaluate.vector(form.drift) / unit, diffused, evaluate.vector(form.reaction)])


def _is_geometric(diffusion: Diffusion, probes: Queries, rng: np.random.Generator) -> bool:
    """Return whether each component's coefficients vanish with that component alone."""
    domain, form = diffusion.form.domain, diffusion.form
    if not domain.unbounded or domain.origins[0] < 0:
        return False
    is_shrunk, sizes = rng.random(probes.points.shape) < 0.5, []
    for factor in (1e-4, 1e-7):
        points = np.where(is_shrunk, factor, 1) * probes.points
        evaluate = diffusion.evaluator(probes._replace(points=points), xp=np)
        drift = np.nan_to_num(evaluate.vector(form.drift)) / points
        sizes.append(np.abs([drift, evaluate.vector(form.diffusivity) / points**2])[:, is_shrunk])
    # That allows a logarithm, and no power.
    return bool((sizes[1] <= 3 * (sizes[0] + sizes[0].mean(axis=1, keepdims=True))).all())


def _is_exact(diffusion: Diffusion, probes: Queries, rng: np.random.Generator) -> bool:
    """Return whether the coefficients are the same at other places and times, far ones too."""
    form = diffusion.form
    switches = (form.drift + form.diffusion + form.reaction).atoms(Piecewise)
    if switches or not form.is_linear or not form.domain.unbounded:
        return False
    factors = np.exp(3 * rng.standard_normal(probes.points.shape))
    far = factors * (
        probes.points if diffusion.is_geometric else rng.standard_normal(factors.shape)
    )
    moved = probes._replace(points=far, elapsed=probes.elapsed[::-1])
    vectors = rng.standard_normal(factors.shape)
    here, there = (_step_coefficients(diffusion, each, vectors) for each in (probes, moved))
    slope = diffusion.evaluator(probes, xp=np).vector(diffusion.drift_slope)
    # A step is exact for a drift in proportion to x too, if correlated components share its rate.
    if not diffusion.is_geometric and (
        not np.ptp(slope, axis=1).any() or form.factors == (form.diffusivity, [])
    ):
        here[0] += slope * (far - probes.points)
    return bool((np.abs(here - there) <= 1e-10 * np.abs(here).max(axis=2, keepdims=True)).all())


def _steps(diffusion: Diffusion, probes: Queries) -> int:
    """Return steps that are short beside the time in which the coefficients change along a path."""
    domain = diffusion.form.domain
    moved = probes._replace(points=probes.points[::-1])
    here, there = (_step_coefficients(diffusion, each, probes.points) for each in (probes, moved))
    place = np.log if diffusion.is_geometric else np.asarray
    distance = np.linalg.norm(place(moved.points) - place(probes.points), axis=1)
    rates = np.linalg.norm(here[0] - there[0], axis=1) / distance, np.abs(here[2] - there[2])[:, 0]
    rate = np.quantile(np.nan_to_num(np.maximum(*rates), posinf=0), 0.9)
    wanted = math.ceil(defaults.STEPS_PER_TIME_SCALE * rate * domain.time.length)
    return min(2 ** math.ceil(math.log2(max(wanted, defaults.MIN_STEPS))), defaults.MAX_STEPS)
