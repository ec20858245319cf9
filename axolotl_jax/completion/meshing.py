"""Extracts the zero isosurface of a field as a watertight mesh, without cavities or unsupported components."""

import numpy as np
from jaxtyping import Float, Int
from scipy.spatial import cKDTree

from axolotl_jax.arrays import Points
from axolotl_jax.errors import NoSurfaceError
from axolotl_jax.geometry.isosurface import FieldGrid, ScalarField, extract_isosurface
from axolotl_jax.geometry.marching_cubes import extract_closed_surface
from axolotl_jax.memory import check_memory
from axolotl_jax.mesh.components import compute_component_volumes, label_connected_components, select_faces
from axolotl_jax.models.config import SamplingConfig

type MeshArrays = tuple[Float[np.ndarray, "vertices 3"], Int[np.ndarray, "faces 3"]]

# Without observed points, a component below this fraction of the largest one's volume is removed.
MIN_COMPONENT_VOLUME_FRACTION = 0.01
# A point supports the nearest component within this distance, in the model frame.
MAX_SUPPORT_DISTANCE = 0.03
# A component is retained if both this many points and this fraction of all points support it.
MIN_SUPPORT_COUNT = 3
MIN_SUPPORT_FRACTION = 0.002
# The peak memory of a completion, measured on a cube that fills the grid, in bytes for each of resolution³ nodes.
BYTES_PER_NODE = 6
CORRECTED_BYTES_PER_NODE = 55
# The surface adds this many bytes times resolution².
SURFACE_BYTES = 4000


def check_resolution_fits_memory(resolution: int, correction: bool) -> None:
    """Raises `InsufficientMemoryError` if a mesh at `resolution`, with or without `correction`, may not fit."""
    bytes_per_node = CORRECTED_BYTES_PER_NODE if correction else BYTES_PER_NODE
    check_memory(bytes_per_node * resolution**3 + SURFACE_BYTES * resolution**2, f"`resolution` {resolution}")


def decode_mesh(field: ScalarField, sampling: SamplingConfig, seed_points: Points | None) -> MeshArrays:
    """Returns the zero isosurface of `field`, which is evaluated only along that surface.

    Args:
        field: The field, which is positive inside.
        sampling: Provides the grid's `resolution` and `bound`.
        seed_points: Observed points. They seed the isosurface search, and decide which components are retained.
    """
    mesh = extract_isosurface(field, sampling.resolution, sampling.bound, seed_points)
    return _remove_unsupported_components(mesh, seed_points)


def extract_grid_mesh(grid: FieldGrid, observed_points: Points | None) -> MeshArrays:
    """Returns the zero isosurface of `grid`. The `observed_points` decide which components are retained.

    Raises:
        NoSurfaceError: If the field does not change sign.
    """
    if (grid.values > 0).all() or (grid.values <= 0).all():
        raise NoSurfaceError("the model's field has no surface: it has the same sign at every grid node")
    mesh = extract_closed_surface(grid.values, grid.cell_size, -grid.bound)
    return _remove_unsupported_components(mesh, observed_points)


def _remove_unsupported_components(mesh: MeshArrays, observed_points: Points | None) -> MeshArrays:
    """Returns the largest component of `mesh`, and the others that `observed_points` support or, if None, are large.

    Cavities, whose volume is negative, are always removed.
    """
    vertices, faces = mesh
    labels = label_connected_components(faces)
    volumes = compute_component_volumes(vertices[faces], labels)
    keep_mask = volumes >= MIN_COMPONENT_VOLUME_FRACTION * volumes.max()
    if observed_points is not None and len(volumes) > 1:
        tree = cKDTree(vertices[faces[:, 0]], balanced_tree=False)
        distances, face_indices = tree.query(observed_points, distance_upper_bound=MAX_SUPPORT_DISTANCE)
        support_counts = np.bincount(labels[face_indices[np.isfinite(distances)]], minlength=len(volumes))
        min_support_count = max(MIN_SUPPORT_COUNT, MIN_SUPPORT_FRACTION * len(observed_points))
        keep_mask = (support_counts >= min_support_count) & (volumes > 0)
    keep_mask[volumes.argmax()] = True
    return select_faces(vertices, faces, keep_mask[labels])
