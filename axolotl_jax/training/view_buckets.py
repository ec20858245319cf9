"""Length buckets, which keep padded views out of the train step.

The loader pads every sample to the maximum number of views. The step sorts the samples by view count and pairs the
longest with the shortest, which gives every device about the same work. The longer sample of each pair keeps all its
views. The shorter one keeps the fewest, out of a few bucket sizes, that suffice for all the pairs.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Int

from axolotl_jax.arrays import Array, PyTree
from axolotl_jax.models.config import ModelConfig
from axolotl_jax.models.inputs import Conditions
from axolotl_jax.models.layers import is_wide_network
from axolotl_jax.sharding import constrain_samples, deinterleave_samples

# The number of views of each group of samples. Of G groups, group g has the samples g, g + G, g + 2G and so on.
type ViewBucket = tuple[int, ...]


class ViewGrouping(NamedTuple):
    """A `bucket`, and the order in which the samples of a batch fit it. None is their own order."""

    bucket: ViewBucket
    sample_order: Int[jax.Array, " batch"] | None = None

    def sort_samples(self, batch: PyTree) -> PyTree:
        """Returns `batch` in `sample_order`."""
        return _permute_samples(batch, self.sample_order)

    def unsort_samples(self, batch: PyTree) -> PyTree:
        """The inverse of `sort_samples`."""
        return _permute_samples(batch, None if self.sample_order is None else jnp.argsort(self.sample_order))


def list_view_buckets(config: ModelConfig, batch_size: int, shard_count: int) -> list[ViewBucket]:
    """Returns the buckets of a batch in `shard_count` shards, from the smallest to one that fits every batch.

    Each bucket is a branch of the compiled program. A narrow network has fewer, because it is compiled for longer
    than they would save.
    """
    max_view_count = config.conditioner.views
    is_wide = is_wide_network(config.dit.width)
    view_counts = sorted({1, -(-max_view_count // 2) if is_wide else 1, max_view_count})
    if batch_size == 1:
        return [(view_count,) for view_count in view_counts]
    if is_wide and max_view_count > 1 and batch_size % (2 * shard_count) == 0:
        return [(max_view_count, view_count) for view_count in view_counts]
    return [(max_view_count,)]


def select_view_bucket(
    buckets: list[ViewBucket], view_mask: Bool[Array, "batch views"]
) -> tuple[Int[jax.Array, ""], Int[jax.Array, " batch"] | None]:
    """Returns the index of the first of `buckets` that has room for the views of `view_mask`, and the sample order."""
    view_counts = jnp.max(view_mask * np.arange(1, view_mask.shape[1] + 1), 1)
    sample_order = None
    if len(buckets[0]) == 2:
        shorter_indices, longer_indices = jnp.split(jnp.argsort(view_counts), 2)
        sample_order = jnp.stack([longer_indices[::-1], shorter_indices], 1).ravel()
        view_counts = view_counts[shorter_indices]
    return jnp.sum(view_counts.max() > np.array([bucket[-1] for bucket in buckets])), sample_order


def split_conditions(conditions: Conditions, bucket: ViewBucket) -> list[Conditions]:
    """Returns the sorted `conditions` of each group of `bucket`, with that group's number of views."""
    groups = deinterleave_samples(conditions, len(bucket))
    return [group.select_first_views(view_count) for group, view_count in zip(groups, bucket, strict=True)]


def _permute_samples(batch: PyTree, permutation: Int[jax.Array, " batch"] | None) -> PyTree:
    if permutation is None:
        return batch

    def permute_leaf(leaf: Array) -> jax.Array:
        return constrain_samples(constrain_samples(jnp.asarray(leaf)).at[permutation].get(unique_indices=True))

    return jax.tree.map(permute_leaf, batch)
