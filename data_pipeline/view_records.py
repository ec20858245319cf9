"""The storage of views, one to a record, so that a sample reads only those that it uses.

They form a second TFDS directory, `views/`, whose shards correspond to the dataset's. View v of object n is record
n × `PrepareConfig.views` + v. An object that has fewer views is padded with empty ones.

A staged record instead embeds all its views, as the fields `EMBEDDED_FIELDS`. So does a record of dataset formats 1
and 2, which is therefore upgraded by packing it into a shard again.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from tensorflow_datasets.proto import tf_example_pb2

from axolotl_jax.data_pipeline.records import Record
from axolotl_jax.data_pipeline.tfds_directory import RecordSubset, serialize_record
from axolotl_jax.data_pipeline.view_codec import PNG_SIGNATURE, decode_depth_levels, decode_image, encode_pixels

VIEWS_DIRECTORY_NAME = "views"
# Both fields are results of `encode_pixels`.
VIEW_FEATURES = tfds.features.FeaturesDict(
    {"image": tfds.features.Scalar(np.str_), "depth": tfds.features.Scalar(np.str_)}
)
# The name of the sequence that embeds each field of `VIEW_FEATURES`.
EMBEDDED_FIELDS = {"image": "images", "depth": "depths"}


@dataclass(frozen=True)
class RecordsWithViews(Sequence[Record]):
    """The `records` of a split, each with the field `views`: a sequence that reads a view when it is indexed."""

    records: Sequence[Record]
    view_records: Sequence[Record] | None
    """The same split of `views/`, or None if `records` embed their views."""

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: Any) -> Any:
        index = range(len(self))[index]
        record = self.records[index]
        if self.view_records is None:
            columns = [record.pop(name) for name in EMBEDDED_FIELDS.values()]
            views = [dict(zip(EMBEDDED_FIELDS, row, strict=True)) for row in zip(*columns, strict=True)]
            return record | {"views": views}
        start = index * (len(self.view_records) // len(self.records))
        return record | {"views": RecordSubset(self.view_records, range(start, start + len(record["poses"])))}


def serialize_with_views(features: tfds.features.FeaturesDict, record: Record) -> bytes:
    """Returns `record` serialized for staging: its `features`, and its `views` embedded."""
    fields = {name: record[name] for name in features}
    columns = {name: [view[field] for view in record["views"]] for field, name in EMBEDDED_FIELDS.items()}
    column_features = {name: tfds.features.Sequence(VIEW_FEATURES[field]) for field, name in EMBEDDED_FIELDS.items()}
    return serialize_record(tfds.features.FeaturesDict({**features, **column_features}), fields | columns)


def has_embedded_views(serialized: bytes) -> bool:
    """Returns whether the record `serialized` embeds its views."""
    return EMBEDDED_FIELDS["image"] in tf_example_pb2.Example.FromString(serialized).features.feature


def split_embedded_views(serialized: bytes, view_count: int) -> tuple[bytes, list[bytes]]:
    """Returns the record `serialized` without its embedded views, and `view_count` serialized view records."""
    example = tf_example_pb2.Example.FromString(serialized)
    fields = example.features.feature
    images, depths = (list(fields[name].bytes_list.value) for name in EMBEDDED_FIELDS.values())
    for name in EMBEDDED_FIELDS.values():
        del fields[name]
    if images[0].startswith(PNG_SIGNATURE):
        images = [encode_pixels(decode_image(image)) for image in images]
        depths = [encode_pixels(decode_depth_levels(depth)) for depth in depths]
    views = [*zip(images, depths, strict=True), *[(b"", b"")] * (view_count - len(images))]
    view_records = [serialize_record(VIEW_FEATURES, {"image": image, "depth": depth}) for image, depth in views]
    return example.SerializeToString(deterministic=True), view_records
