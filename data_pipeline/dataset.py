"""The prepared dataset: a TFDS directory of records, another of their views, and a manifest that lists them."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from axolotl_jax.data_pipeline.leakage import is_synthetic_name
from axolotl_jax.data_pipeline.records import PrepareConfig, Record
from axolotl_jax.data_pipeline.store import SplitKeys, check_no_pending_renames
from axolotl_jax.data_pipeline.tfds_directory import RecordSubset, make_tensor_feature, open_split
from axolotl_jax.data_pipeline.view_records import VIEWS_DIRECTORY_NAME, RecordsWithViews
from axolotl_jax.errors import InputError, wrap_read_errors
from axolotl_jax.filesystem import read_versioned_json, write_json
from axolotl_jax.schema import parse_dataclass

FORMAT_VERSION = 3
KIND = "dataset"  # the output type that is stored in the directory
MANIFEST_NAME = "manifest.json"
MISSING_TEXTURE = "missing_texture"
POOR_ROUND_TRIP = "poor_round_trip"
QUALITY_FLAGS = (MISSING_TEXTURE, POOR_ROUND_TRIP)
MIN_RECONSTRUCTION_SCORE = 0.8  # An object with a lower score is flagged `POOR_ROUND_TRIP`.


@dataclass(frozen=True)
class ManifestEntry:
    """One object of a dataset. The field names are keys of `manifest.json`."""

    id: str
    """The record key: a hash of the mesh and of `PrepareConfig.sizes`."""
    file: str
    """The object's path relative to the input directory."""
    split: str
    """`train` or `validation`."""
    flags: tuple[str, ...] = ()
    """The `QUALITY_FLAGS` that apply."""
    stamp: str = ""
    """The stat hash of the file and its `side_files`. They are not read again while it is unchanged."""
    side_files: tuple[str, ...] = ()
    """The materials, textures and buffers that the file references, relative to its directory."""
    round_trip: float | None = None
    """The autoencoder's reconstruction score, from 0 to 1, or None before encoding."""
    category: str = ""
    """The category that `axolotl filter` assigned."""

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> ManifestEntry:
        """Returns the entry with these JSON `fields`, converting lists to tuples."""
        entry = cls(**fields)
        return replace(entry, flags=tuple(entry.flags), side_files=tuple(entry.side_files))

    def replace_reconstruction_score(self, score: float | None) -> ManifestEntry:
        """Returns a copy with `round_trip=score`, and the flag `POOR_ROUND_TRIP` set or cleared accordingly."""
        flags = [flag for flag in self.flags if flag != POOR_ROUND_TRIP]
        if score is not None and score < MIN_RECONSTRUCTION_SCORE:
            flags.append(POOR_ROUND_TRIP)
        return replace(self, round_trip=score, flags=tuple(flags))

    def inherit_annotations(self, previous: ManifestEntry) -> ManifestEntry:
        """Returns a copy with the category and the reconstruction score of `previous`."""
        return replace(self, category=previous.category).replace_reconstruction_score(previous.round_trip)


