"""Conversion of any triangle soup to a watertight mesh with no overlapping components."""

import manifold3d
import numpy as np
from jaxtyping import Float, Int

from axolotl_jax.mesh.components import (
    compute_component_volumes,
    label_connected_components,
    weld_vertices,
)
from axolotl_jax.mesh.decimation import from_manifold, to_manifold
from axolotl_jax.mesh.holes import classify_boundary_edges, make_fans
from axolotl_jax.mesh.proximity import ProximityQuery, compute_projection_offsets
from axolotl_jax.mesh.sdf import compute_sdf_grid
from axolotl_jax.mesh.topology import EdgeTable, find_distinct_faces

REMESHING_RESOLUTION = 160
# An inverted component is a cavity if more than this fraction of its volume is inside the other components.
MIN_CAVITY_OVERLAP_FRACTION = 0.999


def make_watertight(
    triangles: Float[np.ndarray, "faces 3 3"],
) -> tuple[Float[np.ndarray, "vertices 3"], Int[np.ndarray, "new_faces 3"], bool]:
    """Converts `triangles`, normalized to [-1, 1]³, to a watertight mesh.

    If every component is already watertight, the result is their exact boolean union. Otherwise holes are filled and
    the mesh is resampled through an SDF grid, which also removes cavities.

    Returns:
        `(vertices, faces, is_exact)`. `is_exact` is False if the mesh was resampled.
    """
    union = _compute_boolean_union(triangles)
    if union is not None:
        vertices, faces = from_manifold(union)
        return vertices, faces, True
    vertices, faces = weld_vertices(triangles)
    boundary_edges, _ = classify_boundary_edges(vertices, faces)
    filled_triangles = np.concatenate([triangles, make_fans(vertices, boundary_edges)])
    sdf_grid = compute_sdf_grid(filled_triangles, REMESHING_RESOLUTION)
    vertices, faces = sdf_grid.extract_mesh()
    closest = ProximityQuery(filled_triangles).find_closest_points(vertices)
    return vertices + compute_projection_offsets(vertices, closest, sdf_grid.cell_size), faces, False


def extract_cavity_triangles(triangles: Float[np.ndarray, "faces 3 3"]) -> Float[np.ndarray, "cavity_faces 3 3"]:
    """Returns the boundaries of the enclosed cavities of `triangles`. It is empty unless the mesh is watertight."""
    _, welded_faces = weld_vertices(triangles)
    volumes = compute_component_volumes(triangles, label_connected_components(welded_faces))
    if not volumes.min() < 0 < volumes.max():
        return triangles[:0]
    union = _compute_boolean_union(triangles)
    if union is None:
        return triangles[:0]
    vertices, faces = from_manifold(union)
    labels = label_connected_components(faces)
    is_cavity = compute_component_volumes(vertices[faces], labels) < 0
    return vertices[faces[is_cavity[labels]]]


def _compute_boolean_union(triangles: Float[np.ndarray, "faces 3 3"]) -> manifold3d.Manifold | None:
    """Returns the union of the components of `triangles` minus their cavities, or None if they bound no volume.

    A component is inverted if its winding is opposite to that of the largest component.
    """
    vertices, faces = weld_vertices(triangles)
    faces = faces[find_distinct_faces(faces)]
    if (EdgeTable.from_faces(faces).face_counts != 2).any():
        return None
    try:
        components = to_manifold(vertices, faces).decompose()
    except manifold3d.ManifoldError:  # The winding of the faces is inconsistent.
        return None
    largest_signed_volume = max((component.volume() for component in components), key=abs, default=0)
    if not largest_signed_volume:
        return None
    regular_components: list[manifold3d.Manifold] = []
    inverted_components: list[manifold3d.Manifold] = []
    for component in components:
        component_vertices, component_faces = from_manifold(component)
        outward_facing = component
        if not component.volume() > 0:
            outward_facing = to_manifold(component_vertices, component_faces[:, ::-1])
        if component.volume() * largest_signed_volume > 0:
            regular_components.append(outward_facing)
        else:
            inverted_components.append(outward_facing)
    union = manifold3d.Manifold.batch_boolean(regular_components, manifold3d.OpType.Add)
    for component in inverted_components:
        intersection = component ^ union
        is_cavity = intersection.volume() > MIN_CAVITY_OVERLAP_FRACTION * component.volume()
        union = union - component if is_cavity else union + component
    return union
