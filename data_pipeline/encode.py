"""Fills the latent cache, and encodes no cached object again.

Three stages overlap: worker processes sample the inputs of later batches, the devices encode one batch, and the main
process writes the batch before it.
"""

from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import grain
import jax
import numpy as np
import tensorflow_datasets as tfds
from jaxtyping import Float
from tqdm import tqdm

from axolotl_jax.arrays import PyTree, tile_rows
from axolotl_jax.data_pipeline.augmentation import PlacementConfig, pack_frame, sample_placement, transform_surface
from axolotl_jax.data_pipeline.dataset import Dataset, ManifestEntry
from axolotl_jax.data_pipeline.latent_cache import LATENTS_DIRECTORY_NAME, LATENTS_KIND, LatentCache
from axolotl_jax.data_pipeline.loader import prefetch_batches
from axolotl_jax.data_pipeline.reconstruction_score import Probes, compute_reconstruction_score, sample_probes
from axolotl_jax.data_pipeline.records import Record
from axolotl_jax.data_pipeline.staging import StagingArea
from axolotl_jax.data_pipeline.store import RecordStore, SplitKeys, apply_pending_renames
from axolotl_jax.data_pipeline.tfds_directory import RecordSubset, make_tensor_feature, serialize_record
from axolotl_jax.distributed import run_on_primary_host, wait_for_all_hosts
from axolotl_jax.errors import InputError
from axolotl_jax.geometry.platform_dispatch import CPU_CORE_COUNT
from axolotl_jax.locks import exclude_readers, lock_directory
from axolotl_jax.models.networks import Networks
from axolotl_jax.models.vae import Posterior, ShapeVae
from axolotl_jax.sharding import DATA, make_batch_sharding, make_device_mesh, make_replicated_sharding
from axolotl_jax.weights.model_directory import Weights, write_model_files

ACCELERATOR_BATCH_SIZE = 8
# With fewer objects, a worker process does not repay its start-up time.
MIN_OBJECTS_PER_WORKER = 256
# The limit on the default worker count.
MAX_WORKERS_PER_DEVICE = 8


@dataclass(frozen=True)
class EncodeOptions:
    """The settings of `encode_dataset`. They change its results only by rounding."""

    batch_size: int | None = None
    """The number of objects per device. None selects 1 on a CPU, and otherwise `ACCELERATOR_BATCH_SIZE`."""
    max_worker_count: int | None = None
    """The maximum number of processes that read records and sample inputs. None selects one per core."""


def encode_dataset(dataset_directory: Path, model: Weights, allow_replace: bool, options: EncodeOptions) -> int:
    """Caches the posterior of every placement of every object, and records its reconstruction score in the manifest.

    Args:
        dataset_directory: The dataset. In a cluster, the objects are assigned round-robin to the processes, which
            must all share this directory.
        model: The weights whose autoencoder is used.
        allow_replace: Whether to replace the latents of another autoencoder, instead of raising `InputError`.
        options: The batch size and the worker count.

    Returns:
        The number of objects that were not cached yet.
    """
    with ExitStack() as exit_stack:
        run_on_primary_host(lambda: exit_stack.enter_context(lock_directory(dataset_directory)))
        dataset = Dataset.open(dataset_directory)
        autoencoder = model.extract_autoencoder()
        check_surface_points(dataset, model.config.vae.input_points)
        run_on_primary_host(lambda: apply_pending_renames(dataset_directory / LATENTS_DIRECTORY_NAME, LATENTS_KIND))
        existing_cache = LatentCache.open_if_exists(dataset)
        cache = LatentCache(dataset, autoencoder.compute_autoencoder_fingerprint(), {})
        if existing_cache and existing_cache.encoder_fingerprint != cache.encoder_fingerprint and not allow_replace:
            raise InputError(
                "has the latents of another autoencoder, which a run on them needs in order to resume; "
                "encode a copy of the dataset, or set `allow_replace` to discard them",
                path=dataset_directory,
            )
        if existing_cache and _to_key_sets(existing_cache.stored_keys) != _to_key_sets(cache.expected_keys):
            run_on_primary_host(lambda: exit_stack.enter_context(exclude_readers(dataset_directory)))
        store = RecordStore(cache.directory, LATENTS_KIND, existing_cache.stored_keys if existing_cache else {})
        finished_keys = store.list_keys()
        pending_indices = {
            split: [index for index, key in enumerate(keys) if key not in finished_keys]
            for split, keys in cache.expected_keys.items()
        }
        wait_for_all_hosts()
        for split, indices in pending_indices.items():
            local_indices = indices[jax.process_index() :: jax.process_count()]
            _stage_latents(store.staging, cache, autoencoder, split, local_indices, options)
        wait_for_all_hosts()
        run_on_primary_host(lambda: _commit_latents(store, cache, autoencoder))
    return sum(map(len, pending_indices.values()))


