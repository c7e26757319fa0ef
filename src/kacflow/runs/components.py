"""How one class is stored: under a name and a version, as an explicit state."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

State = dict[str, Any]


class NewerVersionError(Exception):
    """A component was saved by a later release."""


@dataclass(frozen=True)
class Component:
    """A stored class.

    The state has one entry for each of `keys`, which are also the class's attributes and its
    constructor's keywords. To rename an attribute and keep the format, map its key to the new name
    in `attributes`. To change the state itself, raise `version`, and put a function in `upgrades`
    that takes the state of the version before, under that version's number.
    """

    name: str
    version: int
    kind: type
    keys: tuple[str, ...]
    attributes: Mapping[str, str] = field(default_factory=dict)
    upgrades: Mapping[int, Callable[[State], State]] = field(default_factory=dict)

    def to_state(self, value: Any) -> State:
        """Return the state of an instance, at this component's version."""
        return {key: getattr(value, self.attributes.get(key, key)) for key in self.keys}

    def from_state(self, state: State, version: int) -> Any:
        """Build an instance from a state of this version or an earlier one."""
        if version > self.version:
            raise NewerVersionError(f"version {version} of the component {self.name}")
        for older in range(version, self.version):
            state = self.upgrades[older](state)
        return self.kind(**{self.attributes.get(key, key): state[key] for key in self.keys})