@dataclass(frozen=True)
class Dataset:
    """A dataset directory and the contents of its manifest."""

    directory: Path
    config: PrepareConfig
    entries: tuple[ManifestEntry, ...]
    skipped: tuple[dict[str, str], ...] = ()
    """The `file` and the `reason` of each input that could not be prepared."""
    dropped: tuple[str, ...] = ()
    """The flags and categories whose objects are excluded from training."""
    format_version: int = FORMAT_VERSION
    """The layout of the shards. In an earlier one, each record embeds its views."""

    @classmethod
    def open(cls, directory: Path) -> Dataset:
        """Returns the dataset in `directory`. Only its manifest is read."""
        check_no_pending_renames(directory)
        manifest_path = directory / MANIFEST_NAME
        if not manifest_path.exists():
            raise InputError(
                f"not a dataset, as it has no {MANIFEST_NAME}; create one with `axolotl prepare`",
                path=directory,
            )
        manifest = read_versioned_json(manifest_path, FORMAT_VERSION)
        with wrap_read_errors(manifest_path, "a dataset manifest"):
            config = parse_dataclass(PrepareConfig, manifest["config"])
            entries = tuple(map(ManifestEntry.from_json, manifest["objects"]))
            skipped = tuple(manifest["skipped"])
            dropped = tuple(manifest.get("dropped", ()))
            return cls(directory, config, entries, skipped, dropped, manifest["format_version"])

    @property
    def splits(self) -> dict[str, list[ManifestEntry]]:
        """The entries of each non-empty split, in record order."""
        split_names = sorted({entry.split for entry in self.entries})
        return {name: [entry for entry in self.entries if entry.split == name] for name in split_names}

    @property
    def split_keys(self) -> SplitKeys:
        """The record keys of each non-empty split, in record order."""
        return {split: [entry.id for entry in entries] for split, entries in self.splits.items()}

    @property
    def retained_entries(self) -> list[ManifestEntry]:
        """The entries that have no flag or category in `dropped`."""
        dropped = set(self.dropped)
        return [entry for entry in self.entries if dropped.isdisjoint((*entry.flags, entry.category))]

    def list_usable_entries(self, split: str) -> list[ManifestEntry]:
        """Returns the retained entries of `split`, without the synthetic meshes that 0.1.0 could hold out."""
        return [
            entry
            for entry in self.retained_entries
            if entry.split == split and (split == "train" or not is_synthetic_name(entry.file))
        ]

    def open_records(self, split: str) -> Sequence[Record]:
        """Returns random access to every record of `split`. Nothing is written, whatever the `format_version`."""
        with wrap_read_errors(self.directory, "a dataset"):
            if split not in self.splits:
                raise InputError(f"the dataset has no objects in its '{split}' split")
            records = open_split(self.directory, split)
            if self.format_version < FORMAT_VERSION:
                return RecordsWithViews(records, None)
            return RecordsWithViews(records, open_split(self.directory / VIEWS_DIRECTORY_NAME, split))

    def select_retained(self, split: str) -> tuple[list[ManifestEntry], Sequence[Any]]:
        """Returns `(entries, records)` for the objects of `split` that are not dropped."""
        records = self.open_records(split)
        entries = self.list_usable_entries(split)
        if not entries:
            raise InputError(
                f"every object of its '{split}' split is dropped ({', '.join(self.dropped)}); see `axolotl filter`",
                path=self.directory,
            )
        index_by_key = {key: index for index, key in enumerate(self.split_keys[split])}
        return entries, RecordSubset(records, [index_by_key[entry.id] for entry in entries])

    def write_manifest(self) -> None:
        """Writes `manifest.json` to `directory`."""
        manifest = {
            "format_version": max(self.format_version, 2),  # Format 1 differs from 2 only in lacking `dropped`.
            "config": asdict(self.config),
            "dropped": self.dropped,
            "objects": list(map(vars, self.entries)),
            "skipped": self.skipped,
        }
        write_json(self.directory / MANIFEST_NAME, manifest)


def compute_fingerprint(entries: Iterable[ManifestEntry]) -> str:
    """Returns a SHA-256 hash of the ids, splits and order of `entries`."""
    return hashlib.sha256("".join(entry.id + entry.split for entry in entries).encode()).hexdigest()


def make_record_features(config: PrepareConfig) -> tfds.features.FeaturesDict:
    """Returns the TFDS features of a record with the sizes in `config`."""
    return tfds.features.FeaturesDict(
        {
            "id": tfds.features.Text(),
            # Position and outward normal.
            "surface": make_tensor_feature((config.surface_points, 6), np.float16),
            # The surface offset: the distance by which `surface` lies outside the mesh.
            "skin": tfds.features.Scalar(np.float32),
            # Position and signed distance, which is positive inside.
            "queries": make_tensor_feature((config.queries, 4), np.float16),
            "intrinsics": make_tensor_feature((None, 4), np.float32),
            "poses": make_tensor_feature((None, 4, 4), np.float32),
        }
    )
