"""`complete_scene`: completes each instance, finds the common floor, and removes the overlaps between objects."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.spatial.transform import Rotation

from axolotl_jax.apps.scenes.floor import estimate_floor, get_observed_points, is_supporting_surface
from axolotl_jax.apps.scenes.overlaps import resolve_overlaps
from axolotl_jax.completion.model import Model, Result
from axolotl_jax.errors import InputError
from axolotl_jax.geometry.frames import AXIS_VECTORS, Frame
from axolotl_jax.io.capture import Capture
from axolotl_jax.io.mesh_reader import to_textured_mesh
from axolotl_jax.io.scene_file import Floor, write_scene_file
from axolotl_jax.mesh.textured_mesh import TexturedMesh
from axolotl_jax.visualization.figures import FigureColumn, render_figure

FIGURE_PANEL_SIZE = 384

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class SceneResult:
    """The completed objects of a capture, in its world frame and units.

    Attributes:
        objects: The result of each instance ID. No mesh intersects another, or extends below `floor`.
        floor: The supporting plane if one was detected, and otherwise a level plane below all objects.
        skipped: The reason why an instance has no result, by instance ID.
    """

    objects: dict[int, Result]
    floor: Floor
    skipped: dict[int, str]


def complete_scene(
    model: Model,
    captures: Mapping[int, Capture],
    seed: int = 0,
    up: str | None = None,
    front: str | None = None,
    faces: int | None = None,
    colour: bool = True,
) -> SceneResult:
    """Returns the complete shape of each of `captures`, which `read_instances` returns and which share one world frame.

    The other parameters are those of `Model.complete`, and apply to each object. An invalid instance is skipped.

    Raises:
        InputError: If no instance can be completed.
    """
    model.check_can_complete()
    if not captures:
        raise InputError("must have at least one instance", parameter="captures")
    results = {}
    skipped = {}
    for index, (instance_id, capture) in enumerate(captures.items()):
        logger.info("Completing instance %d (%d of %d)", instance_id, index + 1, len(captures))
        try:
            results[instance_id] = model.complete(capture, seed, up, front, faces, colour)
        except InputError as error:
            skipped[instance_id] = str(error)
    if not results:
        first_id, first_reason = next(iter(skipped.items()))
        raise InputError(f"none of the {len(captures)} instance(s) could be completed; ID {first_id}: {first_reason}")

    floor = estimate_floor(list(results.values()))
    for instance_id, result in results.items():
        if is_supporting_surface(result, floor):
            skipped[instance_id] = "it is the supporting surface, or lies below it"
    results = {instance_id: result for instance_id, result in results.items() if instance_id not in skipped}
    objects = resolve_overlaps(results, floor, faces)
    skipped |= dict.fromkeys(results.keys() - objects.keys(), "its mesh lies inside other objects")
    return SceneResult(objects, floor, dict(sorted(skipped.items())))


def write_scene(path: str | Path, scene: SceneResult) -> None:
    """Writes `scene` as a GLB file with one node for each object, which `write_physics_scene` reads."""
    meshes = {get_node_name(instance_id): result.mesh for instance_id, result in scene.objects.items()}
    write_scene_file(Path(path), meshes, scene.floor)


def render_scene_figure(scene: SceneResult) -> Image.Image:
    """Returns a figure of the observed points of `scene`, of its meshes colored by instance, and of their colors."""
    meshes = [to_textured_mesh(result.mesh) for result in scene.objects.values()]
    from matplotlib import colormaps  # Slow to import, and every `complete` imports this package.

    colormap = colormaps["Set3"]
    instance_mesh = TexturedMesh.concatenate(
        [
            TexturedMesh.from_triangles(mesh.triangles, colormap(index % colormap.N)[:3])
            for index, mesh in enumerate(meshes)
        ]
    )
    rotation = Rotation.align_vectors([AXIS_VECTORS["+y"]], [scene.floor.normal])[0].as_matrix()
    frame = Frame.from_bounding_box(instance_mesh.triangles[:, 0], rotation)
    points = np.concatenate([get_observed_points(result) for result in scene.objects.values()])
    columns: dict[str, FigureColumn] = {
        "Points": frame.to_model(points).astype(np.float32),
        "Instances": instance_mesh.transform_to_frame(frame),
        "Color": TexturedMesh.concatenate(meshes).transform_to_frame(frame),
    }
    return render_figure(columns, frame.to_model(instance_mesh.triangles[:, 0]), panel_size=FIGURE_PANEL_SIZE)


def get_node_name(instance_id: int) -> str:
    """Returns the name of the GLB node, and of the simulator's body, for `instance_id`."""
    return f"instance_{instance_id}"
