"""Reads mesh files as a `TexturedMesh`, with the transforms of the scene graph applied."""

from pathlib import Path
from typing import Any

import numpy as np
import trimesh
from jaxtyping import Float, UInt8
from PIL import Image

from axolotl_jax.errors import InputError, attribute_errors_to, wrap_read_errors
from axolotl_jax.io.gltf import load_gltf
from axolotl_jax.io.images import check_decoding_memory, raise_pillow_pixel_limit
from axolotl_jax.io.materials import is_placeholder_image
from axolotl_jax.io.mesh_limits import check_mesh_size
from axolotl_jax.io.obj import load_obj
from axolotl_jax.io.off import load_off
from axolotl_jax.io.path_resolution import AssetResolver
from axolotl_jax.io.ply import load_ply
from axolotl_jax.io.polygons import check_vertex_indices
from axolotl_jax.io.stl import load_stl
from axolotl_jax.memory import check_memory
from axolotl_jax.mesh.appearance import DEFAULT_MATERIAL, convert_linear_to_srgb
from axolotl_jax.mesh.textured_mesh import TexturedMesh

type MeshLike = trimesh.Trimesh | str | Path

MESH_SUFFIXES = (".glb", ".gltf", ".obj", ".off", ".ply", ".stl")
GLTF_SUFFIXES = (".glb", ".gltf")
SCENE_LOADERS = {
    ".glb": load_gltf,
    ".gltf": load_gltf,
    ".obj": load_obj,
    ".off": load_off,
    ".ply": load_ply,
    ".stl": load_stl,
}
MAX_FILE_BYTES = 16e9
# Parsing holds at least this many copies of a file in memory.
PARSING_COPY_COUNT = 3


def read_mesh(path: Path, resolver: AssetResolver | None = None) -> TexturedMesh:
    """Returns the mesh at `path`. Pass a `resolver` to record which referenced files were read or are missing."""
    scene = load_scene(path, resolver)
    with wrap_read_errors(path, "a mesh"):  # trimesh and Pillow decode colors and textures only when they are accessed.
        return flatten_scene(scene, has_linear_colors=path.suffix.lower() in GLTF_SUFFIXES)


def to_textured_mesh(mesh: MeshLike | TexturedMesh) -> TexturedMesh:
    """Returns `mesh` as a `TexturedMesh`, reading it first if it is a path."""
    if isinstance(mesh, TexturedMesh):
        return mesh
    if isinstance(mesh, str | Path):
        return read_mesh(Path(mesh))
    return flatten_scene(trimesh.Scene(mesh))


def get_triangles(mesh: MeshLike, name: str = "the mesh") -> Float[np.ndarray, "faces 3 3"]:
    """Returns the validated triangles of `mesh`. Errors identify a file by its path, and any other mesh by `name`."""
    if isinstance(mesh, str | Path):
        return read_mesh(Path(mesh)).triangles
    triangles = np.asarray(mesh.triangles).reshape(-1, 3, 3)
    check_triangles(triangles, name)
    return triangles


def load_scene(path: Path, resolver: AssetResolver | None = None) -> trimesh.Scene:
    """Returns the scene graph of the mesh file at `path`. `resolver` loads the files that it references."""
    suffix = path.suffix.lower()
    resolver = resolver or AssetResolver(path)
    with attribute_errors_to(path), raise_pillow_pixel_limit():
        if suffix not in MESH_SUFFIXES or path.is_dir():
            raise InputError(f"not a mesh file; the supported suffixes are {', '.join(MESH_SUFFIXES)}")
        file_bytes = path.stat().st_size
        if file_bytes > MAX_FILE_BYTES:
            raise InputError(f"file size {file_bytes / 1e9:.1f} GB exceeds the limit of {MAX_FILE_BYTES / 1e9:g} GB")
        check_memory(PARSING_COPY_COUNT * file_bytes, "parsing the file")
        return SCENE_LOADERS[suffix](path, resolver)


