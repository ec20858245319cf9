"""An object's outline on the plane that it rests on."""

from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Bool, Float, Int

from axolotl_jax.arrays import Points
from axolotl_jax.scene.planes import Plane, count_occupied_sectors

MAX_GRID_SIZE = 256
# In cells. The outermost cells stay empty, and stand for all positions outside the grid.
GRID_PADDING = 3
# A container's walls occupy at least this many of the angular sectors around its floor.
WALL_SECTOR_COUNT = 12
MIN_OCCUPIED_WALL_SECTOR_COUNT = 9
# Within this fraction of its width from its center, a container is lower than half of its walls.
CENTER_RADIUS_FRACTION = 0.1


class Footprint(NamedTuple):
    """A grid on a plane, with the orthographic projection of an object's points.

    Attributes:
        plane: The plane that the object rests on.
        origin: The plane coordinates of the grid's corner.
        cell_size: The side of a cell.
        hull_mask: The cells in the convex hull of the points.
        is_container: Whether the points surround the center of their hull, like the walls of a dish.
    """

    plane: Plane
    origin: Float[np.ndarray, "2"]
    cell_size: float
    hull_mask: Bool[np.ndarray, "size size"]
    is_container: bool

    @classmethod
    def from_points(cls, points: Points, plane: Plane, link_distance: float) -> Footprint:
        """Returns the footprint on `plane` of `points`, whose surface has no gaps wider than `link_distance`."""
        coordinates = plane.project(points)
        extent = np.ptp(coordinates, axis=0).max()
        cell_size = max(link_distance / 2, extent / MAX_GRID_SIZE)
        origin = coordinates.min(0) - GRID_PADDING * cell_size
        cells = ((coordinates - origin) / cell_size).astype(np.int32)
        occupancy = np.zeros((int(extent / cell_size) + 2 * GRID_PADDING + 1,) * 2, np.uint8)
        occupancy[cells[:, 1], cells[:, 0]] = 1
        hull_mask = cv2.fillConvexPoly(np.zeros_like(occupancy), cv2.convexHull(cells), 1) > 0

        hull_center = np.argwhere(hull_mask).mean(0)
        occupied_sector_count = count_occupied_sectors(np.argwhere(occupancy) - hull_center, WALL_SECTOR_COUNT)
        heights = plane.compute_heights(points)
        is_central = np.linalg.norm(cells[:, ::-1] - hull_center, axis=1) < CENTER_RADIUS_FRACTION * extent / cell_size
        is_hollow = not (heights[is_central] > heights.max() / 2).any()
        is_container = is_hollow and occupied_sector_count >= MIN_OCCUPIED_WALL_SECTOR_COUNT
        return cls(plane, origin, cell_size, hull_mask, is_container)

    def is_in_hull(self, points: Points) -> Bool[np.ndarray, " points"]:
        """Returns True for each of `points` that projects into the object's convex hull."""
        return self.hull_mask[self._compute_cell_indices(points)]

    def _compute_cell_indices(self, points: Points) -> tuple[Int[np.ndarray, " points"], ...]:
        cells = ((self.plane.project(points) - self.origin) / self.cell_size).clip(0, len(self.hull_mask) - 1)
        return tuple(cells.astype(int).T[::-1])
