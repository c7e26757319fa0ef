"""Writing and reading a run folder: self-contained, versioned, and only data."""

import hashlib
import json
import re
import shutil
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import tomli_w

from kacflow import limits
from kacflow.engine.cad import GeneratedMesh
from kacflow.engine.cad_recipe import CAD_SUFFIXES
from kacflow.errors import InputError
from kacflow.files.arrays import write_npz
from kacflow.files.atomic import check_not_inputs
from kacflow.files.text import read_text
from kacflow.problem.data import with_files_replaced
from kacflow.problem.documents import apply_changes, referenced_files
from kacflow.problem.forms.lowering import lowered
from kacflow.problem.problem import Problem
from kacflow.runs import v1
from kacflow.runs.commit import committed, current, is_bookkeeping, locked
from kacflow.runs.components import NewerVersionError
from kacflow.runs.encoding import decode, encode, to_safetensors
from kacflow.runs.schema import MODEL_COMPONENTS
from kacflow.spaces.choice import restore_discretisation

FORMAT_VERSION = 2
MANIFEST = "run.json"
PICTURE = "picture.png"
REPORT = "report.html"
CHECKPOINT = "checkpoint.safetensors"
_PROBLEM = "problem.toml"
_MODEL = "model.json"
_WEIGHTS = "weights.safetensors"
_RESULT = "result.json"
UNFINISHED = "unfinished.safetensors"  # the checkpoint of training that has yet to be saved
_CHECKED = (_PROBLEM, _MODEL, _WEIGHTS, _RESULT)
_MESH = "embedded-mesh.safetensors"  # any that was generated, so that opening needs no mesher
_DATA = re.compile(
    rf"embedded-\d+\.(npz|msh|{'|'.join(s[1:] for s in CAD_SUFFIXES)})|{re.escape(_MESH)}"
)
STORE_ID = "[0-9a-f]{16}"
_SOLVED = re.compile(rf"solved-[a-z]+-(?P<store_id>{STORE_ID})\.safetensors")


@dataclass(frozen=True, eq=False)
class Run:
    """A trained surrogate, with its problem and its result.

    `components` holds an `operator`, its `error_model` and its `layout`; or one `solution`,
    which in many dimensions has an `error_model` too.
    """

    problem: Problem
    components: dict[str, Any]
    result: dict[str, Any]
    views: Callable[[], dict[str, bytes]]  # the picture and the report, by file name


def check_destination(folder: Path, overwrite: bool) -> None:
    """Refuse a place where saving would destroy anything but, on request, an earlier run."""
    if folder.resolve() == Path.cwd():
        raise InputError("A run needs a folder of its own, not the current one.")
    solves = stored_solves(folder)
    has_files = any(not is_bookkeeping(path) and path not in solves for path in folder.glob("*"))
    has_weights = is_finished(folder) and current(folder, _WEIGHTS).exists()
    is_run = has_weights or (folder / UNFINISHED).exists()
    if folder.is_file() or (has_files and not is_run):
        raise InputError(f"{folder} already exists, and is not a run. Choose another name.")
    if is_run and not overwrite:
        raise InputError(
            f"{folder} already holds a run. Choose another name, --resume or --overwrite."
        )


def solve_file(folder: Path, name: str, store_id: str) -> Path:
    """Return where a store keeps the solves of this name, which is one lower-case word."""
    return folder / f"solved-{name}-{store_id}.safetensors"


def stored_solves(folder: Path) -> dict[Path, str]:
    """Return the files of stored solves, each with the identifier of its store."""
    matches = (_SOLVED.fullmatch(path.name) for path in folder.resolve().glob("solved-*"))
    return {folder / match[0]: match["store_id"] for match in matches if match}


def own_files(folder: Path) -> list[Path]:
    """Return all that saving a run there may replace or delete."""
    names = {*_CHECKED, MANIFEST, PICTURE, REPORT, CHECKPOINT, UNFINISHED}
    names |= {
        path.name for path in folder.resolve().glob("embedded-*") if _DATA.fullmatch(path.name)
    }
    names |= {path.name for path in stored_solves(folder)}
    return [path for name in sorted(names) for path in (folder / name, current(folder, name))]


