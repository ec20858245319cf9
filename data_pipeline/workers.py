"""Worker processes: their settings, and a pool that enforces a timeout and a memory limit on each call.

A file that hangs, crashes or exhausts the memory then fails only its own call.
"""

import ctypes
import importlib
import multiprocessing
import os
import platform
import resource
import shutil
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import psutil

from axolotl_jax.errors import InputError

POLL_INTERVAL_SECONDS = 0.2
# There is one worker per core, so each is single-threaded. None may open an accelerator.
WORKER_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "JAX_NUM_CPU_DEVICES": "1",
    "JAX_CPU_ENABLE_ASYNC_DISPATCH": "false",
    "PJRT_NPROC": "1",
    "OMP_NUM_THREADS": "1",
    "OPENCV_FOR_THREADS_NUM": "1",
}
OPEN_FILE_LIMIT = 65_536
# Parameters of mallopt(3).
M_TRIM_THRESHOLD = -1
M_TOP_PAD = -2
M_MMAP_THRESHOLD = -3


@dataclass(frozen=True)
class ResourceLimits:
    """The limits for processing one object."""

    timeout_seconds: float = 600
    """The maximum wall-clock time."""
    max_memory_gb: float = 8
    """The maximum resident memory of the worker and its child processes."""


class ResourceLimitError(InputError):
    """A call exceeded its `ResourceLimits`. It might succeed on a retry, or with higher limits."""


class WorkerLostError(ResourceLimitError):
    """A worker crashed or exceeded the memory limit, possibly because of its previous calls."""


class _Worker:
    """One spawned process, which imports `module_name` before its first call."""

    def __init__(self, module_name: str) -> None:
        # The parent owns this directory, because a killed worker cannot delete its temporary files.
        self.temporary_directory = tempfile.TemporaryDirectory(prefix="axolotl-")
        self.pool = ProcessPoolExecutor(
            max_workers=1,
            mp_context=multiprocessing.get_context("spawn"),
            initializer=_initialize_worker,
            initargs=(module_name, self.temporary_directory.name),
        )
        try:
            self.process = psutil.Process(self.pool.submit(os.getpid).result())
        except BrokenProcessPool as error:
            raise ChildProcessError("a worker process could not start; try fewer `workers`") from error

    def call_function[Result](self, limits: ResourceLimits, function: Callable[..., Result], *arguments: Any) -> Result:
        """Returns `function(*arguments)`, or terminates the worker and raises if it exceeds `limits`."""
        deadline = time.monotonic() + limits.timeout_seconds
        try:
            future = self.pool.submit(function, *arguments)
            while wait([future], POLL_INTERVAL_SECONDS).not_done:
                if time.monotonic() > deadline:
                    self.terminate()
                    raise ResourceLimitError(
                        f"exceeded the timeout of {limits.timeout_seconds:g} seconds (see `timeout_seconds`)"
                    )
                if self._measure_resident_bytes() > limits.max_memory_gb * 1e9:
                    self.terminate()
                    raise WorkerLostError(
                        f"exceeded the memory limit of {limits.max_memory_gb:g} GB (see `max_memory_gb`)"
                    )
            return future.result()
        except BrokenProcessPool as error:
            self.terminate()
            raise WorkerLostError("the worker process crashed, or the machine ran out of memory") from error

    def terminate(self) -> None:
        """Kills the process and its children, and deletes its temporary files."""
        _live_workers.discard(self)
        _kill_process_tree(self.process)
        self.pool.shutdown()
        self.temporary_directory.cleanup()

    def _measure_resident_bytes(self) -> int:
        with suppress(psutil.NoSuchProcess):
            processes = [self.process, *self.process.children(recursive=True)]
            return sum(process.memory_info().rss for process in processes)
        return 0


_live_workers: set[_Worker] = set()
_idle_workers: list[_Worker] = []
_pool_lock = threading.Lock()
_shutdown_event = threading.Event()


