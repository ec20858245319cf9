"""The synthetic occluders of appendix C.1: boxes, spheres, cylinders and cones, placed on an object and ray cast.

Each is the subset of the cube [-1, 1]³ where a·(x² + z²) + b·y² + c·y + d ≤ 0, scaled and rotated, so one ray
intersection routine serves all four.
"""

import itertools
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float
from scipy.spatial.transform import Rotation

from axolotl_jax.arrays import Array, Points, exact_einsum
from axolotl_jax.geometry.cameras import Cameras, compute_pixel_rays

# The primitive types, which index the two tables below.
BOX = 0
SPHERE = 1
CYLINDER = 2
CONE = 3
QUADRIC_COEFFICIENTS = np.array([[0, 0, 0, -1], [1, 1, 0, -1], [1, 0, 0, -1], [1, -1 / 4, 1 / 2, -1 / 4]], np.float32)
PRIMITIVE_VOLUMES = np.array([8, 4 * np.pi / 3, 2 * np.pi, 2 * np.pi / 3])
# The paper states U(0.25, 5), with which three occluders nearly always enclose the whole object.
OCCLUDER_SCALE_RANGE = (0.25, 0.5)
# Occluder centers are sampled from the surface points after voxel downsampling at this size.
CENTER_VOXEL_SIZE = 0.1


class Occluders(NamedTuple):
    """A set of occluders. A world point p has the coordinates `to_local @ (p - center)` in an occluder's cube."""

    quadrics: Float[Array, "occluders 4"]  # (a, b, c, d)
    centers: Float[Array, "occluders 3"]
    to_local: Float[Array, "occluders 3 3"]

    @classmethod
    def from_box(cls, center: Float[np.ndarray, "3"], half_extents: Float[np.ndarray, "3"]) -> Occluders:
        """Returns one axis-aligned box occluder that spans `center` ± `half_extents`."""
        to_local = np.diag(1 / half_extents)
        return cls(QUADRIC_COEFFICIENTS[[BOX]], center[None].astype(np.float32), to_local[None].astype(np.float32))

    def render_depths(self, cameras: Cameras, image_size: int) -> Float[np.ndarray, "views size size"]:
        """Returns the nearest occluder's depth, or infinity, at each of the `image_size`² pixels of `cameras`."""
        depths = np.full((len(cameras), image_size, image_size), np.inf, np.float32)
        for view_index, fields in itertools.product(range(len(cameras)), zip(*self, strict=True)):
            occluder_depth = _ray_cast_occluder(Occluders(*fields), cameras[view_index], image_size)
            np.minimum(depths[view_index], occluder_depth, out=depths[view_index])
        return depths

    def compute_occlusion_mask(
        self, cameras: Cameras, depths: Float[np.ndarray, "views size size"]
    ) -> Bool[np.ndarray, "views size size"]:
        """Returns the pixels of `cameras` where an occluder covers the object's `depths`, or the background (0)."""
        return self.render_depths(cameras, depths.shape[1]) < np.where(depths > 0, depths, np.inf)


def sample_occluders(
    rng: np.random.Generator,
    surface_points: Points,
    count: int,
    scale_range: tuple[float, float] = OCCLUDER_SCALE_RANGE,
) -> Occluders:
    """Returns `count` occluders of random type and orientation, each centered on one of `surface_points`.

    Each has scale³ times the volume of the object's bounding box, with the scale uniform in `scale_range`.
    """
    voxel_keys = np.floor(surface_points / CENTER_VOXEL_SIZE).astype(np.int64) @ [1, 2**20, 2**40]
    candidate_centers = surface_points[np.unique(voxel_keys, return_index=True)[1]]
    primitive_types = rng.integers(4, size=count)
    is_box = primitive_types == BOX
    is_cylinder = primitive_types == CYLINDER
    is_cone = primitive_types == CONE
    proportions = np.ones((count, 3))
    proportions[is_box] = rng.uniform(0.6, 1.4, (count, 3))[is_box]
    proportions[is_cylinder, 1] = rng.uniform(2, 6, count)[is_cylinder]
    proportions[is_cone, 1] = rng.uniform(1.5, 4, count)[is_cone] / 2
    bounding_box_volume = np.maximum(np.ptp(np.ascontiguousarray(surface_points.T), axis=1), 1e-3).prod()
    volumes = rng.uniform(*scale_range, count) ** 3 * bounding_box_volume
    half_extents = proportions * np.cbrt(volumes / (PRIMITIVE_VOLUMES[primitive_types] * proportions.prod(1)))[:, None]
    rotations = Rotation.from_quat(rng.normal(size=(count + 1, 4))).as_matrix()[:count]
    to_local = rotations / half_extents[:, :, None]
    centers = rng.choice(candidate_centers, count)
    return Occluders(QUADRIC_COEFFICIENTS[primitive_types], centers.astype(np.float32), to_local.astype(np.float32))


@partial(jax.jit, static_argnames="image_size")
def _ray_cast_occluder(occluder: Occluders, camera: Cameras, image_size: int) -> Float[jax.Array, "size size"]:
    """Returns the depth at which each pixel ray of `camera` enters one `occluder`, or infinity if it misses."""
    rays = compute_pixel_rays(camera, image_size, image_size)
    local_origin = exact_einsum("lw,w->l", occluder.to_local, camera.centers - occluder.centers)
    local_rays = [sum(row[axis] * rays[..., axis] for axis in range(3)) for row in occluder.to_local]

    # The slab method gives the interval in which each ray is inside the cube.
    entry_depth = jnp.zeros(rays.shape[:2])
    exit_depth = jnp.full(rays.shape[:2], jnp.inf)
    for origin, direction in zip(local_origin, local_rays, strict=True):
        lower_plane_depth = (-1 - origin) / direction
        upper_plane_depth = (1 - origin) / direction
        entry_depth = jnp.maximum(entry_depth, jnp.minimum(lower_plane_depth, upper_plane_depth))
        exit_depth = jnp.minimum(exit_depth, jnp.maximum(lower_plane_depth, upper_plane_depth))

    # At depth `entry_depth` + t, the quadric equals quadratic·t² + 2·half_linear·t + constant.
    a, b, c, d = occluder.quadrics
    dx, dy, dz = local_rays
    x, y, z = (origin + entry_depth * direction for origin, direction in zip(local_origin, local_rays, strict=True))
    quadratic = a * (dx**2 + dz**2) + b * dy**2
    half_linear = a * (x * dx + z * dz) + b * y * dy + c * dy / 2
    constant = a * (x**2 + z**2) + b * y**2 + c * y + d
    entering_root = constant / (jnp.sqrt(half_linear**2 - quadratic * constant) - half_linear)  # NaN if the ray misses
    hit_depth = entry_depth + jnp.where(constant <= 0, 0, jnp.where(entering_root >= 0, entering_root, jnp.inf))
    return jnp.where(hit_depth <= exit_depth, hit_depth, jnp.inf)