def check_surface_points(dataset: Dataset, min_point_count: int) -> None:
    """Raises `InputError` if the records of `dataset` have fewer than `min_point_count` surface points."""
    if dataset.config.surface_points < min_point_count:
        raise InputError(
            f"has {dataset.config.surface_points} surface points per object, but the autoencoder "
            f"requires at least {min_point_count}; prepare the dataset with the model's config",
            path=dataset.directory,
        )


def _to_key_sets(split_keys: SplitKeys) -> dict[str, set[str]]:
    return {split: set(keys) for split, keys in split_keys.items()}


def _stage_latents(
    staging: StagingArea,
    cache: LatentCache,
    autoencoder: Weights,
    split: str,
    indices: list[int],
    options: EncodeOptions,
) -> None:
    """Encodes the records of `split` at `indices`, and writes their latents and scores to `staging`."""
    if not indices:
        return
    dataset = cache.dataset
    features = _make_latent_features(cache, autoencoder)
    entries = dataset.splits[split]
    records = RecordSubset(dataset.open_records(split), indices)
    progress_bar = tqdm(indices, f"Encoding {split}", unit="object", disable=jax.process_index() > 0)
    with closing(_encode_records(records, dataset.config.placements, autoencoder, options)) as encoded:
        for index, (latent_record, score) in zip(progress_bar, encoded, strict=True):
            if not all(np.isfinite(array).all() for array in latent_record.values()):
                raise InputError(f"{entries[index].file}: the autoencoder produced NaN or infinite latents")
            key = cache.compute_key(entries[index])
            staging.write_metadata(key, score)
            staging.write_record(key, serialize_record(features, latent_record))


def _commit_latents(store: RecordStore, cache: LatentCache, autoencoder: Weights) -> None:
    """Writes the staged scores to the dataset's manifest, and the staged latents to shards."""

    def add_score(entry: ManifestEntry) -> ManifestEntry:
        score = store.staging.read_metadata(cache.compute_key(entry))
        return entry if score is None else entry.replace_reconstruction_score(score)

    def write_metadata(directory: Path, ordered_keys: SplitKeys) -> None:
        write_model_files(directory / "autoencoder", autoencoder)
        cache.write_metadata(directory, ordered_keys)

    replace(cache.dataset, entries=tuple(map(add_score, cache.dataset.entries))).write_manifest()
    store.commit_records(
        "axolotl_latents", _make_latent_features(cache, autoencoder), cache.expected_keys, write_metadata
    )


def _make_latent_features(cache: LatentCache, autoencoder: Weights) -> tfds.features.FeaturesDict:
    placement_count = cache.dataset.config.placements.count
    vae_config = autoencoder.config.vae
    tokens = make_tensor_feature((placement_count, vae_config.tokens, vae_config.channels), np.float16)
    placements = make_tensor_feature((placement_count, 13), np.float32)  # See `pack_frame`.
    return tfds.features.FeaturesDict({"placements": placements, "mean": tokens, "log_variance": tokens})