def run_in_subprocess[Result](
    limits: ResourceLimits | None, function: Callable[..., Result], *arguments: Any
) -> Result:
    """Returns `function(*arguments)`, computed in a worker process, or in this process if `limits` is None.

    Raises:
        ResourceLimitError: The call exceeded `limits` or crashed its worker.
    """
    if limits is None:
        return function(*arguments)
    with _pool_lock:
        worker = _idle_workers.pop() if _idle_workers else None
    if worker:
        # A reused worker may fail because of its previous calls, so retry once on a new one.
        with suppress(WorkerLostError):
            return _call_on_worker(worker, limits, function, *arguments)
    return _call_on_worker(_Worker(function.__module__), limits, function, *arguments)


@contextmanager
def manage_worker_pool() -> Iterator[None]:
    """Terminates all workers on exit. Until then they are reused between calls, which keeps their JIT caches."""
    _shutdown_event.clear()
    try:
        yield
    finally:
        with _pool_lock:
            _shutdown_event.set()
            _idle_workers.clear()
        for worker in list(_live_workers):
            worker.terminate()


def configure_process() -> None:
    """Applies the process-wide settings of the data commands. Only entry points call this, never library code."""
    retain_freed_memory()
    raise_open_file_limit(OPEN_FILE_LIMIT)


@contextmanager
def override_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Sets the environment `variables` within the block, for the child processes that it starts."""
    previous_values = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(previous_values)


def retain_freed_memory() -> None:
    """Makes glibc's allocator keep freed memory for reuse.

    By default it returns every large array to the kernel, and page faults then take a quarter of the run time.
    """
    if platform.libc_ver()[0] == "glibc":
        for parameter, mebibytes in ((M_MMAP_THRESHOLD, 32), (M_TOP_PAD, 64), (M_TRIM_THRESHOLD, 512)):
            ctypes.CDLL(None).mallopt(parameter, mebibytes << 20)


def raise_open_file_limit(min_file_count: int) -> None:
    """Raises the soft limit on open files to `min_file_count`, or to the hard limit if that is lower.

    Readers keep every shard open, and the paper's dataset has more shards than the usual limit of 1,024.
    """
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft_limit != resource.RLIM_INFINITY and soft_limit < min_file_count:
        new_limit = min_file_count if hard_limit == resource.RLIM_INFINITY else min(min_file_count, hard_limit)
        resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, hard_limit))


def start_parent_watchdog(cleanup: Callable[[], object] = lambda: None) -> None:
    """Starts a thread that calls `cleanup` and kills this process when its parent exits.

    Without it, a worker whose parent was killed would block forever.
    """

    def watch_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        cleanup()
        _kill_process_tree(psutil.Process())

    threading.Thread(target=watch_parent, daemon=True).start()


def _kill_process_tree(root: psutil.Process) -> None:
    with suppress(psutil.NoSuchProcess):
        for process in (*root.children(recursive=True), root):
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _call_on_worker[Result](
    worker: _Worker, limits: ResourceLimits, function: Callable[..., Result], *arguments: Any
) -> Result:
    """Returns `function(*arguments)` from `worker`, which rejoins the idle pool if it survives."""
    _live_workers.add(worker)
    try:
        if _shutdown_event.is_set():
            raise InterruptedError
        return worker.call_function(limits, function, *arguments)
    finally:
        with _pool_lock:
            if _shutdown_event.is_set():
                worker.terminate()
                # This replaces any error of the call, which the shutdown caused and the object did not.
                raise InterruptedError("the worker pool was shut down")
            if worker in _live_workers:
                _idle_workers.append(worker)


def _initialize_worker(module_name: str, temporary_directory: str) -> None:
    os.environ.update(WORKER_ENVIRONMENT)
    tempfile.tempdir = temporary_directory
    retain_freed_memory()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    start_parent_watchdog(lambda: shutil.rmtree(temporary_directory, ignore_errors=True))
    importlib.import_module(module_name)
