"""Multi-host execution through `jax.distributed`. Every function also works in a single process."""

import json
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from axolotl_jax.errors import InputError

# Steps between checks for SIGTERM on other hosts. Each check is an all-gather, which blocks on the devices.
PREEMPTION_CHECK_INTERVAL = 5


def initialize_distributed(coordinator_address: str | None, process_count: int | None, process_id: int | None) -> None:
    """Connects this process to a JAX cluster.

    JAX detects any argument that is None from the TPU pod, Slurm, Open MPI or Kubernetes.

    Args:
        coordinator_address: HOST:PORT of process 0.
        process_count: The number of processes in the cluster.
        process_id: The zero-based index of this process.
    """
    if coordinator_address and not coordinator_address.rpartition(":")[2].isdecimal():
        raise InputError(f"must be HOST:PORT, got {coordinator_address}", parameter="coordinator_address")
    if process_count is not None and process_id is not None and process_id >= process_count:
        raise InputError(f"must be below {process_count} (it is zero-based), got {process_id}", parameter="process_id")
    # JAX's own handler would discard a SIGTERM that arrives before a resumed run's first step, and all later ones.
    jax.config.update("jax_enable_preemption_service", False)
    options: dict[str, Any] = {}
    if None not in (coordinator_address, process_count, process_id):
        options["cluster_detection_method"] = "deactivate"
    if coordinator_address and coordinator_address.startswith(("localhost:", "127.")):
        options["coordinator_bind_address"] = coordinator_address  # By default it listens on every interface.
    try:
        jax.distributed.initialize(coordinator_address, process_count, process_id, **options)
    except ValueError as error:
        raise InputError(
            f"no cluster was found ({error}); set `coordinator_address`, `process_count` and `process_id`"
        ) from error


def run_on_primary_host(function: Callable[[], Any]) -> Any:
    """Calls `function` in process 0 only, and returns its JSON-serializable result in every process.

    With several processes, an `InputError` or `OSError` from `function` is raised in all of them as an `InputError`.
    """
    if jax.process_count() == 1:
        return function()
    response: dict[str, Any] = {}
    if jax.process_index() == 0:
        try:
            response["result"] = function()
        except (InputError, OSError) as error:
            response["error"] = str(error)
    payload = np.frombuffer(json.dumps(response).encode(), np.uint8)
    # A broadcast requires the same shape in every process, so the size is sent first.
    payload_size = int(multihost_utils.broadcast_one_to_all(np.int32(len(payload))))
    received = multihost_utils.broadcast_one_to_all(np.resize(payload, payload_size))
    response = json.loads(np.asarray(received, np.uint8).tobytes())
    if "error" in response:
        raise InputError(response["error"])
    return response["result"]


def wait_for_all_hosts() -> None:
    """Blocks until every process has reached this barrier."""
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("wait_for_all_hosts")


@contextmanager
def handle_preemption() -> Iterator[Callable[[int], bool]]:
    """Installs a SIGTERM handler, and yields `should_stop(step)`, to be called after each training step.

    Once any process has received SIGTERM, `should_stop` returns True at the same step in all processes.
    """
    sigterm_received = threading.Event()

    def should_stop(step: int) -> bool:
        if jax.process_count() == 1:
            return sigterm_received.is_set()
        if step % PREEMPTION_CHECK_INTERVAL != 0:
            return False
        return bool(multihost_utils.process_allgather(np.int32(sigterm_received.is_set())).any())

    previous_handler = signal.signal(signal.SIGTERM, lambda *_: sigterm_received.set())
    try:
        yield should_stop
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