def check_inputs_survive(folder: Path, problem: Problem, resuming: bool = False) -> None:
    """Raise `InputError` if saving a run there would replace a file that the problem reads.

    A run may resume from its own problem and data, which are then written again as they were.
    """
    unchanged: list[Path] = []
    if resuming and is_finished(folder):
        with suppress(InputError), as_damage(folder):
            unchanged = list(_verified_files(folder).values())
    check_not_inputs((path for path in own_files(folder) if path not in unchanged), problem.files)


@contextmanager
def claimed(folder: Path, overwrite: bool) -> Iterator[None]:
    """Check that a run may be saved there, and keep every other command from writing there."""
    check_destination(folder, overwrite=True)
    with locked(folder):
        check_destination(folder, overwrite)
        yield


def save(run: Run, folder: Path, trained_here: bool, store_id: str | None = None) -> None:
    """Save a run in a folder that is claimed. Files that are not a run's own are left alone.

    Args:
        run: It replaces any earlier one, all at once.
        folder: Where to save it.
        trained_here: Whether the checkpoint of unfinished training there is this run's.
        store_id: That of the stored solves to keep. All others are removed.
    """
    resumable = trained_here and (folder / UNFINISHED).exists()
    with committed(folder) as draft:
        _write_problem(run.problem, draft)
        arrays: dict[str, np.ndarray] = {}
        tree = {
            name: encode(part, name, arrays, MODEL_COMPONENTS)
            for name, part in run.components.items()
        }
        (draft / _MODEL).write_text(json.dumps(tree), "utf-8")
        (draft / _WEIGHTS).write_bytes(to_safetensors(arrays))
        (draft / _RESULT).write_text(json.dumps(run.result, indent=2) + "\n", "utf-8")
        checksums = {path.name: _checksum(path) for path in sorted(draft.iterdir())}
        manifest = {
            "format_version": FORMAT_VERSION,
            "kacflow": version("kacflow"),
            "sha256": checksums,
        }
        (draft / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", "utf-8")
        for name, content in run.views().items():
            (draft / name).write_bytes(content)
        if resumable:
            shutil.copyfile(own_file(folder, UNFINISHED), draft / CHECKPOINT)
    for name in [UNFINISHED, *[CHECKPOINT] * (not resumable)]:
        (folder / name).unlink(missing_ok=True)
    for path in folder.iterdir():
        if _DATA.fullmatch(path.name) and path.name not in checksums:
            path.unlink()
    for path, owner in stored_solves(folder).items():
        if owner != store_id or not resumable:
            path.unlink()


def is_finished(folder: Path) -> bool:
    """Return whether a run has been saved there."""
    return current(folder, MANIFEST).exists()


def load(folder: Path) -> Run:
    """Read a run of any released format. It needs neither its checkpoint nor its stored solves.

    Raises:
        InputError: It is missing, unfinished, damaged, or from a later release.
    """
    if not folder.is_dir():
        raise InputError(f"There is no run folder at {folder}.")
    if not is_finished(folder):
        if (folder / UNFINISHED).exists() or any(map(is_bookkeeping, folder.iterdir())):
            raise InputError(
                f"The training of {folder} has not finished. Carry on with `kacflow train "
                "--resume`."
            )
        raise InputError(f"{folder} is not a run folder, or is damaged: it has no {MANIFEST}.")
    with as_damage(folder):
        return _read(folder, _verified_files(folder))


@contextmanager
def as_damage(folder: Path) -> Iterator[None]:
    """Turn whatever reading a run's files raises into an `InputError` that names the folder."""
    try:
        yield
    except InputError:
        raise
    except NewerVersionError as newer:
        raise InputError(
            f"The run folder {folder} has {newer}, newer than this kacflow reads. Upgrade kacflow."
        ) from None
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


def own_file(folder: Path, name: str, max_bytes: int = limits.RUN_FILE_BYTES) -> Path:
    """Return the path of a run's file, unless it is missing, too large or a link that leads out."""
    path = current(folder, name)
    if not path.is_file():
        raise _damaged(folder, f"{name} is missing")
    if not path.resolve().is_relative_to(folder.resolve()):
        raise _damaged(folder, f"{name} is a link to a file outside it")
    if path.stat().st_size > max_bytes:
        raise _damaged(folder, f"{name} is past the limit of {max_bytes // 2**30} GiB")
    return path


def check_version(folder: Path, found: int, newest: int) -> None:
    """Refuse a file that a later release saved."""
    if found > newest:
        raise InputError(
            f"The run folder {folder} has format version {found}, newer than this kacflow reads "
            f"({newest}). Upgrade kacflow."
        )


def _manifest(folder: Path) -> Any:
    try:
        return json.loads(own_file(folder, MANIFEST).read_bytes())
    except json.JSONDecodeError as fault:
        raise _damaged(folder, f"{MANIFEST} is not valid JSON") from fault


def _verified_files(folder: Path) -> dict[str, Path]:
    """Return the files that the manifest covers, by name, once their checksums agree with it."""
    manifest = _manifest(folder)
    check_version(folder, manifest["format_version"], FORMAT_VERSION)
    names = [*_CHECKED, *filter(_DATA.fullmatch, manifest["sha256"])]
    files = {name: own_file(folder, name) for name in names}
    for name, path in files.items():
        if _checksum(path) != manifest["sha256"][name]:
            raise _damaged(folder, f"{name} has changed since it was saved")
    return files


def _read(folder: Path, files: dict[str, Path]) -> Run:
    document = tomllib.loads(read_text(files[_PROBLEM], limits.RUN_FILE_BYTES))
    named = dict(referenced_files(document))
    if outside := set(named.values()) - set(files):
        raise _damaged(folder, f"its problem names '{outside.pop()}', which is not part of it")
    moved = {place: files[name].relative_to(folder).as_posix() for place, name in named.items()}
    generated = None
    if _MESH in files:
        generated = GeneratedMesh.from_bytes(files[_MESH].read_bytes())
    problem = Problem(folder, generated, **apply_changes(document, moved))
    problem.add_files(own_files(folder))
    arrays = safetensors.numpy.load(files[_WEIGHTS].read_bytes())
    tree = json.loads(files[_MODEL].read_bytes())
    if _manifest(folder)["format_version"] == 1:
        tree = v1.migrate_model(tree)
    parts = {name: decode(part, arrays, MODEL_COMPONENTS) for name, part in tree.items()}
    if "solution" not in parts:
        problem = lowered(problem)
        restore_discretisation(problem, parts["layout"])
    shown = [name for name in (PICTURE, REPORT) if current(folder, name).exists()]
    views = {name: own_file(folder, name).read_bytes() for name in shown}
    return Run(problem, parts, json.loads(files[_RESULT].read_bytes()), lambda: views)


def _write_problem(problem: Problem, folder: Path) -> None:
    """Write the problem as it was trained, with the data that it refers to copied in."""
    moved, kept = {}, ".msh"  # a mesh is known by its content, and a CAD file by its suffix
    if generated := problem.data.generated:
        (folder / _MESH).write_bytes(generated.to_bytes())
        kept = (generated.recipe and generated.recipe.suffix) or kept
    for index, (place, used) in enumerate(problem.data.embedded.items()):
        file = folder / f"embedded-{index}{kept if isinstance(used, bytes) else '.npz'}"
        moved[place] = file.name
        if isinstance(used, bytes):
            file.write_bytes(used)
        else:
            write_npz(file, used)
    document = with_files_replaced(problem.document, moved, ["axes"])  # the copy has our order
    if origin := problem.data.time_origin:  # later timestamps count from it too
        document["time_origin"] = origin.isoformat()
    (folder / _PROBLEM).write_text(tomli_w.dumps(document), "utf-8")


def _checksum(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
