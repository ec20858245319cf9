"""Conversion of any triangle soup to a truncated signed distance field (SDF) on a grid. The SDF is positive inside.

The sign comes from a flood fill of the exterior, not from normals, so flipped faces, overlaps and interior faces do
not affect it. The zero level set lies `surface_offset` outside the triangles, which gives open sheets a thickness.
Small gaps are sealed, because a scan with one would otherwise become a thin shell. `holes.cap_holes` closes wide ones.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import ndimage

from axolotl_jax.arrays import Points
from axolotl_jax.geometry.distance_field import compute_distance_field
from axolotl_jax.geometry.marching_cubes import extract_closed_surface

# The offset exceeds half a cell, so that the flood fill cannot cross a sheet between two nodes.
SURFACE_OFFSET_CELLS = 0.55
MARGIN_CELLS = 2
# A hole is sealed if a block of 1 / BLOCKS_PER_AXIS of the grid's width cannot pass through it, and the cavity behind
# it contains at least MIN_CAVITY_BLOCK_COUNT blocks.
BLOCKS_PER_AXIS = 48
MIN_CAVITY_BLOCK_COUNT = 64


@dataclass(frozen=True, eq=False)
class SignedDistanceGrid:
    """A truncated SDF on a grid over [-1, 1]³ plus `MARGIN_CELLS` on each side."""

    sdf: Float[np.ndarray, "x y z"]
    """The signed distance at each node: positive inside, and accurate within one cell of the surface."""
    cell_size: float
    """The distance between adjacent nodes."""

    @property
    def surface_offset(self) -> float:
        """The distance by which the zero level set lies outside the source triangles."""
        return SURFACE_OFFSET_CELLS * self.cell_size

    @property
    def node_coordinates(self) -> Float[np.ndarray, " nodes"]:
        """The coordinates of the nodes along each axis."""
        return (np.arange(len(self.sdf)) - MARGIN_CELLS) * self.cell_size - 1

    def sample_sdf(self, points: Points) -> Float[np.ndarray, " points"]:
        """Returns the trilinearly interpolated signed distance at `points`, positive inside."""
        return ndimage.map_coordinates(self.sdf, self._to_grid_coordinates(points), order=1, mode="nearest")

    def find_nearest_nodes(self, points: Points) -> tuple[Int[np.ndarray, " points"], ...]:
        """Returns the `(x, y, z)` index arrays of the node nearest to each of `points`."""
        return tuple(np.round(self._to_grid_coordinates(points)).astype(int).clip(0, len(self.sdf) - 1))

    def extract_mesh(self) -> tuple[Float[np.ndarray, "vertices 3"], Int[np.ndarray, "faces 3"]]:
        """Returns `(vertices, faces)` of the zero level set, by marching cubes."""
        return extract_closed_surface(self.sdf, self.cell_size, self.node_coordinates[0])

    def extract_triangles(self) -> Float[np.ndarray, "faces 3 3"]:
        """Returns the zero level set as a triangle soup."""
        vertices, faces = self.extract_mesh()
        return vertices[faces]

    def _to_grid_coordinates(self, points: Points) -> Float[np.ndarray, "3 points"]:
        return (points.T + 1) / self.cell_size + MARGIN_CELLS


def compute_sdf_grid(triangles: Float[np.ndarray, "faces 3 3"], resolution: int) -> SignedDistanceGrid:
    """Returns the SDF of `triangles`, normalized to [-1, 1]³, with `resolution` cells across that cube."""
    cell_size = 2 / resolution
    distances = compute_distance_field(
        (triangles + 1) / cell_size + MARGIN_CELLS,
        grid_size=resolution + 2 * MARGIN_CELLS + 1,
        max_distance=SURFACE_OFFSET_CELLS + 1,
    )
    is_off_surface = distances > SURFACE_OFFSET_CELLS
    labels, _ = ndimage.label(is_off_surface)
    is_exterior = labels == labels[0, 0, 0]
    is_exterior &= ~_find_cavities_behind_small_holes(is_exterior, resolution // BLOCKS_PER_AXIS)
    is_interior = is_off_surface & ~is_exterior
    sdf_in_cells = np.where(is_interior, SURFACE_OFFSET_CELLS + distances, SURFACE_OFFSET_CELLS - distances)
    return SignedDistanceGrid(sdf_in_cells * np.float32(cell_size), cell_size)


def _find_cavities_behind_small_holes(
    is_exterior: Bool[np.ndarray, "x y z"], block_size: int
) -> Bool[np.ndarray, "x y z"] | np.bool_:
    """Returns the nodes of `is_exterior` in cavities that a flood fill by blocks of `block_size`³ nodes cannot enter.

    Narrow concavities that lead to no cavity are not included. The result is a scalar False if there is no cavity.
    """
    if block_size < 2:
        return np.False_
    padding = (block_size, block_size + -len(is_exterior) % block_size)
    is_empty_block = np.pad(is_exterior, padding, constant_values=True)
    for axis in range(3):
        leading_axes = (slice(None),) * axis
        is_empty_block = np.logical_and.reduce(
            [is_empty_block[(*leading_axes, slice(start, None, block_size))] for start in range(block_size)]
        )
    block_labels, _ = ndimage.label(is_empty_block)
    exterior_label = block_labels[0, 0, 0]
    is_cavity_label = np.bincount(block_labels.ravel()) >= MIN_CAVITY_BLOCK_COUNT
    is_cavity_label[[0, exterior_label]] = False
    if not is_cavity_label.any():
        return np.False_

    def upsample_to_nodes(block_mask: Bool[np.ndarray, "blocks blocks blocks"]) -> Bool[np.ndarray, "x y z"]:
        block_indices = np.arange(len(is_exterior)) // block_size + 1
        return block_mask.take(block_indices, 2).take(block_indices, 1).take(block_indices, 0)

    # Dilation extends the exterior blocks up to the surface and a short way into each hole. What it does not reach
    # splits into components, and those that contain a cavity's block are sealed.
    is_reached = ndimage.binary_dilation(
        upsample_to_nodes(block_labels == exterior_label), iterations=3 * block_size, mask=is_exterior
    )
    unreached_labels, _ = ndimage.label(is_exterior & ~is_reached)
    is_in_cavity_block = upsample_to_nodes(is_cavity_label[block_labels])
    return np.isin(unreached_labels, np.unique(unreached_labels[is_in_cavity_block & ~is_reached]))
