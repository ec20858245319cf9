from dataclasses import replace

import numpy as np
import pytest

from axolotl_jax.models.variants import HUNYUAN, NANO, PAPER
from axolotl_jax.training.view_buckets import list_view_buckets, select_view_bucket

PAIRED_BUCKETS = [(6, 1), (6, 3), (6, 6)]


@pytest.mark.parametrize(
    ("config", "batch_size", "shard_count", "expected"),
    [
        (PAPER, 16, 8, PAIRED_BUCKETS),
        (PAPER, 1, 1, [(1,), (3,), (6,)]),
        (PAPER, 64, 64, [(6,)]),
        (NANO, 1, 1, [(1,), (6,)]),
        (NANO, 16, 1, [(6,)]),
        (replace(PAPER, conditioner=HUNYUAN.conditioner), 16, 8, [(1,)]),
    ],
)
def test_list_view_buckets_pairs_samples_only_within_shards(config, batch_size, shard_count, expected):
    assert list_view_buckets(config, batch_size, shard_count) == expected


@pytest.mark.parametrize(
    ("view_counts", "expected_bucket", "expected_counts"),
    [
        ([1, 0, 6, 5], (6, 1), [6, 0, 5, 1]),
        ([3, 3, 1, 4], (6, 3), [4, 1, 3, 3]),
        ([4, 5, 6, 1], (6, 6), [6, 1, 5, 4]),
    ],
)
def test_select_view_bucket_pairs_longest_with_shortest(view_counts, expected_bucket, expected_counts):
    view_counts = np.array(view_counts)
    bucket_index, sample_order = select_view_bucket(PAIRED_BUCKETS, np.arange(6) < view_counts[:, None])
    assert PAIRED_BUCKETS[bucket_index] == expected_bucket
    assert view_counts[sample_order].tolist() == expected_counts


def test_select_view_bucket_retains_view_after_padding():
    bucket_index, _ = select_view_bucket([(1,), (3,), (6,)], np.arange(6)[None] == 3)
    assert bucket_index == 2
