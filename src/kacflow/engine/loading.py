"""Importing NGSolve and Netgen when they are first needed."""

import importlib
from threading import Lock
from typing import Any

from kacflow.errors import InputError

MESHER_LOCK = Lock()  # Netgen meshes through global state, and releases Python's own lock


def load(module: str) -> Any:
    """Import a module of `ngsolve` or `netgen`, or raise `InputError` if it cannot be."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as fault:
        raise InputError(
            "Meshing and solving with elements in 2D or 3D need NGSolve, which is not installed. "
            "It has no wheel for Linux on ARM: build it from source, or train on another machine. "
            "Saved runs predict without it, given --no-fallback."
        ) from fault
    except (ImportError, OSError) as fault:  # such as a shared library that the system lacks
        raise InputError(
            "Meshing and solving with elements in 2D or 3D need NGSolve, which is installed but "
            f"cannot be loaded: {fault}. Saved runs predict without it, given --no-fallback."
        ) from fault
