"""The Grain data loader, and the samplers of the autoencoder stage and the flow stage.

Sample n of a run depends only on the seed and n. The step therefore determines the loader's position, and a run
resumes in the same order on any number of hosts and workers.
"""

import itertools
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import grain
import jax
import numpy as np
from jaxtyping import Float

from axolotl_jax.arrays import Array
from axolotl_jax.data_pipeline.augmentation import (
    PlacementConfig,
    sample_placement,
    transform_queries,
    transform_surface,
    unpack_frame,
)
from axolotl_jax.data_pipeline.augmented_object import AugmentedObject
from axolotl_jax.data_pipeline.dataset import Dataset
from axolotl_jax.data_pipeline.regimes import RegimeConfig, sample_observation
from axolotl_jax.data_pipeline.workers import (
    WORKER_ENVIRONMENT,
    override_environment,
    retain_freed_memory,
    start_parent_watchdog,
)
from axolotl_jax.models.config import ConditionerConfig
from axolotl_jax.models.inputs import Conditions, to_conditions
from axolotl_jax.models.vae import Posterior
from axolotl_jax.plugins import CUSTOM_REGIMES


class FieldSample(NamedTuple):
    """A training sample of the autoencoder. `signed_distances` are those of `queries`, and positive inside."""

    surface: Float[Array, "*batch points 6"]
    queries: Float[Array, "*batch queries 3"]
    signed_distances: Float[Array, "*batch queries"]


class FlowSample(NamedTuple):
    """A training sample of the flow model.

    Its target is either a cached `posterior`, or a `surface` that the train step encodes. `queries` and
    `signed_distances` are set only for the loss on the decoded field.
    """

    posterior: Posterior | None
    conditions: Conditions
    queries: Float[Array, "*batch queries 3"] | None = None
    signed_distances: Float[Array, "*batch queries"] | None = None
    surface: Float[Array, "*batch points 6"] | None = None


class TrainingExample(NamedTuple):
    """A sample with its ground truth, for validation and for `axolotl preview`."""

    name: str
    regime: str
    surface_points: Float[np.ndarray, "points 3"]
    """Points on the outer surface of the mesh."""
    encoder_input: Float[np.ndarray, "points 6"]
    """The positions and normals that the autoencoder reads, which lie one surface offset farther out."""
    conditions: Conditions | None


@dataclass(frozen=True)
class FieldSampler:
    """Samples the training data of the autoencoder."""

    records: Sequence[Any]
    placement_config: PlacementConfig
    point_count: int
    query_count: int

    def __call__(self, index: int, rng: np.random.Generator) -> FieldSample:
        """Returns random surface points and SDF queries of the record at `index`, in a random placement."""
        record = self.records[index]
        surface = rng.choice(record["surface"], self.point_count, replace=False).astype(np.float32)
        queries = rng.choice(record["queries"], self.query_count)
        frame = sample_placement(rng, surface[:, :3], record["skin"], self.placement_config)
        return FieldSample(transform_surface(surface, frame), *transform_queries(queries, frame))


@dataclass(frozen=True)
class FlowSampler:
    """Samples the training data of the flow model.

    If `latent_records` is None, the target of a sample is `point_count` surface points in a new random placement.
    """

    records: Sequence[Any]
    latent_records: Sequence[Any] | None
    regime_config: RegimeConfig
    conditioner_config: ConditionerConfig
    query_count: int = 0
    placement_config: PlacementConfig = PlacementConfig()
    point_count: int = 0

    def __call__(self, index: int, rng: np.random.Generator) -> FlowSample:
        """Returns one placement of the record at `index`, with the conditions of a random observation."""
        record = self.records[index]
        if self.latent_records is None:
            posterior = None
            points = rng.choice(record["surface"], self.point_count, replace=False).astype(np.float32)
            frame = sample_placement(rng, points[:, :3], record["skin"], self.placement_config)
            surface = transform_surface(points, frame)
        else:
            latents = self.latent_records[index]
            placement_index = rng.integers(len(latents["placements"]))
            posterior = Posterior(latents["mean"][placement_index], latents["log_variance"][placement_index])
            frame = unpack_frame(latents["placements"][placement_index])
            surface = None
        # These kernels are small, and the accelerators are busy with the train step.
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            augmented = AugmentedObject.from_record(record, frame)
            observation = sample_observation(rng, augmented, self.conditioner_config.views, self.regime_config)
            conditions = to_conditions(observation, self.conditioner_config, pad_views=True)
        if not self.query_count:
            return FlowSample(posterior, conditions, surface=surface)
        queries = rng.choice(augmented.record["queries"], self.query_count)
        return FlowSample(posterior, conditions, *transform_queries(queries, frame), surface)


