"""Writing a training job's checkpoints and its finished run."""

from dataclasses import dataclass, replace
from pathlib import Path

from kacflow.runs import checkpoint, folder
from kacflow.runs.checkpoint import Checkpoint
from kacflow.runs.store import FolderStore


@dataclass(frozen=True)
class RunWriter:
    """Saves checkpoints and the finished run in a claimed folder, beside the job's store."""

    path: Path
    store: FolderStore

    def save_checkpoint(self, latest: Checkpoint) -> None:
        """Save a checkpoint that names the store, once all that is stored is on the disk."""
        self.store.retain()
        checkpoint.save(replace(latest, store_id=self.store.id), self.path)

    def save_run(self, run: folder.Run) -> None:
        """Save the finished run, and remove the solves that any other run stored there."""
        self.store.retain()
        folder.save(run, self.path, trained_here=True, store_id=self.store.id)
