"""The one file from which training carries on."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from kacflow.errors import InputError
from kacflow.files.atomic import staged
from kacflow.methods.method import Earlier
from kacflow.problem.documents import changed
from kacflow.problem.problem import Problem
from kacflow.runs import folder
from kacflow.runs.encoding import decode, encode
from kacflow.training.loop import Record

BUDGET_KEYS = ("seconds", "steps", "tolerance")
_TREE = "tree"


@dataclass(frozen=True, eq=False)
class Checkpoint:
    fingerprint: dict[str, str]
    training: dict[str, Any]  # the settings that it ran under
    effort: float
    tolerance: float | None  # the share that it was planned for
    earlier: Earlier | None
    record: Record

    def check_is_for(self, problem: Problem, run: Path) -> None:
        own = fingerprint(problem)
        if keys := sorted(
            k for k in own | self.fingerprint if own.get(k) != self.fingerprint.get(k)
        ):
            raise InputError(
                f"Cannot resume {run}: it was trained with a different {keys[0]}. Give the same "
                "problem and options, or start again with --overwrite."
            )


def fingerprint(problem: Problem) -> dict[str, str]:
    """Of each entry but the budget. A file counts by its data, so it may have moved."""
    digests = {}
    for place, used in problem.data.kept.items():
        content = used if isinstance(used, bytes) else b"".join(v.tobytes() for v in used.values())
        digests[place] = hashlib.sha256(content).hexdigest()
    entries: dict[str, str] = {}
    for key, table in changed(problem.document, digests).items():
        parts = (
            {f"{key}.{k}": v for k, v in table.items()} if isinstance(table, dict) else {key: table}
        )
        entries |= {place: json.dumps(value, sort_keys=True) for place, value in parts.items()}
    return {
        place: text
        for place, text in entries.items()
        if place.removeprefix("training.") not in BUDGET_KEYS
    }


def save(checkpoint: Checkpoint, run: Path) -> None:
    arrays: dict[str, np.ndarray] = {}
    tree = {"format_version": folder.FORMAT_VERSION, "parts": encode(vars(checkpoint), "", arrays)}
    arrays[_TREE] = np.frombuffer(json.dumps(tree).encode(), np.uint8)
    with staged(run / folder.CHECKPOINT) as draft:
        draft.write_bytes(safetensors.numpy.save(arrays))


def load(run: Path) -> Checkpoint | None:
    if not (run / folder.CHECKPOINT).exists():
        if folder.is_finished(run):
            raise InputError(f"Cannot resume {run}: it has no {folder.CHECKPOINT}.")
        return None
    with folder.as_damage(run):
        arrays = safetensors.numpy.load(folder.own_file(run, folder.CHECKPOINT).read_bytes())
        tree = json.loads(arrays[_TREE].tobytes())
        folder.check_version(run, tree["format_version"])
        return Checkpoint(**decode(tree["parts"], arrays))
