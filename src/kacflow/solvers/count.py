"""Counting the solves on a grid or a mesh, so that a run can say how many it took."""

import threading

_lock = threading.Lock()
_solves = [0]


def record_solves(count: int) -> None:
    """Note that a solver has solved so many inputs, at one resolution."""
    with _lock:
        _solves[0] += count


def solves_so_far() -> int:
    """Return the solves in this process. Jobs that run at once in threads share the count."""
    return _solves[0]
