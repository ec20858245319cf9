"""Lists the Orbax checkpoints of a run, and detects those with missing or truncated files."""

import json
import logging
import math
from pathlib import Path
from typing import Any

import orbax.checkpoint as ocp
import tensorstore

from axolotl_jax.errors import InputError
from axolotl_jax.filesystem import is_gcs_path
from axolotl_jax.weights.orbax_errors import summarize_error

# The TensorStore status codes that indicate corrupt data, as opposed to a network or permission error.
CORRUPTION_STATUS_CODES = ("DATA_LOSS", "NOT_FOUND", "OUT_OF_RANGE", "FAILED_PRECONDITION")

logger = logging.getLogger(__name__)


def list_steps(directory: Path) -> list[int]:
    """Returns the steps of the committed checkpoints in `directory`, in ascending order."""
    return sorted(ocp.utils.checkpoint_steps(str(directory.resolve()))) if directory.is_dir() else []


def find_latest_valid_step(directory: Path, item_names: list[str]) -> int:
    """Returns the latest step in `directory` whose items `item_names` are intact, or 0 if there is no checkpoint.

    Raises:
        InputError: If there are checkpoints, and all of them are corrupt.
    """
    steps = list_steps(directory)
    for step in reversed(steps):
        if is_valid_checkpoint(directory / str(step), item_names):
            return step
        logger.warning("%s: skipping corrupt checkpoint", directory / str(step))
    if steps:
        raise InputError(
            f"every checkpoint is corrupt (steps {steps}); remove them to restart from step 0",
            path=directory,
        )
    return 0


def is_valid_checkpoint(step_directory: Path, item_names: list[str]) -> bool:
    """Returns whether the log item and each of `item_names` are intact.

    Orbax hides uncommitted checkpoints, but a machine crash or an interrupted copy can still truncate files.
    """
    try:
        json.loads((step_directory / "log" / "metadata").read_bytes())
        return all(_has_all_chunks(step_directory.resolve() / name) for name in item_names)
    except FileNotFoundError, json.JSONDecodeError:
        return False
    except ValueError as error:
        if not str(error).startswith(CORRUPTION_STATUS_CODES):
            raise OSError(f"{step_directory}: could not be read: {summarize_error(error)}") from error
        return False


def _has_all_chunks(item_directory: Path) -> bool:
    """Returns whether the item's OCDBT store has every chunk of every Zarr array, each readable to its last byte."""
    json.loads((item_directory / "_METADATA").read_bytes())
    url = item_directory if is_gcs_path(item_directory) else item_directory.as_uri()
    store = tensorstore.KvStore.open({"driver": "ocdbt", "base": f"{url}/"}).result()
    keys = [key.decode() for key in store.list().result()]
    last_byte_reads = [store.read(key, byte_range=slice(-1, None)) for key in keys]
    array_metadata = [json.loads(store.read(key).result().value) for key in keys if key.endswith("/.zarray")]
    chunk_count = sum(map(_count_chunks, array_metadata))
    if not array_metadata or len(keys) != len(array_metadata) + chunk_count:
        return False
    return all(future.result().value for future in last_byte_reads)


def _count_chunks(metadata: dict[str, Any]) -> int:
    sizes = zip(metadata["shape"], metadata["chunks"], strict=True)
    return math.prod(math.ceil(size / chunk_size) for size, chunk_size in sizes)
