"""The Monte Carlo neural PDE solver (Zhang et al., arXiv 2302.05104), which learns from particles.

Particles step from each node, and read the network's own answer where they land. Their mean is the
target for a later time. By default they lie on a shifted lattice, and `strides` trains on them. A
DeepONet, or a setting of the paper's ablations, selects its Algorithm 1, which is `bootstrap`.
"""

import math
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from kacflow.cores import thread_map
from kacflow.data.pilot import PilotStudy
from kacflow.data.times import graded_times
from kacflow.defaults import particles as defaults
from kacflow.defaults import regression as regression_defaults
from kacflow.devices import device_batch_size
from kacflow.errors import InputError, warn_input
from kacflow.inputs.batch import Inputs
from kacflow.methods.operators import bootstrap, fit_reduced
from kacflow.methods.operators.backbones import build_rollout
from kacflow.methods.operators.method import OperatorMethod, OperatorPlan, OperatorTask
from kacflow.methods.operators.particles.confined import ConfinedMean
from kacflow.methods.operators.particles.fourier import FourierMean
from kacflow.methods.operators.particles.pilot import ParticlePilot
from kacflow.methods.operators.particles.processes import field_processes
from kacflow.methods.operators.particles.step import MidpointStep, ParticleStep
from kacflow.methods.operators.rollout import choose_schedule
from kacflow.methods.operators.strides import Backbone, Strides, StrideTrainer
from kacflow.methods.operators.training_set import InputPool, TrainingSet
from kacflow.models.operator import Operator
from kacflow.models.reduced import PODBackbone
from kacflow.models.scales import Scales
from kacflow.problem.forms.properties import is_linear
from kacflow.problem.problem import Problem
from kacflow.problem.settings import Settings, check_choice
from kacflow.spaces.choice import discretise
from kacflow.spaces.grid import Grid, Shape
from kacflow.spaces.lagrange.meshes import MeshDiscretisation
from kacflow.spaces.lookup import Lookup, NearestLookup, element_lookup
from kacflow.stochastic.equation import check_geometry

SAMPLINGS = ("lattice", "independent")


def euler_step(problem: Problem, shape: Shape, lattice: bool) -> ParticleStep:
    """Return the paper's step. On a box it reads the nearest point of an upsampled grid."""
    discretisation, settings = discretise(problem), problem.settings
    lookup: Lookup
    if not problem.domain.is_box:
        lookup = element_lookup(discretisation, shape)
    else:
        fine = defaults.MCNP_UPSAMPLED_POINTS[len(shape)]
        factors = tuple(settings.upsampling or max(2, math.ceil(fine / size)) for size in shape)
        lookup = NearestLookup.create(discretisation, shape, factors)
    count = _lattice_particles(problem) if lattice else defaults.MCNP_PARTICLES[_axes(problem)]
    mean = ConfinedMean.create(problem, shape, lookup, settings.particles or count, lattice)
    return ParticleStep(mean, problem, shape)


def midpoint_step(problem: Problem, shape: Shape) -> MidpointStep:
    """Return the default step, which reads the field's own series or elements."""
    discretisation, asked = discretise(problem), problem.settings.particles
    if discretisation.is_spectral:
        mean = FourierMean(Grid.from_domain(problem.domain, shape), asked)
        return MidpointStep(mean, problem, shape)
    lookup, count = element_lookup(discretisation, shape), asked or _lattice_particles(problem)
    return MidpointStep(ConfinedMean.create(problem, shape, lookup, count, True), problem, shape)


def _axes(problem: Problem) -> int:
    return len(problem.domain.axes)


def _has_jumps(problem: Problem) -> bool:
    return any(process.jumps for process in field_processes(problem))


def _lattice_particles(problem: Problem) -> int:
    """Return the particles from each node, for as many random variables as a step has."""
    variables = _axes(problem) + problem.domain.radial_power + _has_jumps(problem)
    spare = defaults.LINE_PARTICLE_FACTOR if variables > _axes(problem) == 1 else 1
    return spare * defaults.LATTICE_PARTICLES[min(variables, 3)]