def _encode_records(
    records: Sequence[Any], config: PlacementConfig, autoencoder: Weights, options: EncodeOptions
) -> Generator[tuple[Record, float]]:
    """Yields `(latent_record, reconstruction_score)` for each of `records`, using every local device."""
    mesh = make_device_mesh(devices=jax.local_devices())
    vae = Networks.from_config(autoencoder.config).vae
    params = jax.device_put(autoencoder.to_inference_params()["vae"], make_replicated_sharding(mesh))
    batch_spec = jax.P(DATA)
    encode_batch = jax.jit(
        jax.shard_map(
            partial(_encode_objects, vae),
            mesh=mesh,
            in_specs=(jax.P(), batch_spec, batch_spec),
            out_specs=batch_spec,
            check_vma=False,
        )
    )
    device_batch_size = options.batch_size or (1 if jax.default_backend() == "cpu" else ACCELERATOR_BATCH_SIZE)
    batch_size = mesh.size * min(device_batch_size, -(-len(records) // mesh.size))

    def start_encoding(batch: tuple[np.ndarray, np.ndarray, Probes]) -> tuple[np.ndarray, np.ndarray, Any]:
        placements, surfaces, probes = batch
        arrays = [surfaces, probes.points]
        if len(surfaces) < batch_size:
            arrays = [tile_rows(array, batch_size) for array in arrays]
        outputs = encode_batch(params, *jax.device_put(arrays, make_batch_sharding(mesh)))
        return placements, probes.is_inside, jax.copy_to_host_async(outputs)

    inputs = grain.MapDataset.source(records).map(partial(_sample_encoder_inputs, config, vae.config.input_points))
    max_worker_count = options.max_worker_count
    if max_worker_count is None:
        max_worker_count = min(CPU_CORE_COUNT, MAX_WORKERS_PER_DEVICE * mesh.size)
    worker_count = min(max_worker_count, len(records) // MIN_OBJECTS_PER_WORKER)
    with prefetch_batches(inputs.batch(batch_size), worker_count) as batches:
        # `pairwise` dispatches the next batch before this one is awaited.
        for (placements, is_inside, outputs), _ in pairwise(chain[Any](map(start_encoding, batches), [None])):
            posterior, field_values = jax.device_get(outputs)
            for index, object_placements in enumerate(placements):
                latent_record = {
                    "placements": object_placements,
                    "mean": posterior.mean[index],
                    "log_variance": posterior.log_variance[index],
                }
                yield latent_record, compute_reconstruction_score(field_values[index], is_inside[index])


def _sample_encoder_inputs(
    config: PlacementConfig, point_count: int, record: Record
) -> tuple[Float[np.ndarray, "placements 13"], Float[np.ndarray, "placements points 6"], Probes]:
    """Returns the packed placements of `record`, `point_count` surface samples in each, and probes in the first."""
    rng = np.random.default_rng(int(record["id"], 16))
    surface = record["surface"].astype(np.float32)
    frames = [sample_placement(rng, surface[:, :3], record["skin"], config) for _ in range(config.count)]
    surfaces = [transform_surface(rng.choice(surface, point_count, replace=False), frame) for frame in frames]
    probes = sample_probes(rng, record, frames[0])
    return np.stack([pack_frame(frame) for frame in frames]), np.stack(surfaces), probes


def _encode_objects(
    vae: ShapeVae,
    params: PyTree,
    surfaces: Float[jax.Array, "batch placements points 6"],
    probe_points: Float[jax.Array, "batch probes 3"],
) -> tuple[Posterior, Float[jax.Array, "batch probes"]]:
    """Returns the posteriors of all placements, and the decoded field of the first one at `probe_points`."""
    apply_vae: Any = partial(vae.apply, {"params": params})
    posteriors = jax.lax.map(partial(apply_vae, method="encode"), surfaces.swapaxes(0, 1))
    # All objects share the noise, so that a score does not depend on the object's position in its batch.
    noise = jax.random.normal(jax.random.key(0), (1, *posteriors.mean.shape[2:]))
    latents = Posterior(*(leaf[0] for leaf in posteriors)).reparameterize(noise)
    kv_cache = apply_vae(latents, method="decode")
    field_values = apply_vae(kv_cache, probe_points, method="query_field")
    return Posterior(*(leaf.swapaxes(0, 1).astype(np.float16) for leaf in posteriors)), field_values
