"""Executors, which call one function on many items: on local threads, or through Apache Beam.

The function writes its results to a shared directory, so an executor only has to call it at least once per item.
"""

import pickle
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from tqdm import tqdm

from axolotl_jax.data_pipeline.workers import manage_worker_pool
from axolotl_jax.errors import require_extra
from axolotl_jax.filesystem import write_file_atomically

# The arguments are the function, the items, and a label for progress reports.
type Executor = Callable[[Callable[[Any], None], Sequence[Any], str], None]

# Beam embeds the input elements in the job graph, whose size is limited by its runners.
MAX_BEAM_ELEMENT_COUNT = 10_000
LOCAL_BEAM_FLAGS = ("--no_auth", "--default_sdk_harness_log_level=WARNING")


def execute_on_threads(
    function: Callable[[Any], None], items: Sequence[Any], label: str, thread_count: int = 4
) -> None:
    """Calls `function` on each of `items` using `thread_count` threads, with a progress bar titled `label`."""
    running: set[Future[None]] = set()
    progress_bar = tqdm(desc=label, total=len(items), smoothing=0.02, disable=not items)

    def wait_for_any_future() -> None:
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            running.remove(future)
            future.result()
            progress_bar.update()

    # No item is submitted before a thread is free, so an error or Ctrl-C stops the run immediately.
    with progress_bar, ThreadPoolExecutor(thread_count) as pool, manage_worker_pool():
        for item in items:
            running.add(pool.submit(function, item))
            if len(running) == thread_count:
                wait_for_any_future()
        while running:
            wait_for_any_future()


def make_beam_executor(flags: Sequence[str], shared_directory: Path) -> Executor:
    """Returns an executor that runs a Beam pipeline.

    Args:
        flags: Beam's pipeline options.
        shared_directory: Receives the pickled work items. Every worker must mount it at this path.
    """
    with require_extra("beam"):
        import apache_beam as beam
        from apache_beam.options.pipeline_options import PipelineOptions
        from apache_beam.runners.portability.fn_api_runner import FnApiRunner
    # Beam's default runner would download a separate executable and look for cloud credentials.
    is_local = PipelineOptions(list(flags)).get_all_options()["runner"] is None
    pipeline_flags = [*flags, *LOCAL_BEAM_FLAGS] if is_local else flags

    def execute_on_beam(function: Callable[[Any], None], items: Sequence[Any], label: str) -> None:
        if not items:
            return
        bundle_count = min(len(items), MAX_BEAM_ELEMENT_COUNT)
        bundle_paths = [shared_directory / label / str(index) for index in range(bundle_count)]
        for index, bundle_path in enumerate(bundle_paths):
            with write_file_atomically(bundle_path) as temporary_path:
                temporary_path.write_bytes(pickle.dumps((function, items[index::bundle_count])))
        options = PipelineOptions(list(pipeline_flags))
        with manage_worker_pool(), beam.Pipeline(FnApiRunner() if is_local else None, options) as pipeline:
            _ = pipeline | beam.Create(map(str, bundle_paths)) | beam.Reshuffle() | label >> beam.Map(_run_bundle)

    return execute_on_beam


def _run_bundle(bundle_path: str) -> None:
    function, items = pickle.loads(Path(bundle_path).read_bytes())
    for item in items:
        function(item)
