"""Builds the MJCF and URDF documents that describe rigid bodies."""

from collections.abc import Mapping
from typing import Any
from xml.etree import ElementTree

import numpy as np

from axolotl_jax.apps.physics.body import RigidBody

VISUAL_MESH_FILE_NAME = "visual.obj"
# Keyed by URDF attribute, in the order of MJCF's `fullinertia`.
INERTIA_INDICES = {"ixx": (0, 0), "iyy": (1, 1), "izz": (2, 2), "ixy": (0, 1), "ixz": (0, 2), "iyz": (1, 2)}


def list_hull_file_names(body: RigidBody) -> list[str]:
    """Returns the file name of each convex hull of `body`."""
    return [f"part_{index}.obj" for index in range(len(body.convex_hulls))]


def build_mjcf(body: RigidBody, name: str) -> ElementTree.Element:
    """Returns an MJCF model of `body` alone, at the origin."""
    mesh_assets = _make_element("asset", *_make_mesh_assets(body, name, ""))
    worldbody = _make_element("worldbody", _make_body_element(body, name, np.zeros(3)))
    return _make_element("mujoco", mesh_assets, worldbody, model=name)


def build_mjcf_scene(bodies: Mapping[str, RigidBody], model_name: str, has_subdirectories: bool) -> ElementTree.Element:
    """Returns an MJCF model in which `bodies`, by name, are at their positions on a lit floor.

    With `has_subdirectories`, the meshes of each body are in a directory of its name.
    """
    mesh_assets = _make_element("asset")
    worldbody = _make_element("worldbody")
    for name, body in bodies.items():
        mesh_assets.extend(_make_mesh_assets(body, name, f"{name}/" if has_subdirectories else ""))
        worldbody.append(_make_body_element(body, name, body.position))
    scene_size = np.ptp(np.concatenate([body.mesh.bounds + body.position for body in bodies.values()]), axis=0).max()
    body_size = np.median([body.mesh.extents.max() for body in bodies.values()])
    # `condim=6` enables rolling friction, without which a round object would never come to rest.
    floor = _make_element(
        "geom",
        type="plane",
        size=[3 * scene_size, 3 * scene_size, scene_size],
        condim=6,
        friction=[1, body_size / 200, body_size / 500],
    )
    light = _make_element("light", pos=[scene_size, -scene_size, 3 * scene_size], dir=[-1, 1, -3])
    worldbody.extend([floor, light])
    return _make_element("mujoco", mesh_assets, worldbody, model=model_name)


def build_urdf(body: RigidBody, name: str) -> ElementTree.Element:
    """Returns a URDF robot whose only link is `body`."""

    def make_geometry(file_name: str) -> ElementTree.Element:
        return _make_element("geometry", _make_element("mesh", filename=file_name))

    inertial = _make_element(
        "inertial",
        _make_element("origin", xyz=body.center_of_mass, rpy=[0, 0, 0]),
        _make_element("mass", value=body.mass),
        _make_element("inertia", **{key: body.inertia[index] for key, index in INERTIA_INDICES.items()}),
    )
    material = _make_element("material", _make_element("color", rgba=[*body.color, 1]), name=name)
    link = _make_element(
        "link",
        inertial,
        _make_element("visual", make_geometry(VISUAL_MESH_FILE_NAME), material),
        *(_make_element("collision", make_geometry(file_name)) for file_name in list_hull_file_names(body)),
        name=name,
    )
    return _make_element("robot", link, name=name)


def _make_mesh_assets(body: RigidBody, name: str, path_prefix: str) -> list[ElementTree.Element]:
    return [
        _make_element("mesh", name=f"{name} {file_name}", file=path_prefix + file_name)
        for file_name in (VISUAL_MESH_FILE_NAME, *list_hull_file_names(body))
    ]


def _make_body_element(body: RigidBody, name: str, position: np.ndarray) -> ElementTree.Element:
    """Returns an MJCF body with a free joint at `position`, which references the assets of `_make_mesh_assets`."""
    inertia_components = [body.inertia[index] for index in INERTIA_INDICES.values()]
    visual_geom = _make_element(
        "geom",
        type="mesh",
        mesh=f"{name} {VISUAL_MESH_FILE_NAME}",
        rgba=[*body.color, 1],
        contype=0,
        conaffinity=0,
        group=2,
    )
    collision_geoms = [
        _make_element("geom", type="mesh", mesh=f"{name} {file_name}", group=3)
        for file_name in list_hull_file_names(body)
    ]
    return _make_element(
        "body",
        _make_element("freejoint", name=name),
        _make_element("inertial", pos=body.center_of_mass, mass=body.mass, fullinertia=inertia_components),
        visual_geom,
        *collision_geoms,
        name=name,
        pos=position,
    )


def _make_element(tag: str, /, *children: ElementTree.Element, **attributes: Any) -> ElementTree.Element:
    """Returns an XML element. Numeric `attributes` are formatted as space-separated values."""

    def format_attribute(value: Any) -> str:
        return value if isinstance(value, str) else " ".join(f"{number:.10g}" for number in np.ravel(value))

    element = ElementTree.Element(tag, {key: format_attribute(value) for key, value in attributes.items()})
    element.extend(children)
    return element
