"""The migration from format 1, as functions from one JSON tree to another.

It imports no class of kacflow's, so it stays right however those change. It gives version 1 of
each component, and the components' own upgrades carry on from there.
"""

import math
from typing import Any

import numpy as np

Tree = Any

# The components whose names changed.
_NAMES = {
    "number-scale": "parameter-scale",
    "projected": "pod-backbone",
    "basis": "reduced-basis",
    "reduced": "reduced-network",
    "hopping": "rollout",
    "chained": "unshared-rollout",
    "conserving": "hopf-lax-rollout",
    "sensed": "deeponet-backbone",
    "dense": "residual-mlp",
    "memory": "history-encoder",
    "senses": "auxiliary-inputs",
    "calibration": "error-model",
    "bound": "conformal-bound",
    "novelty": "ood-detector",
    "sensitivity": "error-amplification",
    "patchwork": "time-windowed-solution",
    "trial": "trial-function",
    "latents": "unknowns-layout",
    "latent": "parameterisation",
    "splines": "b-spline-basis",
    "earlier": "saved-plan",
    "record": "training-state",
    "descending": "gradient-trainer-state",
    "two-step": "two-step-state",
    "collocating": "collocation-state",
    "drawn": "collocation-points",
    "evidence": "hyperparameters",
    "fitted": "solution-fit",
    "balanced": "weak-form-state",
    "grown": "galerkin-expansion",
    "patches": "subdomain-network",
    "solenoidal": "divergence-free-network",
    "separable": "separable-network",
}
# The keys that changed, by the component's name in format 1.
_KEYS = {
    "operator": {"core": "backbone"},
    "scales": {
        "sizes": "magnitudes",
        "fields": "num_fields",
        "numbers": "parameters",
        "start": "start_time",
        "knots": "num_knots",
    },
    "number-scale": {"spread": "scale"},
    "embedding": {
        "first": "input_weights",
        "second": "hidden_weights",
        "switches": "switch_times",
        "moving": "moving_switches",
    },
    "projected": {
        "centre": "input_mean",
        "metric": "sqrt_weights",
        "inputs": "input_basis",
        "outputs": "output_basis",
        "memory": "history_encoder",
        "fields": "num_fields",
        "offset": "constant_input",
    },
    "basis": {"sizes": "scales"},
    "reduced-block": {"inner": "input_weights", "outer": "output_weights"},
    "hopping": {
        "senses": "auxiliary",
        "strides": "displacement_scales",
        "mirrors": "parities",
        "hops": "rollout_steps",
        "coarse": "coarse_shape",
    },
    "fno": {"rates": "rate_head", "walled": "nonperiodic"},
    "fno-block": {
        "local": "local_weights",
        "distant": "spectral_weights",
        "outer": "output_weights",
    },
    "chained": {
        "senses": "auxiliary",
        "strides": "displacement_scales",
        "mirrors": "parities",
        "hops": "rollout_steps",
        "coarse": "coarse_shape",
    },
    "conserving": {
        "senses": "auxiliary",
        "strides": "displacement_scales",
        "mirrors": "parities",
        "hops": "rollout_steps",
        "coarse": "coarse_shape",
    },
    "hopf-lax": {"reach": "radius", "stride": "speed_gradient"},
    "unet": {"joins": "skip_weights", "rates": "rate_head", "walled": "nonperiodic"},
    "unet-block": {"first": "conv1", "second": "conv2"},
    "multiwavelet": {"rates": "rate_head", "walled": "nonperiodic"},
    "multiwavelet-block": {"outer": "output_weights"},
    "sensed": {"places": "points", "walled": "nonperiodic", "fields": "num_fields"},
    "memory": {"knots": "num_knots", "moments": "num_moments", "mixing": "projection"},
    "senses": {"sources": "filter_channels", "maps": "static_fields"},
    "calibration": {
        "novelty": "detector",
        "sensitivity": "amplification",
        "usual_unseen": "covered_projection_error",
        "usual_rarity": "covered_tail_scores",
        "level_bounds": "level_set_bounds",
    },
    "bound": {"lowest": "feature_min", "highest": "feature_max", "margins": "group_margins"},
    "novelty": {"centre": "mean"},
    "sensitivity": {
        "to_broad": "long_wave_gain",
        "to_white": "white_noise_gain",
        "to_fine": "subgrid_gain",
        "to_history": "history_gain",
    },
    "patchwork": {"trials": "trial_functions", "latents": "unknowns", "fitted": "unknown_values"},
    "trial": {"end": "end_time"},
    "mlp": {"wavy": "sinusoidal"},
    "latents": {"each": "by_name"},
    "latent": {"of": "coordinates", "first": "offset"},
    "splines": {"ends": "breakpoints"},
    "earlier": {"core": "backbone"},
    "record": {"best": "best_model", "least_error": "best_error"},
    "descending": {"optimiser": "opt_state"},
    "soap-moments": {"square": "mean_square"},
    "two-step": {"wanted": "branch_targets"},
    "collocating": {
        "began": "phase_start",
        "memory": "opt_state",
        "drawn": "points",
        "scaled_with": "scaling_unknowns",
        "evidence": "hyperparameters",
        "again": "reopened",
    },
    "drawn": {"places": "point_sets"},
    "evidence": {"weight": "data_weight"},
    "fitted": {"evidence": "hyperparameters", "figures": "metrics"},
    "balanced": {"own": "aux"},
    "bfgs": {"inverse": "inverse_hessian"},
    "patches": {"each": "subnetwork", "patches": "num_subdomains"},
    "solenoidal": {"inner": "potential", "velocity": "velocity_fields"},
    "separable": {"features": "feature_indices", "fields": "num_fields"},
}
# The keys that the first runs of format 1 lack, with values that give their behaviour.
_DEFAULTS: dict[str, dict[str, Tree]] = {
    "embedding": {"switches": [], "moving": []},
    "calibration": {"usual_rarity": None, "level_bounds": [], "sees_switches": False},
    "bound": {"margins": None},
    "mlp": {"adaptive": False},
    "splines": {"periodic": False},
    "collocating": {"again": False},
    "drawn": {"multipliers": []},
}
_CHECKPOINT_KEYS = {
    "training": "settings",
    "effort": "work_budget",
    "tolerance": "planned_rtol",
    "earlier": "saved_plan",
    "record": "state",
}


