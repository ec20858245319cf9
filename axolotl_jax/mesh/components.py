"""Mesh connectivity: vertex welding, connected components, and detection of components enclosed by others."""

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import ndimage

from axolotl_jax.geometry.frames import Frame
from axolotl_jax.mesh.sampling import sample_surface
from axolotl_jax.mesh.sdf import SignedDistanceGrid, compute_sdf_grid
from axolotl_jax.mesh.topology import EdgeTable, label_graph_components

# A component is removed if more than this fraction of its area is enclosed (appendix B.1).
MAX_ENCLOSED_AREA_FRACTION = 0.95
ENCLOSURE_SAMPLE_COUNT = 100_000


def weld_vertices(
    triangles: Float[np.ndarray, "faces 3 3"],
) -> tuple[Float[np.ndarray, "vertices 3"], Int[np.ndarray, "faces 3"]]:
    """Returns `(vertices, faces)` of `triangles`, which lie within (-2, 2)³, with coincident corners merged.

    Mesh files duplicate vertices at seams, so corners are matched by their position, quantized to 2⁻¹⁹.
    """
    corners = triangles.reshape(-1, 3)
    x, y, z = np.round((corners.T + 2) * 2**19).astype(np.int64)
    _, first_occurrences, faces = np.unique(x << 42 | y << 21 | z, return_index=True, return_inverse=True)
    return corners[first_occurrences], faces.reshape(-1, 3)


def label_connected_components(faces: Int[np.ndarray, "faces 3"]) -> Int[np.ndarray, " faces"]:
    """Returns the component label of each of `faces`, consecutive from 0. Faces that share a vertex are connected."""
    edges = np.concatenate([faces[:, :2], faces[:, 1:]])
    vertex_labels = label_graph_components(faces.max() + 1, edges)
    return np.unique(vertex_labels[faces[:, 0]], return_inverse=True)[1]


def count_open_edges(faces: Int[np.ndarray, "faces 3"]) -> int:
    """Returns the number of edges that belong to an odd number of `faces`. A closed mesh has none."""
    return int(EdgeTable.from_faces(faces).boundary_mask.sum())


def compute_component_volumes(
    triangles: Float[np.ndarray, "faces 3 3"], labels: Int[np.ndarray, " faces"]
) -> Float[np.ndarray, " components"]:
    """Returns the signed volume of each watertight component of `triangles`, by `labels`. A cavity's is negative."""
    return np.bincount(labels, np.linalg.det(triangles) / 6)


def select_faces(
    vertices: Float[np.ndarray, "vertices 3"], faces: Int[np.ndarray, "faces 3"], face_mask: Bool[np.ndarray, " faces"]
) -> tuple[Float[np.ndarray, "selected_vertices 3"], Int[np.ndarray, "selected_faces 3"]]:
    """Returns `(vertices, faces)` of the faces in `face_mask`, without the vertices that they do not use."""
    vertex_indices, reindexed_faces = np.unique(faces[face_mask], return_inverse=True)
    return vertices[vertex_indices], reindexed_faces.reshape(-1, 3)


def find_outer_faces(triangles: Float[np.ndarray, "faces 3 3"], resolution: int = 128) -> Bool[np.ndarray, " faces"]:
    """Returns a mask of `triangles` that excludes each component with over 95% of its area enclosed (appendix B.1).

    Enclosure is tested on an SDF grid with `resolution` cells per axis.
    """
    triangles = Frame.from_bounding_box(triangles.reshape(-1, 3)).to_model(triangles)
    _, faces = weld_vertices(triangles)
    labels = label_connected_components(faces)
    component_count = labels.max() + 1
    if component_count == 1:
        return np.ones(len(triangles), bool)
    sdf_grid = compute_sdf_grid(triangles, resolution)
    eroded_grid = SignedDistanceGrid(ndimage.minimum_filter(sdf_grid.sdf, 3), sdf_grid.cell_size)
    samples = sample_surface(np.random.default_rng(0), triangles, ENCLOSURE_SAMPLE_COUNT)
    is_enclosed = eroded_grid.sample_sdf(samples.points) > 0
    sample_labels = labels[samples.face_indices]
    sample_counts = np.bincount(sample_labels, minlength=component_count)
    enclosed_counts = np.bincount(sample_labels, is_enclosed, minlength=component_count)
    keep_mask = enclosed_counts <= MAX_ENCLOSED_AREA_FRACTION * sample_counts
    # No other component can enclose the one with the largest bounding box, though it may enclose most of its own area.
    lower_bounds = np.full((component_count, 3), np.inf)
    upper_bounds = np.full((component_count, 3), -np.inf)
    np.minimum.at(lower_bounds, labels, triangles.min(1))
    np.maximum.at(upper_bounds, labels, triangles.max(1))
    keep_mask[(upper_bounds - lower_bounds).prod(1).argmax()] = True
    return keep_mask[labels]
