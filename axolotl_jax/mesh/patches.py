"""Selects the parts of a generated mesh that span the holes of an input mesh. Lengths are in the model frame."""

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.spatial import cKDTree

from axolotl_jax.mesh.fairing import interpolate_harmonically
from axolotl_jax.mesh.sampling import sample_surface
from axolotl_jax.mesh.stitching import Patch, append_normals
from axolotl_jax.mesh.topology import (
    EdgeTable,
    Faces,
    Vertices,
    compute_vertex_normals,
    label_graph_components,
    normalize_vectors,
)

SURFACE_SAMPLE_COUNT = 200_000
# A generated vertex duplicates the input if a sample is within this distance, in position and weighted normal.
MAX_COVERED_DISTANCE = 0.025
# A patch fits if this fraction of its boundary is near the holes' rims, and the same fraction of those rims is near it.
MAX_RIM_DISTANCE = 0.08
MIN_MATCHED_FRACTION = 0.85
# The minimum mean cosine between the normals on the two sides of a seam.
MIN_SEAM_COSINE = 0.7
# A small model thickens walls that are thinner than this.
MAX_WALL_THICKNESS = 0.1


def select_patches(
    vertices: Vertices, faces: Faces, rims: list[list[int]], generated: Patch
) -> tuple[Patch, Bool[np.ndarray, " rims"]]:
    """Returns the parts of the closed mesh `generated` that continue the mesh (`vertices`, `faces`) across its `rims`.

    A part that follows only some of a rim, or that turns away from the surface, is rejected. The model generates such
    parts where it reproduces a hole, or takes the object for a hollow shell.

    Returns:
        `(patch, is_spanned)`. `is_spanned` is True for each of `rims` that the patch is adjacent to.
    """
    samples = sample_surface(np.random.default_rng(0), vertices[faces], SURFACE_SAMPLE_COUNT)
    generated_normals = compute_vertex_normals(*generated)
    tree = cKDTree(append_normals(samples.points, samples.normals), balanced_tree=False)
    features = append_normals(generated.vertices, generated_normals)
    distances, sample_indices = tree.query(features, distance_upper_bound=MAX_COVERED_DISTANCE)
    is_covered = np.isfinite(distances)
    candidate_faces = _remove_pinched_vertices(generated.faces[~is_covered[generated.faces].any(1)])
    if not rims or not len(candidate_faces):
        return Patch(generated.vertices, generated.faces[:0]), np.zeros(len(rims), bool)

    table = EdgeTable.from_faces(candidate_faces)
    labels = label_graph_components(len(generated.vertices), table.edges)
    boundary_indices = np.unique(table.edges[table.boundary_mask])
    rim_features, rim_labels = _sample_rims(append_normals(vertices, compute_vertex_normals(vertices, faces)), rims)
    accepted_labels, is_spanned = _match_boundaries(
        features[boundary_indices], labels[boundary_indices], rim_features, rim_labels
    )
    is_accepted = np.isin(labels, accepted_labels)

    # Where the two surfaces overlap, their offset is known. Extending it over the patches removes the step at the seam.
    normals = samples.normals[sample_indices[is_covered]]
    heights = ((samples.points[sample_indices[is_covered]] - generated.vertices[is_covered]) * normals).sum(1)
    offsets = np.zeros(generated.vertices.shape)
    offsets[is_covered] = heights[:, None] * normals
    offsets = interpolate_harmonically(generated.faces, offsets, is_accepted)
    patch_vertices = _limit_wall_thickness(generated.vertices + offsets, generated.faces, is_accepted)
    return Patch(patch_vertices, candidate_faces[is_accepted[candidate_faces[:, 0]]]), is_spanned