def make_sample_dataset(
    sampler: Callable[[int, np.random.Generator], Any], object_count: int, seed: int
) -> grain.MapDataset:
    """Returns an endless dataset of the results of `sampler`. Each epoch visits the objects in a new order."""
    return grain.MapDataset.range(object_count).shuffle(seed).repeat().random_map(sampler, seed=seed)


@contextmanager
def create_data_loader(
    sampler: Callable[[int, np.random.Generator], Any],
    object_count: int,
    batch_size: int,
    batch_indices: Sequence[int],
    steps: range,
    seed: int,
    worker_count: int,
) -> Iterator[Iterator[Any]]:
    """Yields an iterator over this host's part of the batch of each step.

    Args:
        sampler: Returns a sample, given an object index and a random generator.
        object_count: The number of objects. Each epoch visits them in a new order.
        batch_size: The global batch size.
        batch_indices: The indices within the global batch that this host loads.
        steps: The training steps to load.
        seed: Seeds the shuffling and `sampler`.
        worker_count: The number of worker processes, or 0 to load in this process.
    """
    samples = make_sample_dataset(sampler, object_count, seed)
    local_indices = grain.MapDataset.range(len(steps) * len(batch_indices))
    global_indices = local_indices.map(partial(_to_global_index, batch_size, batch_indices, steps))
    with prefetch_batches(global_indices.map(samples.__getitem__).batch(len(batch_indices)), worker_count) as iterator:
        yield iterator


@contextmanager
def prefetch_batches(batches: grain.MapDataset, worker_count: int) -> Iterator[Iterator[Any]]:
    """Yields an iterator over `batches`, which `worker_count` processes compute ahead, or one thread if it is 0."""
    dataset = batches.to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=4))
    if worker_count:
        initialize_fn = partial(_initialize_worker, CUSTOM_REGIMES.implementations)
        dataset = dataset.mp_prefetch(grain.MultiprocessingOptions(num_workers=worker_count), initialize_fn)
    # Workers inherit the environment when they start. This process has already initialized its JAX backend.
    with override_environment(WORKER_ENVIRONMENT if worker_count else {}), closing(iter(dataset)) as iterator:
        yield iterator


def sample_training_examples(
    dataset: Dataset,
    regime_config: RegimeConfig,
    conditioner_config: ConditionerConfig,
    example_count: int,
    seed: int,
    split: str = "train",
) -> list[TrainingExample]:
    """Returns `example_count` examples from `split` of `dataset`, sampled by the functions that `FlowSampler` uses.

    The regimes with a nonzero weight in `regime_config` are used round-robin, so that a few examples cover them all.
    """
    rng = np.random.default_rng(seed)
    entries, records = dataset.select_retained(split)
    regimes = itertools.cycle(name for name, weight in regime_config.weights.items() if weight)
    indices = np.resize(rng.permutation(len(entries)), example_count).tolist()
    examples = []
    for index, regime in zip(indices, regimes, strict=False):
        record = records[index]
        frame = sample_placement(rng, record["surface"][:, :3], record["skin"], dataset.config.placements)
        augmented = AugmentedObject.from_record(record, frame)
        observation = sample_observation(rng, augmented, conditioner_config.views, regime_config, regime)
        conditions = to_conditions(observation, conditioner_config, pad_views=True)
        encoder_input = transform_surface(record["surface"], frame)
        examples.append(TrainingExample(entries[index].file, regime, augmented.points, encoder_input, conditions))
    return examples


def _to_global_index(batch_size: int, batch_indices: Sequence[int], steps: range, local_index: int) -> int:
    """Returns the index within the whole run of the sample that this host loads at `local_index`."""
    step_index, position = divmod(local_index, len(batch_indices))
    return steps[step_index] * batch_size + batch_indices[position]


def _initialize_worker(custom_regimes: dict[str, Any], *_: int) -> None:
    CUSTOM_REGIMES.implementations.update(custom_regimes)
    retain_freed_memory()
    # A scheduler sends SIGTERM to every process of a job, but training needs batches until it has saved a checkpoint.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    start_parent_watchdog()
