"""Writing and reading a run folder: self-contained, versioned, and only data."""

import hashlib
import json
import tomllib
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import tomli_w

from kacflow.errors import InputError
from kacflow.files.arrays import write_arrays
from kacflow.files.atomic import check_writable, staged
from kacflow.problem.data import named_files
from kacflow.problem.documents import changed
from kacflow.problem.problem import Problem
from kacflow.runs.encoding import decode, encode
from kacflow.space.choice import space_of

FORMAT_VERSION = 1
MANIFEST, PICTURE = "run.json", "picture.png"
_PROBLEM, _MODEL, _WEIGHTS, _RESULT = (
    "problem.toml",
    "model.json",
    "weights.safetensors",
    "result.json",
)


@dataclass(frozen=True, eq=False)
class Run:
    """`parts` holds an `operator`, its `calibration` and its `layout`; or else one `solution`."""

    problem: Problem
    parts: dict[str, Any]
    result: dict[str, Any]
    picture: bytes | None


def check_destination(folder: Path, overwrite: bool) -> None:
    """Refuse a place where saving would destroy anything but, on request, an earlier run."""
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        if not (folder / MANIFEST).is_file():
            raise InputError(f"{folder} already exists, and is not a run. Choose another name.")
        if not overwrite:
            raise InputError(f"{folder} already holds a run. Choose another name, or --overwrite.")
        for path in folder.iterdir():
            own = path.name in (MANIFEST, PICTURE, _PROBLEM, _MODEL, _WEIGHTS, _RESULT)
            if not own and not path.match("data-[0-9]*.*"):
                raise InputError(f"Overwriting {folder} would delete {path}. Move that first.")
    if folder.resolve() == Path.cwd():
        raise InputError("A run needs a folder of its own, not the current one.")
    check_writable(folder)


def save(run: Run, folder: Path, overwrite: bool) -> None:
    check_destination(folder, overwrite)
    with staged(folder.resolve()) as draft:
        draft.mkdir()
        _write_problem(run.problem, draft)
        arrays: dict[str, np.ndarray] = {}
        tree = {name: encode(part, name, arrays) for name, part in run.parts.items()}
        (draft / _MODEL).write_text(json.dumps(tree), "utf-8")
        (draft / _WEIGHTS).write_bytes(safetensors.numpy.save(arrays))
        (draft / _RESULT).write_text(json.dumps(run.result, indent=2) + "\n", "utf-8")
        checksums = {path.name: _checksum(path) for path in sorted(draft.iterdir())}
        manifest = {
            "format_version": FORMAT_VERSION,
            "kacflow": version("kacflow"),
            "sha256": checksums,
        }
        (draft / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", "utf-8")
        if run.picture:
            (draft / PICTURE).write_bytes(run.picture)


def load(folder: Path) -> Run:
    if not folder.is_dir():
        raise InputError(f"There is no run folder at {folder}.")
    try:
        return _read(folder, _verified_files(folder))
    except InputError:
        raise
    except (
        OSError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        RecursionError,
        safetensors.SafetensorError,
    ) as fault:
        raise _damaged(folder, f"its contents cannot be read ({fault!r})") from fault


def _damaged(folder: Path, how: str) -> InputError:
    return InputError(f"The run folder {folder} is damaged: {how}. Restore it, or train again.")


def _verified_files(folder: Path) -> set[str]:
    if not (folder / MANIFEST).is_file():
        raise InputError(f"{folder} is not a run folder, or is damaged: it has no {MANIFEST}.")
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except ValueError as fault:
        raise _damaged(folder, f"{MANIFEST} is not valid JSON") from fault
    if manifest["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"The run folder {folder} has format version {manifest['format_version']}, newer than "
            f"this kacflow reads ({FORMAT_VERSION}). Upgrade kacflow."
        )
    present = {path.name for path in folder.iterdir() if path.is_file()}
    for name in dict.fromkeys([_PROBLEM, _MODEL, _WEIGHTS, _RESULT, *manifest["sha256"]]):
        if name not in present:
            raise _damaged(folder, f"{name} is missing")
        if _checksum(folder / name) != manifest["sha256"][name]:
            raise _damaged(folder, f"{name} has changed since it was saved")
    return set(manifest["sha256"])


def _read(folder: Path, files: set[str]) -> Run:
    document = tomllib.loads((folder / _PROBLEM).read_text("utf-8"))
    if outside := set(named_files(document)) - files:
        raise _damaged(folder, f"its problem names '{outside.pop()}', which is not part of it")
    arrays = safetensors.numpy.load((folder / _WEIGHTS).read_bytes())
    tree = json.loads((folder / _MODEL).read_bytes())
    problem = Problem(folder, **document)
    parts = {name: decode(part, arrays) for name, part in tree.items()}
    if "solution" not in parts:
        space_of(problem).adopt(parts["layout"])
    return Run(
        problem,
        parts,
        json.loads((folder / _RESULT).read_bytes()),
        (folder / PICTURE).read_bytes() if (folder / PICTURE).is_file() else None,
    )


def _write_problem(problem: Problem, folder: Path) -> None:
    """The problem as it was trained, with the data that it refers to copied in."""
    moved = {}
    for index, (place, used) in enumerate(problem.data.kept.items()):
        file = folder / f"data-{index}.{'msh' if isinstance(used, bytes) else 'npz'}"
        moved[place] = file.name
        if isinstance(used, bytes):
            file.write_bytes(used)
        else:
            write_arrays(file, used)
    (folder / _PROBLEM).write_text(tomli_w.dumps(changed(problem.document, moved)), "utf-8")


def _checksum(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
