"""Removes the intersections between completed objects. They arise where neighbors occlude each other."""

import itertools
from collections.abc import Mapping
from dataclasses import replace

import manifold3d
import numpy as np
import trimesh
from scipy.spatial import cKDTree

from axolotl_jax.apps.scenes.floor import get_observed_points
from axolotl_jax.completion.model import Result
from axolotl_jax.geometry import Frame
from axolotl_jax.io.mesh_writer import get_vertex_colors
from axolotl_jax.io.scene_file import Floor
from axolotl_jax.mesh.components import compute_component_volumes, label_connected_components
from axolotl_jax.mesh.decimation import decimate_to_face_count, from_manifold, to_manifold

# A component that a cut disconnects is removed if it has less than this fraction of the object's original volume.
MIN_FRAGMENT_VOLUME_FRACTION = 0.01
# In the model frame. A cut leaves shorter edges, whose vertices would merge when they are stored as float32.
MIN_EDGE_LENGTH = 1e-4


def resolve_overlaps(results: Mapping[int, Result], floor: Floor, max_face_count: int | None) -> dict[int, Result]:
    """Returns `results` with watertight meshes that lie above `floor` and do not intersect each other.

    Each connected intersection remains part of the object whose observed points are nearer to it, and is subtracted
    from the other. An object of which nothing remains is omitted. A cut mesh is decimated to `max_face_count` again.
    """
    # Coordinates are relative to the floor's point, to keep their precision in a georeferenced capture.
    floor_frame = Frame(floor.point)
    original_solids = {
        instance_id: to_manifold(floor_frame.to_model(result.mesh.vertices), result.mesh.faces)
        for instance_id, result in results.items()
    }
    solids = dict(original_solids)
    point_trees = {}
    for instance_id, result in results.items():
        point_trees[instance_id] = cKDTree(floor_frame.to_model(get_observed_points(result)))
        heights = floor_frame.to_model(result.mesh.vertices) @ floor.normal
        if heights.min() * result.frame.scale < -MIN_EDGE_LENGTH:
            solids[instance_id] = solids[instance_id].trim_by_plane(tuple(floor.normal), 0)

    for instance_ids in itertools.combinations(results, 2):
        first_id, second_id = instance_ids
        for intersection in (solids[first_id] ^ solids[second_id]).decompose():
            vertices, _ = from_manifold(intersection)
            if not len(vertices):
                continue
            mean_distances = [point_trees[instance_id].query(vertices)[0].mean() for instance_id in instance_ids]
            farther_id = instance_ids[np.argmax(mean_distances)]
            solids[farther_id] -= _inflate_solid(intersection, MIN_EDGE_LENGTH / results[farther_id].frame.scale)

    resolved_results = {}
    for instance_id, result in results.items():
        if solids[instance_id] is original_solids[instance_id]:
            resolved_results[instance_id] = result
            continue
        min_volume = MIN_FRAGMENT_VOLUME_FRACTION * original_solids[instance_id].volume()
        solid = _remove_fragments(solids[instance_id], min_volume).simplify(MIN_EDGE_LENGTH / result.frame.scale)
        if not solid.is_empty():
            vertices, faces = from_manifold(solid)
            resolved_results[instance_id] = _replace_mesh(result, floor_frame.to_world(vertices), faces, max_face_count)
    return resolved_results


def _remove_fragments(solid: manifold3d.Manifold, min_volume: float) -> manifold3d.Manifold:
    """Returns `solid` without the components and cavities whose volume is below `min_volume`."""
    if solid.is_empty():
        return solid
    vertices, faces = from_manifold(solid)
    labels = label_connected_components(faces)
    is_large = abs(compute_component_volumes(vertices[faces], labels)) >= min_volume
    return to_manifold(vertices, faces[is_large[labels]]) if is_large.any() else manifold3d.Manifold()


def _inflate_solid(solid: manifold3d.Manifold, distance: float) -> manifold3d.Manifold:
    """Returns `solid` with its vertices moved outward by `distance`.

    An intersection shares faces with both of its operands, and subtracting it as it is would leave degenerate sheets.
    """
    vertices, faces = from_manifold(solid)
    return to_manifold(vertices + distance * trimesh.Trimesh(vertices, faces, process=False).vertex_normals, faces)


def _replace_mesh(result: Result, vertices: np.ndarray, faces: np.ndarray, max_face_count: int | None) -> Result:
    """Returns `result` with a new mesh, whose vertices take the color and spread of the nearest original vertex."""
    if max_face_count:
        vertices, faces = decimate_to_face_count(result.frame.to_model(vertices), faces, max_face_count)
        vertices = result.frame.to_world(vertices)
    _, nearest_indices = cKDTree(result.mesh.vertices).query(vertices)
    has_colors = result.mesh.visual is not None and result.mesh.visual.kind == "vertex"
    colors = get_vertex_colors(result.mesh)[nearest_indices] if has_colors else None
    mesh = trimesh.Trimesh(vertices, faces, vertex_colors=colors, process=False)
    return replace(result, mesh=mesh, spread=None if result.spread is None else result.spread[nearest_indices])
