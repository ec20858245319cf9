"""Rendering of 3D Gaussian splats to color and depth, by front-to-back alpha compositing.

A pixel's depth is the median depth, where its transmittance falls to 0.5. At a depth discontinuity, the mean depth
would lie between the two surfaces.
"""

from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Float, Int, UInt8
from scipy.spatial.transform import Rotation

from axolotl_jax.geometry.cameras import Cameras
from axolotl_jax.mesh.splats import Splats

# The screen-space low-pass filter with which splats are trained, in square pixels.
LOW_PASS_VARIANCE = 0.3
MIN_ALPHA = 0.02
# A pixel at or below this transmittance receives no more fragments.
MIN_TRANSMITTANCE = 0.02
# As a fraction of the image size. Farther outside the image, the linearized projection of a Gaussian is inaccurate.
FRUSTUM_MARGIN = 0.3
GAUSSIANS_PER_BATCH = 1 << 14
FRAGMENTS_PER_BATCH = 1 << 20


class _Framebuffer(NamedTuple):
    transmittance: Float[np.ndarray, " pixels"]
    depth: Float[np.ndarray, " pixels"]
    color: Float[np.ndarray, "3 pixels"]  # premultiplied by alpha


def render_splats(
    splats: Splats, camera: Cameras, height: int, width: int
) -> tuple[UInt8[np.ndarray, "height width 3"], Float[np.ndarray, "height width"]]:
    """Returns `(image, depth)` of `splats` in the `height` × `width` view of `camera`.

    The depth is 0 where a pixel's transmittance stays above 0.5.
    """
    fx, fy, cx, cy = np.asarray(camera.intrinsics)
    image_size = np.array([width, height])
    camera_positions = camera.world_to_camera(splats.centers)
    splat_indices = np.flatnonzero((camera_positions[:, 2] > splats.scales.max(1)) & (splats.opacities > MIN_ALPHA))
    camera_positions = camera_positions[splat_indices]
    pixel_positions = camera_positions[:, :2] / camera_positions[:, 2:] * [fx, fy] + [cx, cy]
    in_frustum = np.flatnonzero((abs(pixel_positions / image_size - 0.5) < 0.5 + FRUSTUM_MARGIN).all(1))
    depth_order = in_frustum[np.argsort(camera_positions[in_frustum, 2])]
    pixel_count = height * width
    framebuffer = _Framebuffer(np.ones(pixel_count), np.zeros(pixel_count), np.zeros((3, pixel_count)))
    for start in range(0, len(depth_order), GAUSSIANS_PER_BATCH):
        batch = depth_order[start : start + GAUSSIANS_PER_BATCH]
        batch_splats = splats.take(splat_indices[batch])
        _rasterize_splats(
            framebuffer, batch_splats, camera_positions[batch], pixel_positions[batch], camera, image_size
        )
    colors = framebuffer.color.T / np.maximum(1 - framebuffer.transmittance, 1e-6)[:, None]
    image = (255 * colors.clip(0, 1)).astype(np.uint8).reshape(height, width, 3)
    return image, framebuffer.depth.reshape(height, width)


