"""Where the results of classical solves are kept, so that a resumed run repeats none of them."""

from collections.abc import Callable
from typing import TypeVar

Solved = TypeVar("Solved")


class SolveStore:
    """A store that keeps nothing. `kacflow.runs.store` has the one that is in a run folder."""

    def fetch(self, name: str, solve: Callable[[], Solved]) -> Solved:
        """Return what is kept under this name, or else call `solve` and keep its result.

        The result must not be changed afterwards. A job fetches each name once.
        """
        return solve()

    def clear(self) -> None:
        """Forget all that is kept."""
