"""Arithmetic on 3D vectors whose first axis is the coordinate (structure of arrays).

Sums are written out, because XLA compiles a sum over an axis of length 3 to a slow reduction.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Float, Int

type Vectors = Float[jax.Array, "3 ..."] | list[Float[jax.Array, "..."]]


def dot(first: Vectors, second: Vectors) -> Float[jax.Array, "..."]:
    """Returns the dot products of the vectors `first` and `second`."""
    return first[0] * second[0] + first[1] * second[1] + first[2] * second[2]


def cross(first: Vectors, second: Vectors) -> list[Float[jax.Array, "..."]]:
    """Returns the cross products of the vectors `first` and `second`, as `[x, y, z]`."""
    return [first[i] * second[j] - first[j] * second[i] for i, j in ((1, 2), (2, 0), (0, 1))]


def compute_squared_norm(vectors: Vectors) -> Float[jax.Array, "..."]:
    """Returns the squared Euclidean norms of `vectors`."""
    return vectors[0] ** 2 + vectors[1] ** 2 + vectors[2] ** 2


def compute_squared_box_distance(
    points: Float[jax.Array, "3 #count"], lower: Float[jax.Array, "3 #count"], upper: Float[jax.Array, "3 #count"]
) -> Float[jax.Array, " count"]:
    """Returns the squared distances from `points` to the axis-aligned boxes [`lower`, `upper`], or 0 inside them."""
    return compute_squared_norm(select_maximum(0.0, select_maximum(lower - points, points - upper)))


def select_maximum(first: Float[jax.Array, "..."] | float, second: Float[jax.Array, "..."]) -> Float[jax.Array, "..."]:
    """Returns the elementwise maximum, which is NaN only where `second` is.

    This is one CPU instruction. `jnp.maximum` takes several, to propagate NaN from either operand.
    """
    return jnp.where(first > second, first, second)


def select_minimum(first: Float[jax.Array, "..."] | float, second: Float[jax.Array, "..."]) -> Float[jax.Array, "..."]:
    """Returns the elementwise minimum, in the way of `select_maximum`."""
    return jnp.where(first < second, first, second)


def to_ordered_bits(distances: Float[jax.Array, " *shape"]) -> Int[jax.Array, " *shape"]:
    """Returns `distances` bitcast to int32, which has the same order and whose minimum needs no NaN check."""
    return jax.lax.bitcast_convert_type(jnp.abs(distances), jnp.int32)