def _rasterize_splats(
    framebuffer: _Framebuffer,
    splats: Splats,
    camera_positions: Float[np.ndarray, "gaussians 3"],
    pixel_positions: Float[np.ndarray, "gaussians 2"],
    camera: Cameras,
    image_size: Int[np.ndarray, "2"],
) -> None:
    """Composites `splats` into `framebuffer`. They must be sorted by depth, and lie behind its current content.

    Args:
        framebuffer: The accumulated image, which is updated in place.
        splats: The Gaussians.
        camera_positions: Their centers in the camera frame.
        pixel_positions: Their centers in pixel coordinates.
        camera: One camera.
        image_size: (width, height).
    """
    # Each 3D covariance is axes · axesᵀ. It is projected with the Jacobian at the center, as in EWA splatting.
    world_axes = Rotation.from_quat(splats.quaternions, scalar_first=True).as_matrix() * splats.scales[:, None]
    axes = np.asarray(camera.rotations).T @ world_axes
    center_depths = camera_positions[:, 2]
    pixels_per_unit = np.asarray(camera.intrinsics)[:2, None] / center_depths[:, None, None]
    normalized_positions = camera_positions[:, :2] / camera_positions[:, 2:]
    projected_axes = (axes[:, :2] - normalized_positions[..., None] * axes[:, 2:]) * pixels_per_unit
    covariances = projected_axes @ projected_axes.swapaxes(1, 2) + LOW_PASS_VARIANCE * np.eye(2)
    conics = np.linalg.inv(covariances)
    # The density maxima along the rays lie on a plane through the center, so depth is linear in the pixel offset.
    depth_gradients = (conics @ projected_axes @ axes[:, 2, :, None])[..., 0]

    half_extents = np.sqrt(2 * np.log(splats.opacities / MIN_ALPHA)[:, None] * covariances[:, [0, 1], [0, 1]])
    box_starts = np.ceil(pixel_positions - half_extents - 0.5).clip(0, image_size).astype(int)
    box_ends = np.ceil(pixel_positions + half_extents - 0.5).clip(0, image_size).astype(int)
    box_sizes = box_ends - box_starts
    box_offsets = box_starts + 0.5 - pixel_positions
    # A summed-area table of the unsaturated pixels culls the Gaussians that are completely occluded.
    summed_area = cv2.integral((framebuffer.transmittance > MIN_TRANSMITTANCE).view(np.uint8).reshape(image_size[::-1]))
    left, top = box_starts.T
    right, bottom = box_ends.T
    is_visible = (
        summed_area[bottom, right] + summed_area[top, left] > summed_area[top, right] + summed_area[bottom, left]
    )
    fragment_counts = np.where(is_visible, box_sizes.prod(1), 0)

    batch_boundaries = np.flatnonzero(np.diff(fragment_counts.cumsum() // FRAGMENTS_PER_BATCH)) + 1
    for batch in np.split(np.arange(len(fragment_counts)), batch_boundaries):
        counts = fragment_counts[batch]
        gaussian_indices = batch.repeat(counts)
        indices_in_box = np.arange(len(gaussian_indices)) - (counts.cumsum() - counts).repeat(counts)
        rows, columns = np.divmod(indices_in_box, box_sizes[gaussian_indices, 0])
        pixel_indices = (top[gaussian_indices] + rows) * image_size[0] + left[gaussian_indices] + columns

        unsaturated = np.flatnonzero(framebuffer.transmittance[pixel_indices] > MIN_TRANSMITTANCE)
        gaussian_indices = gaussian_indices[unsaturated]
        pixel_indices = pixel_indices[unsaturated]
        x = columns[unsaturated] + box_offsets[gaussian_indices, 0]
        y = rows[unsaturated] + box_offsets[gaussian_indices, 1]
        squared_mahalanobis = (
            conics[gaussian_indices, 0, 0] * x * x
            + 2 * conics[gaussian_indices, 0, 1] * x * y
            + conics[gaussian_indices, 1, 1] * y * y
        )
        alphas = np.minimum(splats.opacities[gaussian_indices] * np.exp(-squared_mahalanobis / 2), 0.99)

        # Sorting (pixel, fragment) keys groups the fragments by pixel and keeps their depth order.
        fragments = np.flatnonzero(alphas > MIN_ALPHA)
        fragments = np.sort(pixel_indices[fragments] << 32 | fragments) & 0xFFFFFFFF
        gaussian_indices = gaussian_indices[fragments]
        depths = (
            center_depths[gaussian_indices]
            + depth_gradients[gaussian_indices, 0] * x[fragments]
            + depth_gradients[gaussian_indices, 1] * y[fragments]
        )
        _composite_fragments(
            framebuffer, pixel_indices[fragments], alphas[fragments], depths, splats.colors[gaussian_indices]
        )


def _composite_fragments(
    framebuffer: _Framebuffer,
    pixel_indices: Int[np.ndarray, " fragments"],
    alphas: Float[np.ndarray, " fragments"],
    depths: Float[np.ndarray, " fragments"],
    colors: Float[np.ndarray, "fragments 3"],
) -> None:
    """Blends fragments into `framebuffer` in place. They are sorted by `pixel_indices`, and then front to back."""
    log_transmittances = np.log1p(-alphas)
    segment_starts = np.flatnonzero(np.diff(pixel_indices, prepend=-1))
    segment_lengths = np.diff(segment_starts, append=len(pixel_indices))
    prefix_sums = log_transmittances.cumsum() - log_transmittances
    segment_prefix_sums = prefix_sums - prefix_sums[segment_starts].repeat(segment_lengths)
    incoming_transmittance = framebuffer.transmittance[pixel_indices] * np.exp(segment_prefix_sums)
    is_median = (incoming_transmittance > 0.5) & (incoming_transmittance * (1 - alphas) <= 0.5)
    framebuffer.depth[pixel_indices[is_median]] = depths[is_median]
    pixel_count = len(framebuffer.transmittance)
    for channel, fragment_values in zip(framebuffer.color, colors.T, strict=True):
        channel += np.bincount(pixel_indices, incoming_transmittance * alphas * fragment_values, pixel_count)
    framebuffer.transmittance[:] *= np.exp(np.bincount(pixel_indices, log_transmittances, pixel_count))
