"""Blends a generated shape inside a region with the original mesh outside it, into one watertight mesh.

The two are blended as signed distance fields (SDFs, positive inside), so the seam is watertight even if the original
mesh is not. The extracted vertices are then projected back onto their source meshes.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import ndimage

from axolotl_jax.apps.editing.regions import EditRegion
from axolotl_jax.arrays import Points
from axolotl_jax.mesh.components import compute_component_volumes, label_connected_components, select_faces
from axolotl_jax.mesh.proximity import ProximityQuery, compute_projection_offsets
from axolotl_jax.mesh.sampling import SurfaceSamples
from axolotl_jax.mesh.sdf import SignedDistanceGrid, compute_sdf_grid
from axolotl_jax.mesh.watertight import extract_cavity_triangles

GRID_RESOLUTION = 224
# Distance into the region over which the original SDF transitions to the generated one.
BLEND_WIDTH = 0.04
# A component that lies wholly inside the region is removed below this fraction of the largest component's volume.
MIN_COMPONENT_VOLUME_FRACTION = 0.002
# Offset along the normal, in grid cells, at which the two sides of a surface sample are tested.
NORMAL_OFFSET_CELLS = 2
# An empty component is interior above this ratio of adjacent back faces to front faces. It is below 1 because an
# interior also borders the front faces of embedded components.
MIN_BACK_TO_FRONT_RATIO = 0.3


class BlendedMesh(NamedTuple):
    """The result of `blend_meshes`."""

    vertices: Float[np.ndarray, "vertices 3"]
    faces: Int[np.ndarray, "faces 3"]
    original_grid: SignedDistanceGrid


def blend_meshes(original: ProximityQuery, generated: ProximityQuery, region: EditRegion) -> BlendedMesh:
    """Returns the mesh that matches `generated` inside `region` and `original` outside. Both must be in [-1, 1]³."""
    original_grid = compute_sdf_grid(original.triangles, GRID_RESOLUTION)
    cell_size = original_grid.cell_size
    region_sdf = region.evaluate_on_grid(original_grid.node_coordinates)
    original_grid = fill_open_interior(original_grid, region_sdf > 0, original.samples)
    blended_sdf = np.where(
        region_sdf > 0, compute_sdf_grid(generated.triangles, GRID_RESOLUTION).sdf, original_grid.sdf
    )

    # Ignore original geometry inside the region, such as the cap of a cut. In the seam, blend with the original SDF
    # extrapolated inward from just outside the region's boundary instead.
    seam_mask = (region_sdf > 0) & (region_sdf < BLEND_WIDTH)
    seam_points = original_grid.node_coordinates[np.argwhere(seam_mask)]
    inward_normals = _compute_inward_normals(region, seam_points, 2 * cell_size)
    boundary_sdf = original_grid.sample_sdf(seam_points - inward_normals * (region_sdf[seam_mask, None] + cell_size))
    original_weights = 1 - _compute_blend_weights(region_sdf[seam_mask])
    blended_sdf[seam_mask] += original_weights * (boundary_sdf - blended_sdf[seam_mask])

    # `compute_sdf_grid` fills enclosed cavities, so subtract those of the original mesh again.
    cavity_triangles = extract_cavity_triangles(original.triangles)
    if len(cavity_triangles):
        complement_sdf = 2 * original_grid.surface_offset - compute_sdf_grid(cavity_triangles, GRID_RESOLUTION).sdf
        blended_sdf = np.minimum(blended_sdf, complement_sdf)
        original_grid = SignedDistanceGrid(np.minimum(original_grid.sdf, complement_sdf), cell_size)
    # Mark the grid's border as outside, so that the isosurface is closed.
    blended_sdf[[0, -1]] = -cell_size
    blended_sdf[:, [0, -1]] = -cell_size
    blended_sdf[:, :, [0, -1]] = -cell_size
    vertices, faces = SignedDistanceGrid(blended_sdf, cell_size).extract_mesh()
    vertices, faces = _remove_small_components_in_region(vertices, faces, region)

    # Project each vertex onto both source meshes, weighted as the SDFs were.
    vertex_region_sdf = region.signed_distance(vertices)
    weights = _compute_blend_weights(vertex_region_sdf)
    offsets = np.zeros(vertices.shape)
    uses_original = weights < 1
    closest_on_original = original.find_closest_points(vertices[uses_original])
    original_offsets = compute_projection_offsets(vertices[uses_original], closest_on_original, cell_size)
    offsets[uses_original] = (1 - weights[uses_original, None]) * original_offsets
    uses_generated = weights > 0
    if uses_generated.any():
        closest_on_generated = generated.find_closest_points(vertices[uses_generated])
        generated_offsets = compute_projection_offsets(vertices[uses_generated], closest_on_generated, cell_size)
        offsets[uses_generated] += weights[uses_generated, None] * generated_offsets
    return BlendedMesh(vertices + offsets, faces, original_grid)


def fill_open_interior(
    sdf_grid: SignedDistanceGrid, region_mask: Bool[np.ndarray, "x y z"], surface_samples: SurfaceSamples
) -> SignedDistanceGrid:
    """Marks as inside each empty component that is bounded by back faces and open only through `region_mask`.

    This fills the interior of a mesh that was cut open inside the region. It does not fill a cup whose opening is in
    the region, because the cup's cavity is bounded by front faces.

    Returns:
        A copy of `sdf_grid` with the sign inverted in those components.
    """
    labels, component_count = ndimage.label((sdf_grid.sdf < 0) & ~region_mask)
    front_nodes, back_nodes = _find_front_and_back_nodes(sdf_grid, surface_samples)
    front_counts = np.bincount(labels[front_nodes], minlength=component_count + 1)
    back_counts = np.bincount(labels[back_nodes], minlength=component_count + 1)
    exterior_labels = np.setdiff1d([labels.take(index, axis) for index in (0, -1) for axis in range(3)], 0)
    has_inverted_winding = front_counts[exterior_labels].sum() < back_counts[exterior_labels].sum()
    if has_inverted_winding:
        front_counts, back_counts = back_counts, front_counts
    is_interior = back_counts > MIN_BACK_TO_FRONT_RATIO * front_counts
    is_interior[[0, *exterior_labels]] = False
    sdf = np.where(is_interior[labels], 2 * sdf_grid.surface_offset - sdf_grid.sdf, sdf_grid.sdf)
    return replace(sdf_grid, sdf=sdf.astype(np.float32))


def select_exterior_points(sdf_grid: SignedDistanceGrid, surface_samples: SurfaceSamples) -> Points:
    """Returns the points of `surface_samples` that border empty space in `sdf_grid` on at least one side."""
    front_nodes, back_nodes = _find_front_and_back_nodes(sdf_grid, surface_samples)
    return surface_samples.points[(sdf_grid.sdf[front_nodes] < 0) | (sdf_grid.sdf[back_nodes] < 0)]


def _find_front_and_back_nodes(
    sdf_grid: SignedDistanceGrid, surface_samples: SurfaceSamples
) -> list[tuple[Int[np.ndarray, " points"], ...]]:
    """Returns the grid indices `NORMAL_OFFSET_CELLS` in front of each sample, and those the same distance behind it."""
    offsets = NORMAL_OFFSET_CELLS * sdf_grid.cell_size * surface_samples.normals
    return [sdf_grid.find_nearest_nodes(surface_samples.points + sign * offsets) for sign in (1, -1)]


def _compute_inward_normals(region: EditRegion, points: Points, step_size: float) -> Float[np.ndarray, "points 3"]:
    """Returns the normalized gradient of the region's SDF at `points`, by central differences of `step_size`."""
    differences = [
        region.signed_distance(points + step) - region.signed_distance(points - step) for step in step_size * np.eye(3)
    ]
    gradients = np.stack(differences, 1)
    return gradients / np.linalg.norm(gradients, axis=1, keepdims=True).clip(1e-12)


def _compute_blend_weights(region_sdf: Float[np.ndarray, " points"]) -> Float[np.ndarray, " points"]:
    """Returns the weight of the generated shape: a smoothstep from 0 at the boundary to 1 at `BLEND_WIDTH` inside."""
    t = (region_sdf / BLEND_WIDTH).clip(0, 1)
    return t * t * (3 - 2 * t)


def _remove_small_components_in_region(
    vertices: Float[np.ndarray, "vertices 3"], faces: Int[np.ndarray, "faces 3"], region: EditRegion
) -> tuple[Float[np.ndarray, "retained_vertices 3"], Int[np.ndarray, "retained_faces 3"]]:
    """Returns the mesh without the small connected components that lie wholly inside `region`."""
    labels = label_connected_components(faces)
    volumes = compute_component_volumes(vertices[faces], labels)
    extends_outside = np.bincount(labels, (region.signed_distance(vertices) < 0)[faces[:, 0]]) > 0
    keep_mask = extends_outside | (volumes > MIN_COMPONENT_VOLUME_FRACTION * volumes.max())
    return select_faces(vertices, faces, keep_mask[labels])
