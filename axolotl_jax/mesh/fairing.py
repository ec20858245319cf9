"""Smooth interpolation over a mesh: harmonic for values such as colors, and thin-plate for positions."""

import numpy as np
from jaxtyping import Bool, Float
from scipy import sparse

from axolotl_jax.mesh.topology import Faces, Vertices, compute_areas

# Slivers have extreme cotangents.
MAX_COTANGENT = 20
# Attracts the unknown values to their initial ones, so that a component with no known value has a solution.
REGULARIZATION_WEIGHT = 1e-9


def interpolate_harmonically(
    faces: Faces, values: Float[np.ndarray, "vertices channels"], unknown_mask: Bool[np.ndarray, " vertices"]
) -> Float[np.ndarray, "vertices channels"]:
    """Returns `values` in which each vertex of `unknown_mask` has the mean value of its neighbors in `faces`."""
    faces = faces[unknown_mask[faces].any(1)]
    return _minimize_energy(_make_laplacian(faces, np.ones(faces.shape), len(values)), values, unknown_mask)


def fair_vertices(vertices: Vertices, faces: Faces, free_mask: Bool[np.ndarray, " vertices"]) -> Vertices:
    """Returns `vertices` with those of `free_mask` moved to minimize bending, which continues the adjacent surface."""
    support_mask = np.zeros(len(vertices), bool)
    support_mask[faces[free_mask[faces].any(1)]] = True
    faces = faces[support_mask[faces].any(1)]
    triangles = vertices[faces]
    areas = compute_areas(triangles).clip(1e-12)
    dot_products = ((np.roll(triangles, 1, 1) - triangles) * (np.roll(triangles, -1, 1) - triangles)).sum(2)
    cotangents = (dot_products / (2 * areas[:, None])).clip(-MAX_COTANGENT, MAX_COTANGENT)
    laplacian = _make_laplacian(faces, cotangents, len(vertices))[support_mask]
    vertex_areas = np.bincount(faces.ravel(), areas.repeat(3), len(vertices))[support_mask]
    return _minimize_energy(laplacian.T @ sparse.diags_array(1 / vertex_areas) @ laplacian, vertices, free_mask)


def _make_laplacian(faces: Faces, weights: Float[np.ndarray, "faces 3"], vertex_count: int) -> sparse.csr_array:
    """Returns the graph Laplacian in which each corner of `faces` adds its weight to the opposite edge."""
    indices = (np.roll(faces, 1, 1).ravel(), np.roll(faces, -1, 1).ravel())
    adjacency = sparse.coo_array((weights.ravel(), indices), shape=(vertex_count, vertex_count))
    adjacency = adjacency + adjacency.T
    return sparse.csr_array(sparse.diags_array(adjacency.sum(1)) - adjacency)


def _minimize_energy(
    matrix: sparse.sparray, values: Float[np.ndarray, "vertices channels"], unknown_mask: Bool[np.ndarray, " vertices"]
) -> Float[np.ndarray, "vertices channels"]:
    """Returns the x that minimizes xᵀ·`matrix`·x and equals `values` outside `unknown_mask`."""
    rows = sparse.csr_array(matrix)[unknown_mask]
    system = rows[:, unknown_mask] + REGULARIZATION_WEIGHT * sparse.eye_array(rows.shape[0])
    solution = values.astype(float)
    if unknown_mask.any():
        solution[unknown_mask] -= sparse.linalg.splu(sparse.csc_array(system)).solve(rows @ solution)
    return solution
