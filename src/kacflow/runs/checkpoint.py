"""The one file from which training carries on."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from kacflow.errors import InputError
from kacflow.files.atomic import atomic_write
from kacflow.geometry.mesh_arrays import mesh_to_arrays
from kacflow.methods import default_method
from kacflow.methods.context import SavedPlan
from kacflow.problem.data import SHARED_KEYS, with_files_replaced
from kacflow.problem.problem import Problem
from kacflow.runs import folder, v1
from kacflow.runs.commit import current
from kacflow.runs.encoding import decode, encode, to_safetensors
from kacflow.runs.schema import CHECKPOINT_COMPONENTS
from kacflow.training.loop import TrainingState

CHECKPOINT_VERSION = 2  # its own, since a finished run opens without its checkpoint
BUDGET_KEYS = ("seconds", "steps", "tolerance")
_TREE = "tree"
_METHOD = "training.method"
_GENERATED_MESH = "the mesh that was made of the domain"
_TRAINING_DATA = "content of training.inputs or training.solutions"


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """The state of training, and what is needed to plan the run again as it was."""

    fingerprint: dict[str, str]
    settings: dict[str, Any]  # the `[training]` table that it ran under
    work_budget: float  # nominal seconds
    planned_rtol: float | None
    saved_plan: SavedPlan | None
    state: TrainingState
    store_id: str | None = None  # of the run's stored solves; format 1 has none
    classical_solves: int = 0  # so far; format 1 and early runs of format 2 did not count them

    @property
    def method(self) -> str:
        """The name of the method that it was trained by."""
        return str(json.loads(self.fingerprint[_METHOD]))

    def differences(self, problem: Problem) -> list[str]:
        """Return the keys in which a problem differs from the one that was being trained."""
        new, saved = fingerprint(problem), self.fingerprint
        if _TRAINING_DATA not in saved:  # format 1 kept only those files' names
            new.pop(_TRAINING_DATA, None)
        if not problem.settings.method:  # a run keeps its method, though the default may change
            new[_METHOD] = saved[_METHOD]
        return sorted(key for key in new | saved if new.get(key) != saved.get(key))


def fingerprint(problem: Problem) -> dict[str, str]:
    """Return each of a problem's entries but its budget, as text, by its dotted key.

    A file that the run embeds counts by its data, so it may have moved. The files of the user's
    own solutions count by name and content, since other samples would be held out of changed ones.
    """
    settings = problem.settings
    digests: dict[str, Any] = {
        "training.seed": settings.seed,
        _METHOD: settings.method or default_method(problem).name,
    }
    for place, used in problem.data.embedded.items():
        content = used if isinstance(used, bytes) else b"".join(v.tobytes() for v in used.values())
        digests[place] = hashlib.sha256(content).hexdigest()
    entries: dict[str, str] = {}
    if generated := problem.data.generated:  # another release of the mesher may make another
        arrays = mesh_to_arrays(generated.mesh).values()
        entries[_GENERATED_MESH] = hashlib.sha256(b"".join(a.tobytes() for a in arrays)).hexdigest()
    if files := [path for path, _ in problem.data.training_files() if path.is_file()]:
        entries[_TRAINING_DATA] = " ".join(
            _digest(f, f.stat().st_mtime_ns, f.stat().st_size) for f in files
        )
    document = with_files_replaced(problem.document, digests)
    for name, own in document.pop("experiments", {}).items():
        document[f"experiments.{name}"] = {k: own[k] for k in own if k not in SHARED_KEYS}
    if problem.experiments:  # whose order is that of their states
        entries["list of experiments"] = json.dumps(list(problem.experiments))
    for key, table in document.items():
        parts = (
            {f"{key}.{k}": v for k, v in table.items()} if isinstance(table, dict) else {key: table}
        )
        entries |= {place: json.dumps(value, sort_keys=True) for place, value in parts.items()}
    return {
        place: text
        for place, text in entries.items()
        if place.removeprefix("training.") not in (*BUDGET_KEYS, *SHARED_KEYS)
    }


@lru_cache(maxsize=8)
def _digest(path: Path, modified: int, size: int) -> str:
    """Hash a file, once for each time and size that it has."""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def save(checkpoint: Checkpoint, run: Path) -> None:
    """Replace the checkpoint of unfinished training, atomically."""
    arrays: dict[str, np.ndarray] = {}
    parts = encode(vars(checkpoint), "", arrays, CHECKPOINT_COMPONENTS)
    tree = {"format_version": CHECKPOINT_VERSION, "parts": parts}
    arrays[_TREE] = np.frombuffer(json.dumps(tree).encode(), np.uint8)
    with atomic_write(run / folder.UNFINISHED) as draft:
        draft.write_bytes(to_safetensors(arrays))


def load(run: Path) -> Iterator[Checkpoint]:
    """Yield the checkpoint of unfinished training, and then the finished run's, if they exist.

    Raises:
        InputError: One is damaged or too new, or a finished run has none.
    """
    names = [name for name in (folder.UNFINISHED, folder.CHECKPOINT) if current(run, name).exists()]
    if not names and folder.is_finished(run):
        raise InputError(f"Cannot resume {run}: it has no {folder.CHECKPOINT}.")
    for name in names:
        with folder.as_damage(run):
            arrays = safetensors.numpy.load(folder.own_file(run, name).read_bytes())
            tree = json.loads(arrays[_TREE].tobytes())
            version, parts = tree["format_version"], tree["parts"]
            folder.check_version(run, version, CHECKPOINT_VERSION)
            parts = v1.migrate_checkpoint(parts) if version == 1 else parts
            checkpoint = Checkpoint(**decode(parts, arrays, CHECKPOINT_COMPONENTS))
        yield checkpoint
