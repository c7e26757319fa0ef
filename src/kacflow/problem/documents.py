"""Finding and reading a problem's TOML, and changing it with `--set`."""

import copy
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from kacflow import limits
from kacflow.errors import InputError, suggest
from kacflow.files.text import read_text
from kacflow.problem.data import named_files

_EXAMPLES = Path(__file__).parent / "examples"


def examples() -> dict[str, str]:
    """The text of each bundled problem, by name."""
    files = sorted(_EXAMPLES.glob("*.toml"), key=lambda file: file.stem)
    return {file.stem: file.read_text("utf-8") for file in files}


def read_document(name: str | Path) -> tuple[dict[str, Any], Path]:
    """A file's or a bundled example's tables, and the folder that its paths start from."""
    path = Path(name)
    try:
        if not path.is_file() and str(name) in examples():
            document = tomllib.loads(examples()[str(name)])
            return document, _EXAMPLES if any(named_files(document)) else Path()
        if not path.is_file():
            advice = suggest(path.stem, examples())
            raise InputError(f"'{name}' is neither a file nor a bundled example. {advice}")
        return tomllib.loads(read_text(path, limits.PROBLEM_FILE_BYTES)), path.parent
    except OSError as fault:
        raise InputError(f"Cannot read {path}: {fault.strerror}.") from fault
    except (tomllib.TOMLDecodeError, RecursionError) as fault:
        raise InputError(f"{path} is not valid TOML: {fault}.") from fault


def read_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """`KEY=VALUE` texts as a mapping. A value is TOML, or else an expression without quotes."""
    changes = {}
    for assignment in assignments:
        key, equals, value = (part.strip() for part in assignment.partition("="))
        if not equals or not key:
            raise InputError(f"--set '{assignment}' must read KEY=VALUE, as in parameters.nu=0.02.")
        try:
            changes[key] = tomllib.loads(f"value = {value}")["value"]
        except (tomllib.TOMLDecodeError, RecursionError):
            changes[key] = value
    return changes


def changed(document: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A copy with each dotted key, such as `parameters.nu.high`, set to its new value."""
    result = copy.deepcopy(dict(document))
    for key, value in changes.items():
        *parents, last = key.split(".")
        table = result
        for parent in parents:
            table = table.setdefault(parent, {})
            if not isinstance(table, dict):
                raise InputError(f"Cannot set {key}: '{parent}' is not a table.")
        table[last] = value
    return result
