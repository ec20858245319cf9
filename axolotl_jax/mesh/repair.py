"""Closes the holes of a mesh with parts of a generated shape, and keeps the mesh's own faces."""

from dataclasses import dataclass

import numpy as np
import trimesh
from jaxtyping import Int

from axolotl_jax.geometry.frames import Frame
from axolotl_jax.mesh.assembly import KeptSurface, SourceMesh, assemble_mesh
from axolotl_jax.mesh.clipping import FacePieces
from axolotl_jax.mesh.patches import select_patches
from axolotl_jax.mesh.stitching import Patch, stitch_patch
from axolotl_jax.mesh.topology import (
    EdgeTable,
    compute_area_vectors,
    find_boundary_loops,
    label_graph_components,
)
from axolotl_jax.mesh.triangulation import list_polygon_edges

# A component is a flat sheet if the sum of its area vectors is this fraction of its area, unless it is a mere fragment.
MIN_SHEET_FLATNESS = 0.98
MIN_SHEET_AREA_FRACTION = 0.01
MAX_LISTED_BOUNDARY_COUNT = 3


@dataclass(frozen=True)
class RepairReport:
    """What `repair_mesh` did.

    Attributes:
        kept_faces: The number of the input's faces that are unchanged. They are the first faces of the result.
        removed_faces: The number of the input's faces that were removed, because they had collapsed or formed a fin.
        added_faces: The number of new faces.
        holes: The number of the input's boundary loops.
        generated_holes: How many of those were joined to the generated shape. The others were filled smoothly.
        open_boundaries: A point on each boundary that could not be closed, in world coordinates.
        non_manifold_edges: The number of the result's edges that have more than two faces.
    """

    kept_faces: int
    removed_faces: int
    added_faces: int
    holes: int
    generated_holes: int
    open_boundaries: tuple[tuple[float, ...], ...]
    non_manifold_edges: int

    def describe(self) -> str:
        """Returns the counts as one line of text."""
        return (
            f"Kept {self.kept_faces:,} of {self.kept_faces + self.removed_faces:,} faces, and added "
            f"{self.added_faces:,} in {self.holes} hole(s), of which the model generated {self.generated_holes}"
        )


def repair_mesh(source: SourceMesh, generated: trimesh.Trimesh) -> tuple[trimesh.Trimesh, RepairReport]:
    """Returns `source` with its holes closed, and a report. `generated` is a closed mesh in the same coordinates."""
    triangles = source.textured.triangles
    frame = Frame.from_bounding_box(triangles.reshape(-1, 3))
    kept_surface = KeptSurface.from_pieces(FacePieces.from_faces(np.arange(len(triangles))), frame.to_model(triangles))
    rims = find_boundary_loops(kept_surface.oriented_faces)
    candidates = Patch(frame.to_model(generated.vertices), np.asarray(generated.faces))
    patch, is_spanned = select_patches(kept_surface.vertices, kept_surface.oriented_faces, rims, candidates)
    stitched = stitch_patch(
        kept_surface.vertices, kept_surface.oriented_faces, patch, _find_unfillable_edges(kept_surface, rims)
    )
    mesh = assemble_mesh(source, kept_surface, stitched, frame)
    report = RepairReport(
        kept_faces=len(kept_surface.faces),
        removed_faces=len(triangles) - len(kept_surface.faces),
        added_faces=len(stitched.new_faces),
        holes=len(rims),
        generated_holes=int(is_spanned.sum()),
        open_boundaries=locate_boundaries(mesh),
        non_manifold_edges=int((EdgeTable.from_faces(np.asarray(mesh.faces)).face_counts > 2).sum()),
    )
    return mesh, report


def locate_boundaries(mesh: trimesh.Trimesh) -> tuple[tuple[float, ...], ...]:
    """Returns one vertex position on each connected boundary of the welded `mesh`. A closed mesh has none."""
    table = EdgeTable.from_faces(np.asarray(mesh.faces))
    edges = table.edges[table.boundary_mask]
    _, first_occurrences = np.unique(label_graph_components(len(mesh.vertices), edges)[edges[:, 0]], return_index=True)
    return tuple(map(tuple, mesh.vertices[edges[first_occurrences, 0]].tolist()))


def describe_boundaries(points: tuple[tuple[float, ...], ...]) -> str:
    """Returns a message that the mesh is open at `points`, the result of `locate_boundaries`."""
    locations = ["({:.8g}, {:.8g}, {:.8g})".format(*point) for point in points[:MAX_LISTED_BOUNDARY_COUNT]]
    ellipsis = ", ..." if len(points) > MAX_LISTED_BOUNDARY_COUNT else ""
    return f"The mesh is not closed: it has {len(points)} open boundary(ies), at {', '.join(locations)}{ellipsis}"


def _find_unfillable_edges(kept_surface: KeptSurface, rims: list[list[int]]) -> Int[np.ndarray, "edges 2"]:
    """Returns edges of those of `rims` that bound no volume: non-orientable ones, and the outlines of flat sheets."""
    table = EdgeTable.from_faces(kept_surface.oriented_faces)
    net_directions = np.bincount(table.edge_indices, table.directions)
    edges = table.edges[(net_directions != 0) & ~table.boundary_mask].tolist()
    vertex_labels = label_graph_components(len(kept_surface.vertices), table.edges)
    face_labels = vertex_labels[kept_surface.faces[:, 0]]
    area_vectors = compute_area_vectors(kept_surface.vertices[kept_surface.oriented_faces])
    areas = np.bincount(face_labels, np.linalg.norm(area_vectors, axis=1))
    normals = np.stack([np.bincount(face_labels, coordinates) for coordinates in area_vectors.T], 1)
    is_flat = np.linalg.norm(normals, axis=1) > MIN_SHEET_FLATNESS * areas
    is_sheet = is_flat & (areas > MIN_SHEET_AREA_FRACTION * areas.sum())
    for rim in rims:
        label = vertex_labels[rim[0]]
        # The fill of a sheet's outline would face the opposite way, unlike the fill of a hole in the sheet.
        rim_vertices = kept_surface.vertices[rim]
        if is_sheet[label] and np.cross(np.roll(rim_vertices, 1, 0), rim_vertices).sum(0) @ normals[label] < 0:
            edges += list_polygon_edges(rim)
    return np.array(edges, int).reshape(-1, 2)
