"""Jitted kernels on arrays of points, triangles and cameras."""

from axolotl_jax.geometry.cameras import Cameras
from axolotl_jax.geometry.farthest_point_sampling import farthest_points
from axolotl_jax.geometry.frames import Frame
from axolotl_jax.geometry.nearest_neighbors import nearest
from axolotl_jax.geometry.point_metrics import chamfer_distance

__all__ = ["Cameras", "Frame", "chamfer_distance", "farthest_points", "nearest"]
