"""What the setting `activation` means for a dense network, and where ReLU is unsound."""

from kacflow.defaults import collocation as defaults
from kacflow.errors import InputError
from kacflow.networks.activations import ACTIVATIONS
from kacflow.networks.mlp import Mlp
from kacflow.problem.language.symbolic import derivative_order
from kacflow.problem.problem import Problem
from kacflow.problem.settings import Settings, check_choice

# These leave the functions to us: tanh, after a first layer of sines if the solution oscillates.
_DERIVED = ("fixed", "adaptive")


def named_activations(settings: Settings) -> tuple[str, ...]:
    """Return the functions that the setting names, as in "tanh + sine". None if it names none.

    Raises:
        InputError: If one is unknown or is named twice.
    """
    if settings.activation is None or settings.activation in _DERIVED:
        return ()
    names = tuple(name.strip() for name in settings.activation.split("+"))
    for name in names:
        check_choice("activation", name, [*ACTIVATIONS, *_DERIVED * (len(names) == 1)])
    if len(set(names)) < len(names):
        raise InputError(f"training.activation names a function twice: '{settings.activation}'.")
    return names


def mlp_for(settings: Settings, sizes: tuple[int, ...], oscillatory: bool) -> Mlp:
    """Return a dense network with the activation that the settings name, or else with ours."""
    if names := named_activations(settings):
        return Mlp(sizes, False, activations=names)
    return Mlp(sizes, oscillatory, settings.activation == "adaptive")


def initialisation(settings: Settings) -> str:
    """Return the scheme that the settings name, or else the one that suits the activation."""
    names = named_activations(settings)
    suited = defaults.INITIALISATIONS.get("relu" if "relu" in names else "+".join(names))
    return settings.initialisation or suited or "frequencies"


def has_kinks(settings: Settings) -> bool:
    """Return whether the network's gradient jumps, so that it has no second derivative."""
    return "relu" in named_activations(settings)


def is_first_order(problem: Problem) -> bool:
    """Return whether no equation or condition has more than one derivative of a field."""
    return all(derivative_order(term, set(problem.fields)) <= 1 for term in problem.terms)


def check_activation(problem: Problem, weak: bool) -> None:
    """Refuse an unknown activation, and ReLU wherever a second derivative would be taken.

    Away from its kinks that derivative is zero, so a loss would be small for a wrong answer.
    A `weak` form takes one derivative fewer of the equations.
    """
    settings = problem.settings
    if not has_kinks(settings):
        return
    smooth = 'activation = "swish"'
    if not weak and not is_first_order(problem):
        is_elliptic = problem.domain.steady and len(problem.fields) == 1
        takes_weak_form = is_elliptic and problem.domain.has_boundary and not problem.observations
        raise InputError(
            "A ReLU network has no second derivative, and the equations take one. Use "
            f"{smooth}{', or --method variational' * takes_weak_form}."
        )
    derived = {f"outputs.{name}": output for name, output in problem.outputs.items()}
    derived |= {f"the column '{one.name}'": one.expression for one in problem.observations}
    users = [
        name
        for name, term in [
            *derived.items(),
            *(("the regulariser", t) for t in settings.regulariser),
        ]
        if derivative_order(term, set(problem.fields)) > 1
    ]
    users += ["training.derivative_weight"] * bool(settings.derivative_weight)
    users += ["the curl of a potential"] * (settings.network == "divergence-free")
    if users:
        raise InputError(
            f"A ReLU network has no second derivative, and {users[0]} takes one. Use {smooth}."
        )
