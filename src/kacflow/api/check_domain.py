"""For `check`: the size of each named part of a domain, the conditions on it, and their picture."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from kacflow.errors import InputError
from kacflow.files.atomic import atomic_write, check_not_inputs
from kacflow.geometry.construction import box_region
from kacflow.geometry.mesh import Mesh
from kacflow.geometry.mesh_cells import region_index
from kacflow.problem.language.expressions import stated_texts
from kacflow.problem.problem import Problem
from kacflow.report.domain_picture import Colouring, draw_domain
from kacflow.report.solid import box_grid
from kacflow.spaces.boundary import boundary_masks, condition_masks

_SEGMENTS = 2000  # across a plane shape: where one of `parts` ends is found to one of them
_BOX_CELLS = 32


@dataclass(frozen=True)
class DomainSurvey:
    """The boundary of a domain of two or three axes, facet by facet."""

    problem: Problem

    @cached_property
    def boundary(self) -> Mesh:
        """The facets of the domain's mesh, or else small pieces of its outline."""
        domain = self.problem.domain
        if mesh := domain.mesh or (len(domain.axes) == 3 and box_grid(domain, _BOX_CELLS)[1]):
            return mesh.facet_mesh(mesh.boundary_facets)
        curves = (domain.region or box_region(domain.bounds)).curves
        lines = [
            np.array(c.line.segmentize(max(domain.lengths) / _SEGMENTS).coords) for c in curves
        ]
        ends = np.concatenate([np.stack([line[:-1], line[1:]], axis=1) for line in lines])
        return Mesh("interval", 1, ends.reshape(-1, 2), np.arange(2 * len(ends)).reshape(-1, 2))

    @cached_property
    def _centres(self) -> np.ndarray:
        return self.boundary.map(self.boundary.element.centre)[:, 0]

    @cached_property
    def _conditions(self) -> dict[str, np.ndarray]:
        """The facets under each key of `[boundary]`."""
        return condition_masks(self.problem, self._centres)[1]

    def summary(self) -> dict[str, Any]:
        """Return the regions, surfaces and contacts, each with its `size` in the domain's units."""
        domain, mesh = self.problem.domain, self.problem.domain.mesh
        pieces = domain.part.pieces if domain.part else boundary_masks(domain, self._centres)[1]
        pieces = pieces | {name: self._conditions[name] for name in {"rest"} & {*self._conditions}}
        surfaces = {name: self._describe(mask) for name, mask in pieces.items() if mask.any()}
        summary: dict[str, Any] = {"surfaces": surfaces, "unusable": dict(domain.group_errors)}
        if mesh is None:
            return summary
        regions = {
            name: {"size": float(mesh.measures[cells].sum()), "cells": len(cells)}
            for name, cells in mesh.regions.items()
        }
        contacts = {
            name: {
                "size": float(mesh.facet_mesh(mesh.facets_between(*each.between)).measures.sum()),
                "between": list(each.between),
            }
            for name, each in self.problem.contacts.items()
        }
        whole = {"size": float(mesh.measures.sum()), "cells": len(mesh.cells)}
        whole |= {"nodes": len(mesh.points), "order": mesh.order}
        described = {"cell_type": mesh.cell_type} | whole
        return {"mesh": described, "regions": regions, "contacts": contacts} | summary

    def _describe(self, mask: np.ndarray) -> dict[str, Any]:
        """Return a piece's size, and the equations under each key that holds on some of it."""
        conditions = {
            name: self._equations(name)
            for name, under in self._conditions.items()
            if (under & mask).any()
        }
        return {"size": float(self.boundary.measures[mask].sum()), "conditions": conditions}

    def _equations(self, name: str) -> list[str]:
        return stated_texts(self.problem.boundary[name])

    def draw(self, path: Path) -> None:
        """Write the picture as a PNG, or raise `InputError`."""
        problem, mesh = self.problem, self.problem.domain.mesh
        if problem.domain.is_hypercube or len(problem.domain.axes) == 1:
            raise InputError("Only a domain of two or three axes can be drawn.")
        if path.suffix.lower() != ".png" or path.is_dir():
            raise InputError(f"Cannot write {path}: the picture must be a file named *.png.")
        check_not_inputs([path], problem.files)
        index = np.full(len(self.boundary.cells), -1)
        for place, mask in enumerate(self._conditions.values()):
            index[mask] = place
        named = problem.domain.names.name_of
        labels = [
            f"{named(n)}: {'; '.join(self._equations(n)) or 'none'}" for n in self._conditions
        ]
        conditions, regions = Colouring("Conditions", labels, index, "no condition"), None
        if mesh and mesh.regions:
            regions = Colouring("Regions", [*mesh.regions], region_index(mesh), "in no region")
        picture = draw_domain(
            self.boundary, conditions, mesh, regions, [*map(named, problem.domain.axes)]
        )
        with atomic_write(path) as draft:
            draft.write_bytes(picture)
