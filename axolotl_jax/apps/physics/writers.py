"""Writes a rigid body, or a scene of them, as MJCF and URDF, with their meshes and a figure."""

import re
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from matplotlib import colormaps
from numpy.typing import ArrayLike
from PIL import Image

from axolotl_jax.apps.physics.body import RigidBody, make_rigid_body
from axolotl_jax.apps.physics.formats import (
    VISUAL_MESH_FILE_NAME,
    build_mjcf,
    build_mjcf_scene,
    build_urdf,
    list_hull_file_names,
)
from axolotl_jax.apps.physics.scene import make_scene_bodies
from axolotl_jax.errors import InputError
from axolotl_jax.filesystem import check_output_directory, write_directory_atomically
from axolotl_jax.geometry import Frame
from axolotl_jax.geometry.frames import make_upright_rotation
from axolotl_jax.io.mesh_reader import MeshLike, to_textured_mesh
from axolotl_jax.io.mesh_writer import write_mesh
from axolotl_jax.io.scene_file import read_floor, read_scene_objects
from axolotl_jax.mesh.textured_mesh import TexturedMesh
from axolotl_jax.visualization.figures import render_figure

OUTPUT_TYPE = "physics body"
OUTPUT_FILE_NAMES = ("object.xml", "object.urdf", "scene.xml", "object.png", VISUAL_MESH_FILE_NAME)
SCENE_OUTPUT_FILE_NAMES = ("scene.xml", "scene.png")
INVALID_XML_CHARACTERS = re.compile("[\x00-\x1f\ud800-\udfff\ufffe\uffff]")
INVALID_DIRECTORY_CHARACTERS = re.compile(r"[^\w-]")
MAX_DIRECTORY_NAME_LENGTH = 60
RESERVED_BODY_NAME = "world"
SCENE_PANEL_SIZE = 512


def write_physics(
    mesh: MeshLike,
    folder: str | Path,
    *,
    density: float = 1000,
    mass: float | None = None,
    scale: float = 1,
    size: float | None = None,
    up: str | ArrayLike = "+y",
    parts: int = 32,
    name: str | None = None,
) -> RigidBody:
    """Writes `mesh` as MJCF and URDF files, and returns the rigid body that they describe.

    Args:
        mesh: A mesh, or the path of a mesh file.
        folder: The output directory.
        density: Uniform density, in kg/m³.
        mass: Total mass in kilograms. Overrides `density`.
        scale: Meters per unit of `mesh`.
        size: Largest extent in meters. Overrides `scale`.
        up: Up direction of `mesh`, as an axis name or a vector.
        parts: Maximum number of convex hulls.
        name: Name of the body. By default, the stem of the mesh file, or `object`.
    """
    output_directory = Path(folder)
    mesh_path = Path(mesh) if isinstance(mesh, str | Path) else None
    _check_output(output_directory, OUTPUT_FILE_NAMES, mesh_path)
    if mesh_path and read_floor(mesh_path):
        raise InputError("is a scene of several objects; pass it to write_physics_scene", path=mesh_path)
    body = make_rigid_body(to_textured_mesh(mesh), density, mass, scale, size, up, parts)
    name = _to_xml_name(name or (mesh_path.stem if mesh_path else "object"))
    with write_directory_atomically(output_directory, OUTPUT_TYPE) as temporary_directory:
        _write_body_files(temporary_directory, body, name)
        _write_xml(temporary_directory / "scene.xml", build_mjcf_scene({name: body}, name, has_subdirectories=False))
        _render_bodies([body], "Body").save(temporary_directory / "object.png")
    return body


