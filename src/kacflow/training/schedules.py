"""The share of the learning rate to use, from the count of steps and the progress."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import optax

Schedule = Callable[[Any, Any], Any]

_WARM_UP_STEPS = 30
_PLATEAU_FRACTION = 0.2  # of the budget, before the learning rate falls in a line to zero


def linear(count: Any, progress: Any) -> Any:
    return jnp.clip((1 - progress) / (1 - _PLATEAU_FRACTION), 0, 1) * jnp.minimum(
        1, count / _WARM_UP_STEPS
    )


def _from_optax(schedule: optax.Schedule) -> Schedule:
    return lambda count, progress: schedule(100 * progress)


SCHEDULES: dict[str, Schedule] = {
    "linear": linear,
    "constant": _from_optax(optax.constant_schedule(1.0)),
    "step": _from_optax(optax.exponential_decay(1.0, 20, 0.3, staircase=True)),
    "exponential": _from_optax(optax.exponential_decay(1.0, 100, 0.01)),
    "cosine": _from_optax(optax.cosine_decay_schedule(1.0, 100)),
}
