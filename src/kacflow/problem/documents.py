"""Finding and reading a problem's TOML, and changing it with `--set`."""

import copy
import re
import tomllib
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from kacflow import limits
from kacflow.errors import InputError, suggest
from kacflow.files.text import read_text

_EXAMPLES = Path(__file__).parent / "examples"
_UTF_8_ADVICE = "Save it as UTF-8, which TOML requires. --encoding is only for tables."


def examples() -> dict[str, str]:
    """Return the TOML text of each bundled problem, by name."""
    files = sorted(_EXAMPLES.glob("*.toml"), key=lambda file: file.stem)
    return {file.stem: file.read_text("utf-8") for file in files}


def read_document(name: str | Path) -> tuple[dict[str, Any], Path, Path]:
    """Return a problem's tables, the folder from which its paths start, and its own path."""
    path = Path(name)
    try:
        if not path.is_file() and str(name) in examples():
            document = tomllib.loads(examples()[str(name)])
            folder = _EXAMPLES if any(referenced_files(document)) else Path()
            return document, folder, _EXAMPLES / f"{name}.toml"
        if not path.is_file():
            advice = suggest(path.stem, examples())
            raise InputError(f"'{name}' is neither a file nor a bundled example. {advice}")
        text = read_text(path, limits.PROBLEM_FILE_BYTES, advice=_UTF_8_ADVICE)
        return tomllib.loads(text), path.parent, path
    except OSError as fault:
        raise InputError(f"Cannot read {path}: {fault.strerror}.") from fault
    except (tomllib.TOMLDecodeError, RecursionError) as fault:
        raise InputError(
            f"{path} is not valid TOML: {fault}.{_quote_error_line(text, fault)}"
        ) from fault


def _quote_error_line(text: str, fault: Exception) -> str:
    """Return a sentence that quotes the line, since the cause may be an invisible character."""
    if not (position := re.search(r"at line (\d+), column (\d+)", str(fault))):
        return ""
    line = text.split("\n")[int(position[1]) - 1]
    found = line[int(position[2]) - 1 :][:1]
    named = "" if found.isascii() else f", with a {unicodedata.name(found, 'strange character')}"
    return f" The line is {line[:80]!r}{named}."


def referenced_files(value: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[str, str]]:
    """Yield the dotted key and the path of each file in a document that a run embeds."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from referenced_files(item, (*keys, key))
    elif isinstance(value, str):
        match keys:
            case ("domain", "mesh") | ("domain", "outline", "polygon") | ("observations", "file"):
                yield ".".join(keys), value
            case ("domain", "holes", _, "polygon") | (
                "parameters" | "initial" | "final",
                _,
                "file",
            ):
                yield ".".join(keys), value


def read_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse `KEY=VALUE` texts. A value is TOML, or else an expression without quotes."""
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


def apply_changes(document: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy with each dotted key, such as `parameters.nu.high`, set to its new value."""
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
