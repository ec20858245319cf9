"""Removes small handles from a solid on a grid, by filling the tunnels under them. This step is not in the paper.

Morphological closing fills every narrow gap. A connected part of that filling is retained only if it raises the Euler
characteristic of the surface, so creases stay sharp and adjacent parts are not joined. Closing the last opening of a
cavity raises it too, and the cavity is then removed, so that is allowed only for a cavity that was not observed.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from jaxtyping import Bool
from scipy import ndimage

from axolotl_jax.arrays import Points
from axolotl_jax.geometry.isosurface import FieldGrid
from axolotl_jax.geometry.marching_cubes import compute_euler_characteristics, find_surface_cells, get_corner_values

type NodeMask = Bool[np.ndarray, "x y z"]

# The sides of the cubes that close the solid, in nodes. Each fills the gaps that are at least one node narrower.
CLOSING_SIZES = (2, 3)
FILLED_NODE_VALUE = 0.05
FULL_CONNECTIVITY = np.ones((3, 3, 3))


def fill_narrow_tunnels(grid: FieldGrid, is_known_empty: Callable[[Points], Bool[np.ndarray, " points"]]) -> FieldGrid:
    """Returns `grid` with its narrow tunnels filled, except at the positions for which `is_known_empty` is True."""
    bounding_boxes = ndimage.find_objects((grid.values > 0).view(np.uint8))
    if not bounding_boxes:
        return grid
    [window] = bounding_boxes
    margin = max(CLOSING_SIZES)
    first_node = np.array([axis_slice.start for axis_slice in window]) - margin
    solid_mask = np.pad(grid.values[window] > 0, margin)
    values = grid.values.copy()

    def select_known_empty(node_mask: NodeMask) -> NodeMask:
        empty_mask = node_mask.copy()
        empty_mask[node_mask] = is_known_empty((np.argwhere(node_mask) + first_node) * grid.cell_size - grid.bound)
        return empty_mask

    for closing_size in CLOSING_SIZES:
        gap_mask = ndimage.grey_closing(solid_mask, closing_size) & ~solid_mask
        tunnel_mask = _select_tunnels(solid_mask, gap_mask & ~select_known_empty(gap_mask))
        if not tunnel_mask.any():
            continue
        cavity_mask = _find_cavities(solid_mask | tunnel_mask) & ~_find_cavities(solid_mask)
        observed_cavity_mask = _select_components(cavity_mask, select_known_empty(cavity_mask))
        tunnel_mask &= ~_select_components(tunnel_mask, ndimage.maximum_filter(observed_cavity_mask, 3))
        solid_mask |= tunnel_mask
        values[tuple((np.argwhere(tunnel_mask) + first_node).T)] = FILLED_NODE_VALUE
    return replace(grid, values=values)


def _select_tunnels(solid_mask: NodeMask, gap_mask: NodeMask) -> NodeMask:
    """Returns the components of `gap_mask` whose union with `solid_mask` has a higher Euler characteristic."""
    # With this connectivity, no cell has corners in two components, so their effects are independent.
    labels, label_count = ndimage.label(gap_mask, FULL_CONNECTIVITY)
    cells = find_surface_cells(gap_mask)
    corner_labels = get_corner_values(labels, cells)
    is_solid = get_corner_values(solid_mask, cells)
    is_filled = is_solid | (corner_labels > 0)
    euler_deltas = compute_euler_characteristics(is_filled) - compute_euler_characteristics(is_solid)
    is_tunnel: Bool[np.ndarray, " labels"] = np.bincount(corner_labels.max(1), euler_deltas, label_count + 1) > 0
    return is_tunnel[labels]


def _find_cavities(solid_mask: NodeMask) -> NodeMask:
    """Returns the empty nodes that `solid_mask` separates from the first node, which must be outside."""
    labels, _ = ndimage.label(~solid_mask)
    return ~solid_mask & (labels != labels[0, 0, 0])


def _select_components(node_mask: NodeMask, seed_mask: NodeMask) -> NodeMask:
    """Returns the connected components of `node_mask` that overlap `seed_mask`."""
    labels, _ = ndimage.label(node_mask, FULL_CONNECTIVITY)
    return np.isin(labels, labels[node_mask & seed_mask])