def _particles_of(stepper: ParticleStep) -> int:
    if isinstance(stepper.mean, FourierMean):
        return max(stepper.mean.lattice_sizes)
    assert isinstance(stepper.mean, ConfinedMean)
    return stepper.mean.particles


def _asks_for_algorithm_1(settings: Settings) -> bool:
    ablations = settings.hops, settings.upsampling, settings.step_weight
    # A DeepONet's batch shares one time, so strides would show it too few.
    return settings.sampling == "independent" or settings.network == "deeponet" or any(ablations)


def _sampling(task: OperatorTask) -> str:
    """A run from before there were lattices names no sampling, and resumes as it began."""
    if task.saved_plan:
        return str(task.saved_plan.choices.get("sampling", "independent"))
    return task.pilot.problem.settings.sampling or "lattice"


def _is_algorithm_1(task: OperatorTask) -> bool:
    return _sampling(task) == "independent" or _asks_for_algorithm_1(task.pilot.problem.settings)


def _check_geometry(problem: Problem) -> None:
    """Refuse what needs a mesh's own cells, since particles read a mesh made from its outline."""
    try:
        check_geometry(problem)
    except InputError as fault:
        raise InputError(f"{fault} Leave the method out, so that elements solve it.") from None
    if problem.settings.method == MCNP.name and isinstance(discretise(problem), MeshDiscretisation):
        raise InputError(
            "It makes a mesh of its own, which has no regions for the outputs. Leave the method "
            "out, so that elements solve it."
        )


def _check(problem: Problem) -> None:
    settings = problem.settings
    check_choice("sampling", settings.sampling, SAMPLINGS)
    _check_geometry(problem)
    bootstrap.check(problem)
    if settings.upsampling and not problem.domain.is_box:
        raise InputError("training.upsampling would do nothing: a shape has no grid to upsample.")
    if settings.network == "reduced" and _asks_for_algorithm_1(settings):
        raise InputError(
            "Independent sampling, hops, upsampling and step_weight select the paper's algorithm, "
            "which has no reduced network. Leave them out, or use --network deeponet."
        )
    field_processes(problem)


def _choose_network(task: OperatorTask) -> tuple[str, str]:
    """Return the network and the reason. It takes only the equation and samples of the inputs."""
    pilot, problem = task.pilot, task.pilot.problem
    if earlier := task.saved_plan:
        return earlier.choices["network"], earlier.choices["reason"]
    if problem.settings.network:
        return problem.settings.network, "it was asked for"
    if not problem.domain.is_box:
        return "reduced", "the domain is no box"
    # With a boundary, a rollout's own damping does better than any basis.
    if pilot.discretisation.is_spectral and is_linear(problem):
        channels = pilot.inputs.channels(pilot.shape)
        scales = Scales.fit(pilot.inputs, channels, channels[:, None])
        pod = fit_reduced.fit_input_pod(pilot, scales, np.random.default_rng(0)).pod
        if pod.truncation_error <= max(pilot.target_rtol, regression_defaults.FNO_RTOL):
            return "reduced", f"the equation is linear, and {len(pod.modes)} modes hold the inputs"
    return "fno", "it is the method's own"


def _preview(task: OperatorTask) -> dict[str, Any]:
    if _is_algorithm_1(task):
        return bootstrap.preview(task)
    network, reason = _choose_network(task)
    return {"network": network, "reason": reason, "grid": list(task.pilot.shape)}


def _plan(task: OperatorTask) -> OperatorPlan:
    if not _is_algorithm_1(task):
        return _plan_strides(task)
    stepper = euler_step(task.pilot.problem, task.pilot.shape, _sampling(task) == "lattice")
    choices: dict[str, Any] = {"sampling": _sampling(task), "particles": _particles_of(stepper)}
    if isinstance(lookup := getattr(stepper.mean, "lookup", None), NearestLookup):
        choices["upsampled_grid"] = list(map(len, lookup.upsampling))
    return bootstrap.plan(task, stepper, choices)