def list_geometry_instances(scene: trimesh.Scene) -> list[tuple[Any, Float[np.ndarray, "vertices 3"]]]:
    """Returns `(geometry, world_vertices)` for each node of `scene` whose geometry has vertices."""
    nodes = [scene.graph[node] for node in scene.graph.nodes_geometry]
    geometries = [scene.geometry[geometry_name] for _, geometry_name in nodes]
    face_count = sum(len(getattr(geometry, "faces", ())) for geometry in geometries)
    check_mesh_size(face_count, sum(len(geometry.vertices) for geometry in geometries), len(nodes))
    return [
        (geometry, geometry.vertices @ transform[:3, :3].T + transform[:3, 3])
        for geometry, (transform, _) in zip(geometries, nodes, strict=True)
        if len(geometry.vertices)
    ]


def flatten_scene(scene: trimesh.Scene, has_linear_colors: bool = False) -> TexturedMesh:
    """Returns all faces of `scene` as one mesh in world coordinates.

    Set `has_linear_colors` for glTF, whose vertex colors must be converted to sRGB.
    """
    instances = [
        (geometry, vertices)
        for geometry, vertices in list_geometry_instances(scene)
        if len(getattr(geometry, "faces", ()))
    ]
    if not instances:
        raise InputError("the file has no faces")
    texture_cache: dict[int, np.ndarray] = {}
    submeshes = [
        _convert_geometry(geometry, np.asarray(vertices), has_linear_colors, texture_cache)
        for geometry, vertices in instances
    ]
    mesh = TexturedMesh.concatenate(submeshes)
    check_triangles(mesh.triangles)
    return mesh


def check_triangles(triangles: Float[np.ndarray, "faces 3 3"], name: str = "the mesh") -> None:
    """Raises an `InputError` that starts with `name` if `triangles` are not finite or are all degenerate."""
    if not np.isfinite(triangles).all():
        raise InputError(f"{name} has NaN or infinite coordinates")
    if not np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0]).any():
        raise InputError(f"{name} has no area")


def _convert_geometry(
    geometry: Any,
    vertices: Float[np.ndarray, "vertices 3"],
    has_linear_colors: bool,
    texture_cache: dict[int, np.ndarray],
) -> TexturedMesh:
    """Returns the trimesh `geometry` with the given `vertices` and sRGB colors.

    `texture_cache` maps `id(image)` to the decoded image, since geometries often share a texture.
    """
    faces = np.asarray(geometry.faces)
    check_vertex_indices(faces, len(vertices))
    visual = geometry.visual
    untextured = TexturedMesh.from_triangles(vertices[faces])
    colors = np.ones((len(faces), 3, 3))
    image = None
    if visual.kind == "vertex":
        colors = visual.vertex_colors[faces, :3] / 255
    elif visual.kind == "face":
        colors = colors * visual.face_colors[:, None, :3] / 255
    elif visual.kind == "texture":
        material = visual.material
        is_pbr = isinstance(material, trimesh.visual.material.PBRMaterial)
        has_linear_colors = is_pbr
        image = getattr(material, "baseColorTexture" if is_pbr else "image", None)
        if image is not None and is_placeholder_image(image):
            return untextured
        vertex_colors = visual.vertex_attributes.get("color")
        if vertex_colors is not None:
            colors = trimesh.visual.color.to_float(np.asarray(vertex_colors))[faces, :3]
        color_factor = None
        if is_pbr:
            color_factor = material.baseColorFactor
        elif image is None:
            color_factor = material.main_color
        if material.name == DEFAULT_MATERIAL["name"] and image is vertex_colors is color_factor is None:
            return untextured
        if color_factor is not None:
            colors = colors * color_factor[:3] / 255
    else:
        return untextured
    colors = (convert_linear_to_srgb(colors) if has_linear_colors else colors).astype(np.float32)
    if image is None or visual.uv is None:
        return TexturedMesh(untextured.triangles, colors, untextured.uvs, untextured.texture_indices)
    if id(image) not in texture_cache:
        texture_cache[id(image)] = _decode_texture(image)
    uvs = np.nan_to_num(np.asarray(visual.uv, np.float32))[faces, :2]
    return TexturedMesh(untextured.triangles, colors, uvs, np.zeros(len(faces), int), (texture_cache[id(image)],))


def _decode_texture(image: Image.Image) -> UInt8[np.ndarray, "height width 3"]:
    check_decoding_memory(image)
    if image.mode.startswith("I"):  # 16-bit grayscale, which Pillow would clip instead of rescaling.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return np.asarray(image.convert("RGB"))
