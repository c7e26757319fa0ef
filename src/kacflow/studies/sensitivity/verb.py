"""Ranking a surrogate's inputs by how much they move each result."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from kacflow.api.arguments import as_times
from kacflow.defaults import sensitivity as defaults
from kacflow.errors import warn_failure
from kacflow.files.dimensions import SAMPLE_DIM
from kacflow.problem.problem import Problem
from kacflow.problem.wording import in_users_words, speak_of
from kacflow.spaces.points import check_times
from kacflow.studies.arguments import RunLike, as_operator, check_draws, check_seed, fixed_inputs
from kacflow.studies.sensitivity.plots import draw_plots
from kacflow.studies.sensitivity.sampling import Estimate, estimate
from kacflow.studies.sensitivity.words import findings
from kacflow.studies.study import Study


@in_users_words
def sensitivity(
    run: RunLike,
    *,
    fixed: Mapping[str, float] | None = None,
    time: float | None = None,
    draws: int | None = None,
    seed: int = 0,
) -> Study:
    """Find the share of each output's and each field's variance that is due to each input.

    The inputs follow their families, and a function counts as one input. A field's variances are
    averaged over the domain.

    Args:
        run: A trained operator, or the folder of its run.
        fixed: Inputs to hold at a value, by name, in physical units.
        time: When the results are taken. The default is the end of the solve, and the page then
            shows the indices against time too.
        draws: The least number of pairs of draws. Each costs two predictions, and one for each
            input. By default they are doubled until the intervals are narrow, for up to about 8 s.
        seed: The same seed and `draws` give the same result.

    Returns:
        `first[RESULT][INPUT]`, the share that the input causes alone, and `total[RESULT][INPUT]`,
        which includes its interactions. `first_interval` and `total_interval` have the 95%
        intervals, which include the surrogate's error. `mean`, `std` and `error` describe each
        result. One that varies by no more than its error has the indices None.

    Raises:
        InputError: If the run is not an operator, or an argument is invalid.

    Warns:
        FailureWarning: If the held inputs are outside the family.
    """
    model = as_operator(run)
    speak_of(problem := model.problem)
    held, times = fixed_inputs(problem, fixed), _times(problem, time)
    check_seed(seed)
    if draws is not None:
        check_draws(draws, 1)
    found = estimate(model, held, times, draws, seed)
    free = [name for name in problem.random if name not in held]
    summary: dict[str, Any] = _summarise(found, free) | {"fixed": held}
    if times is not None:
        summary["t"] = float(times[-1])
    if found.untrusted > defaults.MAX_UNTRUSTED:
        summary["failure"] = (
            f"{found.untrusted:.0%} of the draws are out of distribution, so the indices have no "
            "known error." + " Set fewer inputs, or other values." * bool(held)
        )
        warn_failure(summary["failure"])
    cases = _cases(found)
    return Study(
        summary,
        problem,
        findings(summary),
        cases,
        lambda: draw_plots(found.indices, free, times, cases),
    )


def _times(problem: Problem, time: float | None) -> np.ndarray | None:
    """Return the user's times, in the order of the solve. The indices are those of the last."""
    times = as_times(time, problem)
    if problem.domain.steady:
        return None
    check_times(times, problem.domain)
    return times[::-1] if problem.is_backward else times


def _summarise(found: Estimate, free: list[str]) -> dict[str, Any]:
    summary: dict[str, Any] = defaultdict(dict)
    for result, indices in found.indices.items():
        intervals = np.stack([indices.low[..., -1], indices.high[..., -1]], axis=-1)
        for order, key in enumerate(("first", "total")):
            for name, values in ((key, indices.value[..., -1]), (f"{key}_interval", intervals)):
                summary[name][result] = dict(zip(free, map(_plain, values[order]), strict=True))
        for key in ("mean", "std", "error"):
            summary[key][result] = _plain(getattr(indices, key)[-1])
    return {**summary, "draws": found.draws}


def _plain(values: Any) -> Any:
    return np.asarray(values).tolist() if np.isfinite(values).all() else None


def _cases(found: Estimate) -> dict[str, np.ndarray]:
    columns = {n: np.concatenate([batch[n] for batch in found.cases]) for n in found.cases[0]}
    return {SAMPLE_DIM: np.arange(len(columns["trusted"]))} | columns
