"""Checks of a run's config against its parameters and its machine. They run before anything is compiled."""

import logging
import shutil
from collections.abc import Iterable
from pathlib import Path

import jax
from flax.traverse_util import flatten_dict
from jax.sharding import Mesh

from axolotl_jax.arrays import PyTree, count_elements
from axolotl_jax.errors import InputError, require_extra
from axolotl_jax.parameter_roles import list_matching_patterns
from axolotl_jax.plugins import CUSTOM_REGIMES, LOSS_TERMS
from axolotl_jax.sharding import get_local_batch_indices
from axolotl_jax.training.config import TrainConfig
from axolotl_jax.training.state import get_trainable_params
from axolotl_jax.training.step import count_batch_bytes

SHARED_MEMORY_DIRECTORY = Path("/dev/shm")
# The batches that one Grain worker holds in shared memory: those in its queue, and the one that it is writing.
SHARED_BATCHES_PER_WORKER = 4

logger = logging.getLogger(__name__)


def check_extensions(config: TrainConfig) -> None:
    """Raises `InputError` if `config` names a plugin that is not registered, or needs an extra that is missing."""
    for name in config.loss_terms:
        LOSS_TERMS.get_implementation(name)
    for name in config.regimes.custom:
        CUSTOM_REGIMES.get_implementation(name)
    if config.wandb_project:
        with require_extra("wandb"):
            import wandb  # noqa: F401


def check_shared_memory(config: TrainConfig, mesh: Mesh) -> None:
    """Raises `InputError` if the loader's workers would run out of shared memory, which kills them with SIGBUS."""
    if not config.loader_workers or not SHARED_MEMORY_DIRECTORY.is_dir():  # macOS has no such file system.
        return
    local_fraction = len(get_local_batch_indices(config.batch_size, mesh)) / config.batch_size
    required_bytes = count_batch_bytes(config) * local_fraction * SHARED_BATCHES_PER_WORKER * config.loader_workers
    free_bytes = shutil.disk_usage(SHARED_MEMORY_DIRECTORY).free
    if required_bytes > free_bytes:
        raise InputError(
            f"loader_workers={config.loader_workers} needs {required_bytes / 1e6:,.0f} MB of shared memory, and "
            f"{free_bytes / 1e6:,.0f} MB is free; raise Docker's --shm-size, or lower loader_workers (0 needs none)",
            path=SHARED_MEMORY_DIRECTORY,
        )


def check_param_patterns(config: TrainConfig, params: PyTree) -> None:
    """Logs how many of `params` each pattern of `config` matches, and raises `InputError` if one matches none."""
    trainable_params = get_trainable_params(config, params)
    _report_matches("frozen_params", config.frozen_params, params, "parameter")
    if not trainable_params:
        raise InputError(f"frozen_params={config.frozen_params} leaves no parameter to train")
    multipliers = config.optimiser.rate_multipliers
    _report_matches("optimiser.rate_multipliers", multipliers, trainable_params, "trainable parameter")


def _report_matches(field_name: str, patterns: Iterable[str], params: PyTree, description: str) -> None:
    flat_params = flatten_dict(params)
    for pattern in patterns:
        leaves = [leaf for path, leaf in flat_params.items() if list_matching_patterns(path, [pattern])]
        if not leaves:
            module_paths = sorted({"/".join(path[:2]) for path in flat_params})
            raise InputError(
                f"{field_name}: {pattern!r} matches no {description}; the paths start with {', '.join(module_paths)}"
            )
        if jax.process_index() == 0:
            counts = f"{count_elements(leaves):,} of {count_elements(params):,} {description}s"
            logger.info("%s: %r matches %s, in %d arrays", field_name, pattern, counts, len(leaves))
