"""Builds the edited mesh from the blended one: spliced into the original's faces, or remeshed as a whole."""

from contextlib import suppress

import numpy as np
import trimesh
from jaxtyping import Float, Int
from scipy.spatial import cKDTree

from axolotl_jax.apps.editing.blending import BlendedMesh
from axolotl_jax.apps.editing.painting import PaintedView
from axolotl_jax.apps.editing.regions import EditRegion
from axolotl_jax.arrays import Points
from axolotl_jax.errors import InputError
from axolotl_jax.geometry import Frame
from axolotl_jax.mesh.assembly import KeptSurface, SourceMesh, assemble_mesh
from axolotl_jax.mesh.clipping import clip_triangles
from axolotl_jax.mesh.components import weld_vertices
from axolotl_jax.mesh.decimation import decimate_to_face_count
from axolotl_jax.mesh.holes import classify_boundary_edges
from axolotl_jax.mesh.proximity import sample_nearby_colors
from axolotl_jax.mesh.stitching import Patch, stitch_patch
from axolotl_jax.mesh.textured_mesh import TexturedMesh
from axolotl_jax.mesh.topology import EdgeTable, find_distinct_faces
from axolotl_jax.observation import OBJECT
from axolotl_jax.rendering.vertex_colors import inpaint_vertex_colors, project_vertex_colors

# The width of the strip of faces that joins the original to the generated part, in the model frame.
SEAM_WIDTH = 0.012
# The generated part is not decimated to fewer faces than this.
MIN_GENERATED_FACE_COUNT = 500


def splice_region(
    source: SourceMesh,
    frame: Frame,
    blended: BlendedMesh,
    region: EditRegion,
    painted_view: PaintedView | None = None,
    max_face_count: int | None = None,
) -> trimesh.Trimesh | None:
    """Returns the faces of `source` outside `region`, joined to the part of `blended` inside it, in world coordinates.

    The holes of `source` are filled. Its open sheets and the openings of its single-walled containers remain open.

    Args:
        source: The original mesh.
        frame: The transform from the world to the coordinates of `blended`, `region` and `painted_view`.
        blended: The result of `blend_meshes`.
        region: The edit region.
        painted_view: Colors the new faces that it shows.
        max_face_count: The new faces are decimated to meet this limit. The result is None if that is not enough.
    """
    triangles = frame.to_model(source.textured.triangles)
    kept_surface = KeptSurface.from_pieces(*clip_triangles(triangles, region.signed_distance))
    vertices = blended.vertices
    faces = blended.faces
    if max_face_count:
        if max_face_count - len(kept_surface.faces) < MIN_GENERATED_FACE_COUNT:
            return None
        with suppress(InputError):  # The face count is checked below.
            vertices, faces = decimate_to_face_count(vertices, faces, max_face_count - len(kept_surface.faces))

    _, patch_triangles = clip_triangles(vertices[faces], lambda points: SEAM_WIDTH - region.signed_distance(points))
    patch_vertices, patch_faces = weld_vertices(patch_triangles)
    patch = Patch(patch_vertices, patch_faces[find_distinct_faces(patch_faces)])
    stitched = stitch_patch(
        kept_surface.vertices, kept_surface.oriented_faces, patch, _find_intended_edges(triangles, kept_surface, region)
    )
    if max_face_count and len(kept_surface.faces) + len(stitched.new_faces) > max_face_count:
        return None
    patch_colors = None
    if not source.textured.is_untextured:
        patch_colors = _compute_colors(
            patch.vertices, source.textured.transform_to_frame(frame), blended, region, painted_view
        )
    return assemble_mesh(source, kept_surface, stitched, frame, patch_colors)


def remesh_blended(
    original: TexturedMesh,
    frame: Frame,
    blended: BlendedMesh,
    region: EditRegion,
    painted_view: PaintedView | None,
    max_face_count: int | None,
) -> trimesh.Trimesh:
    """Returns all of `blended` in world coordinates, with the colors of `original`, which is in `frame`, per vertex."""
    vertices = blended.vertices
    faces = blended.faces
    if max_face_count:
        vertices, faces = decimate_to_face_count(vertices, faces, max_face_count)
    vertex_colors = None
    if not original.is_untextured:
        colors = _compute_colors(vertices, original, blended, region, painted_view)
        vertex_colors = inpaint_vertex_colors(vertices, 255 * colors, np.isfinite(colors[:, 0]))
    return trimesh.Trimesh(frame.to_world(vertices), faces, vertex_colors=vertex_colors, process=False)


def _compute_colors(
    points: Points, original: TexturedMesh, blended: BlendedMesh, region: EditRegion, painted_view: PaintedView | None
) -> Float[np.ndarray, "points 3"]:
    """Returns the colors in [0, 1] of `points` on `blended`, or NaN where they have to be interpolated.

    A point in `region` that `painted_view` shows takes its color. Any other point near `original` takes that mesh's.
    """
    colors = sample_nearby_colors(original, points)
    if painted_view is None:
        return colors
    images, camera = painted_view
    painted_colors, visible_mask = project_vertex_colors(
        blended.vertices, blended.faces, images.image[None], images.labels[None] == OBJECT, camera[None]
    )
    _, vertex_indices = cKDTree(blended.vertices).query(points)
    is_painted = visible_mask[vertex_indices] & (region.signed_distance(points) > 0)
    return np.where(is_painted[:, None], painted_colors[vertex_indices] / 255, colors)


def _find_intended_edges(
    triangles: Float[np.ndarray, "faces 3 3"], kept_surface: KeptSurface, region: EditRegion
) -> Int[np.ndarray, "edges 2"]:
    """Returns the boundary edges of `kept_surface` that `triangles` also has, except those of its holes."""
    vertices, faces = weld_vertices(triangles)
    boundary_edges, hole_mask = classify_boundary_edges(vertices, faces)
    corner_weights = kept_surface.pieces.interpolate(np.isin(faces, boundary_edges[~hole_mask])[..., None])[..., 0]
    table = EdgeTable.from_faces(kept_surface.faces)
    edges = table.edges[table.boundary_mask]
    is_off_cut = region.signed_distance(kept_surface.vertices[edges].mean(1)) < -SEAM_WIDTH / 2
    return edges[np.isin(edges, kept_surface.faces[np.isclose(corner_weights, 1)]).all(1) & is_off_cut]
