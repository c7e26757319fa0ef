"""Messages in the user's words: their names for the axes, and "final" where time runs back.

The code that writes a message knows only x, y, z and initial values. Each verb rewords what leaves
it, for the problem that it turned out to be about.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps
from typing import Any, ParamSpec, Protocol, TypeVar

from kacflow.errors import InputError, SolveError, rewording
from kacflow.problem.data import DataFiles

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_INITIAL = re.compile(r"\b(?:(a|A)n )?initial(?=\.\w| value| field| time| ')")


class _Subject(Protocol):
    """A problem, which may be only partly read."""

    @property
    def data(self) -> DataFiles: ...


def reworded(value: Any, problem: _Subject) -> Any:
    """Return text, or plain data with text in it, in the user's words."""
    if isinstance(value, str):
        if "final" in problem.data.root:
            value = _INITIAL.sub(lambda found: f"{found[1]} final" if found[1] else "final", value)
        return problem.data.axis_names.reworded(value)
    if isinstance(value, Mapping):
        names = problem.data.axis_names
        return {names.name_of(key): reworded(item, problem) for key, item in value.items()}
    return [reworded(item, problem) for item in value] if isinstance(value, list) else value


@contextmanager
def reworded_errors(problem: _Subject) -> Iterator[None]:
    """Reword kacflow's errors that are raised within."""
    try:
        yield
    except (InputError, SolveError) as fault:
        fault.args = tuple(map(_Wording(problem), fault.args))
        raise


def in_users_words(verb: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Reword a verb's errors and warnings.

    Its first argument is the problem or has one, or else it calls `speak_of`.
    """

    @wraps(verb)
    def reworded_verb(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        first = arguments[0] if arguments else None
        token = rewording.set(_Wording(getattr(first, "problem", first)))
        try:
            return verb(*arguments, **options)
        except (InputError, SolveError) as fault:
            fault.args = tuple(map(rewording.get(), fault.args))
            raise
        finally:
            rewording.reset(token)

    return reworded_verb


def speak_of(problem: _Subject) -> None:
    """Tell any verb that is running which problem it has opened."""
    if isinstance(wording := rewording.get(), _Wording):
        wording.subject = problem


@dataclass
class _Wording:
    subject: Any  # until a problem is read, whatever names one

    def __call__(self, message: str) -> str:
        is_read = isinstance(getattr(self.subject, "data", None), DataFiles)
        return str(reworded(message, self.subject)) if is_read else message
