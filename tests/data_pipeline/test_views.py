import cv2
import numpy as np
import pytest

from axolotl_jax.data_pipeline import tfds_directory
from axolotl_jax.data_pipeline.dataset import Dataset
from axolotl_jax.data_pipeline.records import decode_views
from axolotl_jax.data_pipeline.view_codec import decode_depth_levels, decode_image, encode_pixels


@pytest.mark.parametrize("size", [1, 16, 37])
def test_view_codec_is_lossless_and_reads_png(rng, size):
    image = rng.integers(2**8, size=(size, size, 3), dtype=np.uint8)
    levels = rng.integers(2**16, size=(size, size), dtype=np.uint16)
    np.testing.assert_array_equal(decode_image(encode_pixels(image)), image, strict=True)
    np.testing.assert_array_equal(decode_depth_levels(encode_pixels(levels)), levels, strict=True)
    np.testing.assert_array_equal(decode_image(cv2.imencode(".png", image[..., ::-1])[1].tobytes()), image)
    np.testing.assert_array_equal(decode_depth_levels(cv2.imencode(".png", levels)[1].tobytes()), levels)


def test_decode_views_reads_only_selected_view_records(dataset_directory, monkeypatch):
    dataset = Dataset.open(dataset_directory)
    records = dataset.open_records("train")
    view_source = records.view_records
    read_record = type(view_source).__getitem__
    view_record_indices = []

    def record_view_reads(source, index):
        if source is view_source:
            view_record_indices.append(index)
        return read_record(source, index)

    monkeypatch.setattr(type(view_source), "__getitem__", record_view_reads)
    decode_views(records[2], np.array([3, 1]))
    assert view_record_indices == [2 * dataset.config.views + 3, 2 * dataset.config.views + 1]
    assert "images" not in tfds_directory.open_split(dataset_directory, "train")[2]
