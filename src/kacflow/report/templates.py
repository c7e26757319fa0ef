"""Filling the pages' templates. Users' text is escaped in them."""

from functools import cache
from importlib.resources import files
from typing import Any

import jinja2

from kacflow.problem.problem import Problem

_MAX_ENTRY_LENGTH = 300  # characters


def render(template: str, **values: Any) -> bytes:
    """Return a page in UTF-8, from the name of a template in this package."""
    return _environment().get_template(template).render(**values).encode()


@cache
def _environment() -> jinja2.Environment:
    loader = jinja2.FunctionLoader(lambda name: (files(__package__) / name).read_text("utf-8"))
    return jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)


def problem_entries(problem: Problem, with_boundary: bool = False) -> dict[str, str]:
    """Return the problem's entries other than its equations, as they were written."""

    def as_text(value: Any) -> str:
        if isinstance(value, dict):
            return "{" + ", ".join(f"{key} = {as_text(item)}" for key, item in value.items()) + "}"
        return str(value)[:_MAX_ENTRY_LENGTH]

    tables = ("domain", "parameters", "contacts", "initial", "final", "observations", "outputs")
    joint = ("boundary", "experiments") if with_boundary or problem.experiments else ()
    return {
        f"{table}.{key}": as_text(value)
        for table in (*tables, *joint)
        for key, value in problem.document.get(table, {}).items()
    }