def _plan_strides(task: OperatorTask) -> OperatorPlan:
    """March a few samples with particles, and plan from those instead of the solver's solutions."""
    choices, pilot, problem = _preview(task), task.pilot, task.pilot.problem
    network, span = choices["network"], problem.domain.time.length
    stepper = jax.device_put(midpoint_step(problem, pilot.shape))
    particles = ParticlePilot(stepper, pilot)
    inputs = particles.sample(task.rng)
    choices["targets"] = _plan_targets(task, particles, inputs)
    steps = choices["targets"]["steps"]
    task = replace(task, pilot=particles.as_study(inputs, particles.march(inputs, steps)))

    choices |= {"sampling": "lattice", "particles": _particles_of(stepper)}
    if network == "reduced" and particles.shares_parameters:
        # A target costs hundreds of training steps, so each is kept, and spans all the time.
        fit = _fit_marched(task, particles, steps, _affordable_batches(task, stepper, steps))
        return replace(
            fit, choices=choices | fit.choices | {"strides": 1, "time_step": span / steps}
        )

    backbone: Backbone
    rollout_steps = 1
    if network == "reduced":
        backbone, network_choices = _build_reduced(task, particles, steps)
    else:
        rollout_steps = choose_schedule(task.pilot).rollout_steps
        backbone, network_choices = build_rollout(task, network, rollout_steps)
    strides = Strides(*_divide(steps, rollout_steps), *_batch_groups(pilot, network))
    pool = InputPool.sample(task, strides.group_size if rollout_steps == 1 else 1)
    weights = pilot.discretisation.weights(pilot.shape).astype("f4")
    rate = defaults.STRIDE_LEARNING_RATES.get(network, defaults.STRIDE_LEARNING_RATE)
    trainer = jax.device_put(
        StrideTrainer(backbone, pool, stepper, weights, task.scales, strides, rate)
    )
    choices |= network_choices
    in_span = rollout_steps * strides.strides
    choices |= {"strides": in_span, "time_step": span / in_span / strides.steps}
    return OperatorPlan(Operator(trainer.backbone, task.scales, pilot.shape), trainer, choices)


def _plan_targets(task: OperatorTask, particles: ParticlePilot, inputs: Inputs) -> dict[str, Any]:
    """Return the `steps` in the span, with their error if it was measured, for `result.json`."""
    problem, rtol = task.pilot.problem, _step_rtol(task.pilot)
    if time_step := problem.settings.time_step:
        steps = math.ceil(problem.domain.time.length / time_step - 1e-9)
        return {"solver": "particles", "steps": max(steps, 1)}
    if task.saved_plan and "targets" in task.saved_plan.choices:
        return dict(task.saved_plan.choices["targets"])
    tolerance = problem.settings.tolerance
    max_error = min((tolerance and tolerance.relative) or 1, regression_defaults.MAX_TARGET_ERROR)
    steps, error = particles.choose_steps(inputs, rtol, _affordable_steps(task), max_error)
    if error > max(rtol, min(max_error, defaults.NOTABLE_STEP_RTOL)):
        warn_input(
            f"The particles' {steps} steps leave the targets about {error:.2%} wrong, which no "
            "training removes. Set a shorter training.time_step, or use --method supervised."
        )
    return {"solver": "particles", "steps": steps, "error_share": error}


def _batch_groups(pilot: PilotStudy, network: str) -> tuple[int, int]:
    """Return the groups in a batch, as many as their particles' cost allows, and their size."""
    axes = _axes(pilot.problem)
    if network == "reduced":
        size = defaults.DENSE_BATCH_SIZES[axes]
    else:
        fitting = defaults.STRIDE_BATCH_POINTS[axes] // math.prod(pilot.shape)
        size = min(max(fitting, defaults.MIN_BATCH_SIZE), defaults.MAX_BATCH_SIZE)
    is_cheap = pilot.discretisation.is_spectral and not _has_jumps(pilot.problem)
    groups = min(size, defaults.FOURIER_GROUPS if is_cheap else defaults.GROUPS[axes])
    return device_batch_size(groups), size // groups


def _step_rtol(pilot: PilotStudy) -> float:
    return max(defaults.STEP_RTOL_FACTOR * pilot.target_rtol, defaults.MIN_STEP_RTOL)


