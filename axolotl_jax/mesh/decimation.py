"""Decimation of watertight meshes that preserves watertightness, through Manifold. Lengths are in the model frame."""

import manifold3d
import numpy as np
from jaxtyping import Float, Int
from scipy.spatial import cKDTree

from axolotl_jax.errors import InputError
from axolotl_jax.mesh.sampling import sample_surface_points

MIN_TOLERANCE = 1e-5
MAX_TOLERANCE = 1.0
BISECTION_STEP_COUNT = 9
MIN_RETAINED_AREA_FRACTION = 0.7
# A component was removed if any of this many samples of the original surface is MAX_PROBE_DISTANCE from the result.
PROBE_COUNT = 5000
MAX_PROBE_DISTANCE = 0.08


def decimate_to_face_count(
    vertices: Float[np.ndarray, "vertices 3"], faces: Int[np.ndarray, "faces 3"], max_face_count: int
) -> tuple[Float[np.ndarray, "new_vertices 3"], Int[np.ndarray, "new_faces 3"]]:
    """Returns `(vertices, faces)` with at most `max_face_count` faces, at about the smallest tolerance that allows it.

    Raises:
        InputError: If no tolerance reaches `max_face_count` and retains `MIN_RETAINED_AREA_FRACTION` of the area.
    """
    if len(faces) <= max_face_count:
        return vertices, faces
    manifold = to_manifold(vertices, faces)
    lower_tolerance = MIN_TOLERANCE
    upper_tolerance = MAX_TOLERANCE
    best_candidate = None
    for _ in range(BISECTION_STEP_COUNT):
        tolerance = np.sqrt(lower_tolerance * upper_tolerance)
        candidate = manifold.simplify(tolerance)
        if candidate.num_tri() > max_face_count:
            lower_tolerance = tolerance
        else:
            upper_tolerance = tolerance
            best_candidate = candidate
    # A thin component collapses completely once the tolerance exceeds its thickness.
    if best_candidate is None or best_candidate.surface_area() < MIN_RETAINED_AREA_FRACTION * manifold.surface_area():
        raise InputError(f"decimating to {max_face_count} faces would remove parts of the shape; allow more faces")
    return from_manifold(best_candidate)


def decimate_to_tolerance(
    vertices: Float[np.ndarray, "vertices 3"], faces: Int[np.ndarray, "faces 3"], tolerance: float
) -> tuple[Float[np.ndarray, "new_vertices 3"], Int[np.ndarray, "new_faces 3"]]:
    """Returns `(vertices, faces)` decimated within `tolerance`, which is reduced until no thin component collapses."""
    manifold = to_manifold(vertices, faces)
    rng = np.random.default_rng(0)
    probes = sample_surface_points(rng, vertices[faces], PROBE_COUNT)
    while tolerance > MIN_TOLERANCE:
        new_vertices, new_faces = from_manifold(manifold.simplify(tolerance))
        if len(new_faces):
            new_points = sample_surface_points(rng, new_vertices[new_faces], 10 * PROBE_COUNT)
            probe_distances, _ = cKDTree(new_points).query(probes)
            if probe_distances.max() < MAX_PROBE_DISTANCE:
                return new_vertices, new_faces
        tolerance /= 4
    return vertices, faces


def to_manifold(vertices: Float[np.ndarray, "vertices 3"], faces: Int[np.ndarray, "faces 3"]) -> manifold3d.Manifold:
    """Returns the float64 `Manifold` of the watertight mesh (`vertices`, `faces`)."""
    return manifold3d.Manifold(
        manifold3d.Mesh64(np.array(vertices, np.float64, order="C"), np.array(faces, np.uint64, order="C"))
    )


def from_manifold(manifold: manifold3d.Manifold) -> tuple[Float[np.ndarray, "vertices 3"], Int[np.ndarray, "faces 3"]]:
    """Returns `(vertices, faces)` of `manifold`."""
    mesh = manifold.to_mesh64()
    return np.array(mesh.vert_properties[:, :3], np.float64), np.array(mesh.tri_verts, np.int64)
