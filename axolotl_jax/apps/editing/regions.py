"""The region of space that an edit may change: a box, or the viewing frustum of an image mask."""

from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np
from jaxtyping import Bool, Float

from axolotl_jax.arrays import Points
from axolotl_jax.geometry import Cameras, Frame
from axolotl_jax.geometry.cameras import back_project_depth, sample_image_at_points
from axolotl_jax.geometry.marching_cubes import extract_closed_surface

# The boundary mesh is extracted on a grid of this many cells per axis, over [-bound, bound]³.
BOUNDARY_GRID_RESOLUTION = 56
BOUNDARY_GRID_BOUND = 1.1
# Maximum distance by which an edit may extend beyond the mesh, in the mesh's model frame.
MAX_EXTENSION = 1.0


@dataclass(frozen=True, eq=False)
class EditRegion:
    """An implicit region of space.

    Attributes:
        signed_distance: Maps points to their approximate signed distance to the boundary, positive inside.
        extent_points: Points whose bounding box is the initial estimate of the edited shape's extent.
    """

    signed_distance: Callable[[Points], Float[np.ndarray, " points"]]
    extent_points: Points

    @classmethod
    def from_box(cls, corners: Float[np.ndarray, "2 3"], frame: Frame, surface_points: Points) -> EditRegion:
        """Returns an axis-aligned box as a region in `frame`.

        Args:
            corners: Two opposite corners, in world coordinates.
            frame: The mesh's model frame. Its rotation must map axes to axes.
            surface_points: Samples of the mesh, in `frame`.
        """
        min_corner, max_corner = np.sort(frame.to_model(corners), 0)

        def compute_signed_distance(points: Points) -> Float[np.ndarray, " points"]:
            axes = zip(points.T, min_corner, max_corner, strict=True)
            return np.min([np.minimum(values - lower, upper - values) for values, lower, upper in axes], 0)

        # Assume that the box has the same margin around the new shape as around the mesh. A box face beyond
        # MAX_EXTENSION is treated as unbounded, and is clipped to the mesh's bounds instead.
        margin = max(compute_signed_distance(surface_points).max(), 0)
        mesh_bounds = np.array([surface_points.min(0), surface_points.max(0)])
        shape_bounds = np.array([min_corner + margin, max_corner - margin])
        shape_bounds = np.where(abs(shape_bounds) > 1 + MAX_EXTENSION, shape_bounds.clip(*mesh_bounds), shape_bounds)
        return cls(compute_signed_distance, np.concatenate([shape_bounds, mesh_bounds]))

    @classmethod
    def from_mask(
        cls,
        mask: Bool[np.ndarray, "height width"],
        camera: Cameras,
        estimated_depth: Float[np.ndarray, "height width"],
    ) -> EditRegion:
        """Returns the region of all points that `camera` projects into `mask`.

        `estimated_depth` is the expected camera depth of the new shape at its pixels, and 0 elsewhere.
        """
        inside_distances = cv2.distanceTransform(mask.view(np.uint8), cv2.DIST_L2, 5)
        outside_distances = cv2.distanceTransform((~mask).view(np.uint8), cv2.DIST_L2, 5)
        signed_pixel_distances = np.where(mask, inside_distances - 0.5, 0.5 - outside_distances)
        signed_angles = signed_pixel_distances.clip(-len(mask), len(mask)) / camera.intrinsics[0]

        def compute_signed_distance(points: Points) -> Float[np.ndarray, " points"]:
            angles, depths = sample_image_at_points(camera, points, signed_angles, -1)
            return angles * abs(depths)

        extent_points = back_project_depth(camera, estimated_depth).clip(-1 - MAX_EXTENSION, 1 + MAX_EXTENSION)
        return cls(compute_signed_distance, extent_points)

    def transform_to_frame(self, frame: Frame) -> EditRegion:
        """Returns the same region in the model coordinates of `frame`."""
        return EditRegion(
            lambda points: frame.scale * self.signed_distance(frame.to_world(points)),
            frame.to_model(self.extent_points),
        )

    def dilate(self, margin: float) -> EditRegion:
        """Returns the region offset outward by `margin`, or inward if `margin` is negative."""
        return EditRegion(lambda points: self.signed_distance(points) + margin, self.extent_points)

    def evaluate_on_grid(self, coordinates: Float[np.ndarray, " nodes"]) -> Float[np.ndarray, "nodes nodes nodes"]:
        """Returns the signed distance at the nodes of a cubic grid that has `coordinates` along each axis."""
        yz_plane = np.stack(np.meshgrid(0.0, coordinates, coordinates, indexing="ij"), -1).reshape(-1, 3)
        slices = [self.signed_distance(yz_plane + np.array([x, 0, 0])) for x in coordinates]
        return np.array(slices, np.float32).reshape((len(coordinates),) * 3)

    def extract_boundary_triangles(self) -> Float[np.ndarray, "faces 3 3"]:
        """Returns the boundary of the region within the model cube, offset outward by half a coarse grid cell."""
        cell_size = 2 * BOUNDARY_GRID_BOUND / BOUNDARY_GRID_RESOLUTION
        coordinates = np.linspace(-BOUNDARY_GRID_BOUND, BOUNDARY_GRID_BOUND, BOUNDARY_GRID_RESOLUTION + 1)
        sdf = self.evaluate_on_grid(coordinates) + cell_size / 2
        vertices, faces = extract_closed_surface(sdf, cell_size, -BOUNDARY_GRID_BOUND)
        return vertices[faces]
