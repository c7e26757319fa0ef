"""The `[experiments]` table: runs under different conditions, which share their unknowns.

Each experiment is a problem of its own, whose document is the file's with its entries on top.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np

from kacflow import limits
from kacflow.errors import InputError, suggest
from kacflow.files.columns import match_name
from kacflow.problem.data import SHARED_KEYS, DataFiles
from kacflow.problem.documents import EXPERIMENT_TABLES, experiment_document
from kacflow.problem.domain import Domain
from kacflow.problem.entries import Table
from kacflow.problem.observations import ObservationSeries
from kacflow.problem.parameters import mentioned_names
from kacflow.problem.unknowns import Unknown, check_spans


class Experiment(Protocol):
    """What is needed here of an experiment's `Problem`."""

    @property
    def data(self) -> DataFiles:
        """The files that it reads."""

    @property
    def domain(self) -> Domain:
        """Its domain, whose span of time may be its own."""

    @property
    def unknowns(self) -> dict[str, Unknown]:
        """Its own unknowns, and those at the top of the file."""

    @property
    def observations(self) -> tuple[ObservationSeries, ...]:
        """Its readings."""

    @property
    def used_names(self) -> set[str]:
        """The names in its equations, conditions and observations."""


Built = TypeVar("Built", bound=Experiment)


def read_experiments(
    root: Table, folder: Path, build: Callable[[dict[str, Any], Built | None], Built]
) -> dict[str, Built]:
    """Return each experiment's problem. `build` makes one from its document and the first one."""
    table, result = root.table("experiments"), dict[str, Built]()
    if "experiments" in root and not 1 <= len(table.entries) <= limits.EXPERIMENTS:
        raise root.error("experiments", f"must have from 1 to the limit of {limits.EXPERIMENTS}.")
    absent = set(root.table("observations").table("columns").entries) if table.entries else set()
    for name in table.entries:
        _check_entries(table, name, root)
        document = experiment_document(root.entries, name)
        _check_parameters(table.table(name), root, document)
        try:
            absent &= _drop_absent_columns(document, table.table(name), folder)
            result[name] = build(document, next(iter(result.values()), None))
        except InputError as fault:
            raise in_experiment(name, fault) from None
    if absent:
        raise InputError(f"observations.columns.{min(absent)} is a column of no experiment.")
    _check_readings(result)
    return result


def in_experiment(name: str, fault: InputError) -> InputError:
    """Return an error that also names the experiment."""
    return InputError(f"In experiments.{name}: {fault}")


def choose_experiment(name: str | None, names: Mapping[str, Any]) -> str:
    """Return the name if it is an experiment's, or else the only one. Or raise `InputError`."""
    if not names:
        raise InputError(f"The problem has no [experiments], so none is called '{name}'.")
    if name is None and len(names) > 1:
        raise InputError(
            "The problem has several experiments. Choose one with --experiment NAME, or in Python "
            f"with .experiment(NAME): {', '.join(names)}."
        )
    if name is not None and name not in names:
        raise InputError(f"There is no experiment '{name}'. {suggest(name, names)}")
    return next(iter(names)) if name is None else name


def _check_entries(table: Table, name: str, root: Table) -> None:
    if not 0 < len(name) <= limits.EXPERIMENT_NAME or "." in name or not name.isprintable():
        raise InputError(
            f"The experiment {name[:80]!r} needs a name of at most {limits.EXPERIMENT_NAME} "
            "characters, with no dot."
        )
    own = table.table(name)
    own.check_keys([*EXPERIMENT_TABLES, *SHARED_KEYS])
    for key in EXPERIMENT_TABLES:
        root.table(key)
        if key != "observations" or own.entries.get(key) != "none":
            own.table(key)
    own.table("domain").check_keys(["t"])
    if "t" in own.table("domain") and "t" not in root.table("domain"):
        raise own.table("domain").error("t", "can only replace domain.t, which is missing.")


def _check_parameters(own: Table, root: Table, document: dict[str, Any]) -> None:
    """Refuse a new parameter that nothing uses, since it is likely to be misspelt."""
    used, declared = mentioned_names(document), root.table("parameters").entries
    for name in (n for n in own.table("parameters").entries if n not in declared and n not in used):
        advice = suggest(name, declared) if declared else ""
        raise own.table("parameters").error(name, f"is used by nothing. {advice}".strip())


def _drop_absent_columns(document: dict[str, Any], own: Table, folder: Path) -> set[str]:
    """Remove the columns that the top of the file lists and this experiment lacks; return them."""
    root = Table(document)
    table = root.table("observations")
    listed = dict(table.table("columns").entries)
    if not listed:
        return set()
    stated = own.table("observations").table("columns")
    names = DataFiles(folder, root).columns(table, listed).names
    absent = {key for key in listed if key not in stated and not match_name(key, names, listed)}
    document["observations"]["columns"] = {k: v for k, v in listed.items() if k not in absent}
    return absent


