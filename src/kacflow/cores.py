"""Spreading work over the processor's cores, where it is too small for XLA or BLAS to spread."""

import ctypes
import os
import platform
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cache
from typing import TypeVar

import scipy.linalg  # noqa: F401 (its own BLAS must be loaded before the libraries are listed)
from threadpoolctl import ThreadpoolController

Job = TypeVar("Job")
Result = TypeVar("Result")

_NUM_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
WORKERS = min(_NUM_CORES or 1, 8)
_threadpool_controller = cache(ThreadpoolController)
_worker = threading.local()


def serial_blas() -> AbstractContextManager[object]:
    """Return a context in which BLAS has one thread.

    Its idle threads spin, and so would take the cores from ours and from XLA's.
    """
    return _threadpool_controller().limit(limits=1, user_api="blas")


def thread_map(work: Callable[[Job], Result], jobs: Iterable[Job]) -> Iterator[Result]:
    """Yield `work(job)` for each job in order, computed in threads a few jobs ahead."""
    cancelled = threading.Event()
    cores = free_cores() if isinstance(jobs, Sized) and len(jobs) == 1 else 1

    def start_worker() -> None:
        _worker.cancelled, _worker.cores = cancelled, cores

    pool = ThreadPoolExecutor(WORKERS, initializer=start_worker)
    with serial_blas(), pool:
        running: deque[Future[Result]] = deque()
        try:
            for job in jobs:
                running.append(pool.submit(work, job))
                if len(running) > WORKERS:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
        finally:
            cancelled.set()


def free_cores() -> int:
    """Return how many cores this thread may use: one, if it is among several jobs."""
    return getattr(_worker, "cores", WORKERS)


def release_freed_memory() -> None:
    """Hand freed memory back. glibc keeps each thread's, which adds gigabytes over large solves."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def is_cancelled() -> bool:
    """Return whether this job of `thread_map` is no longer wanted, as after Ctrl-C."""
    return hasattr(_worker, "cancelled") and _worker.cancelled.is_set()