def write_physics_scene(
    scene_path: str | Path,
    output_directory: str | Path,
    *,
    density: float = 1000,
    mass: float | None = None,
    scale: float = 1,
    size: float | None = None,
    up: str | ArrayLike | None = None,
    parts: int = 32,
    name: str | None = None,
) -> dict[str, RigidBody]:
    """Writes one MuJoCo scene with a body for each top-level node of a glTF file, and returns the bodies by name.

    Each body also has a subdirectory with its own MJCF and URDF files.

    Args:
        scene_path: A file of `write_scene`, or any other glTF file.
        output_directory: The output directory.
        density: Uniform density, in kg/m³.
        mass: Total mass of all bodies, in kilograms. Overrides `density`.
        scale: Meters per unit of the file.
        size: Largest extent of the whole scene, in meters. Overrides `scale`.
        up: Up direction, as an axis name or a vector, with the floor at the lowest vertex. By default the floor is
            the one that the file stores, or else +Y is up.
        parts: Maximum number of convex hulls of each body.
        name: Name of the MJCF model. By default, the stem of `scene_path`.
    """
    scene_path = Path(scene_path)
    output_directory = Path(output_directory)
    _check_output(output_directory, SCENE_OUTPUT_FILE_NAMES, scene_path)
    meshes: dict[str, TexturedMesh] = {}
    for node_name, mesh in read_scene_objects(scene_path).items():
        body_name = _to_xml_name(INVALID_DIRECTORY_CHARACTERS.sub("_", node_name)[:MAX_DIRECTORY_NAME_LENGTH])
        while body_name.casefold() in map(str.casefold, meshes):
            body_name += "_"
        meshes[body_name] = mesh
    floor_point = None
    if up is None:
        floor_point, up = read_floor(scene_path) or (None, "+y")
    bodies = make_scene_bodies(meshes, density, mass, scale, size, up, floor_point, parts)
    scene_document = build_mjcf_scene(bodies, _to_xml_name(name or scene_path.stem), has_subdirectories=True)
    with write_directory_atomically(output_directory, OUTPUT_TYPE) as temporary_directory:
        for body_name, body in bodies.items():
            (temporary_directory / body_name).mkdir()
            _write_body_files(temporary_directory / body_name, body, body_name)
        _write_xml(temporary_directory / "scene.xml", scene_document)
        _render_bodies(list(bodies.values()), "Bodies", SCENE_PANEL_SIZE).save(temporary_directory / "scene.png")
    return bodies


def _check_output(output_directory: Path, file_names: Sequence[str], mesh_path: Path | None) -> None:
    """Raises `InputError` if writing `file_names` would replace another program's file, or `mesh_path`."""
    existing_names = check_output_directory(output_directory, OUTPUT_TYPE, file_names)
    existing_paths = {(output_directory / file_name).resolve() for file_name in existing_names}
    if mesh_path and mesh_path.resolve() in existing_paths:
        raise InputError(f"refusing to overwrite the input mesh {mesh_path}; choose another output directory")


def _to_xml_name(name: str) -> str:
    """Returns `name` without the characters that XML forbids, and changed if simulators reserve it."""
    name = INVALID_XML_CHARACTERS.sub("_", name)
    return f"{name}_" if name in (RESERVED_BODY_NAME, "") else name


def _write_body_files(directory: Path, body: RigidBody, name: str) -> None:
    """Writes the meshes of `body`, object.xml and object.urdf to `directory`."""
    write_mesh(directory / VISUAL_MESH_FILE_NAME, body.mesh)
    for file_name, hull in zip(list_hull_file_names(body), body.convex_hulls, strict=True):
        write_mesh(directory / file_name, hull)
    _write_xml(directory / "object.xml", build_mjcf(body, name))
    _write_xml(directory / "object.urdf", build_urdf(body, name))


def _write_xml(path: Path, root: ElementTree.Element) -> None:
    ElementTree.indent(root)
    ElementTree.ElementTree(root).write(path, "utf-8", xml_declaration=True)


def _render_bodies(bodies: Sequence[RigidBody], title: str, panel_size: int = 256) -> Image.Image:
    """Returns a figure of the visual meshes of `bodies` next to their convex hulls, which are colored by index."""
    colormap = colormaps["Set3"]
    visual_mesh = TexturedMesh.concatenate(
        [TexturedMesh.from_triangles(body.mesh.triangles + body.position, tuple(body.color)) for body in bodies]
    )
    hull_triangles = [hull.triangles + body.position for body in bodies for hull in body.convex_hulls]
    collision_mesh = TexturedMesh.concatenate(
        [
            TexturedMesh.from_triangles(triangles, colormap(index % colormap.N)[:3])
            for index, triangles in enumerate(hull_triangles)
        ]
    )
    frame = Frame.from_bounding_box(np.reshape(visual_mesh.triangles, (-1, 3)), make_upright_rotation("+z"))
    visual_mesh = visual_mesh.transform_to_frame(frame)
    columns = {title: visual_mesh, f"{len(hull_triangles)} convex hull(s)": collision_mesh.transform_to_frame(frame)}
    return render_figure(columns, visual_mesh.triangles, panel_size=panel_size)