def _affordable_steps(task: OperatorTask) -> float:
    """Where steps are dear, more budget is split evenly between shorter ones and more targets."""
    axes = _axes(task.pilot.problem)
    if task.pilot.discretisation.is_spectral:
        return defaults.AFFORDABLE_FOURIER_STEPS[axes]
    growth = max(1, task.budget.work_budget / defaults.STEP_GROWTH_SECONDS) if axes > 1 else 1
    return defaults.AFFORDABLE_STEPS[axes] * math.sqrt(growth)


def _divide(steps: int, rollout_steps: int) -> tuple[int, int]:
    """Return the strides in a rollout step, and the steps in a stride, for so many in the span."""
    steps = math.ceil(steps / rollout_steps)
    fewest = defaults.MIN_STRIDES if rollout_steps == 1 else defaults.MIN_ROLLOUT_STRIDES
    count = min(max(math.ceil(steps / defaults.STEPS_PER_STRIDE), fewest), defaults.MAX_STRIDES)
    return count, math.ceil(steps / count)


def _build_reduced(
    task: OperatorTask, particles: ParticlePilot, steps: int
) -> tuple[Backbone, dict[str, Any]]:
    """Return the reduced network, with the basis of its answers fitted to marched samples."""
    pilot = task.pilot
    fewest = min(steps, int(_affordable_steps(task))) // defaults.BASIS_STEP_RATIO
    rough = particles.rough_steps(pilot.inputs, pilot.reference.solution, steps, fewest)
    fit = _fit_marched(task, particles, rough, _basis_batches(pilot))
    assert isinstance(fit.operator.backbone, PODBackbone)
    return fit.operator.backbone, fit.choices


def _basis_batches(pilot: PilotStudy) -> int:
    return math.ceil(defaults.BASIS_SAMPLES[_axes(pilot.problem)] / pilot.inputs.count)


def _affordable_batches(task: OperatorTask, stepper: ParticleStep, steps: int) -> int:
    """Return how many batches their share of the budget can march through the span."""
    reads = (steps + len(task.pilot.times)) * math.prod(stepper.shape) * _particles_of(stepper)
    seconds = defaults.MARCH_FRACTION * task.budget.work_budget
    affordable = min(int(seconds * defaults.READS_PER_SECOND / reads), defaults.MAX_MARCHED_BATCHES)
    return max(affordable, _basis_batches(task.pilot))


def _fit_marched(
    task: OperatorTask, particles: ParticlePilot, steps: int, batches: int
) -> OperatorPlan:
    """Plan the reduced network's regression on samples that the particles march."""
    pilot, scales, ndim = task.pilot, task.scales, len(task.pilot.shape)

    def encoded_solutions(batch: tuple[Inputs, float]) -> tuple[np.ndarray, ...]:
        (inputs, phase), snapshots = batch, pilot.times
        if particles.shares_parameters:  # targets at the same few times would say nothing between
            snapshots = graded_times(pilot.problem, len(snapshots), phase)
        marched = particles.march(inputs, steps, snapshots).coefficients
        times = scales.encode_times(np.append(scales.start_time, snapshots))
        return (
            scales.encode(inputs.channels(pilot.shape), ndim),
            scales.encode_parameters(inputs.scalar_parameters()),
            np.tile(times, (inputs.count, 1)),
            scales.encode(np.hstack([inputs.initial(pilot.shape)[:, None], marched]), ndim),
        )

    samples = [particles.sample(task.rng) for _ in range(batches)]
    phases = (np.arange(batches) + 0.5) / batches
    parts = zip(*thread_map(encoded_solutions, zip(samples, phases, strict=True)), strict=True)
    data = TrainingSet(*(np.concatenate(part, dtype=np.float32) for part in parts))
    return fit_reduced.plan(task, fit_reduced.fit_input_pod(pilot, scales, task.rng), data)


MCNP = OperatorMethod(
    "mcnp",
    (*bootstrap.NETWORKS, "reduced"),
    (*bootstrap.SETTINGS, "particles", "sampling", "upsampling"),
    0.01,
    _check,
    _preview,
    _plan,
)
