"""Combines the preserved faces of a source mesh and new faces into one welded mesh with the source's materials."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import trimesh
from jaxtyping import Float, Int

from axolotl_jax.geometry.frames import Frame
from axolotl_jax.mesh.appearance import (
    COLOR_CHANNELS,
    DEFAULT_MATERIAL,
    NORMAL_CHANNELS,
    Appearance,
    Material,
    MaterialVisuals,
    convert_srgb_to_linear,
)
from axolotl_jax.mesh.clipping import FacePieces
from axolotl_jax.mesh.components import weld_vertices
from axolotl_jax.mesh.fairing import interpolate_harmonically
from axolotl_jax.mesh.holes import make_fans
from axolotl_jax.mesh.stitching import StitchedMesh
from axolotl_jax.mesh.textured_mesh import TexturedMesh
from axolotl_jax.mesh.topology import (
    Faces,
    Vertices,
    compute_vertex_normals,
    find_boundary_loops,
    find_distinct_faces,
    find_fins,
    orient_faces,
)

PATCH_MATERIAL_NAME = "patch"
# A corner's color is sampled this fraction of the way to its face's centroid, away from the border of its UV chart.
COLOR_SAMPLE_INSET = 0.3


class SourceMesh(NamedTuple):
    """A triangle soup in world coordinates, in the form that is rendered and in the form that is written."""

    textured: TexturedMesh
    appearance: Appearance


class KeptSurface(NamedTuple):
    """The part of a `SourceMesh` that is preserved, welded across its UV and material seams."""

    pieces: FacePieces
    vertices: Vertices  # In the model frame.
    faces: Faces  # One for each piece, with its winding.
    oriented_faces: Faces  # The same faces, wound consistently and facing outward.

    @classmethod
    def from_pieces(cls, pieces: FacePieces, triangles: Float[np.ndarray, "pieces 3 3"]) -> KeptSurface:
        """Returns `pieces`, at the model-frame positions `triangles`, without fins or collapsed faces."""
        vertices, faces = weld_vertices(triangles)
        is_valid = find_distinct_faces(faces)
        is_valid[is_valid] = ~find_fins(vertices, faces[is_valid])
        oriented_faces = orient_faces(faces[is_valid])
        loops = find_boundary_loops(oriented_faces)
        loop_edges = [(loop[index - 1], vertex) for loop in loops for index, vertex in enumerate(loop)]
        caps = make_fans(vertices, np.array(loop_edges, int).reshape(-1, 2))
        if np.linalg.det(np.concatenate([vertices[oriented_faces], caps])).sum() < 0:
            oriented_faces = oriented_faces[:, ::-1]
        return cls(pieces.take(is_valid), vertices, faces[is_valid], oriented_faces)


def assemble_mesh(
    source: SourceMesh,
    kept_surface: KeptSurface,
    stitched: StitchedMesh,
    frame: Frame,
    patch_colors: Float[np.ndarray, "patch_vertices 3"] | None = None,
) -> trimesh.Trimesh:
    """Returns the faces of `kept_surface`, in order, followed by the new faces of `stitched`, in world coordinates.

    Args:
        source: The mesh that contains `kept_surface`. Its coordinates are copied, not transformed to `frame` and back.
        kept_surface: The preserved surface.
        stitched: The result of `stitch_patch` for the oriented faces of `kept_surface`.
        frame: The transform from the world to the coordinates of `kept_surface` and `stitched`.
        patch_colors: The sRGB colors in [0, 1] of the patch's vertices. Those that are NaN, or all if it is None, are
            interpolated from the seam.
    """
    textured, source_appearance = source
    kept_triangles = kept_surface.pieces.interpolate(textured.triangles)
    vertices = frame.to_world(stitched.vertices)
    vertices[kept_surface.faces] = kept_triangles
    is_inverted = (kept_surface.faces != kept_surface.oriented_faces).any(1).mean() > 0.5
    new_faces = stitched.new_faces[:, ::-1] if is_inverted else stitched.new_faces
    faces = np.concatenate([kept_surface.faces, new_faces])

    kept_appearance = replace(
        source_appearance.take(kept_surface.pieces.face_indices),
        corners=kept_surface.pieces.interpolate(source_appearance.corners),
    )
    has_normals = kept_appearance.has_channels(NORMAL_CHANNELS).any()
    if has_normals:
        normals = kept_surface.pieces.interpolate(source_appearance.get_normals(textured.triangles))
        kept_appearance = kept_appearance.with_normals(normals, kept_triangles)
    seam_mask = np.isin(kept_surface.faces, new_faces).any(1)
    patch_material = _make_patch_material(source_appearance, kept_appearance.material_indices[seam_mask])
    new_appearance = Appearance.from_face_count(len(new_faces), patch_material)
    if has_normals:
        vertex_normals = compute_vertex_normals(vertices, faces)
        new_appearance = new_appearance.with_normals(vertex_normals[new_faces], vertices[new_faces])

    used_indices, compact_faces = np.unique(faces, return_inverse=True)
    vertex_colors = None
    if not textured.is_untextured:
        colors = np.full(vertices.shape, np.nan)
        if patch_colors is not None:
            colors[len(kept_surface.vertices) :][: len(patch_colors)] = patch_colors
        colors = _compute_vertex_colors(textured, kept_surface, new_faces, colors)
        linear_colors = convert_srgb_to_linear(colors[new_faces])
        new_appearance.corners[..., COLOR_CHANNELS] = np.dstack([linear_colors, np.ones(new_faces.shape)])
        vertex_colors = (255 * colors[used_indices]).round().astype(np.uint8)
    visual = MaterialVisuals(Appearance.concatenate([kept_appearance, new_appearance]), vertex_colors)
    return trimesh.Trimesh(vertices[used_indices], compact_faces.reshape(-1, 3), visual=visual, process=False)


def _compute_vertex_colors(
    textured: TexturedMesh, kept_surface: KeptSurface, new_faces: Faces, known_colors: Float[np.ndarray, "vertices 3"]
) -> Float[np.ndarray, "vertices 3"]:
    """Returns sRGB colors in [0, 1]: those of `textured` on `kept_surface`, elsewhere `known_colors`, interpolated."""
    triangles = kept_surface.pieces.interpolate(textured.triangles)
    insets = COLOR_SAMPLE_INSET * (textured.texture_indices[kept_surface.pieces.face_indices] >= 0)[:, None, None]
    points = triangles + insets * (triangles.mean(1, keepdims=True) - triangles)
    corner_colors = textured.sample_colors(kept_surface.pieces.face_indices.repeat(3), points.reshape(-1, 3))
    corner_counts = np.bincount(kept_surface.faces.ravel(), minlength=len(known_colors))[:, None]
    sums = np.stack(
        [np.bincount(kept_surface.faces.ravel(), channel, len(known_colors)) for channel in corner_colors.T], 1
    )
    colors = np.where(corner_counts > 0, sums / corner_counts.clip(1), known_colors)
    unknown_mask = np.isnan(colors[:, 0])
    # A new component that touches no known color keeps this mean.
    colors[unknown_mask] = corner_colors.mean(0)
    return interpolate_harmonically(new_faces, colors, unknown_mask).clip(0, 1)


def _make_patch_material(appearance: Appearance, seam_indices: Int[np.ndarray, " faces"]) -> Material | None:
    """Returns a white material with the finish of the most frequent material of `seam_indices`, if that has one."""
    material_index = np.bincount(seam_indices + 1, minlength=1).argmax() - 1
    if material_index < 0:
        return None
    material = appearance.materials[material_index]
    parameters = material.get("pbrMetallicRoughness", {})
    finish = {name: parameters[name] for name in ("metallicFactor", "roughnessFactor") if name in parameters}
    extensions = material.get("extensions", {})
    # In these cases the factors alone do not describe the finish.
    if "metallicRoughnessTexture" in parameters or "KHR_materials_pbrSpecularGlossiness" in extensions:
        finish = DEFAULT_MATERIAL["pbrMetallicRoughness"]
    patch_material: Material = {"name": PATCH_MATERIAL_NAME, "pbrMetallicRoughness": finish}
    if "KHR_materials_unlit" in extensions:
        patch_material["extensions"] = {"KHR_materials_unlit": {}}
    return patch_material