def _check_readings(experiments: Mapping[str, Experiment]) -> None:
    """Refuse too many readings, and any that would count twice and so narrow the intervals."""
    readings = {name: one.observations for name, one in experiments.items() if one.observations}
    if sum(len(s.values) for each in readings.values() for s in each) > limits.JOINT_OBSERVATIONS:
        raise InputError(
            f"The experiments have more readings than the limit of {limits.JOINT_OBSERVATIONS}."
        )
    for first, second in combinations(readings, 2):
        values = [np.concatenate([s.values for s in readings[name]]) for name in (first, second)]
        if len(np.unique(values[0])) > 3 and np.array_equal(
            values[0], values[1]
        ):  # a few may agree by chance
            raise InputError(
                f"experiments.{first} and experiments.{second} have the same readings, which would "
                'count twice. Give each its own, or observations = "none".'
            )


def joint_name(root: Table, experiment: str, name: str, unknown: Unknown) -> str:
    """Return an unknown's name in the fit: `EXPERIMENT.NAME` if it is that experiment's own."""
    table, key = unknown.location.split(".", 1)
    is_own = key in root.table("experiments").table(experiment).table(table)
    return f"{experiment}.{name}" if is_own else name


def joint_unknowns(root: Table, experiments: Mapping[str, Experiment]) -> dict[str, Unknown]:
    """Return all the unknowns by their `joint_name`, with the shared ones first.

    A shared function spans what all the experiments need of it, and each is given those spans.
    """
    result, fitted, clocks = dict[str, Unknown](), set[str](), dict[str, tuple[float, float]]()
    shared = {
        (key if table == "parameters" else f"{table}.{key}"): f"{table}.{key}"
        for table in ("parameters", "initial", "final")
        for key, entry in root.table(table).entries.items()
        if isinstance(entry, Mapping) and "unknown" in entry
    }
    locations = dict(shared)
    for experiment, problem in experiments.items():
        for name, unknown in problem.unknowns.items():
            key = joint_name(root, experiment, name, unknown)
            if key != name:
                locations[key] = f"experiments.{experiment}.{unknown.location}"
            clock = problem.domain.clock(0.0), problem.domain.clock(1.0)
            if "t" in unknown.axes and clocks.setdefault(key, clock) != clock:
                raise InputError(
                    f"{unknown.location} is a shared function of time, so with [final] every "
                    "experiment needs the same domain.t. Or give each one an unknown of its own."
                )
            result[key] = _covering(result.get(key, unknown), unknown)
            fitted |= {key} if problem.observations and name in problem.used_names else set()
    for key in (key for key in locations if key not in fitted):
        raise InputError(
            f"{locations[key]} is unknown, but no experiment with observations depends on it."
        )
    for experiment, problem in experiments.items():
        for name, unknown in problem.unknowns.items():
            check_spans(joint := result[joint_name(root, experiment, name, unknown)])
            problem.unknowns[name] = joint
    order = sorted(result, key=lambda key: key not in shared)
    return {key: replace(result[key], location=locations[key]) for key in order}


def _covering(first: Unknown, second: Unknown) -> Unknown:
    """Return one shared unknown, from how two experiments read it."""
    if replace(first, spans=()) != replace(second, spans=()):
        raise InputError(
            f"{first.location} is shared, so its guess and bounds cannot depend on the experiment."
        )
    spans = zip(first.spans, second.spans, strict=True)
    return replace(first, spans=tuple((min(a[0], b[0]), max(a[1], b[1])) for a, b in spans))


def joint_data(root: Table, folder: Path, experiments: Mapping[str, Experiment]) -> DataFiles:
    """Return what all the experiments use of their files. The domain's are kept once."""
    embedded = {
        place if place.startswith("domain.") else f"experiments.{name}.{place}": used
        for name, one in experiments.items()
        for place, used in one.data.embedded.items()
    }
    first = next(iter(experiments.values())).data
    return DataFiles(folder, root, embedded, first.generated, first.axis_names)


def check_changes(document: Mapping[str, Any], changes: Mapping[str, Any]) -> None:
    """Refuse a change to a misspelt experiment, or to an entry that every experiment replaces."""
    table = Table(document).table("experiments")
    for change in changes:
        match change.split("."):
            case ["experiments", name, _, *_] if name not in table:
                advice = suggest(name, table.entries)
                raise InputError(f"Cannot set {change}: there is no experiment '{name}'. {advice}")
            case [part, key, *_] if part in EXPERIMENT_TABLES and key not in ("columns", "scale"):
                owns = [table.table(name).entries.get(part) for name in table.entries]
                if owns and all(isinstance(own, Mapping) and key in own for own in owns):
                    raise InputError(
                        f"Cannot set {change}: every experiment has its own. Set "
                        f"experiments.{next(iter(table.entries))}.{change}, for example."
                    )
