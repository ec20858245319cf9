"""A scene file: a GLB with one named top-level node for each object, and the floor in its scene's `extras`."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import trimesh
from jaxtyping import Float

from axolotl_jax.errors import InputError, attribute_errors_to, wrap_read_errors
from axolotl_jax.filesystem import write_file_atomically
from axolotl_jax.io.mesh_reader import GLTF_SUFFIXES, flatten_scene, load_scene
from axolotl_jax.io.mesh_writer import encode_glb
from axolotl_jax.mesh.textured_mesh import TexturedMesh

FLOOR_EXTRAS_KEY = "axolotl_floor"


class Floor(NamedTuple):
    """The plane that supports the objects of a scene, in world coordinates."""

    point: Float[np.ndarray, "3"]
    normal: Float[np.ndarray, "3"]


def check_scene_path(path: Path) -> None:
    """Raises `InputError` unless `path` ends in .glb, the only output format that has named nodes and `extras`."""
    if path.suffix.lower() != ".glb":
        raise InputError("a scene of several objects must be written as .glb", path=path)


def write_scene_file(path: Path, meshes: Mapping[str, trimesh.Trimesh], floor: Floor) -> None:
    """Writes `meshes`, by node name, atomically. The origin of each node is the center of its bounding box."""
    check_scene_path(path)
    nodes = {name: (mesh, mesh.bounds.mean(0)) for name, mesh in meshes.items()}
    extras = {FLOOR_EXTRAS_KEY: {"point": floor.point.tolist(), "normal": floor.normal.tolist()}}
    with write_file_atomically(path) as temporary_path:
        temporary_path.write_bytes(encode_glb(nodes, extras))


def read_floor(path: Path) -> Floor | None:
    """Returns the floor of the scene file at `path`, or None for any other mesh file."""
    if path.suffix.lower() not in GLTF_SUFFIXES:
        return None
    with wrap_read_errors(path, "a mesh"):
        extras = load_scene(path).metadata.get(FLOOR_EXTRAS_KEY)
        if extras is None:
            return None
        floor = Floor(*np.array([extras["point"], extras["normal"]], float).reshape(2, 3))
    if not np.isfinite(floor).all() or not floor.normal.any():
        raise InputError(f"'{FLOOR_EXTRAS_KEY}' must have a finite point and a nonzero normal, got {extras}", path=path)
    return floor


def read_scene_objects(path: Path) -> dict[str, TexturedMesh]:
    """Returns the mesh of each top-level node of the glTF file at `path`, with its descendants, in world space."""
    if path.suffix.lower() not in GLTF_SUFFIXES:
        raise InputError("a scene must be a .glb or .gltf file, with one top-level node for each object", path=path)
    with wrap_read_errors(path, "a mesh"):
        scene = load_scene(path)
    parents = scene.graph.transforms.parents
    children = scene.graph.transforms.children
    # Many exporters put all objects under one or more root nodes.
    root = scene.graph.base_frame
    while len(children.get(root, ())) == 1 and children[root][0] not in scene.graph.nodes_geometry:
        root = children[root][0]
    subscenes: dict[str, trimesh.Scene] = defaultdict(trimesh.Scene)
    geometry_names = list(scene.geometry)  # In the order of the file, unlike the nodes.
    for node in sorted(scene.graph.nodes_geometry, key=lambda node: geometry_names.index(scene.graph[node][1])):
        top_level_node = node
        while parents[top_level_node] != root:
            top_level_node = parents[top_level_node]
        transform, geometry_name = scene.graph[node]
        if len(getattr(scene.geometry[geometry_name], "faces", ())):
            subscenes[str(top_level_node)].add_geometry(scene.geometry[geometry_name], transform=transform)
    if not subscenes:
        raise InputError("the file has no faces", path=path)
    with attribute_errors_to(path):
        return {name: flatten_scene(subscene, has_linear_colors=True) for name, subscene in subscenes.items()}
