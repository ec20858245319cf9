"""Writes the metadata of TFDS datasets in the ArrayRecord format, and opens them, without TensorFlow."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tensorflow_datasets as tfds
from tensorflow_datasets.core.example_serializer import ExampleSerializer

from axolotl_jax.errors import InputError

TFDS_METADATA_FILE_NAMES = ("dataset_info.json", "features.json")
# TFDS's default template includes the shard count, so every name would change as a dataset grows.
SHARD_NAME_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_INDEX}"


@dataclass(frozen=True)
class RecordSubset(Sequence[Any]):
    """A lazy view of `records` at `indices`."""

    records: Sequence[Any]
    indices: Sequence[int]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> Any:
        return self.records[self.indices[index]]


def write_tfds_metadata(
    directory: Path,
    dataset_name: str,
    features: tfds.features.FeaturesDict,
    shard_sizes: Mapping[str, list[tuple[int, int]]],
) -> dict[str, list[str]]:
    """Writes `dataset_info.json` and `features.json` to `directory`.

    Args:
        directory: An existing directory.
        dataset_name: The TFDS name.
        features: The features of a record.
        shard_sizes: `(record_count, byte_count)` of each shard, by split.

    Returns:
        The file names that the shards must have, by split.
    """
    identity = tfds.core.DatasetIdentity(dataset_name, tfds.core.Version("1.0.0"), str(directory), __name__)
    dataset_info = tfds.core.DatasetInfo(builder=identity, features=features)
    dataset_info.set_file_format("array_record")
    split_infos = []
    for split, sizes in shard_sizes.items():
        record_counts, byte_counts = zip(*sizes, strict=True)
        template = tfds.core.ShardedFileTemplate(directory, SHARD_NAME_TEMPLATE, dataset_name, split, "array_record")
        split_infos.append(
            tfds.core.SplitInfo(split, list(record_counts), sum(byte_counts), filename_template=template)
        )
    dataset_info.set_splits(tfds.core.SplitDict(split_infos))
    dataset_info.write_to_directory(directory)
    return {split_info.name: [path.name for path in split_info.filepaths] for split_info in split_infos}


def list_shard_files(directory: Path, split: str) -> list[tuple[Path, int]]:
    """Returns `(path, record_count)` for each shard of `split`, according to the metadata in `directory`."""
    split_info = tfds.builder_from_directory(str(directory.resolve())).info.splits[split]
    return [
        (directory / path.name, record_count)
        for path, record_count in zip(split_info.filepaths, split_info.shard_lengths, strict=True)
    ]


def open_split(directory: Path, split: str, raw: bool = False) -> Sequence[Any]:
    """Returns random access to the records of `split`, as dictionaries or, if `raw`, as serialized bytes."""
    method = tfds.decode.DeserializeMethod.RAW_BYTES if raw else tfds.decode.DeserializeMethod.DESERIALIZE_AND_DECODE
    builder = tfds.builder_from_directory(str(directory.resolve()))
    # Check the size now, because shards are opened lazily and the reader's errors do not name the file.
    split_info = builder.info.splits[split]
    byte_count = sum(path.stat().length for path in split_info.filepaths if path.exists())
    if byte_count != split_info.num_bytes:
        raise InputError(
            f"a shard of the '{split}' split is missing or truncated: the shards have {byte_count} bytes, "
            f"expected {int(split_info.num_bytes)}; rerun the command that wrote them"
        )
    return builder.as_data_source(split, deserialize_method=method)


def serialize_record(features: tfds.features.FeaturesDict, record: dict[str, Any]) -> bytes:
    """Returns `record` as a serialized `tf.train.Example`. Unlike TFDS's method, this is the same in every process."""
    serializer = ExampleSerializer(features.get_serialized_info())
    return serializer.get_tf_example(features.encode_example(record)).SerializeToString(deterministic=True)


def make_tensor_feature(shape: tuple[int | None, ...], dtype: type) -> tfds.features.Tensor:
    """Returns a feature of `shape` and `dtype` that is stored as raw bytes, which parse much faster than a list."""
    return tfds.features.Tensor(shape=shape, dtype=dtype, encoding="bytes")
