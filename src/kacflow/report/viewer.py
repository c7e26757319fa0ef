"""What the page needs to show a part that can be turned and cut.

plotly.js draws it with WebGL. The copy in the `plotly` wheel goes into the page, so that nothing is
fetched. The cuts are worked out by part.js.
"""

from typing import Any

import numpy as np

from kacflow.report.packing import pack_whole
from kacflow.report.panels import finite_range, quantise, snapshot_indices
from kacflow.report.solid import Solid, SolidAnimation

_MAX_VALUES = 800_000  # about 2 MB of the page. A history with more shows fewer snapshots.


def library() -> str:
    """Return the source of plotly.js."""
    from plotly.offline import get_plotlyjs  # only pages of solids need it

    return str(get_plotlyjs())


def encode_viewer(animations: list[SolidAnimation]) -> dict[str, Any]:
    """Return animations of one solid as the plain data that the page's script draws."""
    solid = animations[0].solid
    bounds = np.stack([solid.nodes.min(axis=0), solid.nodes.max(axis=0)], axis=1)
    snapshots = _MAX_VALUES // (2 * len(animations) * animations[0].reference[0].size)
    return {
        "is_steady": solid.points.domain.steady,
        "axes": list(map(solid.points.domain.names.name_of, "xyz")),
        "bounds": bounds.tolist(),
        "nodes": [pack_whole(levels) for levels in quantise(solid.nodes.T, bounds)],
        "solid": encode_solid(solid),
        "samples": [_encode_sample(animation, max(snapshots, 2)) for animation in animations],
    }


def encode_solid(solid: Solid) -> dict[str, Any]:
    """Return how a solid's nodes are joined, as part.js takes it."""
    return {
        "triangles": pack_whole(solid.triangles),
        "cells": pack_whole(solid.cells),
        "cell_nodes": solid.cells.shape[1],
        "pattern": solid.pattern.tolist(),
    }


def _encode_sample(animation: SolidAnimation, snapshots: int) -> dict[str, Any]:
    """The prediction is left out, since it is the reference plus the difference."""
    shown, fields = snapshot_indices(len(animation.times), snapshots), []
    for index in range(animation.reference.shape[1]):
        _, references, differences = animation.views(index)[:, shown]
        pairs = [
            [
                _encode_values(reference, finite_range(reference)),
                _encode_values(gap, np.abs(finite_range(gap)).max() * np.array([-1, 1])),
            ]
            for reference, gap in zip(references, differences, strict=True)
        ]
        fields.append({"range": list(map(float, finite_range(references))), "snapshots": pairs})
    return {"title": animation.title, "times": animation.times[shown].tolist(), "fields": fields}


def _encode_values(values: np.ndarray, ends: Any) -> list[Any]:
    return [pack_whole(quantise(values, np.array(ends))), list(map(float, ends))]
