"""Learning-rate schedules: a factor on the rate, from the step count and the progress in [0, 1]."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import optax

from kacflow.defaults import training as defaults

Schedule = Callable[[Any, Any], Any]


def linear(count: Any, progress: Any) -> Any:
    """Warm up over the first steps, stay at 1, and then fall linearly to 0 at the end."""
    decay = jnp.clip((1 - progress) / (1 - defaults.PLATEAU_FRACTION), 0, 1)
    return decay * jnp.minimum(1, count / defaults.WARM_UP_STEPS)


def _from_optax(schedule: optax.Schedule) -> Schedule:
    """Adapt an Optax schedule whose steps are percentages of the budget."""
    return lambda count, progress: schedule(100 * progress)


SCHEDULES: dict[str, Schedule] = {
    "linear": linear,
    "constant": _from_optax(optax.constant_schedule(1.0)),
    "step": _from_optax(optax.exponential_decay(1.0, 20, 0.3, staircase=True)),
    "exponential": _from_optax(optax.exponential_decay(1.0, 100, 0.01)),
    "cosine": _from_optax(optax.cosine_decay_schedule(1.0, 100)),
}
