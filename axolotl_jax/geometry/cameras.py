"""Pinhole cameras: projection, back-projection, Plücker rays and the TRELLIS camera distribution.

Axes follow OpenCV: x right, y down, z forward. Pixel coordinates are (column, row), with the center of the first
pixel at (0.5, 0.5). Depth is measured along z, and 0 marks a pixel without depth.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Bool, Float, Int, Shaped

from axolotl_jax.arrays import Array, Points, exact_einsum
from axolotl_jax.trace_cache import jit_with_trace_cache

TRELLIS_CAMERA_DISTANCE = 4.0  # from the origin, in the model frame
TRELLIS_FIELD_OF_VIEW = np.radians(40.0)


@struct.dataclass
class Cameras:
    """One camera, or several along a leading axis."""

    intrinsics: Float[Array, "*views 4"]
    """(fx, fy, cx, cy) in pixels."""
    poses: Float[Array, "*views 4 4"]
    """Camera-to-world transforms."""

    def __len__(self) -> int:
        return len(self.poses)

    def __getitem__(self, index: int | slice | Array | None) -> Cameras:
        return Cameras(self.intrinsics[index], self.poses[index])

    @property
    def centers(self) -> Float[Array, "*views 3"]:
        """The optical centers in world coordinates."""
        return self.poses[..., :3, 3]

    @property
    def rotations(self) -> Float[Array, "*views 3 3"]:
        """The camera-to-world rotations, whose columns are the camera's axes in world coordinates."""
        return self.poses[..., :3, :3]

    def world_to_camera(self, points: Float[np.ndarray, "*points 3"]) -> Float[np.ndarray, "*views_points 3"]:
        """Returns world `points` in the frame of each camera. It runs on the host, so float64 keeps its precision."""
        centers = np.asarray(self.centers)
        offsets = points - (centers if centers.ndim == 1 else centers[..., None, :])
        return offsets @ np.asarray(self.rotations)

    def flip_horizontally(self, image_width: float | Float[np.ndarray, " *views"]) -> Cameras:
        """Returns the cameras of the horizontally flipped images. This makes reflected cameras right-handed again."""
        intrinsics = np.array(self.intrinsics)
        intrinsics[..., 2] = image_width - intrinsics[..., 2]
        poses = np.array(self.poses)
        poses[..., :3, 0] *= -1
        return Cameras(intrinsics, poses)


def transform_to_camera(camera: Cameras, points: Float[Array, "3 ..."]) -> list[Float[jax.Array, "..."]]:
    """Returns `[x, y, z]` in the frame of `camera`, for world `points` whose first axis is the coordinate."""
    offsets = [points[axis] - camera.centers[axis] for axis in range(3)]
    return [jnp.asarray(sum(offsets[i] * camera_axis[i] for i in range(3))) for camera_axis in camera.rotations.T]


def project_points(
    camera: Cameras, points: Float[Array, "*points 3"]
) -> tuple[Float[jax.Array, "*points 2"], Float[jax.Array, " *points"]]:
    """Returns `(pixel_coordinates, depths)` of world `points` in `camera`.

    The pixel coordinates of a point with depth ≤ 0 are finite but meaningless.
    """
    x, y, depths = project_coordinates(camera, jnp.moveaxis(points, -1, 0))
    return jnp.stack([x, y], -1), depths


def project_coordinates(
    camera: Cameras, points: Float[Array, "3 ..."]
) -> tuple[Float[jax.Array, "..."], Float[jax.Array, "..."], Float[jax.Array, "..."]]:
    """Returns `(x, y, depths)` as `project_points` does, for `points` whose first axis is the coordinate."""
    x, y, depths = transform_to_camera(camera, points)
    fx, fy, cx, cy = camera.intrinsics
    clamped_depths = jnp.maximum(depths, 1e-9)
    return x / clamped_depths * fx + cx, y / clamped_depths * fy + cy, depths


@partial(jit_with_trace_cache, static_argnames=("height", "width"))
def compute_pixel_indices(
    camera: Cameras, points: Float[Array, "*points 3"], height: int, width: int
) -> tuple[
    tuple[Int[jax.Array, " *points"], Int[jax.Array, " *points"]],
    Bool[jax.Array, " *points"],
    Float[jax.Array, " *points"],
]:
    """Projects world `points` into the `height` × `width` image of `camera`.

    Returns:
        `((rows, columns), in_view, depths)`. The indices are clipped to the image, and `in_view` is True for the
        points that are in front of the camera and inside the image.
    """
    pixel_coordinates, depths = project_points(camera, points)
    image_size = np.array([width, height])
    indices = jnp.clip(pixel_coordinates, 0, image_size - 1).astype(jnp.int32)
    in_view = (depths > 0) & ((pixel_coordinates >= 0) & (pixel_coordinates < image_size)).all(-1)
    return (indices[..., 1], indices[..., 0]), in_view, depths


@partial(jit_with_trace_cache, static_argnames=("height", "width"))
def compute_pixel_rays(camera: Cameras, height: int, width: int) -> Float[jax.Array, "height width 3"]:
    """Returns the world direction through each pixel center of `camera`, scaled to unit depth (not unit length)."""
    fx, fy, cx, cy = camera.intrinsics
    x = ((jnp.arange(width) + 0.5 - cx) / fx)[None, :, None]
    y = ((jnp.arange(height) + 0.5 - cy) / fy)[:, None, None]
    right, down, forward = camera.rotations.T
    return x * right + y * down + forward


