"""Importing NGSolve and Netgen when they are first needed."""

import importlib
from threading import Lock
from typing import Any

from kacflow.errors import InputError

MESHER_LOCK = Lock()  # Netgen meshes through global state, and releases Python's own lock


def load(module: str) -> Any:
    """Import a module of `ngsolve` or `netgen`, or raise `InputError` if it is not installed."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as fault:
        raise InputError(
            "Meshing and solving with elements in 2D or 3D need NGSolve, which is not installed. "
            "It has no wheel for Linux on ARM: build it from source, or train on another machine. "
            "Saved runs predict without it, given --no-fallback."
        ) from fault