def migrate_model(tree: Tree) -> Tree:
    """Convert the content of `model.json`. The arrays that it names stay as they are."""
    parts = {name: _migrate(part) for name, part in tree.items()}
    if "calibration" not in parts:
        return parts
    parts["error_model"] = parts.pop("calibration")
    error_model, operator = parts["error_model"]["state"], parts["operator"]["state"]
    error_model["output_reference_error"] = None
    error_model["feature_names"] = _feature_names(
        len(operator["scales"]["state"]["parameters"]), error_model.pop("sees_switches")
    )
    # On finite elements, format 1 compared inputs at these nodes, and did not store them.
    nodes = np.random.default_rng(0).permutation(math.prod(operator["shape"]))[:256].tolist()
    error_model["detector"]["state"]["sketch_nodes"] = nodes if parts["layout"] else []
    return parts


def migrate_checkpoint(tree: Tree) -> Tree:
    """Convert the tree that a checkpoint file holds."""
    items = _migrate(tree)["items"]
    return {"items": {_CHECKPOINT_KEYS.get(key, key): item for key, item in items.items()}}


def _migrate(tree: Tree) -> Tree:
    if isinstance(tree, list):
        return list(map(_migrate, tree))
    if not isinstance(tree, dict) or "expression" in tree or "array" in tree:
        return tree
    if "list" in tree:
        return {"list": _migrate(tree["list"])}
    items = {key: _migrate(item) for key, item in tree["items"].items()}
    if (name := tree.get("class")) is None:
        return {"items": items}
    keys = _KEYS.get(name, {})
    state = {keys.get(key, key): item for key, item in (_DEFAULTS.get(name, {}) | items).items()}
    return {"component": _NAMES.get(name, name), "version": 1, "state": state}


def _feature_names(parameters: int, has_events: bool) -> list[str]:
    """Return the error model's features, in the order that format 1 left unwritten."""
    events = [f"{side}_event_{width}" for side in ("since", "until") for width in (0.002, 0.02)]
    return [
        *(f"time_hat_{index}" for index in range(7)),
        "log_time",
        "log_amplitude",
        "log_distance",
        *(f"parameter_{index}" for index in range(parameters)),
        *(f"parameter_{index}_squared" for index in range(parameters)),
        "log_rms",
        "log_roughness",
        *(events if has_events else ()),
    ]
