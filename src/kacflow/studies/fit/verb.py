"""Finding the inputs of a surrogate that explain some readings."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from kacflow.cores import serial_blas
from kacflow.defaults import fit as defaults
from kacflow.errors import InputError, warn_failure
from kacflow.files.naming import Hints
from kacflow.problem.wording import in_users_words, speak_of
from kacflow.report.words import counted
from kacflow.studies.arguments import RunLike, as_operator, check_draws, check_seed
from kacflow.studies.fit.diagnosis import Verdict, inseparable, judge
from kacflow.studies.fit.forward import Forward, forward_map
from kacflow.studies.fit.posterior import sample
from kacflow.studies.fit.readings import GivenNoise, Readings, read_readings
from kacflow.studies.fit.search import Search, is_cheap, search
from kacflow.studies.fit.summary import Fitted
from kacflow.studies.fit.words import findings
from kacflow.studies.study import Study

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@in_users_words
def fit(
    run: RunLike,
    observations: Any,
    *,
    noise: GivenNoise = None,
    fixed: Mapping[str, Any] | None = None,
    columns: Mapping[str, Any] | None = None,
    hints: Hints | None = None,
    draws: int = defaults.DRAWS,
    seed: int = 0,
) -> Study:
    """Find the posterior of a surrogate's inputs, given readings of its fields or outputs.

    The family is the prior. The likelihood has the readings' noise and the surrogate's own error.

    Args:
        run: A trained operator, or the folder of its run.
        observations: A file, a DataFrame, or arrays by name. Each column holds a coordinate, a
            field or an output, in the problem's units, and may have gaps. A column that holds an
            input gives its known values. A TOML file with an `[observations]` table also serves.
        noise: The standard deviation of a reading: one for all, or by quantity or column. Where
            there is none, it is estimated.
        fixed: The inputs that are known, by name. A function is a constant, or its values on
            `model.coordinates`.
        columns: What a column holds, where its name is not the problem's, as in `{"TC1":
            {"field": "T", "x": 0.02}, "clock": "t", "notes": "ignore"}`.
        hints: How to read the file: its encoding, sheet, units and time origin.
        draws: The number of draws from the posterior. More give steadier intervals.
        seed: The same seed gives the same result.

    Returns:
        `unknowns[NAME]` and `outputs[NAME]`, each with the most probable `value` and the 95%
        interval from `low` to `high`. For a function they are lists, at the coordinates `at`.
        `inseparable` lists the groups of inputs of which the readings settle only a combination,
        or nothing. `observations[COLUMN]` has the misfit and the noise. The `table` has a row for
        each draw.

    Raises:
        InputError: If the run is not an operator, an argument or the file is invalid, or the
            readings are too few to show a noise that is not given.

    Warns:
        FailureWarning: If no input in the family explains the readings. `failure` says why.
    """
    model = as_operator(run)
    speak_of(problem := model.problem)
    check_seed(seed)
    check_draws(draws, defaults.MIN_DRAWS)
    readings = read_readings(observations, problem, noise, columns, hints or Hints())
    forward, rng = forward_map(model, readings, fixed), np.random.default_rng(seed)
    with serial_blas():  # the matrices are small, and idle threads would spin against the model's
        found, verdict = _search_and_judge(forward, readings, rng)
        posterior = sample(forward.readings, [found.best, *found.others], draws, rng)
        fitted = Fitted(
            forward, readings, found.nearest(readings) if verdict.failure else found, posterior
        )
        summary = {
            "unknowns": fitted.unknown_summaries(verdict.pressing),
            "inseparable": inseparable(forward.coordinates, found.best, fitted.entries[1:]),
            "outputs": fitted.output_summaries(),
            "observations": fitted.observation_summaries(),
            "effective_draws": round(fitted.posterior.effective),
            "exact": bool(fitted.posterior.is_exact),
        }
    if verdict.failure:
        summary["failure"] = verdict.failure
        warn_failure(verdict.failure)

    def draw() -> Iterator[tuple[str, "Figure"]]:
        from kacflow.studies.fit.plots import draw_plots  # Matplotlib is slow to import

        return draw_plots(fitted, summary)

    return Study(summary, problem, findings(summary), fitted.cases(), draw, readings.files)


def _search_and_judge(
    forward: Forward, readings: Readings, rng: np.random.Generator
) -> tuple[Search, Verdict]:
    """Search the family, and if that is cheap, again from more starts before nothing fits."""
    for effort in (1, defaults.SECOND_EFFORT):
        found = search(forward, readings, rng, effort)
        _check_noise_shows(readings, found)
        verdict = judge(forward.coordinates, readings, found)
        if not verdict.failure or not is_cheap(forward):
            break
    return found, verdict


def _check_noise_shows(readings: Readings, found: Search) -> None:
    is_hidden = np.isnan(readings.given_noise) & (found.noise.freedom < defaults.MIN_FREEDOM)
    if is_hidden.any():
        raise InputError(
            f"The inputs could absorb all the noise in {counted(int(is_hidden.sum()), 'reading')} "
            f"of {readings.names_in(is_hidden)}, so there are too few to estimate it. Give its "
            "standard deviation with --noise."
        )
