"""Reads a mesh whose faces are to be preserved, with its materials, UVs, colors and normals."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import trimesh
from jaxtyping import Bool, Float
from PIL import Image

from axolotl_jax.errors import attribute_errors_to, wrap_read_errors
from axolotl_jax.io.gltf import DECODE_EXTENSION
from axolotl_jax.io.gltf_document import read_gltf_document
from axolotl_jax.io.images import raise_pillow_pixel_limit
from axolotl_jax.io.materials import encode_image, extract_appearance, read_gltf_material
from axolotl_jax.io.mesh_reader import GLTF_SUFFIXES, MeshLike, flatten_scene, load_scene
from axolotl_jax.io.path_resolution import AssetResolver
from axolotl_jax.mesh.appearance import (
    COLOR_CHANNELS,
    DEFAULT_MATERIAL,
    UV_CHANNELS,
    Appearance,
    Material,
    Texture,
    convert_srgb_to_linear,
)
from axolotl_jax.mesh.assembly import SourceMesh
from axolotl_jax.mesh.textured_mesh import TexturedMesh


def read_source_mesh(path: Path, resolver: AssetResolver | None = None) -> SourceMesh:
    """Returns the mesh at `path`. Pass a `resolver` to record which referenced files were read."""
    resolver = resolver or AssetResolver(path)
    scene = load_scene(path, resolver)
    materials = None
    if path.suffix.lower() in GLTF_SUFFIXES:
        with attribute_errors_to(path), raise_pillow_pixel_limit():
            document = read_gltf_document(path, resolver)
            material_count = len(document.content.get("materials", ()))
            materials = [read_gltf_material(document, index, resolver) for index in range(material_count)]
    with wrap_read_errors(path, "a mesh"):  # trimesh and Pillow decode colors and textures only when they are accessed.
        return _convert_scene(scene, materials)


def to_source_mesh(mesh: MeshLike | TexturedMesh | SourceMesh) -> SourceMesh:
    """Returns `mesh` as a `SourceMesh`, reading it first if it is a path."""
    if isinstance(mesh, SourceMesh):
        return mesh
    if isinstance(mesh, str | Path):
        return read_source_mesh(Path(mesh))
    if isinstance(mesh, TexturedMesh):
        return SourceMesh(mesh, _convert_textured_mesh(mesh))
    return _convert_scene(mesh if isinstance(mesh, trimesh.Scene) else trimesh.Scene(mesh), None)


def _convert_scene(scene: trimesh.Scene, gltf_materials: list[Material] | None) -> SourceMesh:
    """Returns all faces of `scene` in world coordinates. `gltf_materials` is None unless it is from a glTF file."""
    is_gltf = gltf_materials is not None
    appearances = []
    is_mirrored = []
    # `flatten_scene` visits the nodes in the same order. It decodes the textures, so it is called last.
    for node in scene.graph.nodes_geometry:
        transform, geometry_name = scene.graph[node]
        geometry = scene.geometry[geometry_name]
        if not len(getattr(geometry, "faces", ())):
            continue
        material_index = geometry.metadata.get(DECODE_EXTENSION, {}).get("material_index")
        material = gltf_materials[material_index] if gltf_materials and material_index is not None else None
        appearance = extract_appearance(geometry, is_gltf, material)
        if "vertex_normals" in geometry._cache:  # trimesh has no public way to tell stored normals from computed ones.
            appearance = _transform_normals(appearance, geometry, transform[:3, :3])
        appearances.append(appearance)
        is_mirrored.append(np.full(len(geometry.faces), np.linalg.det(transform[:3, :3]) < 0))
    textured = flatten_scene(scene, is_gltf)
    return _reverse_faces(SourceMesh(textured, Appearance.concatenate(appearances)), np.concatenate(is_mirrored))


def _transform_normals(appearance: Appearance, geometry: Any, matrix: Float[np.ndarray, "3 3"]) -> Appearance:
    """Returns `appearance` with the vertex normals of `geometry`, whose node has the linear transform `matrix`."""
    normals = geometry.vertex_normals @ np.linalg.pinv(matrix)
    if not np.linalg.norm(normals, axis=1)[geometry.faces].all():
        return appearance
    return appearance.with_normals(normals[geometry.faces], geometry.triangles @ matrix.T)


def _reverse_faces(source: SourceMesh, mask: Bool[np.ndarray, " faces"]) -> SourceMesh:
    """Returns `source` with the winding of the faces in `mask` reversed, as a mirroring node transform requires."""
    if not mask.any():
        return source

    def reverse_corners(corner_values: Float[np.ndarray, "faces 3 channels"]) -> Float[np.ndarray, "faces 3 channels"]:
        return np.where(mask[:, None, None], corner_values[:, ::-1], corner_values)

    textured, appearance = source
    triangles = reverse_corners(textured.triangles)
    normals = reverse_corners(appearance.get_normals(textured.triangles))
    textured = replace(
        textured, triangles=triangles, colors=reverse_corners(textured.colors), uvs=reverse_corners(textured.uvs)
    )
    appearance = replace(appearance, corners=reverse_corners(appearance.corners))
    return SourceMesh(textured, appearance.with_normals(normals, triangles))


def _convert_textured_mesh(mesh: TexturedMesh) -> Appearance:
    """Returns the corner colors and textures of `mesh`, with one material for each texture."""
    corners = Appearance.from_face_count(len(mesh.triangles)).corners
    if not mesh.is_untextured:
        corners[..., COLOR_CHANNELS] = np.dstack([convert_srgb_to_linear(mesh.colors), np.ones(corners.shape[:2])])
    has_texture = mesh.texture_indices >= 0
    corners[has_texture, :, UV_CHANNELS] = mesh.uvs[has_texture] * [1, -1] + [0, 1]
    references = [{"index": Texture(encode_image(Image.fromarray(texture)))} for texture in mesh.textures]
    parameters = DEFAULT_MATERIAL["pbrMetallicRoughness"]
    materials = tuple({"pbrMetallicRoughness": parameters | {"baseColorTexture": item}} for item in references)
    return Appearance(materials, mesh.texture_indices, corners)
