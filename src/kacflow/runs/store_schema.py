"""The classes that a store of solves may hold.

Unlike those in `schema`, they need no upgrades. A state is a class's own fields, and a file that
lacks one of them cannot be read, and so is solved again.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cache
from typing import Any

import numpy as np

from kacflow.data.dataset import Dataset, PackedBatch, SolvedBatch
from kacflow.data.pilot import Deadlines, PilotStudy
from kacflow.estimators.operators.amplification import ErrorAmplification
from kacflow.estimators.solutions.classical import ClassicalSolution
from kacflow.inputs.batch import Inputs
from kacflow.inputs.history import TimeSeries
from kacflow.inputs.length_scales import FeatureScales
from kacflow.problem.problem import Problem
from kacflow.runs.components import Component, State
from kacflow.solvers import SCHEMES
from kacflow.solvers.hierarchy import SolveHierarchy
from kacflow.solvers.refine import RefinementResult
from kacflow.solvers.solver import MarchResult, Resolution, Solver
from kacflow.spaces.choice import discretise
from kacflow.spaces.discretisation import MeshLayout
from kacflow.spaces.field import Field, Space
from kacflow.spaces.grid import Shape

_DATACLASSES = (
    ClassicalSolution,
    Dataset,
    ErrorAmplification,
    FeatureScales,
    Field,
    Inputs,
    MarchResult,
    PackedBatch,
    PilotStudy,
    RefinementResult,
    Resolution,
    SolvedBatch,
    TimeSeries,
)


@dataclass(frozen=True, kw_only=True)
class _Rebuilt(Component):
    """A class that is built again from a little state, and from what the resumed job has."""

    save: Callable[[Any], State]
    build: Callable[..., Any]

    def to_state(self, value: Any) -> State:
        return self.save(value)

    def from_state(self, state: State, version: int) -> Any:
        return self.build(**state)


def store_components(problem: Problem, deadlines: Deadlines) -> list[Component]:
    """Return the components, which attach what they read to this job's problem and deadlines."""

    @cache
    def mesh_checksum(shape: Shape) -> int:
        """A shape alone does not say which mesh it is of."""
        discretisation = discretise(problem)
        discretisation.fit_shape(shape)  # a mesh is made when it is first asked for
        layout = (np.asarray(part, float).tobytes() for part in discretisation.layout(shape))
        return zlib.crc32(b"".join([type(discretisation).__name__.encode(), *layout]))

    # An adapted level cannot be made again without its solves, so its first use stores it.
    stored = set[Shape]()

    def save_space(space: Space) -> State:
        shape, discretisation = space.shape, space.discretisation
        is_new = discretisation.is_nested and shape not in stored
        stored.add(shape)
        layout = discretisation.layout(shape) if is_new else ()
        return {"shape": shape, "mesh": mesh_checksum(shape), "layout": layout}

    def build_space(shape: Shape, mesh: int, layout: MeshLayout) -> Space:
        if layout:
            discretise(problem).restore_layout(layout)
            stored.add(shape)
        if mesh != mesh_checksum(shape):
            raise ValueError("The domain is now meshed in another way.")
        return Space(discretise(problem), shape)

    def build_solver(scheme: str, features: FeatureScales, rtol: float | None) -> Solver:
        return Solver(SCHEMES[scheme], problem, features, rtol, deadlines.hard)

    rebuilt: list[tuple[type, Callable[[Any], State], Callable[..., Any]]] = [
        (type(problem), lambda _: {}, lambda: problem),
        (Deadlines, lambda _: {}, lambda: deadlines),
        (Space, save_space, build_space),
        (Solver, _save_solver, build_solver),
        (SolveHierarchy, _save_hierarchy, _build_hierarchy),
    ]
    return [
        *(Component(kind.__name__, 1, kind, _init_fields(kind)) for kind in _DATACLASSES),
        *(_Rebuilt(kind.__name__, 1, kind, (), save=s, build=b) for kind, s, b in rebuilt),
    ]


def _init_fields(kind: type) -> tuple[str, ...]:
    return tuple(field.name for field in fields(kind) if field.init)


def _save_solver(solver: Solver) -> State:
    return {"scheme": solver.scheme.name, "features": solver.features, "rtol": solver.rtol}


def _save_hierarchy(hierarchy: SolveHierarchy) -> State:
    arguments = hierarchy.solver, hierarchy.inputs, hierarchy.times
    solved = {resolution.shape for resolution in hierarchy.solves}
    finer = tuple(pair for pair in hierarchy.finer_shapes.items() if pair[1] in solved)
    return {"arguments": arguments, "solves": tuple(hierarchy.solves.items()), "finer": finer}


def _build_hierarchy(
    arguments: tuple[Any, ...], solves: tuple[Any, ...], finer: tuple[Any, ...]
) -> SolveHierarchy:
    hierarchy = SolveHierarchy(*arguments)
    hierarchy.solves.update(solves)
    hierarchy.finer_shapes.update(finer)
    return hierarchy