def _limit_wall_thickness(vertices: Vertices, faces: Faces, patch_mask: Bool[np.ndarray, " vertices"]) -> Vertices:
    """Returns `vertices` with those of `patch_mask` moved inward where a thin wall is thicker than around its hole."""
    normals = compute_vertex_normals(vertices, faces)
    tree = cKDTree(append_normals(vertices, -normals, MAX_WALL_THICKNESS), balanced_tree=False)
    adjacent_mask = np.zeros(len(vertices), bool)
    adjacent_mask[faces[patch_mask[faces].any(1)]] = True
    features = append_normals(vertices, normals, MAX_WALL_THICKNESS)[adjacent_mask]
    distances, opposite_indices = tree.query(features)
    thicknesses = np.zeros(len(vertices))
    thicknesses[adjacent_mask] = np.vecdot(vertices[adjacent_mask] - vertices[opposite_indices], normals[adjacent_mask])
    is_wall = np.zeros(len(vertices), bool)
    is_wall[adjacent_mask] = (distances < MAX_WALL_THICKNESS) & (thicknesses[adjacent_mask] > 0)
    # The edge of a wall has no thickness of its own, so it is left out of the interpolation.
    wall_faces = faces[is_wall[faces].all(1)]
    expected_thicknesses = interpolate_harmonically(wall_faces, thicknesses[:, None], patch_mask & is_wall)[:, 0]
    offsets = (thicknesses - expected_thicknesses).clip(0)[:, None] / 2 * normals
    return vertices - interpolate_harmonically(faces, offsets, patch_mask & ~is_wall)


def _remove_pinched_vertices(faces: Faces) -> Faces:
    """Returns `faces` without those around a vertex at which the boundary touches itself, until there is none."""
    while True:
        table = EdgeTable.from_faces(faces)
        pinched_indices = np.flatnonzero(np.bincount(table.edges[table.boundary_mask].ravel()) > 2)
        if not len(pinched_indices):
            return faces
        faces = faces[~np.isin(faces, pinched_indices).any(1)]


def _sample_rims(
    features: Float[np.ndarray, "vertices 6"], rims: list[list[int]]
) -> tuple[Float[np.ndarray, "samples 6"], Int[np.ndarray, " samples"]]:
    """Returns `features` interpolated at equal intervals along each of `rims`, and the rim index of each sample."""
    rim_samples = []
    for rim in rims:
        rim_features = features[[*rim, rim[0]]]
        edge_lengths = np.linalg.norm(np.diff(rim_features[:, :3], axis=0), axis=1)
        arc_lengths = np.cumulative_sum(edge_lengths, include_initial=True)
        sample_lengths = np.arange(0, arc_lengths[-1], MAX_COVERED_DISTANCE / 2)
        rim_samples.append(np.stack([np.interp(sample_lengths, arc_lengths, column) for column in rim_features.T], 1))
    return np.concatenate(rim_samples), np.repeat(np.arange(len(rims)), [len(samples) for samples in rim_samples])


def _match_boundaries(
    patch_features: Float[np.ndarray, "points 6"],
    patch_labels: Int[np.ndarray, " points"],
    rim_features: Float[np.ndarray, "samples 6"],
    rim_labels: Int[np.ndarray, " samples"],
) -> tuple[Int[np.ndarray, " accepted"], Bool[np.ndarray, " rims"]]:
    """Returns the labels of the patches whose boundaries match whole rims, and a mask of the rims that they match."""
    distances, nearest_indices = cKDTree(rim_features).query(patch_features)
    is_near = distances < MAX_RIM_DISTANCE
    cosines = (normalize_vectors(patch_features[:, 3:]) * normalize_vectors(rim_features[nearest_indices, 3:])).sum(1)
    rim_sizes = np.bincount(rim_labels)
    is_spanned = np.zeros(len(rim_sizes), bool)
    accepted_labels = []
    # The largest patch has the first choice of rims.
    near_counts = np.bincount(patch_labels, is_near)
    for label in np.argsort(-near_counts)[: np.count_nonzero(near_counts)]:
        mask = patch_labels == label
        if is_near[mask].mean() < MIN_MATCHED_FRACTION or cosines[mask].mean() < MIN_SEAM_COSINE:
            continue
        rim_distances, _ = cKDTree(patch_features[mask]).query(rim_features, distance_upper_bound=MAX_RIM_DISTANCE)
        is_matched = np.bincount(rim_labels, np.isfinite(rim_distances)) >= MIN_MATCHED_FRACTION * rim_sizes
        is_matched &= np.isin(np.arange(len(rim_sizes)), rim_labels[nearest_indices[mask]]) & ~is_spanned
        if is_matched[rim_labels[nearest_indices[mask]]].mean() >= MIN_MATCHED_FRACTION:
            accepted_labels.append(label)
            is_spanned |= is_matched
    return np.array(accepted_labels, int), is_spanned
