"""Prepares one object, from its files to a staged record. Every executor calls `prepare_object`."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from axolotl_jax.data_pipeline.dataset import MISSING_TEXTURE, ManifestEntry, make_record_features
from axolotl_jax.data_pipeline.leakage import compute_split_hash, is_synthetic_name
from axolotl_jax.data_pipeline.prerendered import MESH_FILE_NAME, PrerenderedObject
from axolotl_jax.data_pipeline.records import PrepareConfig, make_record
from axolotl_jax.data_pipeline.sources import MeshSource
from axolotl_jax.data_pipeline.staging import StagingArea, compute_cache_key
from axolotl_jax.data_pipeline.view_records import serialize_with_views
from axolotl_jax.data_pipeline.workers import ResourceLimitError, ResourceLimits, run_in_subprocess
from axolotl_jax.errors import InputError, wrap_read_errors
from axolotl_jax.filesystem import write_file_atomically
from axolotl_jax.io.mesh_reader import read_mesh
from axolotl_jax.io.nerfstudio import TRANSFORMS_FILE_NAME
from axolotl_jax.io.path_resolution import AssetResolver
from axolotl_jax.mesh.textured_mesh import TexturedMesh

FINISHED_KEYS_FILE_NAME = "finished.npy"


class PrepareTask(NamedTuple):
    """One object to prepare."""

    source: MeshSource
    result_key: str
    """The key of the staged result. It depends on the file's stat hash at the start of the run."""


class PrepareFailure(NamedTuple):
    """The reason why an object has no record. It is staged as a JSON list, so the field order is fixed."""

    reason: str
    exceeded_limit: bool = False


type PrepareResult = ManifestEntry | PrepareFailure


@dataclass(frozen=True)
class PrepareJob:
    """The state that all tasks of a run share."""

    staging: StagingArea
    config: PrepareConfig
    limits: ResourceLimits | None

    @property
    def serialized_limits(self) -> str:
        """The stored form of `limits`. A staged failure is reused only by a run with the same string."""
        if self.limits is None:
            return "None"
        return f"Limits(seconds={self.limits.timeout_seconds!r}, gigabytes={self.limits.max_memory_gb!r})"

    def write_finished_keys(self, finished_keys: Iterable[str]) -> None:
        """Publishes `finished_keys` as a sorted array, which workers memory-map and binary-search."""
        with write_file_atomically(self.staging.directory / FINISHED_KEYS_FILE_NAME) as temporary_path:
            np.save(temporary_path, np.array(sorted(finished_keys), "S32"))

    def has_record(self, key: str) -> bool:
        """Returns whether the record `key` was finished before this run, or has been staged since."""
        finished_keys = np.load(self.staging.directory / FINISHED_KEYS_FILE_NAME, mmap_mode="r")
        index = np.searchsorted(finished_keys, key.encode())
        if index < len(finished_keys) and finished_keys[index] == key.encode():
            return True
        return self.staging.get_record_path(key).exists()

    def compute_stat_hash(self, source: MeshSource, asset_names: Iterable[str] = ()) -> str:
        """Returns `ManifestEntry.stamp`: a hash of the config, and of the file status of `source` and its assets."""
        return compute_cache_key(source.compute_stat_hash(asset_names), self.config.sizes, self.config.validation_share)

    def make_task(self, source: MeshSource) -> PrepareTask:
        """Returns the task that prepares `source`."""
        return PrepareTask(source, compute_cache_key(source.name, self.compute_stat_hash(source)))

    def read_result(self, task: PrepareTask) -> PrepareResult | None:
        """Returns the result that this run or an interrupted one staged for `task`, or None if there is none."""
        metadata = self.staging.read_metadata(task.result_key) or {}
        if "entry" in metadata:
            return ManifestEntry.from_json(metadata["entry"])
        if metadata.get("limits") == self.serialized_limits:
            return PrepareFailure(*metadata["failure"])
        return None


def prepare_object(job: PrepareJob, task: PrepareTask) -> None:
    """Stages the record of `task` and its result, which `job.read_result` returns.

    Only an invalid input or an exceeded limit is recorded as a failure. Any other exception ends the run.
    """
    metadata: dict[str, Any]
    try:
        entry = run_in_subprocess(job.limits, _stage_record, job, task.source)
        metadata = {"entry": vars(entry)}
    except (InputError, MemoryError) as error:
        failure = PrepareFailure(str(error) or "out of memory", isinstance(error, ResourceLimitError | MemoryError))
        metadata = {"failure": failure, "limits": job.serialized_limits}
    except Exception as error:
        error.add_note(f"This occurred while preparing {task.source.name}.")
        raise
    job.staging.write_metadata(task.result_key, metadata)


def _stage_record(job: PrepareJob, source: MeshSource) -> ManifestEntry:
    """Reads `source`, stages its record unless that exists, and returns its manifest entry."""
    config = job.config
    prerendered = None
    flags: tuple[str, ...] = ()
    asset_names: list[str] = []
    prerendered_paths: list[Path] = []
    with source.open() as path:
        if source.is_prerendered:
            prerendered = PrerenderedObject.from_directory(path, config.views, config.image_size)
            mesh = prerendered.mesh
            prerendered_paths = [path / MESH_FILE_NAME, path / TRANSFORMS_FILE_NAME, *prerendered.image_paths]
        else:
            resolver = AssetResolver(path)
            mesh = read_mesh(path, resolver)
            if resolver.missing_names:
                flags = (MISSING_TEXTURE,)
            if not source.member:
                asset_names = sorted(asset.relative_to(path.parent).as_posix() for asset in resolver.resolved_paths)

        is_held_out = compute_split_hash(mesh) < config.validation_share and not is_synthetic_name(source.name)
        split = "validation" if is_held_out else "train"
        key = _compute_record_key(mesh, config, prerendered_paths)
        if not job.has_record(key):
            record = make_record(np.random.default_rng(int(key, 16)), mesh, config, prerendered)
            job.staging.write_record(key, serialize_with_views(make_record_features(config), {"id": key, **record}))
    stat_hash = job.compute_stat_hash(source, asset_names)
    return ManifestEntry(key, source.name, split, flags, stat_hash, tuple(asset_names))


def _compute_record_key(mesh: TexturedMesh, config: PrepareConfig, prerendered_paths: Iterable[Path]) -> str:
    """Returns a hash of all that a record depends on. Changing it makes every stored record stale."""
    digest = hashlib.sha256()
    for array in (mesh.triangles, mesh.colors, mesh.uvs, mesh.texture_indices, *mesh.textures):
        digest.update(array.tobytes())
    digest.update(repr(config.sizes).encode())
    for path in prerendered_paths:
        with wrap_read_errors(path, "a file"):
            content = path.read_bytes()
        digest.update(content)
    return digest.hexdigest()[:32]
