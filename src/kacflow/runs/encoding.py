"""Models as plain data: a JSON tree, and arrays by name. Only the classes listed can be built."""

import dataclasses
from typing import Any

import jax
import numpy as np
import optax
import sympy

from kacflow.accuracy.calibration import Calibration
from kacflow.accuracy.conformal import Bound
from kacflow.accuracy.novelty import Novelty
from kacflow.accuracy.sensitivity import Sensitivity
from kacflow.methods.collocation.evidence import Evidence, Fitted
from kacflow.methods.collocation.points import Drawn
from kacflow.methods.collocation.stage import State
from kacflow.methods.galerkin import Grown
from kacflow.methods.method import Earlier
from kacflow.methods.two_step import TwoStepState
from kacflow.methods.weak.stage import Balanced
from kacflow.model.conserving import Conserving
from kacflow.model.hopping import Chained, Hopping, Senses
from kacflow.model.latent import Latent, Latents
from kacflow.model.memory import Memory
from kacflow.model.operator import Operator
from kacflow.model.patchwork import Patchwork, Trial
from kacflow.model.projected import Basis, Projected
from kacflow.model.scales import NumberScale, Scales
from kacflow.model.sensed import Sensed
from kacflow.networks import deeponet, fno, multiwavelet, reduced, unet
from kacflow.networks.hopf_lax import HopfLax
from kacflow.networks.layers import Embedding
from kacflow.networks.mlp import Mlp
from kacflow.networks.patches import Patches
from kacflow.networks.separable import Separable
from kacflow.networks.solenoidal import Solenoidal
from kacflow.problem.symbolic import Exp, Larger, Step, Where, symbol
from kacflow.space.bsplines import Splines
from kacflow.space.evaluate import NAMED_ALIKE
from kacflow.space.strata import Strata
from kacflow.training.bfgs import BfgsState
from kacflow.training.loop import Record
from kacflow.training.soap import Moments, SoapState
from kacflow.training.stage import Descending

# These names and their classes' fields are the run format. Changing one needs a migration.
_CLASSES: dict[str, type] = {
    "operator": Operator,
    "scales": Scales,
    "number-scale": NumberScale,
    "embedding": Embedding,
    "projected": Projected,
    "basis": Basis,
    "reduced": reduced.Reduced,
    "reduced-block": reduced.Block,
    "hopping": Hopping,
    "fno": fno.Fno,
    "fno-block": fno.Block,
    "chained": Chained,
    "conserving": Conserving,
    "hopf-lax": HopfLax,
    "unet": unet.Unet,
    "unet-block": unet.Block,
    "multiwavelet": multiwavelet.Multiwavelet,
    "multiwavelet-block": multiwavelet.Block,
    "sensed": Sensed,
    "deeponet": deeponet.DeepOnet,
    "dense": deeponet.Dense,
    "memory": Memory,
    "senses": Senses,
    "calibration": Calibration,
    "bound": Bound,
    "novelty": Novelty,
    "sensitivity": Sensitivity,
    "patchwork": Patchwork,
    "trial": Trial,
    "mlp": Mlp,
    "latents": Latents,
    "latent": Latent,
    "splines": Splines,
    "earlier": Earlier,
    "record": Record,
    "descending": Descending,
    "soap": SoapState,
    "soap-moments": Moments,
    "adam": optax.ScaleByAdamState,
    "l-bfgs": optax.ScaleByLBFGSState,
    "momentum": optax.TraceState,
    "two-step": TwoStepState,
    "collocating": State,
    "drawn": Drawn,
    "strata": Strata,
    "evidence": Evidence,
    "fitted": Fitted,
    "balanced": Balanced,
    "grown": Grown,
    "bfgs": BfgsState,
    "stateless": optax.EmptyState,
    "patches": Patches,
    "solenoidal": Solenoidal,
    "separable": Separable,
}
_OPERATIONS = {
    kind.__name__: kind
    for kind in (sympy.Add, sympy.Mul, sympy.Pow, sympy.erf, Exp, Larger, Step, Where)
}
_OPERATIONS |= {name: getattr(sympy, name) for name in NAMED_ALIKE}
_NAMES = {kind: name for name, kind in _CLASSES.items()}


def encode(value: Any, path: str, arrays: dict[str, np.ndarray]) -> Any:
    """The JSON tree for `value`. Its arrays go in `arrays`, under names that start `path`."""
    if isinstance(value, np.ndarray | jax.Array):
        arrays[path] = np.array(value, order="C")  # safetensors scrambles any other order
        return {"array": path}
    if isinstance(value, sympy.Expr):
        return {"expression": _from_expression(value)}
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return {"class": _NAMES[type(value)]} | encode(value._asdict(), path, arrays)
    if isinstance(value, list):
        return {"list": encode(tuple(value), path, arrays)}
    if isinstance(value, tuple):
        return [encode(item, f"{path}.{index}", arrays) for index, item in enumerate(value)]
    if isinstance(value, dict):
        return {
            "items": {key: encode(item, f"{path}.{key}", arrays) for key, item in value.items()}
        }
    if dataclasses.is_dataclass(value):
        items = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return {"class": _NAMES[type(value)]} | encode(items, path, arrays)
    return value


def decode(tree: Any, arrays: dict[str, np.ndarray]) -> Any:
    if isinstance(tree, list):
        return tuple(decode(item, arrays) for item in tree)
    if not isinstance(tree, dict):
        return tree
    if "expression" in tree:
        return _to_expression(tree["expression"])
    if "list" in tree:
        return list(decode(tree["list"], arrays))
    if "array" in tree:
        return arrays[tree["array"]]
    items = {key: decode(item, arrays) for key, item in tree["items"].items()}
    return _CLASSES[tree["class"]](**items) if "class" in tree else items


def _from_expression(value: sympy.Expr) -> Any:
    """A number, a coordinate's name, or a list of an operation and its arguments."""
    if value.is_number:
        return int(value) if value.is_Integer else float(value)
    return (
        value.name
        if value.is_Symbol
        else [type(value).__name__, *map(_from_expression, value.args)]
    )


def _to_expression(tree: Any) -> sympy.Expr:
    if isinstance(tree, str):
        return symbol(tree)
    if not isinstance(tree, list):
        return sympy.Integer(tree) if isinstance(tree, int) else sympy.Float(float(tree))
    return _OPERATIONS[tree[0]](*map(_to_expression, tree[1:]), evaluate=False)
