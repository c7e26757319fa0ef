"""Spreading work over JAX's devices, and over the processes that `jax.distributed` has joined."""

import io
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import islice
from typing import Any, TypeVar
from weakref import finalize

import jax
import numpy as np
from jax import Array
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from kacflow.cores import WORKERS, thread_map
from kacflow.errors import InputError, SolveError

Job = TypeVar("Job")
HostScalar = TypeVar("HostScalar", bool, int, float)

_BATCH_AXIS = "batch"
_HEARTBEAT_SECONDS = 30  # for a process that has gone silent


def join(coordinator: str, processes: int | None = None, index: int | None = None) -> None:
    """Join the other processes of a distributed run. Call it before any other use of JAX.

    Args:
        coordinator: HOST:PORT. The first process listens there, and nowhere else.
        processes: Their number. Under Slurm or Open MPI, this and `index` may be left out.
        index: This process's, from 0.

    Raises:
        InputError: If the address is malformed, or JAX refuses the arguments.
    """
    host, _, port = coordinator.rpartition(":")
    if not host or not port.isdigit():
        raise InputError(f"The coordinator must be HOST:PORT, and is '{coordinator}'.")
    try:
        jax.distributed.initialize(
            coordinator,
            processes,
            index,
            coordinator_bind_address=coordinator,
            heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
        )
    except ValueError as fault:
        raise InputError(f"Cannot join the other processes: {fault}") from fault
    broadcast_scalar(0)  # now, while every process is here to connect


def is_main_process() -> bool:
    """Return whether this is the one process that writes."""
    return jax.process_index() == 0


def exit_if_distributed(status: int) -> None:
    """Exit at once in a distributed run, where JAX's own exit would wait for failed processes."""
    if jax.distributed.is_initialized():
        sys.stderr.flush()
        os._exit(status)


@contextmanager
def _catch_peer_failure() -> Iterator[None]:
    """Turn a failed collective operation into a `SolveError`."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as fault:
        if jax.process_count() == 1 or not re.search("gloo|nccl", str(fault), re.IGNORECASE):
            raise
        raise SolveError(
            "Another process has stopped. Start them all again; for training, with --resume."
        ) from fault


def all_gather(arrays: list[np.ndarray]) -> list[list[np.ndarray]]:
    """Return every process's arrays, in the processes' order. Their shapes may differ."""
    if jax.process_count() == 1:
        return [arrays]
    stream = io.BytesIO()
    np.savez(stream, *arrays)
    payload = np.frombuffer(stream.getbuffer(), np.uint8)
    with _catch_peer_failure():
        sizes = multihost_utils.process_allgather(np.int32(len(payload)))
        padded_size = 2 ** int(sizes.max()).bit_length()  # each size would be compiled anew
        contents = multihost_utils.process_allgather(
            np.pad(payload, (0, padded_size - len(payload)))
        )
    files = (
        np.load(io.BytesIO(part[:size].tobytes()))
        for part, size in zip(contents, sizes, strict=True)
    )
    return [list(file.values()) for file in files]


def broadcast_scalar(value: HostScalar) -> HostScalar:
    """Return the first process's value. Clocks differ, and all must take the same steps."""
    if jax.process_count() == 1:
        return value
    with _catch_peer_failure():
        bits = multihost_utils.broadcast_one_to_all(np.array([value], float).view(np.uint32))
    return type(value)(np.asarray(bits).view(float)[0])


def distributed_map(
    work: Callable[[Job], list[np.ndarray]], jobs: Iterable[Job]
) -> Iterator[tuple[Job, list[np.ndarray]]]:
    """Yield each job with its result, in order.

    Each job is done on one device of one process, and every process gets every result.
    """
    devices, processes = jax.local_devices(), jax.process_count()

    def run_on_device(numbered: tuple[int, Job]) -> tuple[Job, list[np.ndarray]]:
        with jax.default_device(devices[numbered[0] % len(devices)] if devices[1:] else None):
            return numbered[1], work(numbered[1])

    if processes == 1:
        yield from thread_map(run_on_device, enumerate(jobs))
        return
    pending = iter(jobs)
    while round_jobs := list(islice(pending, processes * broadcast_scalar(WORKERS))):
        done = list(
            thread_map(run_on_device, enumerate(round_jobs[jax.process_index() :: processes]))
        )
        for turn, first in enumerate(range(0, len(round_jobs), processes)):
            results = all_gather(done[turn][1] if turn < len(done) else [])
            yield from zip(round_jobs[first : first + processes], results, strict=False)


@cache
def _mesh(local: bool) -> Mesh:
    return Mesh(np.array(jax.local_devices() if local else jax.devices()), (_BATCH_AXIS,))


def shard_batch(batch: Array) -> Array:
    """Mark the leading axis as the one to divide among the devices, within `run_sharded`."""
    if jax.sharding.get_abstract_mesh().empty:
        return batch
    return jax.lax.with_sharding_constraint(batch, PartitionSpec(_BATCH_AXIS))


def device_batch_size(on_a_cpu: int) -> int:
    """Scale up a batch size that suits a CPU, on which an accelerator would be idle."""
    return on_a_cpu * (1 if jax.default_backend() == "cpu" else 16)


_REPLICA_CACHE: dict[tuple[int, bool], Any] = {}


def run_sharded(
    compiled: Callable[..., Any], constant: Any, *others: Any, local: bool = False
) -> Any:
    """Return `compiled(constant, *others)`, computed on all devices.

    Each device has every argument, and does its part of what `shard_batch` marks. `constant` is
    copied to them only once. With `local`, other processes take no part.
    """
    mesh = _mesh(local)
    if mesh.size == 1:
        return jax.block_until_ready(compiled(constant, *others))
    replicated = NamedSharding(mesh, PartitionSpec())

    def replicate(leaf: Any) -> Array:
        values = np.asarray(leaf)
        return jax.make_array_from_callback(values.shape, replicated, values.__getitem__)

    if (key := (id(constant), local)) not in _REPLICA_CACHE:
        _REPLICA_CACHE[key] = jax.tree.map(replicate, constant)
        finalize(constant, _REPLICA_CACHE.pop, key)
    with _catch_peer_failure(), jax.set_mesh(mesh):
        result = jax.device_put(
            compiled(_REPLICA_CACHE[key], *jax.tree.map(replicate, others)), replicated
        )
        return jax.tree.map(lambda leaf: np.asarray(leaf.addressable_data(0)), result)
