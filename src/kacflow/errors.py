"""The errors and warnings that kacflow raises, and help with wording them."""

import warnings
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from difflib import get_close_matches


class InputError(ValueError):
    """Something that the user gave cannot be used. The command line exits with 2."""


class SolveError(RuntimeError):
    """A sound problem was not solved: it blew up, or training failed. The command exits with 3."""


class InputWarning(UserWarning):
    """Something was assumed about a file, or a setting limits the accuracy.

    The command line prints it on standard error.
    """


# What puts a message in the user's words, while a verb runs.
rewording: ContextVar[Callable[[str], str]] = ContextVar("rewording", default=str)


def warn_input(message: str) -> None:
    """Issue an `InputWarning`."""
    # From one place, so that it shows once.
    warnings.warn(rewording.get()(message), InputWarning, stacklevel=1)


class FailureWarning(UserWarning):
    """A result was kept, and is of no use. The command line exits with 3."""


def warn_failure(message: str) -> None:
    """Issue a `FailureWarning`, attributed to the code that called this function's caller."""
    warnings.warn(message, FailureWarning, stacklevel=4)  # past the verb's wrapper too


def suggest(name: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest of the `known` names, or else lists them."""
    names = list(dict.fromkeys(known))
    by_lower_case = {other.lower(): other for other in names}
    if nearest := get_close_matches(name.lower(), by_lower_case, n=1):
        return f"Did you mean '{by_lower_case[nearest[0]]}'?"
    return f"Expected one of: {', '.join(names)}." if names else "None is expected here."