def back_project_depth(camera: Cameras, depth: Float[np.ndarray, "height width"]) -> Points:
    """Returns the world point of each pixel with `depth` > 0, in row-major order.

    It runs on the host, so a float64 `camera` keeps its precision.
    """
    rows, columns = np.nonzero(depth > 0)
    fx, fy, cx, cy = np.asarray(camera.intrinsics)
    rays = np.stack([(columns + 0.5 - cx) / fx, (rows + 0.5 - cy) / fy, np.ones(len(rows))], -1)
    return (rays * depth[rows, columns, None]) @ np.asarray(camera.rotations).T + np.asarray(camera.centers)


def sample_image_at_points(
    camera: Cameras, points: Points, image: Shaped[np.ndarray, "height width"], fill_value: float
) -> tuple[Shaped[np.ndarray, " points"], Float[np.ndarray, " points"]]:
    """Reads the pixel of `image` onto which `camera` projects each of the world `points`.

    It runs on the host, in the precision of `points`, and needs no compilation for each point count.

    Returns:
        `(values, depths)`. A point that is behind the camera or outside the image gets `fill_value`.
    """
    x, y, depths = camera.world_to_camera(points).T
    fx, fy, cx, cy = np.asarray(camera.intrinsics)
    height, width = image.shape
    positive_depths = np.where(depths > 0, depths, np.nan)
    columns = x / positive_depths * fx + cx
    rows = y / positive_depths * fy + cy
    in_view = (columns >= 0) & (columns < width) & (rows >= 0) & (rows < height)
    values = np.full(len(points), fill_value, image.dtype)
    values[in_view] = image[rows[in_view].astype(int), columns[in_view].astype(int)]
    return values, depths


@partial(jit_with_trace_cache, static_argnames=("height", "width", "patch_size"))
def compute_patch_directions(
    intrinsics: Float[Array, "4"], height: int, width: int, patch_size: int
) -> Float[jax.Array, "rows columns 3"]:
    """Returns the mean of the pixels' unit ray directions over each patch of an image, in the camera frame."""
    fx, fy, cx, cy = intrinsics
    x = (jnp.arange(width) + 0.5 - cx) / fx
    y = (jnp.arange(height)[:, None] + 0.5 - cy) / fy
    z = jax.lax.rsqrt(x**2 + y**2 + 1)  # The unit direction in the camera frame is (x·z, y·z, z).
    row_pooling = np.eye(height // patch_size, dtype=np.float32).repeat(patch_size, 1) / patch_size
    column_pooling = np.eye(width // patch_size, dtype=np.float32).repeat(patch_size, 1) / patch_size
    pooled_z = exact_einsum("hw,cw->hc", z, column_pooling)
    pooled_xz = exact_einsum("hw,cw->hc", z, column_pooling * x)
    return exact_einsum("rh,ahc->rca", row_pooling, jnp.stack([pooled_xz, pooled_z * y, pooled_z]))


@jit_with_trace_cache
def compute_plucker_rays(
    camera: Cameras, local_directions: Float[Array, "rows columns 3"]
) -> Float[jax.Array, "rows columns 6"]:
    """Returns the Plücker coordinates (o × d, d) of Equation 1, for `local_directions` in the frame of `camera`.

    o is the camera center and d the direction in world coordinates.
    """
    directions = exact_einsum("rca,wa->rcw", local_directions, camera.rotations)
    return jnp.concatenate([jnp.cross(camera.centers, directions), directions], -1)


def look_at(centers: Float[np.ndarray, "views 3"], targets: Float[np.ndarray, "#views 3"], image_size: int) -> Cameras:
    """Returns upright (+Y) cameras at `centers` that face `targets`, for square images of `image_size` pixels.

    The focal length is proportional to the distance, so that a target has the same scale as in a TRELLIS camera.
    """
    distances = np.linalg.norm(targets - centers, axis=-1, keepdims=True)
    forward = (targets - centers) / distances
    # Directly above or below the target the cross product is zero, and the offset selects +X.
    right = np.cross(forward, [0.0, 1.0, 0.0]) + np.array([1e-9, 0.0, 0.0])
    right /= np.linalg.norm(right, axis=-1, keepdims=True)
    poses = np.tile(np.eye(4), (len(centers), 1, 1))
    poses[:, :3] = np.stack([right, np.cross(forward, right), forward, centers], -1)
    focal_lengths = image_size / 2 / np.tan(TRELLIS_FIELD_OF_VIEW / 2) * distances / TRELLIS_CAMERA_DISTANCE
    principal_points = np.full_like(focal_lengths, image_size / 2)
    intrinsics = np.concatenate([focal_lengths, focal_lengths, principal_points, principal_points], -1)
    return Cameras(intrinsics.astype(np.float32), poses.astype(np.float32))


def sample_trellis_cameras(rng: np.random.Generator, view_count: int, image_size: int) -> Cameras:
    """Returns `view_count` cameras that face the origin, for square images of `image_size` pixels.

    As in TRELLIS, their centers are a randomly shifted Hammersley set on a sphere, with a quarter below the horizon.
    """
    elevation_offset, azimuth_offset = rng.random(2)
    indices = np.arange(view_count)
    fractions = (indices + elevation_offset) / view_count
    heights = 2 * np.where(fractions < 0.25, 2 * fractions, (2 * fractions + 1) / 3) - 1
    radical_inverses = sum(((indices >> bit) & 1) / 2 ** (bit + 1) for bit in range(view_count.bit_length()))
    azimuths = 2 * np.pi * (radical_inverses + azimuth_offset)
    radii = np.sqrt(1 - heights**2)
    centers = TRELLIS_CAMERA_DISTANCE * np.stack([radii * np.cos(azimuths), heights, -radii * np.sin(azimuths)], -1)
    return look_at(centers, np.zeros((1, 3)), image_size)
