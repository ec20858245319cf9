"""The cache of the latents that the flow model trains on, stored in the dataset with the autoencoder that made them.

Storing the autoencoder there guarantees that a trained model is exported with the decoder of its own latents.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from axolotl_jax.data_pipeline.augmentation import PlacementConfig
from axolotl_jax.data_pipeline.dataset import Dataset, ManifestEntry, compute_fingerprint
from axolotl_jax.data_pipeline.staging import compute_cache_key
from axolotl_jax.data_pipeline.store import SplitKeys, check_no_pending_renames
from axolotl_jax.data_pipeline.tfds_directory import RecordSubset, open_split
from axolotl_jax.errors import InputError, wrap_read_errors
from axolotl_jax.filesystem import read_versioned_json, write_json

LATENTS_FORMAT_VERSION = 2
LATENTS_KIND = "cache of latents"  # the output type that is stored in the directory
LATENTS_DIRECTORY_NAME = "latents"
LATENTS_METADATA_NAME = "latents.json"


@dataclass(frozen=True)
class LatentCache:
    """The latents of one dataset under one autoencoder."""

    dataset: Dataset
    encoder_fingerprint: str
    stored_keys: SplitKeys
    """The keys of the latent records on disk."""

    @classmethod
    def open_if_exists(cls, dataset: Dataset) -> LatentCache | None:
        """Returns the cache of `dataset`, which may be stale, or None if it has none."""
        directory = dataset.directory / LATENTS_DIRECTORY_NAME
        check_no_pending_renames(directory)
        metadata_path = directory / LATENTS_METADATA_NAME
        if not metadata_path.exists():
            return None
        metadata = read_versioned_json(metadata_path, LATENTS_FORMAT_VERSION)
        with wrap_read_errors(metadata_path, "latent cache metadata"):
            if metadata["format_version"] == 1:
                return upgrade_latents_format_1(dataset, metadata)
            return cls(dataset, metadata["encoder"], metadata["keys"])

    @classmethod
    def open(cls, dataset: Dataset) -> LatentCache:
        """Returns the cache of `dataset`, or raises `InputError` if it is missing or lacks an object."""
        cache = cls.open_if_exists(dataset)
        remedy = "run `axolotl encode` on it, with the autoencoder to train with"
        if not cache:
            raise InputError(f"the dataset has no latents; {remedy}", path=dataset.directory)
        for split, keys in cache.expected_keys.items():
            if not set(cache.stored_keys.get(split, ())).issuperset(keys):
                raise InputError(f"the dataset changed after it was encoded; {remedy}", path=dataset.directory)
        return cache

    @property
    def directory(self) -> Path:
        """The TFDS directory of the latents."""
        return self.dataset.directory / LATENTS_DIRECTORY_NAME

    @property
    def autoencoder_directory(self) -> Path:
        """The model directory of the autoencoder that made the latents."""
        return self.directory / "autoencoder"

    @property
    def expected_keys(self) -> SplitKeys:
        """The keys that an up-to-date cache contains."""
        return {split: list(map(self.compute_key, entries)) for split, entries in self.dataset.splits.items()}

    def compute_key(self, entry: ManifestEntry) -> str:
        """Returns the key of the latent record of `entry`."""
        placement_values = self.dataset.config.placements.cache_key_values
        return compute_cache_key(entry.id, self.encoder_fingerprint, *placement_values)

    def open_records(self, split: str, entries: Sequence[ManifestEntry]) -> Sequence[Any]:
        """Returns random access to the latent records of `entries`, which must belong to `split`."""
        index_by_key = {key: index for index, key in enumerate(self.stored_keys[split])}
        with wrap_read_errors(self.directory, "cached latents"):
            records = open_split(self.directory, split)
            return RecordSubset(records, [index_by_key[self.compute_key(entry)] for entry in entries])

    def write_metadata(self, directory: Path, ordered_keys: SplitKeys) -> None:
        """Writes `latents.json` to `directory`, for records in the order of `ordered_keys`."""
        metadata = {"format_version": LATENTS_FORMAT_VERSION, "encoder": self.encoder_fingerprint, "keys": ordered_keys}
        write_json(directory / LATENTS_METADATA_NAME, metadata)


def upgrade_latents_format_1(dataset: Dataset, metadata: dict[str, Any]) -> LatentCache:
    """Returns the cache that `metadata` of format 1 describes.

    That format has no keys. Its records are in the order that the dataset had when it was encoded, so they are usable
    only if neither the objects nor the placements have changed.
    """
    cache = LatentCache(dataset, metadata["encoder"], {})
    has_same_objects = metadata["dataset"] == compute_fingerprint(dataset.entries)
    has_same_placements = PlacementConfig(**metadata["placements"]) == dataset.config.placements
    return replace(cache, stored_keys=cache.expected_keys) if has_same_objects and has_same_placements else cache
