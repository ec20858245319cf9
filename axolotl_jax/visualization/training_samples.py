"""A figure of training samples as the networks receive them, one per row."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, UInt8
from PIL import Image

from axolotl_jax.arrays import Points
from axolotl_jax.geometry.cameras import TRELLIS_CAMERA_DISTANCE, Cameras, look_at
from axolotl_jax.mesh.textured_mesh import TexturedMesh
from axolotl_jax.models.inputs import Conditions
from axolotl_jax.rendering import render_mesh
from axolotl_jax.visualization.figures import RESULT_COLOR, render_points
from axolotl_jax.visualization.layout import Panel, add_border, make_image_grid

# In pixels.
PANEL_SIZE = 176
CAPTION_HEIGHT = 22
MAX_NAME_LENGTH = 70
FOCAL_LENGTH_FACTOR = 0.85
MASKED_PATCH_COLOR = np.array([60, 120, 255])
FRONT_CAMERA_CENTER = np.array([[0.64, 0.42, 0.64]]) * TRELLIS_CAMERA_DISTANCE


class TrainingSample(NamedTuple):
    """One row of the figure.

    Attributes:
        name: The object's name.
        regime: The name of the augmentation regime, or another caption.
        surface: Points on the object's surface, in the model frame.
        vae_input: The autoencoder's input: points and normals on the slightly offset SDF isosurface.
        conditions: The conditioner's input, or None when training the autoencoder.
        result: The triangles that a model generated, in validation.
    """

    name: str
    regime: str
    surface: Points
    vae_input: Float[np.ndarray, "points 6"]
    conditions: Conditions | None
    result: Float[np.ndarray, "faces 3 3"] | None = None


def render_training_samples(samples: Sequence[TrainingSample]) -> Image.Image:
    """Returns a figure with the surface, result, conditioning points and views of each of `samples`."""
    rows = [_render_panels(sample) for sample in samples]
    captions = [_format_caption(sample) for sample in samples]
    return make_image_grid(rows, (PANEL_SIZE, PANEL_SIZE), CAPTION_HEIGHT, captions)


def _format_caption(sample: TrainingSample) -> str:
    """Returns the regime, point count and name of `sample`."""
    name = sample.name[-MAX_NAME_LENGTH:]
    description = sample.regime.replace("_", " ")
    if sample.conditions is not None:
        description += f", {np.sum(sample.conditions.point_mask):,} points"
    return f"{description}: {name}"


def _render_panels(sample: TrainingSample) -> list[Panel]:
    """Returns the panels in the row of `sample`."""
    image_size = 2 * PANEL_SIZE
    camera_centers = np.concatenate([FRONT_CAMERA_CENTER, FRONT_CAMERA_CENTER * [-1, 1, -1]])
    cameras = look_at(camera_centers, np.zeros((1, 3)), image_size)
    intrinsics_scale = np.array([FOCAL_LENGTH_FACTOR, FOCAL_LENGTH_FACTOR, 1, 1], np.float32)
    cameras = Cameras(cameras.intrinsics * intrinsics_scale, cameras.poses)

    renders = {"Surface": render_points(sample.surface, cameras[0], image_size)}
    if sample.result is not None and len(sample.result):
        mesh = TexturedMesh.from_triangles(sample.result, RESULT_COLOR)
        renders["Result"] = render_mesh(mesh, cameras[:1], image_size).images[0]
    elif sample.result is not None:
        renders["Result"] = np.full((image_size, image_size, 3), 255, np.uint8)

    view_panels = []
    conditions = sample.conditions
    if conditions is not None:
        points = np.asarray(conditions.points)[np.asarray(conditions.point_mask)]
        renders["Given points"] = render_points(points, cameras[0], image_size)
        renders["Given points, behind"] = render_points(points, cameras[1], image_size)
        for index in np.flatnonzero(conditions.view_mask):
            panel = _render_view_panel(np.asarray(conditions.images[index]), np.asarray(conditions.patch_mask[index]))
            view_panels.append(Panel(f"View {index + 1}", panel))
    return [Panel(title, Image.fromarray(image).reduce(2)) for title, image in renders.items()] + view_panels


def _render_view_panel(
    image: UInt8[np.ndarray, "size size 3"], patch_mask: Bool[np.ndarray, " patches"]
) -> Image.Image:
    """Returns `image` at the panel's size, tinted on the patches where `patch_mask` is False."""
    grid_size = round(len(patch_mask) ** 0.5)
    patch_size = len(image) // grid_size
    is_masked = np.kron(~patch_mask.reshape(grid_size, grid_size), np.ones((patch_size, patch_size), bool))[..., None]
    tinted_image = np.where(is_masked, 0.75 * image + 0.25 * MASKED_PATCH_COLOR, image).astype(np.uint8)
    return add_border(Image.fromarray(tinted_image).resize((PANEL_SIZE - 4, PANEL_SIZE - 4), Image.Resampling.LANCZOS))
